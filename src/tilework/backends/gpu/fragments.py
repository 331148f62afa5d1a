"""How a warp holds the operands and the result of a matrix instruction.

A fragment is one call's share of a matrix: 16 x 16 of the result, or 16 lines of an operand by 32 bytes of the summed
axis. A line is a row of the left operand or a column of the right.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tilework.backends.gpu.layouts import Digit, Product, Spread
from tilework.core import dtypes
from tilework.core.instructions import Instruction
from tilework.core.target import GpuTarget
from tilework.tile import ir

SIDE = 16
DEPTH_BYTES = 32


class MatrixUnit(NamedTuple):
    """The layouts of one family of matrix instructions."""

    rows: Spread  # of a fragment of the result, over the lanes of a warp
    columns: Spread
    words: int  # of an operand's fragment, in each lane
    # Whether it has `ldmatrix`, which can transpose, and `cp.async`, and a result that is laid out as a left operand.
    is_nvidia: bool = False


_ONE_COLUMN = Spread.of([Digit(1, 16, 1)], [])
_UNITS = {
    "mma": MatrixUnit(
        Spread.of([Digit(4, 8, 1)], [Digit(1, 2, 8)]),
        Spread.of([Digit(1, 4, 2)], [Digit(1, 2, 1), Digit(2, 2, 8)]),
        words=4,
        is_nvidia=True,
    ),
    "v_mfma": MatrixUnit(Spread.of([Digit(16, 4, 4)], [Digit(1, 4, 1)]), _ONE_COLUMN, words=2),
    "v_wmma": MatrixUnit(Spread.of([Digit(16, 2, 1)], [Digit(1, 8, 2)]), _ONE_COLUMN, words=8),
}


def matrix_unit(target: GpuTarget) -> MatrixUnit | None:
    names = [each.name for each in target.instructions if each.kind == "matrix"]
    return next((unit for prefix, unit in _UNITS.items() if names and names[0].startswith(prefix)), None)


@dataclass(frozen=True)
class Fragments:
    """A dot's division among `down` by `across` warps, each of which holds `rows` by `columns` fragments of it."""

    instruction: Instruction
    unit: MatrixUnit
    warp: int
    down: int
    across: int
    rows: int
    columns: int

    @property
    def layout(self) -> Product:
        def tiled(own: Spread, warps: Digit, count: int) -> Spread:
            return Spread.of([*own.by_thread, warps], [*own.by_position, Digit(own.length, count, SIDE)])

        rows = tiled(self.unit.rows, self._warps(0), self.rows)
        columns = tiled(self.unit.columns, self._warps(1), self.columns)
        return Product((rows.extent, columns.extent), rows, columns, 2 if self.unit.is_nvidia else 1)

    def first_line(self, side: int, fragment: str) -> str:
        """A C expression for the first row (for side 0) or column of one of this warp's fragments."""
        step, size, stride = self._warps(side)
        return f"thread / {step} % {size} * {stride} + {fragment} * {SIDE}"

    def _warps(self, side: int) -> Digit:
        if side:
            return Digit(self.warp, self.across, self.columns * SIDE)
        return Digit(self.warp * self.across, self.down, self.rows * SIDE)


def multiplies_bytes(dot: ir.Dot) -> bool:
    """Whether a dot is of int8 tiles that are not packed in words, which `tl.dot` widens."""
    widened = [isinstance(x, ir.Cast) and x.x.dtype == dtypes.int8 for x in (dot.a, dot.b)]
    return all(widened) and dot.a_type == dot.b_type == "int32"


def divide(dot: ir.Dot, target: GpuTarget, warps: int, whole_rows: bool = False) -> Fragments | None:
    """Divide a dot among warps for the target's matrix instruction, or return None if it has none that fits.

    A warp's part is as square as can be, so that it reads least, unless `whole_rows` are asked for.
    """
    types = ("int8", "int8") if multiplies_bytes(dot) else (dot.a_type, dot.b_type)
    instruction, unit = target.dot_instruction(*types, kind="matrix"), matrix_unit(target)
    if instruction is None or unit is None or instruction.accumulator != dot.dtype.name:
        return None
    if dot.shape[0] % SIDE or dot.shape[1] % SIDE or dot.depth % instruction.shape[2]:
        return None
    rows, columns = dot.shape[0] // SIDE, dot.shape[1] // SIDE
    options = [
        Fragments(instruction, unit, target.warp, warps // across, across, rows * across // warps, columns // across)
        for across in range(1, warps + 1)
        if warps % across == 0 and columns % across == 0 and rows % (warps // across) == 0
    ]
    return min(options, key=lambda each: each.across if whole_rows else each.rows + each.columns, default=None)
