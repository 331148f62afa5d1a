"""Samples the threads that run kernels, and finds each sample's step by its time.

A run only hands in its times. A thread of the profiler's does the rest, in batches, which keeps the cost of a run low.
"""

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilework.backends.cpu.linux_sampling import RING_SAMPLES, SAMPLE_WORDS, PerfSampler, ThreadSampler, TimerSampler
from tilework.backends.cpu.pool import pool
from tilework.core.errors import DeviceError, ErrorCode
from tilework.profiler.options import Sampling
from tilework.profiler.runs import Target
from tilework.profiler.tree import IN_POOL, Tree

DEFAULT_INTERVAL = 2000  # microseconds
COLLECTION_SECONDS = 0.3
_MOST_ENDED = 8  # threads; each keeps a descriptor until a collection, and a server may start one for every request
_ELSEWHERE = 2**31  # the offset of every address that cannot be traced to the kernel
_SAMPLERS: dict[str, list[type[ThreadSampler]]] = {
    "auto": [PerfSampler, TimerSampler],
    "perf": [PerfSampler],
    "timer": [TimerSampler],
}


@dataclass(eq=False)
class Source:
    sampler: ThreadSampler
    worker: int  # 0 for a thread that calls
    thread: threading.Thread | None
    running: bool = False
    began: int | None = None  # when this thread's present run did
    reported: int = 0  # how many of its lost samples
    waiting: np.ndarray = field(default_factory=lambda: np.zeros((0, SAMPLE_WORDS), np.int64))  # for their runs to end


class _Finished(NamedTuple):
    caller: Source
    targets: tuple[Target, ...]
    times: np.ndarray
    spans: np.ndarray


class CpuSampler:
    def __init__(self, sampling: Sampling) -> None:
        self._interval, self._kinds = sampling.interval or DEFAULT_INTERVAL, _SAMPLERS[sampling.sampler]
        self._lock, self._collecting, self._closed = threading.Lock(), threading.Lock(), threading.Event()
        self._sources: list[Source] = []
        self._workers: dict[int, Source] = {}
        self._workers_running = 0  # how many workers the pool had started when they were all set going
        self._own = threading.local()
        self._finished: deque[_Finished] = deque()
        self._lost = 0
        self._attach_caller()  # so that a refusal shows at once
        self._collector = threading.Thread(target=self._keep_collecting, name="tilework profiler", daemon=True)
        self._collector.start()

    def begin(self) -> Source | None:
        """Called by a thread that is about to run a table."""
        if not hasattr(self._own, "source") and len(self._ended_sources()) >= _MOST_ENDED:
            self.collect()
        with self._lock:
            if self._closed.is_set():
                return None
            caller: Source = getattr(self._own, "source", None) or self._attach_caller()
            caller.began = time.monotonic_ns()
            if self._workers_running != (started := pool().started):
                for worker, (thread, asleep) in pool().threads().items():
                    if worker not in self._workers:
                        self._workers[worker] = self._attach(thread, worker, asleep)
                    _switch(self._workers[worker], True)
                self._workers_running = started
            _switch(caller, True)
        return caller

    def end(self, caller: Source, targets: tuple[Target, ...], times: np.ndarray, spans: np.ndarray) -> None:
        self._finished.append(_Finished(caller, targets, times.copy(), spans.copy()))
        caller.began = None
        if caller.sampler.interrupts:  # the user's own code is left in peace
            with self._lock:
                _switch(caller, False)

    def collect(self) -> None:
        """File the samples of every run that has ended."""
        with self._collecting:
            # In this order, so that a sample is dropped only if no run can still claim it.
            now, sources = time.monotonic_ns(), list(self._sources)
            horizon = min([now, *(source.began or now for source in sources)])
            gone = self._ended_sources()
            runs = [self._finished.popleft() for _ in range(len(self._finished))]
            batch = _Batch(runs) if runs else None
            for source in list(self._sources):
                samples = np.concatenate([source.waiting, source.sampler.read()])
                if batch:
                    batch.file(source, samples)
                source.waiting = samples[samples[:, 1] >= horizon]
                self._lost += source.sampler.lost - source.reported
                source.reported = source.sampler.lost
            if batch:
                self._report(batch)
            self._tidy(gone, idle=not runs)

    def close(self) -> None:
        self._closed.set()
        self._collector.join()
        self.collect()
        with self._collecting, self._lock:
            for source in self._sources:
                source.running = False
                source.sampler.close()
            self._sources.clear()

    def _keep_collecting(self) -> None:
        while not self._closed.wait(min(COLLECTION_SECONDS, RING_SAMPLES * self._interval / 3e6)):
            self.collect()

    def _ended_sources(self) -> list[Source]:
        return [source for source in list(self._sources) if source.thread and not source.thread.is_alive()]

    def _attach_caller(self) -> Source:
        source = self._own.source = self._attach(threading.get_native_id(), 0, 0)
        return source

    def _attach(self, thread: int, worker: int, asleep: int) -> Source:
        refusals = []
        for kind in self._kinds:
            try:
                sampler = kind(thread, self._interval * 1000, asleep)
            except OSError as error:
                refusals.append(str(error))
                continue
            self._sources.append(Source(sampler, worker, None if worker else threading.current_thread()))
            return self._sources[-1]
        hint = "" if TimerSampler in self._kinds else "\nhint: use sampler=timer, which needs no permission"
        raise DeviceError(f"the system refuses to sample: {'; '.join(refusals)}{hint}", ErrorCode.UNSUPPORTED_FEATURE)

    def _report(self, batch: "_Batch") -> None:
        names = ", ".join(sorted({source.sampler.name for source in list(self._sources)}))
        facts = {"sampler": names, "interval (us)": self._interval}
        for tree, processor in {(each.store, each.launches.processor) for group in batch.groups for each in group}:
            assert isinstance(tree, Tree)
            tree.add_facts(processor, facts, self._lost)
        self._lost = 0

    def _tidy(self, gone: list[Source], idle: bool) -> None:
        with self._lock:
            for source in gone:
                self._sources.remove(source)
                source.sampler.close()
            if idle and not any(source.began for source in self._sources):
                self._workers_running = 0
                for source in self._sources:
                    _switch(source, False)


def _switch(source: Source, on: bool) -> None:
    if source.running != on:
        (source.sampler.resume if on else source.sampler.pause)()
        source.running = on


def _offsets(addresses: np.ndarray, extents: np.ndarray) -> np.ndarray:
    """In each row, the offset of the first address that lies in that row's kernel."""
    offsets = addresses - extents[:, :1]
    inside = (offsets >= 0) & (offsets < extents[:, 1:])
    return np.where(inside.any(axis=1), offsets[np.arange(len(offsets)), inside.argmax(axis=1)], _ELSEWHERE)


class _Batch:
    """The steps of several runs, as rows."""

    def __init__(self, runs: list[_Finished]) -> None:
        lengths = [len(run.times) for run in runs]
        self.groups: dict[tuple[Target, ...], int] = {}
        self._group = np.repeat([self.groups.setdefault(run.targets, len(self.groups)) for run in runs], lengths)
        self._caller = np.repeat([id(run.caller) for run in runs], lengths)
        self._launch = np.arange(sum(lengths)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        self._starts, self._ends, self._workers = np.concatenate([run.times for run in runs]).T
        self._spans = np.concatenate([run.spans[:, : len(run.times)] for run in runs], axis=1)

    def file(self, source: Source, samples: np.ndarray) -> None:
        # One run at a time owns the pool, so the steps of any one thread never overlap.
        rows = np.flatnonzero(self._workers > source.worker if source.worker else self._caller == id(source))
        if not len(rows):
            return
        rows = rows[self._starts[rows].argsort(kind="stable")]
        moments = samples[:, 1]
        rows = rows[(self._starts[rows].searchsorted(moments, side="right") - 1).clip(0)]
        inside = (self._starts[rows] <= moments) & (moments < self._ends[rows])
        began, ended = self._spans[source.worker, rows].T
        working = ((began <= moments) & (moments <= ended)) | (self._workers[rows] <= 1)
        groups = list(self.groups)
        for group in set(self._group[rows[inside]].tolist()):
            chosen = inside & (self._group[rows] == group)
            launches = self._launch[rows[chosen]]
            offsets = _offsets(np.delete(samples[chosen], 1, axis=1), groups[group][0].launches.extents[launches])
            offsets[~working[chosen]] = IN_POOL
            for target in groups[group]:
                assert isinstance(target.store, Tree)
                target.store.add_samples(target, zip(launches.tolist(), offsets.tolist(), strict=True))
