"""The messages of a kernel's `device_print` and `device_assert` calls, and how a launch decodes them."""

import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from tilework.core.location import Location
from tilework.core.target import MAX_PROGRAMS
from tilework.language.context import builder
from tilework.language.tiles import Tile, emit
from tilework.tile import ir

LOG_SHAPE = (1 + (1 << 16), 4)  # a count, then a record for each element: its call, program, position and bits
_FIRST_ASSERTION = -(2**63)  # the detail of a failed assertion counts from here, by call and then by program
_PROGRAMS = MAX_PROGRAMS + 1


@dataclass(frozen=True)
class PrintCall:
    """One argument of a `device_print`. `type` is None for a call that prints only its prefix."""

    prefix: str
    type: ir.TileType | None
    hex: bool


class Messages:
    """The texts of one kernel's prints and assertions. Its compiled code refers to them by number."""

    def __init__(self) -> None:
        self.prints: list[PrintCall] = []
        self.assertions: list[tuple[str, Location]] = []
        self.log: ir.Memory | None = None  # the function's last parameter

    def add_assertion(self, message: str, location: Location) -> int:
        """Record an assertion. Returns the detail that it reports if it fails in program 0."""
        self.assertions.append((message, location))
        return _FIRST_ASSERTION + (len(self.assertions) - 1) * _PROGRAMS

    def empty_log(self) -> np.ndarray:
        """Allocate the buffer that a launch's prints are recorded in."""
        return np.zeros(8 * math.prod(LOG_SHAPE), np.uint8)

    def lines(self, log: np.ndarray, grid: Sequence[int]) -> Iterator[str]:
        """Format the records that a launch left in `log`, in the order of the programs."""
        rows = log.view(np.int64).reshape(LOG_SHAPE)
        count, records = rows[0, 0], rows[1:][: rows[0, 0]]
        for call, program, position, bits in records[np.argsort(records[:, 1], kind="stable")]:
            what = self.prints[call]
            if what.type is None:
                yield f"pid {_coordinates(program, grid)} {what.prefix}"
                continue
            data, index = bits.tobytes()[: what.type.dtype.itemsize], np.unravel_index(position, what.type.shape or 1)
            value = f"0x{data[::-1].hex()}" if what.hex else np.frombuffer(data, what.type.dtype)[0]
            place = ", ".join(map(str, index[: len(what.type.shape)]))
            yield f"pid {_coordinates(program, grid)} idx ({place}) {what.prefix}: {value!s}"
        if count > len(records):
            yield f"... and {count - len(records)} more lines, which did not fit"

    def failure(self, kernel: str, detail: int, grid: Sequence[int]) -> str:
        """The error message for a launch whose check or assertion failed with this `detail`."""
        call, program = divmod(detail - _FIRST_ASSERTION, _PROGRAMS)
        if call >= len(self.assertions):
            return f"a check in {kernel} failed, reporting {detail}"
        message, location = self.assertions[call]
        problem = f"an assertion failed in program {_coordinates(program, grid)}"
        return f"{problem}{': ' * bool(message)}{message}\n{location.excerpt()}"


current_messages: ContextVar[Messages | None] = ContextVar("messages", default=None)


def _coordinates(number: int, grid: Sequence[int]) -> tuple[int, ...]:
    """Convert a `program_number` back to a place in the grid."""
    return tuple(map(int, np.unravel_index(number, tuple(grid), order="F")))


def program_number() -> Tile:
    """This program's place in the grid as one integer, in which axis 0 varies fastest."""
    function = builder().function
    x, y, z, width, height, _ = map(emit, (*function.program_ids, *function.grid))
    return (z * height + y) * width + x
