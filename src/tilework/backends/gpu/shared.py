"""Allocates shared memory, and places the barriers that order a program's accesses to any memory."""

from collections.abc import Iterable
from dataclasses import dataclass

from tilework.backends.gpu.scalars import stored_ctype
from tilework.backends.gpu.writer import Writer
from tilework.core.dtypes import DType

ALIGNMENT = 16
EXCHANGE = "exchange"  # stands for the exchange area among the groups of memories
Group = int | str


@dataclass(frozen=True)
class SharedTile:
    """A tile in shared memory: a typed C pointer, and strides in elements."""

    pointer: str
    strides: tuple[int, ...]

    def at(self, coordinates: Iterable[str]) -> str:
        terms = [f"{index} * {stride}" for index, stride in zip(coordinates, self.strides, strict=True) if index != "0"]
        return f"{self.pointer}[{' + '.join(terms) or 0}]"


class Shared:
    """A kernel's shared memory, and the accesses that no barrier has ordered yet.

    There are two areas: `kept` lasts for the whole program, and `exchange` for one operation.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.sizes = {"kept": 0, EXCHANGE: 0}
        self._exchange_used = 0
        # The groups that have been touched since the last barrier.
        self.read: set[Group] = set()
        self.written: set[Group] = set()

    def keep(self, size: int) -> str:
        """Reserve `size` bytes for the whole program, and return a pointer to them."""
        offset = self.sizes["kept"]
        self.sizes["kept"] += -(-size // ALIGNMENT) * ALIGNMENT
        return f"((TW_LOCAL u8 *)kept + {offset})"

    def borrow(self, dtype: DType, count: int) -> str:
        """Reserve `count` elements of the exchange area until `release`, and return a typed pointer to them.

        They count as written from now on, so write them at once.
        """
        if not self._exchange_used:
            self.order(writes=[EXCHANGE])
        offset = self._exchange_used
        self._exchange_used += -(-count * dtype.itemsize // ALIGNMENT) * ALIGNMENT
        self.sizes[EXCHANGE] = max(self.sizes[EXCHANGE], self._exchange_used)
        self.written.add(EXCHANGE)
        return self.typed(f"((TW_LOCAL u8 *)exchange + {offset})", dtype)

    def typed(self, pointer: str, dtype: DType) -> str:
        kind = f"TW_LOCAL {stored_ctype(dtype)} *"
        return self._writer.variable(f"{kind}const", f"({kind}){pointer}")

    def release(self) -> None:
        """Free the exchange area, at the end of an operation."""
        if self._exchange_used:
            self.read.add(EXCHANGE)
        self._exchange_used = 0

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
