"""The profiler's listener on the runtime, which passes each run to the active sessions and the samplers."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from tilework.core.errors import DeviceError, ErrorCode
from tilework.profiler.frames import COUNT, TIME, Metrics
from tilework.profiler.metrics import launch_metrics
from tilework.profiler.options import SAMPLING_BACKENDS, Options, Sampling, cannot_sample
from tilework.profiler.paths import ScopeStack, current_path, scope_stack
from tilework.profiler.runs import Destination, SessionStore, TableInfo, description, frame_name
from tilework.runtime.backend import Label, LaunchTable, Listener, Processor, RunSetup, Watch, hook
from tilework.system import host
from tilework.system.forks import lazy_imports

if TYPE_CHECKING:
    from tilework.profiler.cpu_sampling import CpuSampler, SampledThread
    from tilework.profiler.cuda_sampling import CudaSampler
    from tilework.runtime import Device


@dataclass(frozen=True, eq=False)
class Session:
    """One recording: its file, its options and the data so far."""

    path: Path
    options: Options
    store: SessionStore


class _Run(Watch):
    """One run in progress, with the sessions and samplers that want its timings."""

    def __init__(self, work: np.ndarray | None) -> None:
        self.work = work
        self.destinations: list[tuple[Destination, Metrics]] = []
        self.sampled: tuple[Destination, ...] = ()
        self.cpu: CpuSampler | None = None
        self.caller: SampledThread | None = None
        self.cuda: CudaSampler | None = None

    def launching(self, number: int) -> AbstractContextManager[object]:
        return self.cuda.sampling(self.sampled, number) if self.cuda else contextlib.nullcontext()

    def finish(self, times: np.ndarray, spans: np.ndarray | None = None) -> None:
        for destination, metrics in self.destinations:
            destination.store.add_run(destination, times, spans, self.work, metrics)
        if self.cpu and self.caller and spans is not None:
            self.cpu.end(self.caller, self.sampled, times, spans)


class Recorder(Listener):
    """The process's one listener. It owns the samplers, which the sessions share."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.active: tuple[Session, ...] = ()
        self.cpu: CpuSampler | None = None
        self._gpus: dict[Processor, CudaSampler | None] = {}  # None for one that cannot sample
        self._launches: WeakKeyDictionary[LaunchTable, TableInfo] = WeakKeyDictionary()
        self._models: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._model_numbers = itertools.count(1)
        self._lock = threading.Lock()

    def listen_for(self, sessions: tuple[Session, ...]) -> None:
        """Make these the active sessions. With none, the listener is removed, so that runs pay nothing."""
        self.active, hook.listener = sessions, self if sessions else None

    def open_samplers(self, options: Options) -> None:
        """Open the samplers that these options need. A GPU's waits for the first run, which says which GPU is meant."""
        if options.sampling and options.covers("cpu") and not self.cpu:
            if host.NAME != "linux":
                error = DeviceError("sampling a CPU needs Linux", ErrorCode.UNSUPPORTED_FEATURE)
                error.add_note("hint: leave the mode out to time each step, or give backend='cuda' to sample a GPU")
                raise error
            with lazy_imports():
                from tilework.profiler.cpu_sampling import CpuSampler

            self.cpu = CpuSampler(options.sampling)
        if options.sampling and options.backend == "cuda":
            with lazy_imports():
                from tilework.backends.cuda import cupti

            cupti.library()

    def sync_samplers(self, live: list[Session]) -> None:
        """Collect the pending samples, and close the samplers that none of the `live` sessions needs."""
        needed = [session.options for session in live if session.options.sampling]
        if self.cpu and any(options.covers("cpu") for options in needed):
            self.cpu.collect()
        elif cpu := self.cpu:
            self.cpu = None
            cpu.close()
        with self._lock:
            for processor in [each for each in self._gpus if not any(x.covers(each.kind) for x in needed)]:
                if sampler := self._gpus.pop(processor):
                    sampler.close()

    def watch(self, table: LaunchTable, setup: RunSetup | None) -> Watch | None:
        launches = self._launches.get(table) or self._launches.setdefault(table, TableInfo.of(table))
        kind, run = table.processor.kind, _Run(setup.work if setup else None)
        sampling, described = None, None
        for session in self.active:
            options = session.options
            if not options.covers(kind):
                continue
            own, metrics = launches, {}
            if options.hook and setup and setup.metadata:
                if described is None:  # the user's function is called once, however many sessions ask
                    described = launch_metrics(setup.metadata())
                metrics = dict(described)
                own = launches.renamed(str(metrics.pop("name", launches.names[0])))
            destination = Destination(session.store, current_path(options.context), own)
            run.destinations.append((destination, metrics))
            run.by_worker |= options.data == "trace" or options.sampling is not None
            if options.sampling:
                sampling, run.sampled = options.sampling, (*run.sampled, destination)
        if sampling and kind != "cpu":
            run.cuda = self._gpu_sampler(table, sampling)
        elif sampling and (cpu := self.cpu):
            run.cpu, run.caller = cpu, cpu.begin()
        return run if run.destinations else None

    def model_run(self, model: object) -> None:
        number = self._models.get(model) or self._models.setdefault(model, next(self._model_numbers))
        for session in self.active:
            session.store.add_model_run(current_path(session.options.context), number)

    @contextlib.contextmanager
    def host_node(self, name: str, operator: str, has_body: bool) -> Iterator[None]:
        """Time a node that runs in Python. A node with a body becomes a scope, since its steps have their own times."""
        label = Label("host", (name,), operator)
        outer, name, start = scope_stack.get(), frame_name(label), time.perf_counter_ns()
        scope_stack.set(ScopeStack((*outer.scopes, name), outer.state, start, outer))
        try:
            yield
        finally:
            scope_stack.set(outer)
            end = time.perf_counter_ns()
            metrics = {TIME: end - start, COUNT: 1, "device_id": "0", "device_type": "CPU", **description(label, name)}
            for session in self.active:
                context = session.options.context
                if has_body and context == "shadow":
                    session.store.add_frame(current_path(context, name), {}, start, end)
                elif not has_body and session.options.covers("cpu"):
                    session.store.add_frame((*current_path(context), name), metrics, start, end)

    def add_scope(self, name: str, metrics: Metrics, start: int, end: int) -> None:
        """Record a scope that has just been left."""
        for session in self.active:
            if metrics or session.options.context == "shadow" or session.options.data == "trace":
                session.store.add_frame(current_path(session.options.context, name), metrics, start, end)

    def _gpu_sampler(self, table: Any, sampling: Sampling) -> CudaSampler | None:
        """Return the sampler of a table's GPU.

        If it cannot sample, warn once and return None, so runs are only timed.
        """
        with self._lock:
            if (processor := table.processor) not in self._gpus:
                self._gpus[processor] = None
                try:
                    self._gpus[processor] = _open_gpu_sampler(table.device, sampling)
                except DeviceError as error:
                    warnings.warn(f"{table.device.name} is not sampled: {error}", RuntimeWarning, stacklevel=1)
            return self._gpus[processor]


def _open_gpu_sampler(device: Device, sampling: Sampling) -> CudaSampler:
    if device.kind not in SAMPLING_BACKENDS:
        raise DeviceError(cannot_sample(device.kind), ErrorCode.UNSUPPORTED_FEATURE)
    with lazy_imports():
        from tilework.profiler.cuda_sampling import CudaSampler

    return CudaSampler(device, sampling)


recorder = Recorder()
