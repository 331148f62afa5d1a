"""Assertions: checked as the kernel runs, or while it is compiled."""

from typing import Any

from tilework.core import dtypes
from tilework.core.errors import CompileError
from tilework.language.context import builder
from tilework.language.messages import current_messages, program_number
from tilework.language.tiles import Operand, Tile, as_index, as_tile, reduce_with, value_of
from tilework.tile import ir


def check(condition: Operand, detail: int | Tile = 0) -> None:
    """Fail the launch if the scalar `condition` is false, reporting the integer `detail`. The program goes on."""
    if as_tile(condition).shape or as_index(detail).shape:
        raise CompileError("check takes scalars; reduce a tile of conditions with tl.min")
    builder().append(ir.Check(value_of(condition, dtypes.bool_), value_of(as_index(detail))))


def device_assert(cond: Operand, msg: str = "", mask: Operand | None = None) -> None:
    """Fail the launch if any element of `cond` is false where `mask` is true. The program goes on."""
    holds = as_tile(cond, dtypes.bool_) | ~as_tile(True if mask is None else mask, dtypes.bool_)
    detail: int | Tile = builder().location.line  # all that a model's plan can report
    if messages := current_messages.get():
        detail = program_number() + messages.add_assertion(str(msg), builder().location)
    check(reduce_with("minimum", holds, None, False), detail)


def static_assert(cond: Any, msg: str = "") -> None:
    """Fail the compile if the constant `cond` is false."""
    if not cond:
        raise CompileError(f"a static assertion failed{': ' * bool(msg)}{msg}")
