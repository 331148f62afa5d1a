"""Allocates shared memory, and places the barriers that order a program's accesses to any memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tilework.backends.gpu.layouts import Shape, is_power_of_two
from tilework.backends.gpu.scalars import stored_ctype
from tilework.backends.gpu.writer import Writer
from tilework.core.dtypes import DType

ALIGNMENT = 16
KEPT = "kept"
EXCHANGE = "exchange"  # also stands for the exchange area among the groups of memories
_CHUNKS_IN_BANKS = 8  # the 32 banks of 4 bytes hold this many chunks of 16 bytes side by side
Group = int | str


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class SharedTile:
    """A tile in shared memory, with strides in elements. It starts `start` bytes into one of the two areas.

    A swizzled tile has two axes. The 16-byte chunks of each of its lines are permuted, by an exclusive or with bits of
    the line's number, so that the same chunk of eight neighbouring lines lies in eight different groups of banks.
    """

    dtype: DType
    strides: tuple[int, ...]
    size: int  # in bytes
    inner: int | None = None  # the contiguous axis, if its lines start on 16 bytes
    is_swizzled: bool = False
    area: str = EXCHANGE
    start: str = "0"

    @staticmethod
    def plain(dtype: DType, shape: Shape, pitch: int) -> "SharedTile":
        """A row-major tile whose rows are `pitch` elements apart."""
        padded = [*shape[:-1], pitch]
        strides = tuple(math.prod(padded[axis + 1 :]) for axis in range(len(padded)))
        return SharedTile(dtype, strides, aligned(math.prod(padded) * dtype.itemsize))

    @staticmethod
    def in_lines(dtype: DType, shape: Shape, inner: int, may_swizzle: bool) -> "SharedTile":
        """A matrix whose lines start in different banks: by a swizzle, or else by an odd number of chunks in each."""
        chunks = aligned(shape[inner] * dtype.itemsize) // ALIGNMENT
        swizzles = may_swizzle and (is_power_of_two(chunks) or chunks % _CHUNKS_IN_BANKS == 0)
        line_bytes = (chunks if swizzles else chunks | 1) * ALIGNMENT
        strides = (line_bytes // dtype.itemsize, 1) if inner else (1, line_bytes // dtype.itemsize)
        return SharedTile(dtype, strides, line_bytes * shape[1 - inner], inner, swizzles)

    def placed(self, area: str, start: int | str) -> "SharedTile":
        return replace(self, area=area, start=str(start))

    def offset(self, coordinates: Sequence[str]) -> str:
        """A C expression for an element's distance from the start of the area, in bytes."""
        size = self.dtype.itemsize
        terms = [f"(u32)({at}) * {stride * size}" for at, stride in zip(coordinates, self.strides, strict=True)]
        if self.is_swizzled and self.inner is not None:
            period = min(self.strides[1 - self.inner] * size // ALIGNMENT, _CHUNKS_IN_BANKS)
            phase = f"(u32)({coordinates[1 - self.inner]}) / {_CHUNKS_IN_BANKS // period} % {period}"
            terms[self.inner] = f"({terms[self.inner]} ^ {phase} * {ALIGNMENT})"
        return " + ".join([*terms, self.start])

    def at(self, coordinates: Sequence[str]) -> str:
        """An element, as an lvalue."""
        return f"(*(TW_LOCAL {stored_ctype(self.dtype)} *)({self.area} + ({self.offset(coordinates)})))"


class Shared:
    """A kernel's shared memory, and the accesses that no barrier has ordered yet.

    There are two areas: `kept` lasts for the whole program, and `exchange` for one operation or one pipelined loop.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.sizes = {KEPT: 0, EXCHANGE: 0}
        self.reserved_bytes = self._top = 0  # the present operation has the part of the exchange area between these
        # The groups that have been touched since the last barrier.
        self.read: set[Group] = set()
        self.written: set[Group] = set()

    def keep(self, size: int) -> int:
        """Reserve `size` bytes for the whole program, and return their offset in the kept area."""
        offset = self.sizes[KEPT]
        self.sizes[KEPT] += aligned(size)
        return offset

    def borrow(self, tile: SharedTile) -> SharedTile:
        """Place a tile in the exchange area until `release`. It counts as written from now on, so write it at once."""
        if self._top == self.reserved_bytes:
            self.order(writes=[EXCHANGE])
        self.written.add(EXCHANGE)
        return tile.placed(EXCHANGE, self._grow(tile.size))

    def borrow_array(self, dtype: DType, count: int) -> str:
        """Borrow `count` elements, and return a typed pointer to them."""
        first = self.borrow(SharedTile.plain(dtype, (count,), count)).at(["0"])
        return self._writer.variable(f"TW_LOCAL {stored_ctype(dtype)} *const", f"&{first}")

    def release(self) -> None:
        """Free what was borrowed, at the end of an operation."""
        if self._top > self.reserved_bytes:
            self.read.add(EXCHANGE)
        self._top = self.reserved_bytes

    @contextmanager
    def reserved(self, size: int) -> Iterator[int]:
        """Set bytes of the exchange area aside, and yield their offset. The caller orders its own accesses to them."""
        self.order(writes=[EXCHANGE])
        floor = self._grow(size)
        self.reserved_bytes = self._top
        yield floor
        self.reserved_bytes = self._top = floor
        self.read.add(EXCHANGE)

    def _grow(self, size: int) -> int:
        offset = self._top
        self._top += size
        self.sizes[EXCHANGE] = max(self.sizes[EXCHANGE], self._top)
        return offset

    def order(self, reads: Iterable[Group] = (), writes: Iterable[Group] = ()) -> None:
        """Declare the accesses that come next, and write a barrier if they conflict with any since the last one."""
        reads, writes = set(reads), set(writes)
        if self.written & (reads | writes) or self.read & writes:
            self.barrier()
        self.read |= reads
        self.written |= writes

    def barrier(self) -> None:
        self._writer.line("tw_barrier();")
        self.read, self.written = set(), set()
