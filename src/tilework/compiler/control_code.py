"""Lowers a function's regions to a plan's instructions. Each of its graphs becomes a call of a block."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilework.core import symbolic
from tilework.graph import regions
from tilework.graph.graph import Graph
from tilework.graph.regions import Function, Region, Step, Variable
from tilework.runtime.plan import (
    Call,
    Comparison,
    Declared,
    GraphBreak,
    HostCall,
    Instruction,
    Op,
    Operand,
    Plan,
    Unboxing,
)
from tilework.system.stored_types import array_to_json


@dataclass(eq=False)
class _Label:
    """The target of jumps."""

    position: int = -1


def lower_function(
    function: Function,
    inputs: list[Declared],
    outputs: list[Declared],
    cases: dict[str, list[Any]],
    block_name: Callable[[Graph], str],
) -> Plan:
    """Make the plan of a function. `block_name` gives the name of the block that a graph is compiled to."""
    names = [str(size) for x in function.inputs for size in x.shape if not isinstance(size, int)]
    code = _Lowering(block_name)
    dimensions, arguments = list(dict.fromkeys(names)), list(map(code.operand, function.inputs))
    for name in dimensions:
        code.register(name)
    results, end, never = function.body.results or (), _Label(), _Label()
    code.region(function.body, {*function.inputs, *results}, never)
    code.emit(Op.JUMP, end)
    code.place(never)
    code.emit(Op.MISS, -1)
    code.place(end)
    operands = list(map(code.operand, results))
    return Plan(
        inputs,
        outputs,
        dimensions,
        arguments,
        operands,
        len(code.registers),
        len(code.slots),
        [Instruction(op, *(x.position if isinstance(x, _Label) else x for x in rest)) for op, *rest in code.code],
        code.calls,
        list(code.blocks),
        list(code.nodes),
        code.host_calls,
        code.unboxings,
        code.comparisons,
        code.graph_breaks,
        cases,
        dict(function.states),
    )


class _Lowering:
    """The instructions so far, with their tables. Each variable gets a slot of its own, and each symbol a register."""

    def __init__(self, block_name: Callable[[Graph], str]) -> None:
        self.code: list[tuple[Any, ...]] = []
        self.registers: dict[object, int] = {}
        self.slots: dict[Variable, int] = {}
        self.blocks: dict[str, int] = {}
        self.nodes: dict[str, int] = {}
        self.calls: list[Call] = []
        self.host_calls: list[HostCall] = []
        self.unboxings: list[Unboxing] = []
        self.comparisons: list[Comparison] = []
        self.graph_breaks: list[GraphBreak] = []
        self._block_name = block_name
        self._within: list[regions.If | regions.Loop] = []

    def emit(self, op: Op, *operands: int | _Label) -> None:
        self.code.append((int(op), *operands))

    def place(self, label: _Label) -> None:
        label.position = len(self.code)

    def register(self, symbol: object = None) -> int:
        """A symbol's register, or with none a new one."""
        return self.registers.setdefault(object() if symbol is None else symbol, len(self.registers))

    def slot(self, x: Variable) -> int:
        return self.slots.setdefault(x, len(self.slots))

    def operand(self, x: Variable) -> Operand:
        return Operand(self.slot(x), None if x.dtype is None else x.dtype.name)

    def region(
        self, region: Region, outer: set[Variable], failed: _Label, to: Sequence[Variable] | None = None
    ) -> None:
        """Emit a region, which moves its results `to` those variables. A check that fails jumps to `failed`.

        By liveness analysis, it frees each tensor after its last use, but for those that an `outer` region will.
        """
        results = region.results or ()
        mentions = [list(dict.fromkeys(_mentioned(step))) for step in region.steps] + [list(results)]
        counts = Counter(x for each in mentions for x in set(each))
        direct = {*results, *(x for step in region.steps for x in step.variables)}
        last_use = {x: at for at, each in enumerate(mentions) for x in each}
        own = {x for x in counts if x not in outer and (x in direct or counts[x] > 1)}
        visible = outer | own
        # Register coalescing: a result is computed in its target's slot, where a caller's buffer may wait for it.
        for target, x in zip(to or (), results, strict=False) if self._context()[1] is None else ():
            if x in own and x not in self.slots and x.dtype is not None and target.dtype is not None:
                self.slots[x] = self.slot(target)
        for at, step in enumerate(region.steps):
            self._step(step, visible, failed)
            self._free(x for x in mentions[at] if x in own and last_use[x] == at)
        if to is not None and region.results is not None:
            self._move(to, results)
            self._free(x for x in results if x in own and self.slot(x) not in map(self.slot, to))

    def _step(self, step: Step, visible: set[Variable], failed: _Label) -> None:
        match step:
            case regions.Compute(graph, inputs, outputs, symbols):
                block = self.blocks.setdefault(self._block_name(graph), len(self.blocks))
                results = dict(zip(graph.outputs, map(self.slot, outputs), strict=True))
                slots = list(map(self.slot, inputs)), [at for name, at in results.items() if name not in graph.states]
                call = Call(block, {name: self.register(name) for name in symbols}, *slots, *self._context())
                self.emit(Op.CALL, failed, _added(self.calls, call))
                operands = {x.name: at for x, at in zip(graph.inputs, call.inputs, strict=False)}
                for name, state in graph.states.items():
                    self.emit(Op.SHARE, results[name], operands[state])
            case regions.HostCall():
                self._call_host(step)
            case regions.AxisSize(symbol, x, axis):
                self.emit(Op.READ_AXIS, self.register(symbol), self.slot(x), axis)
            case regions.ElementSize(symbol, x, index, is_negative):
                register, largest = self._element(x, index, symbol), symbolic.MAX_DIMENSION - 1
                self.emit(Op.JUMP_IF_OUTSIDE, failed, register, *((-largest, -2) if is_negative else (0, largest)))
                if is_negative:
                    self.emit(Op.NEGATE, register)
                    self.emit(Op.ADD, register, -2)
            case regions.ExpectElement(x, index, value):
                self.emit(Op.JUMP_IF_OUTSIDE, failed, self._element(x, index), value, value)
            case regions.ExpectSize(symbol, value):
                self.emit(Op.JUMP_IF_OUTSIDE, failed, self.register(symbol), value, value)
            case regions.ExpectConstant(x, array):
                self.emit(Op.COMPARE, failed, _added(self.comparisons, Comparison(self.slot(x), array_to_json(array))))
            case regions.Unbox(x, result):
                unboxing = Unboxing(
                    self.slot(x), self.operand(result) if result else None, len(result.shape) if result else 0
                )
                self.emit(Op.UNBOX, failed, _added(self.unboxings, unboxing))
            case regions.Speculation():
                self._speculate(step, visible)
            case regions.If() | regions.Loop():
                self._within.append(step)
                if isinstance(step, regions.If):
                    self._branch(step, visible, failed)
                else:
                    self._loop(step, visible, failed)
                self._within.pop()

    def _speculate(self, step: regions.Speculation, visible: set[Variable]) -> None:
        end = _Label()
        for case in step.cases:
            self.region(case, visible, following := _Label(), step.outputs)
            self.emit(Op.JUMP, end)
            self.place(following)
        values = dict(zip(step.names, map(self.operand, step.observed), strict=True))
        graph_break = GraphBreak(step.graph_break, {name: self.register(name) for name in step.symbols}, values)
        self.emit(Op.MISS, _added(self.graph_breaks, graph_break))
        self.place(end)

    def _branch(self, step: regions.If, visible: set[Variable], failed: _Label) -> None:
        otherwise, end = _Label(), _Label()
        self.emit(Op.JUMP_IF_OUTSIDE, otherwise, self._scalar(step.condition, self.register(), step.label), 1, 1)
        self.region(step.then, visible, failed, step.outputs)
        self.emit(Op.JUMP, end)
        self.place(otherwise)
        self.region(step.otherwise, visible, failed, step.outputs)
        self.place(end)

    def _loop(self, loop: regions.Loop, visible: set[Variable], failed: _Label) -> None:
        counter, going, head, end = self.register(), self.register(), _Label(), _Label()
        finals, stacks = loop.outputs[: len(loop.states)], loop.outputs[len(loop.states) :]
        count = self._scalar(loop.count, self.register(), loop.label) if loop.count else None
        if loop.condition:
            self._scalar(loop.condition, going, loop.label)
        self.emit(Op.SET, counter, 0)
        self._move((*loop.states, *stacks), (*loop.initial, *loop.empty_stacks))
        self.place(head)
        if count is not None:
            self.emit(Op.JUMP_IF_AT_LEAST, end, counter, count)
        if loop.condition:
            self.emit(Op.JUMP_IF_OUTSIDE, end, going, 1, 1)
        results = list(loop.body.results or ())
        if loop.counter in results or any(loop.counter in step.variables for step in loop.body.walk()):
            self.emit(Op.MAKE_SCALAR, self.slot(loop.counter), counter)
        self.region(loop.body, visible | set(results), failed)
        if loop.body.results is not None:
            rest = results[bool(loop.condition) :]
            if loop.condition:
                self._scalar(results[0], going, loop.label)
            for stack, row in zip(stacks, rest[len(loop.states) :], strict=True):
                self.emit(Op.APPEND, self.slot(stack), self.slot(row), self._node(loop.label))
            self._move(loop.states, rest[: len(loop.states)])
            self._free(x for x in results if x not in visible)
        self.emit(Op.ADD, counter, 1)
        self.emit(Op.JUMP, head)
        self.place(end)
        for stack in stacks:
            self.emit(Op.SEAL, self.slot(stack))
        self._move(finals, loop.states)

    def _call_host(self, step: regions.HostCall) -> None:
        attributes = {name: array_to_json(x) if isinstance(x, np.ndarray) else x for name, x in step.attributes.items()}
        inputs = [self.operand(x) if x else None for x in step.inputs]
        outputs = [None if x is None else self.slot(x) for x in step.outputs]
        node = self._node(step.label or (self._within[-1].label if self._within else "the model"))
        call = HostCall(step.operator, attributes, inputs, outputs, step.name, node, *self._context())
        self.emit(Op.HOST, _added(self.host_calls, call))

    def _move(self, targets: Sequence[Variable], sources: Sequence[Variable]) -> None:
        """Assign to all targets at once, which takes copies if one of them is also a source."""
        pairs = [
            (target, source)
            for target, source in zip(targets, sources, strict=True)
            if self.slot(target) != self.slot(source)
        ]
        changed = {target for target, _ in pairs}
        copies = {source: Variable(source.name, source.dtype) for _, source in pairs if source in changed}
        for target, source in [*((b, a) for a, b in copies.items()), *((a, copies.get(b, b)) for a, b in pairs)]:
            if target.dtype is None:
                self._call_host(regions.HostCall("Identity", {}, (source,), (target,)))
            else:
                self.emit(Op.SHARE, self.slot(target), self.slot(source))
        self._free(copies.values())

    def _free(self, variables: Iterable[Variable]) -> None:
        for x in dict.fromkeys(variables):
            if x.dtype is not None:
                self.emit(Op.FREE, self.slot(x))

    def _element(self, x: Variable, index: int, symbol: str | None = None) -> int:
        assert x.dtype is not None
        self.emit(Op.READ_ELEMENT, register := self.register(symbol), self.slot(x), index, x.dtype.itemsize)
        return register

    def _scalar(self, x: Variable, register: int, label: str) -> int:
        assert x.dtype is not None
        self.emit(Op.READ_SCALAR, register, self.slot(x), self._node(label), x.dtype.itemsize)
        return register

    def _node(self, label: str) -> int:
        return self.nodes.setdefault(label, len(self.nodes))

    def _context(self) -> tuple[list[str], int | None]:
        """The names of the If and Loop nodes around this place, and the innermost loop's node."""
        loops = [self._node(each.label) for each in self._within if isinstance(each, regions.Loop)]
        return [each.name for each in self._within], loops[-1] if loops else None


def _mentioned(step: Step) -> Iterable[Variable]:
    """The variables that a step or the regions in it read or set."""
    yield from step.variables
    for region in step.regions:
        yield from region.results or ()
        for inner in region.steps:
            yield from _mentioned(inner)


def _added(table: list[Any], item: object) -> int:
    table.append(item)
    return len(table) - 1
