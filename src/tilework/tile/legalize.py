"""Legalization: rewrites each dot of float16 into the form that a target can do.

A back end calls this before it lowers a function. Where the target has no instruction for float16, the operands are
widened by ordinary casts, which the back end then schedules as it does any others.
"""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilework.tile import ir
from tilework.tile.simplify import narrow_dot, remove_dead_code

_Casts = ChainMap[tuple[object, ...], ir.Value]


def legalize_dots(function: ir.Function, is_legal: Callable[[ir.Dot], bool] = lambda dot: False) -> ir.Function:
    """A function in which a dot has float16 operands exactly where `is_legal` accepts them. The original is kept."""
    dots = [op for op in function.body.walk() if isinstance(op, ir.Dot)]
    narrow = {dot for dot in dots if (form := narrow_dot(dot)).widens and is_legal(form)}
    if all(dot.widens == (dot in narrow) for dot in dots):
        return function
    legal = replace(function, body=_Rewriter(narrow).block(function.body, ChainMap()))
    remove_dead_code(legal)
    return legal


class _Rewriter:
    """Copies a function's body with its dots changed. Operations are immutable, so their users are copied too."""

    def __init__(self, narrow: set[ir.Dot]) -> None:
        self._narrow = narrow
        self._copies: dict[ir.Op, ir.Op] = {}

    def block(self, block: ir.Block, outer: _Casts) -> ir.Block:
        result, casts = ir.Block(), outer.new_child()

        def add(op: ir.Op) -> Any:
            """Append an operation, or return an equal cast that is already in scope."""
            if isinstance(op, ir.Cast) and (same := casts.setdefault(tuple(op.fields), op)) is not op:
                return same
            result.ops.append(op)
            return op

        for op in block.ops:
            copy = self._substituted(op, casts)
            if isinstance(copy, ir.Dot) and op in self._narrow:
                copy = narrow_dot(copy)
            elif isinstance(copy, ir.Dot) and copy.widens:
                a, b = (add(ir.Cast(x, copy.dtype, location=op.location)) for x in (copy.a, copy.b))
                copy = replace(copy, a=a, b=b, a_type=copy.dtype.name, b_type=copy.dtype.name)
            self._copies[op] = add(copy)
        result.yields = self._field(block.yields, casts)
        return result

    def _substituted(self, record: Any, casts: _Casts) -> Any:
        """An operation, access or bound with its values replaced by their copies, or itself if none has changed."""
        old = {name: getattr(record, name) for name in record.__match_args__}
        new = {name: self._field(field, casts) for name, field in old.items()}
        return record if new == old else replace(record, **new)

    def _field(self, field: Any, casts: _Casts) -> Any:
        match field:
            case ir.Value():
                return self._copies.get(field, field)
            case ir.Block():
                return self.block(field, casts)
            case ir.Access() | ir.Bound():
                return self._substituted(field, casts)
            case tuple():
                return tuple(self._field(each, casts) for each in field)
        return field
