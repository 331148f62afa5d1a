"""Pools of execution contexts, which keep working memory between runs and free it once it is no longer needed.

A context only grows. It shrinks by being dropped, which frees its arena, scratch, staging buffers and command lists.
"""

import contextlib
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilework.core.forks import Lock
from tilework.core.shortage import is_out_of_memory
from tilework.runtime.backend import Binding, Context, Table

PERIOD = 64  # requests between two trims, at least
_REQUESTS_PER_POOL = 4  # so that a caller who takes many plans in turn comes back to each within a period
_SLACK = 2  # a context may be this many times larger than the last period needed
_ALWAYS_KEPT = 1 << 20  # bytes

_lock = Lock()
_every_pool: "weakref.WeakSet[ContextPool]" = weakref.WeakSet()


@dataclass(eq=False, slots=True)
class _Entry:
    context: Context
    size: int = 0  # the most bytes that one of its runs has needed
    used: bool = True  # since the last trim


class ContextPool:
    """The contexts of one plan. Each run borrows one, so there are as many as there have been runs at once."""

    def __init__(self, table: Table, in_place: bool, trimmer: "Trimmer | None" = None) -> None:
        self._table, self._in_place, self._trimmer = table, in_place, trimmer
        self._idle = [_Entry(table.context())]
        self._peak, self._limit = 0, _ALWAYS_KEPT  # this period's largest need, and the largest context to keep
        self._usual = _ALWAYS_KEPT  # a run that needs more frees the idle contexts of the model's other plans
        with _lock:
            _every_pool.add(self)
        if trimmer:
            trimmer.add(self)

    def run(self, binding: Binding, inputs: Sequence[Any], may_retry: bool = True) -> list[Any]:
        """If memory runs out, every idle context of the process is freed, and a new one of the exact size tries."""
        size = binding.arena_size if self._in_place else binding.arena_size + _staged_bytes(binding, inputs)
        if size > self._peak:
            self._peak, self._limit = size, max(self._limit, _SLACK * size)
            if size > self._usual and self._trimmer:
                # Only once for each doubling, or plans that take turns would free each other's memory for ever.
                self._usual = _SLACK * size
                self._trimmer.make_room_for(self)
        try:
            entry = self._idle.pop()
        except IndexError:
            entry = _Entry(self._table.context())
        entry.used = keep = True
        if size > entry.size:
            entry.size = size
        try:
            return entry.context.run(binding, inputs)
        except Exception as error:
            keep = not is_out_of_memory(error)
            if keep or not may_retry:
                raise
        finally:
            if keep and entry.size <= self._limit:  # it may have been busy during a trim
                self._idle.append(entry)
        del entry
        _free_idle_contexts()
        return self.run(binding, inputs, may_retry=False)

    def trim(self) -> None:
        """End a period: drop the contexts that it did not use, and those far larger than it needed."""
        self._peak, self._limit = 0, max(_SLACK * self._peak, _ALWAYS_KEPT)
        self._usual = min(self._usual, self._limit)
        for entry in self._idle[:]:
            is_wanted = entry.used or (entry.size <= _ALWAYS_KEPT and len(self._idle) == 1)
            entry.used = False
            if entry.size > self._limit or not is_wanted:
                try:
                    self._idle.remove(entry)
                except ValueError:  # a run has just borrowed it
                    entry.used = True

    def free_idle(self) -> None:
        self._idle.clear()

    def free_large_idle(self) -> None:
        for entry in self._idle[:]:
            if entry.size > _ALWAYS_KEPT:
                with contextlib.suppress(ValueError):  # a run has just borrowed it
                    self._idle.remove(entry)


class Trimmer:
    """Trims the pools of all of one model's plans, as its requests go by.

    Requests are counted, and not runs: a plan that no longer runs must be trimmed too, and the iterations of a loop
    must not age the segments around it.
    """

    def __init__(self) -> None:
        self._pools: weakref.WeakSet[ContextPool] = weakref.WeakSet()
        self._requests_left = PERIOD

    def add(self, pool: ContextPool) -> None:
        with _lock:
            self._pools.add(pool)

    def make_room_for(self, growing: ContextPool) -> None:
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


def _staged_bytes(binding: Binding, inputs: Sequence[Any]) -> int:
    """What a device with memory of its own needs for copies of the inputs and outputs."""
    outputs = sum(math.prod(shape) * dtype.itemsize for shape, dtype in binding.outputs)
    return outputs + sum(int(x.nbytes) for x in inputs)


def _free_idle_contexts() -> None:
    for pool in _listed(_every_pool):
        pool.free_idle()


def _listed(pools: "weakref.WeakSet[ContextPool]") -> list[ContextPool]:
    with _lock:
        return list(pools)
