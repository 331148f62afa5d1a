"""Pools of execution contexts, which keep working memory between runs and free it once it is no longer needed.

A context only grows. To shrink, it is dropped, which frees its arena, scratch, staging buffers and command lists.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from tilework.system.forks import Lock
from tilework.system.shortage import is_out_of_memory

PERIOD = 64  # requests between two trims, at least
_REQUESTS_PER_POOL = 4  # so that a caller who cycles through many plans comes back to each within a period
_SLACK = 2  # a context may be this many times larger than the last period needed
ALWAYS_KEPT = 1 << 20  # bytes

_lock = Lock()
_every_pool: "weakref.WeakSet[ContextPool[Any]]" = weakref.WeakSet()


class _Measured(Protocol):
    @property
    def needed(self) -> int:
        """The bytes that the latest run has needed, where only a run shows that."""


C = TypeVar("C", bound=_Measured)
Request = TypeVar("Request")
Result = TypeVar("Result")


@dataclass(eq=False, slots=True)
class _Entry(Generic[C]):
    """A context, with what the pool knows of its use."""

    context: C
    size: int = 0  # the most bytes that one of its runs has needed
    used: bool = True  # since the last trim


class ContextPool(Generic[C]):
    """The execution contexts of one plan. Each run borrows one, so there is one for each concurrent run."""

    def __init__(self, new_context: Callable[[], C], trimmer: "Trimmer | None" = None) -> None:
        self._new_context, self._trimmer = new_context, trimmer
        self._idle: deque[_Entry[C]] = deque()  # a list would reallocate each time that it is emptied
        self._peak, self._limit = 0, ALWAYS_KEPT  # this period's largest need, and the largest context to keep
        self._usual = ALWAYS_KEPT  # a run that needs more frees the idle contexts of the model's other plans

    def add_idle(self) -> None:
        """Make a context now, so that the first run need not."""
        self._idle.append(self._new_entry())

    def run(
        self, work: Callable[[C, Request], Result], request: Request, size: int = 0, may_retry: bool = True
    ) -> Result:
        """Do some work that needs at least `size` bytes, in an idle context or in a new one.

        Work that returns None has declined, and does not count as a use. If memory runs out, this frees every idle
        context of the process, and tries once more in a new context of the exact size.
        """
        if size > self._peak:
            self.expect(size)
        try:
            entry = self._idle.pop()
        except IndexError:
            entry = self._new_entry()
        keep = is_used = True
        try:
            is_used = (result := work(entry.context, request)) is not None
            return result
        except Exception as error:
            keep = not is_out_of_memory(error)
            if keep or not may_retry:
                raise
        finally:
            if keep:
                if is_used:
                    entry.used, needed = True, size or entry.context.needed
                    if needed > entry.size:
                        entry.size = needed
                    if needed > self._peak:
                        self.expect(needed)
                if entry.size <= self._limit:  # it may have been busy during a trim
                    self._idle.append(entry)
        del entry
        _free_idle_contexts()
        return self.run(work, request, size, may_retry=False)

    def expect(self, size: int) -> None:
        """Note that a run needs this many bytes, and make room if that is far more than usual."""
        self._peak, self._limit = max(self._peak, size), max(self._limit, _SLACK * size)
        if size > self._usual and self._trimmer:
            # Only once for each doubling, or plans that alternate would free each other's memory for ever.
            self._usual = _SLACK * size
            self._trimmer.make_room_for(self)

    def _new_entry(self) -> _Entry[C]:
        """Make a context. A pool is listed only from then on, since most blocks of a driven plan never need one."""
        with _lock:
            _every_pool.add(self)
        if self._trimmer:
            self._trimmer.add(self)
        return _Entry(self._new_context())

    def trim(self) -> None:
        """End a period of requests: drop the contexts that it did not use, and those far larger than it needed."""
        self._peak, self._limit = 0, max(_SLACK * self._peak, ALWAYS_KEPT)
        self._usual = min(self._usual, self._limit)
        for entry in self._idle.copy():
            is_wanted = entry.used or (entry.size <= ALWAYS_KEPT and len(self._idle) == 1)
            entry.used = False
            if entry.size > self._limit or not is_wanted:
                try:
                    self._idle.remove(entry)
                except ValueError:  # a run has just borrowed it
                    entry.used = True

    def free_idle(self) -> None:
        self._idle.clear()

    def free_large_idle(self) -> None:
        for entry in self._idle.copy():
            if entry.size > ALWAYS_KEPT:
                with contextlib.suppress(ValueError):  # a run has just borrowed it
                    self._idle.remove(entry)


class Trimmer:
    """Counts one model's requests, and periodically trims the context pools of all of its plans.

    It counts requests and not runs, since a plan that no longer runs must be trimmed too, and the iterations of a loop
    must not age the blocks around it.
    """

    def __init__(self) -> None:
        self._pools: weakref.WeakSet[ContextPool[Any]] = weakref.WeakSet()
        self._requests_left = PERIOD

    def add(self, pool: ContextPool[Any]) -> None:
        with _lock:
            self._pools.add(pool)

    def make_room_for(self, growing: ContextPool[Any]) -> None:
        """Free the large idle contexts of the model's other plans."""
        for pool in _listed(self._pools):
            if pool is not growing:
                pool.free_large_idle()

    def count_request(self) -> None:
        self._requests_left -= 1
        if self._requests_left < 0:
            self._requests_left = max(PERIOD, _REQUESTS_PER_POOL * len(self._pools))
            for pool in _listed(self._pools):
                pool.trim()


def _free_idle_contexts() -> None:
    for pool in _listed(_every_pool):
        pool.free_idle()


def _listed(pools: "weakref.WeakSet[ContextPool[Any]]") -> list[ContextPool[Any]]:
    with _lock:
        return list(pools)
