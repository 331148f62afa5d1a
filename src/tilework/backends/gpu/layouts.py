"""Thread layouts: which thread of a block holds which elements of a tile.

A thread holds `count` groups of `width` neighbours along the last axis, in an array of its own. All tiles of one shape
share a layout, so an element-wise operation never moves data between threads.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from tilework.core.instructions import Instruction
from tilework.core.target import GpuTarget
from tilework.tile import ir

WIDE = 4  # the elements in one wide load
_ACCUMULATORS_PER_THREAD = 16
Shape = tuple[int, ...]


class ThreadLayout(ABC):
    """How the elements of a tile are spread over the threads."""

    count: int
    width: int

    @abstractmethod
    def place(self, group: str) -> tuple[list[str], str | None]:
        """Return C expressions for the coordinates of a group's first element, and for whether the group exists.

        The second is None if every thread has every group.
        """


class Linear(ThreadLayout):
    """Consecutive threads hold consecutive groups in row-major order, so that their loads coalesce."""

    def __init__(self, shape: Shape, threads: int) -> None:
        self.width = WIDE if shape[-1] % WIDE == 0 and math.prod(shape) > threads else 1
        self._shape, self._threads, self._groups = shape, threads, math.prod(shape) // self.width
        self.count = -(-self._groups // threads)

    def place(self, group: str) -> tuple[list[str], str | None]:
        number, shape = f"(thread + {group} * {self._threads}u)", self._shape
        at = [f"{number} * {self.width} / {math.prod(shape[axis + 1 :])} % {size}" for axis, size in enumerate(shape)]
        return at, f"{number} < {self._groups}" if self._groups % self._threads else None


class Blocked(ThreadLayout):
    """Each thread holds a rectangle of a dot's result, so that it uses each operand that it reads several times."""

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
class Fragments(ThreadLayout):
    """Each warp holds `rows` by `columns` fragments of a dot's result, for a matrix instruction.

    A fragment is the result of one call of the instruction, and is spread over the warp's threads as the hardware
    wants.
    """

    instruction: Instruction
    warps_across: int
    rows: int
    columns: int
    per_fragment: int

    def __post_init__(self) -> None:
        self.count, self.width = self.rows * self.columns * self.per_fragment, 1

    def corner(self, fragment: str) -> tuple[str, str]:
        """Return C expressions for the first row and column of one of this warp's fragments."""
        warp, (m, n, _) = "thread / TW_WARP", self.instruction.shape
        row = f"({warp} / {self.warps_across} * {self.rows} + {fragment} / {self.columns}) * {m}"
        return row, f"({warp} % {self.warps_across} * {self.columns} + {fragment} % {self.columns}) * {n}"

    def place(self, group: str) -> tuple[list[str], str | None]:
        row, column = self.corner(f"({group} / {self.per_fragment})")
        own = f"((i32)(thread % TW_WARP), ({group} % {self.per_fragment}))"
        return [f"{row} + (TW_MMA_ROW{own})", f"{column} + (TW_MMA_COLUMN{own})"], None


class Layouts:
    """Chooses a function's number of threads, and the layout of each shape."""

    def __init__(self, function: ir.Function, target: GpuTarget) -> None:
        ops = list(function.body.walk())
        dots = [op for op in ops if isinstance(op, ir.Dot) and math.prod(op.shape) > 1]
        sizes = [math.prod(op.shape) // WIDE for op in ops if isinstance(op, ir.Value | ir.Store)]
        wanted = max([math.prod(dot.shape) // _ACCUMULATORS_PER_THREAD for dot in dots] or sizes, default=1)
        self.threads = max(target.warp, min(1 << (max(wanted, 1) - 1).bit_length(), target.threads))
        self._chosen: dict[Shape, ThreadLayout] = {dot.shape: Blocked(dot.shape, self.threads) for dot in dots}
        self._target = target
        for dot in dots:
            if fragments := self.fragments(dot):
                self._chosen[dot.shape] = fragments

    def of(self, shape: Shape) -> ThreadLayout:
        return self._chosen.get(shape) or Linear(shape, self.threads)

    def fragments(self, dot: ir.Dot) -> Fragments | None:
        """Return the layout of a dot's result for the target's matrix instruction, or None if that does not fit."""
        instruction = self._target.dot_instruction(dot.a_type, dot.b_type, kind="matrix")
        if instruction is None or instruction.accumulator != dot.dtype.name:
            return None
        m, n, k = instruction.shape
        if dot.shape[0] % m or dot.shape[1] % n or dot.depth % k:
            return None
        warp = self._target.warp
        warps, rows, columns = self.threads // warp, dot.shape[0] // m, dot.shape[1] // n
        options = [
            Fragments(instruction, across, rows * across // warps, columns // across, m * n // warp)
            for across in range(1, warps + 1)
            if warps % across == 0 and columns % across == 0 and rows % (warps // across) == 0
        ]
        return min(options, key=lambda option: option.rows + option.columns, default=None)
