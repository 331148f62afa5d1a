"""Assertions, printing and hints.

A kernel prints by adding records to an array that the launch then reads, so its output goes through `sys.stdout` on
every device, in the order of the programs.
"""

import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import CompileError
from tilework.core.location import Location
from tilework.language.arrays import Array, Index, row_major
from tilework.language.builtins import reduce_with
from tilework.language.context import builder
from tilework.language.memory import atomic_add
from tilework.language.pointers import as_pointer, is_pointer
from tilework.language.tiles import Operand, Tile, as_index, as_tile, emit, positions, value_of
from tilework.language.types import bfloat16
from tilework.tile import ir

T = TypeVar("T")
_LOG_SHAPE = (1 + (1 << 16), 4)  # a count, then a record for each element: its site, program, position and bits
_FIRST_ASSERTION = -(2**63)  # the detail of a failed assertion counts from here, by site and then by program
_PROGRAMS = ir.MAX_PROGRAMS + 1


@dataclass(frozen=True)
class _Print:
    prefix: str
    type: ir.TileType | None
    hex: bool


class Messages:
    """The texts of one kernel, which its code refers to by number."""

    def __init__(self) -> None:
        self.prints: list[_Print] = []
        self.assertions: list[tuple[str, Location]] = []
        self.log: Array | None = None  # the function's last parameter

    def empty_log(self) -> np.ndarray:
        return np.zeros(8 * math.prod(_LOG_SHAPE), np.uint8)

    def lines(self, log: np.ndarray, grid: Sequence[int]) -> Iterator[str]:
        rows = log.view(np.int64).reshape(_LOG_SHAPE)
        count, records = rows[0, 0], rows[1:][: rows[0, 0]]
        for site, program, position, bits in records[np.argsort(records[:, 1], kind="stable")]:
            what = self.prints[site]
            if what.type is None:
                yield f"pid {_program(program, grid)} {what.prefix}"
                continue
            data, index = bits.tobytes()[: what.type.dtype.itemsize], np.unravel_index(position, what.type.shape or 1)
            value = f"0x{data[::-1].hex()}" if what.hex else np.frombuffer(data, what.type.dtype)[0]
            place = ", ".join(map(str, index[: len(what.type.shape)]))
            yield f"pid {_program(program, grid)} idx ({place}) {what.prefix}: {value!s}"
        if count > len(records):
            yield f"... and {count - len(records)} more lines, which did not fit"

    def failure(self, kernel: str, detail: int, grid: Sequence[int]) -> str:
        site, program = divmod(detail - _FIRST_ASSERTION, _PROGRAMS)
        if site >= len(self.assertions):
            return f"a check in {kernel} failed, reporting {detail}"
        message, location = self.assertions[site]
        problem = f"an assertion failed in program {_program(program, grid)}"
        return f"{problem}{': ' * bool(message)}{message}\n{location.excerpt()}"


current_messages: ContextVar[Messages | None] = ContextVar("messages", default=None)


def _program(number: int, grid: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(number, tuple(grid), order="F")))


def _program_number() -> Tile:
    function = builder().function
    x, y, z, width, height, _ = map(emit, (*function.program_ids, *function.grid))
    return (z * height + y) * width + x


def check(condition: Operand, detail: Index = 0) -> None:
    """Fail the launch if the scalar `condition` is false, reporting the integer `detail`. The program goes on."""
    if as_tile(condition).shape or as_index(detail).shape:
        raise CompileError("check takes scalars; reduce a tile of conditions with tl.min")
    builder().append(ir.Check(value_of(condition, dtypes.bool_), value_of(as_index(detail))))


def device_assert(cond: Operand, msg: str = "", mask: Operand | None = None) -> None:
    """Fail the launch if any element of `cond` is false where `mask` is true. The program goes on."""
    holds = as_tile(cond, dtypes.bool_) | ~as_tile(True if mask is None else mask, dtypes.bool_)
    detail: Index = builder().location.line  # all that a model's plan can report
    if messages := current_messages.get():
        detail = _program_number() + (_FIRST_ASSERTION + len(messages.assertions) * _PROGRAMS)
        messages.assertions.append((str(msg), builder().location))
    check(reduce_with("minimum", holds, None, False), detail)


def static_assert(cond: Any, msg: str = "") -> None:
    if not cond:
        raise CompileError(f"a static assertion failed{': ' * bool(msg)}{msg}")


def device_print(prefix: str, *args: Any, hex: bool = False) -> None:
    """Print a line for each element of each argument, once the launch has ended. A pointer prints as its offset."""
    messages = current_messages.get()
    if messages is None:
        raise CompileError("a kernel cannot print from inside a model; launch it on arrays to see its values")
    if not isinstance(prefix, str):
        raise CompileError(f"device_print takes a string first, not {prefix!r}")
    if messages.log is None:
        memory = builder().memory_parameter("<log>", len(builder().function.parameters))
        messages.log = row_major(memory, ir.INDEX, _LOG_SHAPE)
    for number, argument in enumerate(args or [0]):
        tile = as_pointer(argument).offset if is_pointer(argument) else as_tile(argument)
        tile = tile.to(dtypes.float32) if tile.dtype is bfloat16 else tile
        label = prefix.strip().removesuffix(":") + f" (operand {number})" * (len(args) > 1)
        position = as_tile(0, ir.INDEX)
        for axis, size in enumerate(tile.shape):
            position = position * size + positions(size, axis, len(tile.shape))
        bits = tile.to(np.dtype(f"u{tile.dtype.itemsize}"), bitcast=tile.dtype != dtypes.bool_)
        row = 1 + atomic_add(messages.log, tile.numel, sem="relaxed") + position
        record: list[Operand] = [len(messages.prints), _program_number(), position, bits]
        for column, field in enumerate(record):
            messages.log.store([row, column], field)
        messages.prints.append(_Print(label, value_of(tile).type if args else None, bool(hex)))


def static_print(*values: Any, sep: str = " ", end: str = "\n", file: Any = None, flush: bool = False) -> None:
    """Print while the kernel is compiled. A tile shows its type and shape."""
    print(*values, sep=sep, end=end, file=file, flush=flush)


def python_print(*values: Any) -> None:
    """`print` in a kernel: its tiles are printed as it runs, after the rest as a prefix."""
    varying = [isinstance(x, Tile) or is_pointer(x) for x in values]
    prefix = " ".join(str(x) for x, varies in zip(values, varying, strict=True) if not varies)
    device_print(prefix, *(x for x, varies in zip(values, varying, strict=True) if varies))


def multiple_of(input: T, values: Any) -> T:
    """A hint, which changes nothing: alignment and contiguity are found by analysis."""
    return input


max_contiguous = max_constancy = multiple_of


def assume(cond: Any) -> None:
    """A hint, which changes nothing."""


def debug_barrier() -> None:
    """Nothing is needed: a program's loads and stores always take effect in their order."""
