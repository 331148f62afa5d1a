"""Which thread holds which elements of a tile.

A thread holds `count` groups of `width` neighbours along the last axis, in an array of its own. All tiles of one shape
share a layout, so an element-wise operation never moves data between threads.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from tilework.core import dtypes
from tilework.core.target import GpuTarget
from tilework.tile import ir

WIDE = 4  # the elements in one wide load
MATRIX_SIDE, MATRIX_WORDS = 16, 8  # what the preludes' matrix functions take
_ACCUMULATORS_PER_THREAD = 16
Shape = tuple[int, ...]


class Layout(ABC):
    count: int
    width: int

    @abstractmethod
    def place(self, group: str) -> tuple[list[str], str | None]:
        """C for the coordinates of a group's first element, and for whether it exists if some do not."""


class Linear(Layout):
    """Threads take turns along the row-major order, so their loads coalesce."""

    def __init__(self, shape: Shape, threads: int) -> None:
        self.width = WIDE if shape[-1] % WIDE == 0 and math.prod(shape) > threads else 1
        self._shape, self._threads, self._groups = shape, threads, math.prod(shape) // self.width
        self.count = -(-self._groups // threads)

    def place(self, group: str) -> tuple[list[str], str | None]:
        number, shape = f"(thread + {group} * {self._threads}u)", self._shape
        at = [f"{number} * {self.width} / {math.prod(shape[axis + 1 :])} % {size}" for axis, size in enumerate(shape)]
        return at, f"{number} < {self._groups}" if self._groups % self._threads else None


class Blocked(Layout):
    """Each thread has a rectangle of a product, so that it uses every operand that it reads several times."""

    def __init__(self, shape: Shape, threads: int) -> None:
        rows, columns = self._shape = shape
        self.width = WIDE if columns % WIDE == 0 else 1

        def share(across: int) -> tuple[int, int]:
            return -(-rows * across // threads), -(-columns // (across * self.width))

        choices = [1 << power for power in reversed(range(threads.bit_length()))]
        self._across = min(choices, key=lambda n: (math.prod(share(n)), share(n)[0] + share(n)[1] * self.width))
        self._rows, self._runs = share(self._across)
        self.count = self._rows * self._runs
        self._ragged = self.count * self.width * threads != rows * columns

    def place(self, group: str) -> tuple[list[str], str | None]:
        row = f"thread / {self._across} * {self._rows} + {group} / {self._runs}"
        column = f"({group} % {self._runs} * {self._across} + thread % {self._across}) * {self.width}"
        return [row, column], f"{row} < {self._shape[0]} && {column} < {self._shape[1]}" if self._ragged else None


@dataclass
class Fragments(Layout):
    """Each warp has `rows` by `columns` squares, spread over its lanes as the matrix instruction wants them."""

    warps_across: int
    rows: int
    columns: int
    per_square: int

    def __post_init__(self) -> None:
        self.count, self.width = self.rows * self.columns * self.per_square, 1

    def corner(self, square: str) -> tuple[str, str]:
        warp = "thread / TW_WARP"
        row = f"({warp} / {self.warps_across} * {self.rows} + {square} / {self.columns}) * {MATRIX_SIDE}"
        return row, f"({warp} % {self.warps_across} * {self.columns} + {square} % {self.columns}) * {MATRIX_SIDE}"

    def place(self, group: str) -> tuple[list[str], str | None]:
        row, column = self.corner(f"({group} / {self.per_square})")
        own = f"((i32)(thread % TW_WARP), ({group} % {self.per_square}))"
        return [f"{row} + (TW_MMA_ROW{own})", f"{column} + (TW_MMA_COLUMN{own})"], None


def matrix_operands(dot: ir.Dot) -> tuple[ir.Value, ir.Value] | None:
    """The operands as the matrix instruction takes them, if it can: halves before widening, or signed bytes."""
    a, b, words = dot.a, dot.b, dot.a.shape[1]
    if isinstance(a, ir.Cast) and isinstance(b, ir.Cast) and a.x.dtype == b.x.dtype == dtypes.float16:
        if dot.dtype != dtypes.float32 or words % 2:
            return None
        a, b, words = a.x, b.x, words // 2
    elif not (dot.packed == 4 and a.dtype == b.dtype == dtypes.int32):
        return None
    return None if words % MATRIX_WORDS or any(size % MATRIX_SIDE for size in dot.shape) else (a, b)


class Layouts:
    """Chooses a function's number of threads, and the layout of each shape."""

    def __init__(self, function: ir.Function, target: GpuTarget) -> None:
        ops = list(function.body.walk())
        dots = [op for op in ops if isinstance(op, ir.Dot) and math.prod(op.shape) > 1]
        sizes = [math.prod(op.shape) // WIDE for op in ops if isinstance(op, ir.Value | ir.Store)]
        wanted = max([math.prod(dot.shape) // _ACCUMULATORS_PER_THREAD for dot in dots] or sizes, default=1)
        self.threads = max(target.warp, min(1 << (max(wanted, 1) - 1).bit_length(), target.lanes))
        self._chosen: dict[Shape, Layout] = {dot.shape: Blocked(dot.shape, self.threads) for dot in dots}
        for dot in dots:
            if target.matrix and matrix_operands(dot) and (fragments := self._fragments(dot.shape, target.warp)):
                self._chosen[dot.shape] = fragments

    def of(self, shape: Shape) -> Layout:
        return self._chosen.get(shape) or Linear(shape, self.threads)

    def _fragments(self, shape: Shape, warp: int) -> Fragments | None:
        warps, (rows, columns) = self.threads // warp, (size // MATRIX_SIDE for size in shape)
        options = [
            Fragments(across, rows * across // warps, columns // across, MATRIX_SIDE**2 // warp)
            for across in range(1, warps + 1)
            if warps % across == 0 and columns % across == 0 and rows % (warps // across) == 0
        ]
        return min(options, key=lambda option: option.rows + option.columns, default=None)
