"""The process's one thread pool, and the lists of steps that run on it. Its native half is `native.pool`."""

import ctypes
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tilework.backends.cpu import llvm
from tilework.backends.cpu.native.intrinsics import size_of
from tilework.backends.cpu.native.loading import permanent_code
from tilework.backends.cpu.native.pool import (
    PoolRun,
    PoolState,
    PoolStep,
    PoolWorker,
    StepTimes,
    WorkerSpan,
    run_steps,
    start_worker,
)
from tilework.backends.cpu.native.types import NULL, Ptr
from tilework.runtime import interrupts
from tilework.runtime.backend import LAUNCH_HEADER, FailedCheck, LaunchTable, RunSetup, Watch, hook
from tilework.runtime.driver import Result
from tilework.runtime.lifetimes import keep_for_ever
from tilework.system import host
from tilework.system.forks import Lock, cached_property, call_in_child

POOL_ENTRIES = (start_worker, run_steps)
_PAGE = 4096


@dataclass(frozen=True)
class NativeKernel:
    """A kernel that is linked into this process. `library` keeps the code at `entry` alive."""

    library: llvm.Library
    entry: int
    scratch_bytes: int
    code: bytes = b""  # its object file, for a sampler


class _Pool:
    """The work-stealing thread pool. Its workers are native threads, which start when a run first needs them."""

    def __init__(self) -> None:
        self.code = code = permanent_code(*POOL_ENTRIES)
        self._start_worker, self.run_steps = code.function(start_worker), code.function(run_steps)
        self.size = host.usable_cores()
        self._memory = host.allocate(size_of(PoolState) + self.size * size_of(PoolWorker))
        self.state = PoolState.from_buffer(self._memory.data)
        self._workers = (PoolWorker * self.size).from_buffer(self._memory.data, size_of(PoolState))
        self._starting = Lock()
        self._reset()
        call_in_child(self._reset)
        keep_for_ever(self)  # the workers never exit

    def _reset(self) -> None:
        self._memory[:] = 0
        self.state.started = 1
        self._running: list[int] = []

    @property
    def started(self) -> int:
        return self.state.started

    def start_workers(self, count: int) -> None:
        """Start threads until there are `count` workers. If one cannot start, the others steal its share."""
        with self._starting:
            cores = min(host.usable_cores(), self.size)  # fewer in a forked child that has been pinned
            while self.started < count:
                if self.started < cores and self._start_worker(self.state, self.started, cores):
                    self._running.append(self.started)
                self.state.started += 1

    def threads(self) -> dict[int, tuple[int, int]]:
        """Return each running worker's thread id, and the address of an int32 that is 1 while it sleeps."""
        threads = {}
        for number in list(self._running):
            worker = self._workers[number]
            while not worker.thread_id:  # it is still starting
                time.sleep(0.0001)
            threads[number] = worker.thread_id, ctypes.addressof(worker) + vars(PoolWorker)["asleep"].offset
        return threads


_pools: dict[None, _Pool] = {}


def pool() -> _Pool:
    """Return the process's thread pool, creating it at the first call."""
    return _pools.get(None) or _pools.setdefault(None, _Pool())


def pool_steps(launches: Sequence[tuple[int, int]]) -> list[PoolStep]:
    """Make the steps of consecutive launches, each given as its entry point and the number of its arguments."""
    offsets = itertools.accumulate((count for _, count in launches), initial=0)
    return [PoolStep(entry, offset) for (entry, _), offset in zip(launches, offsets, strict=False)]


def scratch_per_worker(sizes: Iterable[int]) -> int:
    """The bytes of scratch, in whole pages, that serve kernels which need these sizes."""
    return -(-max(sizes, default=0) // _PAGE) * _PAGE


class StepList:
    """Kernels to run in order on the pool, each given with its number of parameters.

    It owns their scratch memory, so it serves one calling thread at a time. `run` is how native code sees it.
    """

    def __init__(
        self, launches: Sequence[tuple[NativeKernel, int]], workers: int, table: LaunchTable | None = None
    ) -> None:
        self._pool, self._workers, self._table = pool(), workers, table
        self._kernels = [kernel for kernel, _ in launches]
        steps = pool_steps([(kernel.entry, LAUNCH_HEADER + count) for kernel, count in launches])
        self._steps = (PoolStep * len(steps))(*steps)
        each = scratch_per_worker(kernel.scratch_bytes for kernel in self._kernels)
        self._scratch = host.allocate(each * self._pool.size)
        self.run = PoolRun(
            steps=ctypes.addressof(self._steps),
            step_count=len(launches),
            scratch=self._scratch.ctypes.data,
            scratch_per_worker=each,
            most_workers=workers,
        )
        self._status = self.run.status

    def run_at(self, address: int, setup: RunSetup | None = None, watched: bool = False) -> None:
        """Run every step. `address` is that of the launches' int64 arguments, laid out as in `RunSetup`."""
        shared, step, status = self._pool, 0, self._status
        if shared.started < self._workers:
            shared.start_workers(self._workers)
        listener = hook.listener
        if listener and self._table and not watched and (watch := listener.watch(self._table, setup)):
            self.watched(watch, lambda: self.run_at(address, watched=True))
            return
        status.failed, count = 0, len(self._kernels)
        while step < count:
            step = shared.run_steps(shared.state, self.run, Ptr(address), step, count)
            if status.failed:
                raise FailedCheck(step - 1, status.detail)
            if step < count:
                interrupts.check()

    def watched(self, watch: Watch, work: Callable[[], Result]) -> Result:
        """Call a function that runs each step at most once, in order, and report their times to `watch`.

        This avoids calls into NumPy, each of which takes microseconds after a run has left the caches cold.
        """
        timings, run = self._timings, self.run
        timings.memory[:] = timings.zeros
        try:
            run.times, run.spans = timings.times_pointer, timings.spans_pointer if watch.by_worker else NULL
            return work()
        finally:
            run.times = run.spans = NULL
            times = timings.times if any(timings.last_end) else timings.times[: np.count_nonzero(timings.times[:, 1])]
            watch.finish(times, timings.spans if watch.by_worker else None)

    @cached_property
    def _timings(self) -> "_Timings":
        return _Timings(len(self._kernels), self._pool.size)


class _Timings:
    """The memory in which a watched run records its times: for each step, and for each worker's part of it."""

    def __init__(self, steps: int, workers: int) -> None:
        split = steps * size_of(StepTimes)
        memory = np.zeros(split + workers * steps * size_of(WorkerSpan), np.uint8)
        self.memory, self.zeros = memory.data, memory.tobytes()
        self.times = memory[:split].view(np.int64).reshape(steps, len(StepTimes._fields_))
        self.spans = memory[split:].view(np.int64).reshape(workers, steps, len(WorkerSpan._fields_))
        self.last_end = self.times[-1:, 1].data
        self.times_pointer = Ptr[StepTimes](self.times.ctypes.data)
        self.spans_pointer = Ptr[WorkerSpan](self.spans.ctypes.data)
