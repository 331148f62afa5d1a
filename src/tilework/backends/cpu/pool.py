"""The process's one thread pool, and lists of steps that run on it. The layouts here mirror pool.ll."""

import ctypes
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources

import numpy as np

from tilework.backends.cpu import linux, llvm
from tilework.backends.cpu.targets import host_target
from tilework.core.forks import Lock, cached_property
from tilework.runtime import cache, interrupts
from tilework.runtime.backend import LAUNCH_HEADER, Binding, FailedCheck, Table, Watch, hook
from tilework.runtime.lifetimes import keep_for_ever

_POOL_WORDS, _WORKER_WORDS, _PAGE = 48, 32, 4096
_ASLEEP, _POOL, _NUMBER, _PATIENCE, _THREAD_ID = 1, 2, 3, 4, 16  # among a worker's words
_MOST_SPIN, _MOST_SPIN_OF_ALL = 500_000, 3_500_000  # nanoseconds after a run, for one worker and for all together
_TIMES, _SPANS = 7, 8  # among a run's
# Arm's `yield` does nothing on most cores. `isb` pauses, and also lets a worker see code that has just been linked.
_RELAX = {"x86_64": "@llvm.x86.sse2.pause()", "aarch64": "@llvm.aarch64.isb(i32 15)"}


@dataclass(frozen=True)
class NativeKernel:
    library: llvm.Library
    entry: int
    scratch_bytes: int
    code: bytes = b""  # its ELF object, for a sampler


def pool_module(triple: str) -> str:
    architecture = triple.partition("-")[0]
    relax = f"define internal void @relax() {{\n  call void {_RELAX[architecture]}\n  ret void\n}}"
    body = resources.files(__package__).joinpath("pool.ll").read_text(encoding="utf-8")
    return "\n".join([f'target triple = "{triple}"', body, relax, linux.thread_primitives(architecture)])


def permanent_code(module: Callable[[str], str], *names: str) -> dict[str, int]:
    """The addresses of functions that are never unloaded. `module` gives their LLVM IR for a triple."""
    target = host_target()
    key = cache.key("kernel", names, target)
    if (code := cache.load(key)) is None:
        code = llvm.object_code(module(target.triple), target)
        cache.store(key, [code])
    library = llvm.Library(code, *names)
    keep_for_ever(library)
    return library.addresses


class _Pool:
    def __init__(self) -> None:
        self._code = permanent_code(pool_module, "serve", "run_steps")
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
        self.run_steps = signature(self._code["run_steps"])
        self.size = linux.usable_cores()
        self._state = linux.allocate(8 * (_POOL_WORDS + self.size * _WORKER_WORDS)).view(np.int64)
        self.address = self._state.ctypes.data
        self._starting = Lock()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        keep_for_ever(self)  # the workers never exit

    def _reset(self) -> None:
        self._state[:] = 0
        self.started = 1
        self._running: list[int] = []

    def start_workers(self, count: int) -> None:
        """The share of a worker that gets no thread is simply stolen by the others."""
        with self._starting:
            cores = linux.usable_cores()  # fewer than `size` in a forked child that has been pinned
            while self.started < count:
                at = _POOL_WORDS + self.started * _WORKER_WORDS
                self._state[at + _POOL], self._state[at + _NUMBER] = self.address, self.started
                self._state[at + _PATIENCE] = min(_MOST_SPIN, _MOST_SPIN_OF_ALL // max(1, min(cores, self.size) - 1))
                if self.started < cores and linux.start_thread(self._code["serve"], self.address + 8 * at):
                    self._running.append(self.started)
                self.started += 1

    def threads(self) -> dict[int, tuple[int, int]]:
        """For each worker that has a thread: that thread's id, and the address of a word that is 1 while it sleeps."""
        threads = {}
        for worker in list(self._running):
            at = _POOL_WORDS + worker * _WORKER_WORDS
            while not self._state[at + _THREAD_ID]:  # it is still starting
                time.sleep(0.0001)
            threads[worker] = int(self._state[at + _THREAD_ID]), self.address + 8 * (at + _ASLEEP)
        return threads


_pools: dict[None, _Pool] = {}


def pool() -> _Pool:
    return _pools.get(None) or _pools.setdefault(None, _Pool())


class StepList:
    """Kernels, each with its number of parameters, to run in order. It serves one thread at a time."""

    def __init__(self, launches: Sequence[tuple[NativeKernel, int]], workers: int, table: Table | None = None) -> None:
        self._pool, self._workers, self._table = pool(), workers, table
        self._kernels = [kernel for kernel, _ in launches]
        offsets = np.cumsum([0] + [LAUNCH_HEADER + count for _, count in launches])
        self._steps = np.array([(x.entry, at) for x, at in zip(self._kernels, offsets, strict=False)], np.int64)
        each = -(-max((kernel.scratch_bytes for kernel in self._kernels), default=0) // _PAGE) * _PAGE
        # Every worker gets scratch, since one left over from another run may steal before it sees this run's cap.
        self._scratch = linux.allocate(each * self._pool.size)
        fields = [0, 0, self._steps.ctypes.data, len(launches), self._scratch.ctypes.data, each, workers, 0, 0]
        self._run = np.array(fields, np.int64)
        self._address, self._status = self._run.ctypes.data, self._run.data

    def run_at(self, address: int, binding: Binding | None = None, watched: bool = False) -> None:
        """`address` is that of the launches' words."""
        shared, step, status = self._pool, 0, self._status
        if shared.started < self._workers:
            shared.start_workers(self._workers)
        listener = hook.listener
        if listener and self._table and not watched and (watch := listener.watch(self._table, binding)):
            self._run_watched(address, watch)
            return
        status[0] = 0
        while step < len(self._kernels):
            step = shared.run_steps(shared.address, self._address, address, step)
            if status[0]:
                raise FailedCheck(step - 1, status[1])
            if step < len(self._kernels):
                interrupts.check()

    def _run_watched(self, address: int, watch: Watch) -> None:
        """A run leaves the caches cold, and each call into NumPy then takes microseconds. So this makes none."""
        record, status = self._record, self._status
        times = record.times
        record.memory[:] = record.zeros
        try:
            status[_TIMES], status[_SPANS] = record.times_address, record.spans_address * watch.by_worker
            self.run_at(address, watched=True)
        except BaseException:
            times = times[: np.count_nonzero(times[:, 1])]
            raise
        finally:
            status[_TIMES] = status[_SPANS] = 0
            watch.finish(times, record.spans if watch.by_worker else None)

    @cached_property
    def _record(self) -> "_Record":
        return _Record(len(self._kernels), self._pool.size)


class _Record:
    """Where a watched run notes its times."""

    def __init__(self, steps: int, workers: int) -> None:
        words = np.zeros(steps * (3 + 2 * workers), np.int64)
        self.memory, self.zeros = words.view(np.uint8).data, words.tobytes()
        self.times, self.spans = words[: 3 * steps].reshape(steps, 3), words[3 * steps :].reshape(workers, steps, 2)
        self.times_address, self.spans_address = self.times.ctypes.data, self.spans.ctypes.data
