"""Walks a kernel's statements to build tile IR.

Whatever involves no tile is plain Python, done at compile time. A `for` over `range` and an `if` on a tile become
loops and branches of the IR, which carry the variables that their bodies assign.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import CompileError
from tilework.language.builtins import Range, cdiv, maximum
from tilework.language.context import builder
from tilework.language.expressions import Evaluator, Unavailable
from tilework.language.source import Source
from tilework.language.tiles import Number, Tile, as_index, as_tile, broadcast_to, common_type, value_of
from tilework.tile import ir
from tilework.tile.intervals import interval

_MAX_CALL_DEPTH = 32


@dataclass(frozen=True)
class _Returned:
    value: Any


def inline(source: Source, arguments: dict[str, Any], caller: bool = True) -> Any:
    """Add a function's body to the kernel being built, and give what it returns."""
    outer = builder().location
    if caller and len(list(outer.chain())) > _MAX_CALL_DEPTH:
        raise CompileError(f"calls are inlined, and these nest more than {_MAX_CALL_DEPTH} deep")
    # As in Python, a name that the function assigns anywhere never means a global.
    unset = {name: Unavailable(f"'{name}' is read before it has a value") for name in _assigned(source.tree.body)}
    returned = _Frame(source, unset | arguments, outer if caller else None).run(source.tree.body, tail=True)
    builder().location = outer
    return returned.value if returned else None


class _Frame(Evaluator):
    def run(self, statements: Sequence[ast.stmt], tail: bool = False) -> _Returned | None:
        """`tail` says that the function ends with these statements, so a run-time branch among them may return."""
        for position, statement in enumerate(statements):
            with self.at(statement):
                if isinstance(statement, ast.If) and _returns(statement):
                    rest = statements[position + 1 :]
                    return self._if(statement, [*statement.body, *rest], [*statement.orelse, *rest], tail)
                if returned := self._statement(statement):
                    return returned
        return None

    def _statement(self, statement: ast.stmt) -> _Returned | None:
        match statement:
            case ast.Expr(value):
                self.evaluate(value)
            case ast.Assign(targets, value):
                result = self.evaluate(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target, _, value) if value:
                self.assign(target, self.evaluate(value))
            case ast.AugAssign(ast.Name() as target, op, value):
                self.assign(target, self.binary(op, self.evaluate(target), self.evaluate(value)))
            case ast.Return(value):
                return _Returned(self.evaluate(value) if value else None)
            case ast.If(_, body, otherwise):
                return self._if(statement, body, otherwise, tail=False)
            case ast.For(orelse=[]):
                return self._for(statement)
            case ast.Pass():
                pass
            case _:
                raise CompileError(f"a kernel cannot hold this kind of statement ({type(statement).__name__})")
        return None

    def _for(self, loop: ast.For) -> _Returned | None:
        steps = self.evaluate(loop.iter)
        if isinstance(steps, Range):
            self._loop(loop, steps)
            return None
        for item in steps:
            self.assign(loop.target, item)
            if returned := self.run(loop.body):
                return returned
        return None

    def _loop(self, loop: ast.For, steps: Range) -> None:
        if _returns(loop):
            raise CompileError("a kernel cannot return from inside a run-time loop")
        assigned = _assigned([loop.target, *loop.body])
        before = self.variables
        defined = [name for name in _assigned(loop.body) if not isinstance(before[name], Unavailable)]
        names = [name for name in defined if name not in _assigned([loop.target])]
        initial = [_carried_tile(name, before[name]) for name in names]
        start, stop, step, to_index = _normalise(steps)
        index = ir.Variable(ir.TileType(ir.INDEX), _index_interval(start, stop, step))
        # A Python number has no type of its own: it takes the one that the body gives it, found by a trial.
        for _ in range(len(names) + 1):
            carried = tuple(ir.Variable(value_of(x).type) for x in initial)
            self.variables = before | dict(zip(names, map(Tile, carried), strict=True))
            with builder().inside(ir.Block()) as body, _unchanging_lists(before):
                self.assign(loop.target, to_index(Tile(index)))
                self.run(loop.body)
                pairs = zip(names, carried, strict=True)
                body.yields = tuple(value_of(_carried_tile(name, self.variables[name], x.type)) for name, x in pairs)
            changed = [at for at, x in enumerate(carried) if x.type != body.yields[at].type]
            if not changed or any(isinstance(before[names[at]], Tile) for at in changed):
                break
            for at in changed:
                initial[at] = _carried_tile(names[at], before[names[at]], body.yields[at].type)
        for at in changed:
            raise CompileError(f"'{names[at]}' is {carried[at].type} before the loop and {body.yields[at].type} in it")
        results = tuple(ir.Variable(x.type) for x in carried)
        values = tuple(map(value_of, initial))
        builder().append(ir.For(index, start, stop, step, values, carried, body, results, steps.unroll))
        lost = {name: Unavailable(f"'{name}' is set only inside a loop; give it a value before") for name in assigned}
        self.variables = before | lost | dict(zip(names, map(Tile, results), strict=True))

    def _if(self, statement: ast.If, then: list[ast.stmt], otherwise: list[ast.stmt], tail: bool) -> _Returned | None:
        condition = self.evaluate(statement.test)
        if not isinstance(condition, Tile):
            return self.run(then if condition else otherwise, tail)
        if _returns(statement):
            if not tail:
                raise CompileError("a kernel cannot return from a run-time branch inside a loop")

            def returning(statements: list[ast.stmt]) -> dict[str, Any]:
                returned = self.run(statements, tail)
                return {"the result": returned.value if returned else None}

            value = self.branch(condition, lambda: returning(then), lambda: returning(otherwise))["the result"]
            if isinstance(value, Unavailable):
                raise CompileError(value.reason)
            return _Returned(value)

        def assigning(statements: list[ast.stmt]) -> dict[str, Any]:
            self.run(statements)
            return self.variables

        self.variables = self.branch(condition, lambda: assigning(then), lambda: assigning(otherwise))
        return None

    def branch(self, condition: Tile, *sides: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if condition.shape:
            raise CompileError(f"a branch needs a scalar condition, not one of shape {condition.shape}; try tl.where")
        flag, before, blocks, outcomes = value_of(condition, dtypes.bool_), self.variables, (ir.Block(), ir.Block()), []
        for side, block in zip(sides, blocks, strict=True):
            self.variables = dict(before)
            with builder().inside(block), _unchanging_lists(before):
                outcomes.append(side())
        self.variables = before
        merged, results = {}, []
        for name in outcomes[0]:
            values: list[Any] = [outcome[name] for outcome in outcomes]
            if values[0] is values[1]:
                merged[name] = values[0]
            elif kind := _merged_type(values):
                for block, value in zip(blocks, values, strict=True):
                    with builder().inside(block):
                        block.yields += (value_of(_carried_tile(name, value, kind)),)
                results.append(ir.Variable(kind))
                merged[name] = Tile(results[-1])
            elif any(isinstance(value, Unavailable) for value in values):
                merged[name] = Unavailable(f"'{name}' has a value on only one side of a run-time branch")
            else:
                merged[name] = Unavailable(
                    f"the two sides of a run-time branch must give '{name}' tiles or numbers of one type, "
                    f"not {values[0]!r} and {values[1]!r}"
                )
        builder().append(ir.If(flag, *blocks, tuple(results)))
        return merged


@contextmanager
def _unchanging_lists(variables: dict[str, Any]) -> Iterator[None]:
    """A run-time body is walked once however often it runs, so `items.append(...)` there cannot mean what it says."""

    def contents(value: Any) -> list[Any]:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | set) else ()
        return [value, *(inner for item in items for inner in contents(item))]

    before = {name: contents(value) for name, value in variables.items()}
    yield
    for name, items in before.items():
        if list(map(id, items)) != list(map(id, contents(variables[name]))):
            raise CompileError(f"'{name}' exists only at compile time, so a run-time loop or branch cannot change it")


def _returns(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return) for node in ast.walk(statement))


def _assigned(nodes: Iterable[ast.AST]) -> list[str]:
    inner = [each for node in nodes for each in ast.walk(node)]
    private = {name for each in inner if isinstance(each, ast.comprehension) for name in ast.walk(each.target)}
    names = [each for each in inner if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]
    return list(dict.fromkeys(name.id for name in names if name not in private))


def _carried_tile(name: str, value: Any, wanted: ir.TileType | None = None) -> Tile:
    """`value` as a tile. A Python number takes the wanted type, if that is of its kind or a higher one."""
    if isinstance(value, Unavailable):
        raise CompileError(value.reason)
    if not isinstance(value, Tile | Number | np.generic):
        raise CompileError(f"'{name}' changes in a run-time loop, so it must be a tile or a number, not {value!r}")
    if wanted and isinstance(value, Number) and common_type([wanted.dtype.type(0), value]) == wanted.dtype:
        return broadcast_to(as_tile(value, wanted.dtype), wanted.shape)
    return as_tile(value)


def _merged_type(values: list[Any]) -> ir.TileType | None:
    if not all(isinstance(value, Tile | Number | np.generic) for value in values):
        return None
    kinds = {value_of(value).type for value in values if not isinstance(value, Number)}
    kind = ir.TileType(common_type(values), next(iter(kinds)).shape if kinds else ())
    return kind if kinds <= {kind} else None


def _normalise(steps: Range) -> tuple[ir.Value, ir.Value, int, Callable[[Tile], Tile]]:
    """The bounds and constant step of the IR's loop, and the function from its index to the kernel's."""
    start, stop, step = as_index(steps.start), as_index(steps.stop), steps.step
    if start.shape or stop.shape or as_index(step).shape:
        raise CompileError("the bounds of a loop must be scalars")
    if not isinstance(step, Tile):
        if step == 0:
            raise CompileError("a loop's step cannot be zero")
        return value_of(start), value_of(stop), int(step), lambda index: index
    stride = as_index(step)
    direction = (stride > 0).to(ir.INDEX) - (stride < 0).to(ir.INDEX)
    turns = cdiv(maximum((stop - start) * direction, 0), abs(stride))
    return value_of(0), value_of(turns), 1, lambda turn: start + turn * stride


def _index_interval(start: ir.Value, stop: ir.Value, step: int) -> ir.Interval:
    (start_low, start_high), (stop_low, stop_high) = interval(start), interval(stop)
    if step < 0:
        return min(stop_low + 1, start_high), start_high
    last = max(stop_high - 1, start_low)
    return start_low, last - (last - start_low) % step if start_low == start_high else last
