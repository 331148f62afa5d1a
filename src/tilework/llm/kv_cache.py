"""The memory of a paged key-value cache: a pool of pages on the device, and a table of pages for each sequence."""

import heapq
import math
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilework.core.dtypes import DType
from tilework.runtime.backend import Backend

PAGE_TOKENS = 64
# On a CPU, memory that is never written costs nothing. So a pool starts with room for some contexts, up to a limit.
_FIRST_SEQUENCES, _FIRST_HOST_BYTES = 4, 512 << 20
_SLACK = 4  # the pool shrinks once it is this many times larger than its pages in use


def pages_for(tokens: int) -> int:
    """How many pages hold this many tokens."""
    return -(-tokens // PAGE_TOKENS)


class _Memory(NamedTuple):
    """All that depends on where the pages lie. It is replaced as one, so that Ctrl-C cannot leave it half changed."""

    array: Any
    tables: dict[Hashable, list[int]]  # each owner's pages, in the order of its tokens
    free: list[int]  # a heap, so that pages that have been written are reused before fresh ones


class PagePool:
    """The pages of all of a model's sequences, in one array that grows and shrinks with them.

    A page holds the keys and values of `PAGE_TOKENS` tokens in every layer. It is never cleared, since attention reads
    only the slots that its sequence has written. An *owner* is any key that stands for a sequence. Every call but
    `drop` must be serialized.
    """

    def __init__(self, backend: Backend, page_shape: Sequence[int], dtype: DType, context: int) -> None:
        self._backend, self._page_shape, self._dtype = backend, tuple(page_shape), dtype
        lazy_pages = _FIRST_HOST_BYTES // (math.prod(page_shape) * dtype.itemsize) if backend.in_place else 0
        self._least = max(1, min(lazy_pages, _FIRST_SEQUENCES * pages_for(context)))
        self._dropped: deque[Hashable] = deque()
        self._memory = _Memory(np.empty(0), {}, [])
        self._reallocate(self._least)

    @property
    def array(self) -> Any:
        """The pages, on the device."""
        return self._memory.array

    @property
    def capacity(self) -> int:
        """How many pages the array has."""
        return int(self.array.shape[0])

    @property
    def used(self) -> int:
        """How many pages are held."""
        while self._dropped:
            self.truncate(self._dropped.popleft(), 0)
        return self.capacity - len(self._memory.free)

    def tables(self, owners: Sequence[Hashable], length: int) -> list[list[int]]:
        """The pages of each owner's first `length` tokens. A shorter row is padded with -1."""
        entries = pages_for(length)
        rows = (self._memory.tables[each][:entries] for each in owners)
        return [row + [-1] * (entries - len(row)) for row in rows]

    def reserve(self, owners: Sequence[Hashable], lengths: Sequence[int]) -> None:
        """Give each owner enough pages for so many tokens. This may replace the array, and renumber any page."""
        held, pairs = self._memory.tables, zip(owners, lengths, strict=True)
        lacking = {x: count for x, length in pairs if (count := pages_for(length) - len(held.get(x, ()))) > 0}
        if not lacking:
            return
        needed = self.used + sum(lacking.values())
        if needed > self.capacity:
            self._reallocate(max(needed, 2 * self.capacity))
        elif self.capacity > max(self._least, _SLACK * needed):
            self._reallocate(max(self._least, 2 * needed))
        _, tables, free = self._memory
        for owner, count in lacking.items():
            tables.setdefault(owner, []).extend(heapq.heappop(free) for _ in range(count))

    def truncate(self, owner: Hashable, length: int) -> None:
        """Free the pages that hold none of an owner's first `length` tokens."""
        _, tables, free = self._memory
        pages = tables.get(owner, [])
        while len(pages) > pages_for(length):
            heapq.heappush(free, pages.pop())
        if not pages:
            tables.pop(owner, None)

    def drop(self, owner: Hashable) -> None:
        """Have a later call free all of an owner's pages. It needs no lock, so a finalizer may call it at any time."""
        self._dropped.append(owner)

    def _reallocate(self, capacity: int) -> None:
        """Move the pages that are held to the front of a new array. A GPU's pass through the host."""
        backend, shape = self._backend, (capacity, *self._page_shape)
        array = backend.zeros(shape, self._dtype) if backend.in_place else np.zeros(shape, self._dtype)
        old, tables, count = np.asarray(self.array), {}, 0
        for owner, pages in self._memory.tables.items():
            tables[owner] = list(range(count, count := count + len(pages)))
            for place, page in zip(tables[owner], pages, strict=True):
                array[place] = old[page]
        array = array if backend.in_place else backend.join([array], shape)
        self._memory = _Memory(array, tables, list(range(count, capacity)))
