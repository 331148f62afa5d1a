"""Runs an engine in a process of its own, so that its memory can be measured and its threads disturb no other."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tilework.cli.bench.engines import PEERS, Feeds, Run, tilework_runner
from tilework.cli.failures import message_of
from tilework.core.errors import DeviceError, TileworkError
from tilework.runtime.timing import call_times
from tilework.system import host
from tilework.system.shortage import memory_errors

if TYPE_CHECKING:
    from tilework.executor.signature import TensorInfo
    from tilework.system.progress import Progress

ROUND_SECONDS = 0.4
FEWEST_CALLS = 3
SETTLE_SECONDS = 0.25  # lets the last engine's spinning workers go to sleep


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """The facts about a compiled model that Tilework reports and its peers do not."""

    inputs: tuple[TensorInfo, ...]
    threads: int
    from_cache: bool
    device_name: str
    weight_bytes: int
    arena_bytes: int


@dataclass(frozen=True, slots=True)
class MemoryUse:
    """A whole process's memory use, in bytes. None where the system does not report it."""

    resident: int | None
    peak: int | None


class Worker:
    """The parent's handle to an engine's process. A failure in the process is raised here, as a TileworkError."""

    def __init__(self, engine: str, concurrency: int = 1) -> None:
        self.engine = engine
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(engine, concurrency, far_end), daemon=True)
        self._process.start()
        far_end.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.join()
        self._pipe.close()

    def load(
        self,
        path: Path,
        threads: int | None,
        device: str = "cpu",
        progress: Progress | None = None,
        precision: str | None = None,
        plugins: Sequence[Path] = (),
    ) -> float:
        """Import the engine and compile the model. Returns the seconds that this took."""
        return float(self._call(_Host.load, path, threads, device, precision, plugins, progress=progress))

    def run(self, feeds: Feeds) -> list[np.ndarray]:
        """Run once, and keep the inputs for `time_round`."""
        return list(self._call(_Host.run, feeds))

    def time_round(self) -> list[float]:
        """Run a round of calls, and return the seconds that each took."""
        time.sleep(SETTLE_SECONDS)
        return list(self._call(_Host.time_round))

    def facts(self) -> ModelFacts:
        facts: ModelFacts = self._call(_Host.facts)
        return facts

    def memory(self) -> MemoryUse:
        memory: MemoryUse = self._call(_Host.memory)
        return memory

    def _call(self, method: Callable[..., object], *arguments: object, progress: Progress | None = None) -> Any:
        try:
            self._pipe.send((method, arguments))
            kind, payload = self._pipe.recv()
            while kind == "progress":
                if progress:
                    progress(*payload)
                kind, payload = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise DeviceError(f"the {self.engine} process ended with status {self._process.exitcode}") from None
        if kind == "error":
            raise TileworkError(payload)
        return payload


class _Host:
    """Holds an engine in the child process. It carries out the calls that `Worker` sends."""

    def __init__(self, engine: str, concurrency: int, pipe: Connection) -> None:
        self._engine, self._concurrency = engine, concurrency
        self._pipe = pipe

    def load(self, path: Path, threads: int, device: str, precision: str | None, plugins: Sequence[Path]) -> float:
        start = time.perf_counter()
        if self._engine in PEERS:
            peer, parallel_requests = PEERS[self._engine], threads
            self._run = (peer.load_for_throughput if self._concurrency > 1 else peer.load)(path, threads)
        else:
            from tilework.api.compile import compile_model  # timed, and kept out of a peer's memory

            hint = "throughput" if self._concurrency > 1 else "latency"
            self._model = compile_model(
                path,
                device=device,
                threads=threads,
                precision=precision,
                hint=hint,
                plugins=plugins,
                progress=self._report_progress,
            )
            self._run, parallel_requests = tilework_runner(self._model), self._model.parallel_requests
        self._servers = ThreadPoolExecutor(min(parallel_requests, self._concurrency))  # its threads start at first use
        return time.perf_counter() - start

    def run(self, feeds: Feeds) -> Sequence[np.ndarray]:
        self._feeds = feeds
        return self._run(feeds)

    def time_round(self) -> list[float]:
        if self._concurrency == 1:
            return self._time_calls(self._run)

        def client(_: int) -> list[float]:
            return self._time_calls(lambda feeds: self._servers.submit(self._run, feeds).result())

        with ThreadPoolExecutor(self._concurrency) as clients:
            return [seconds for times in clients.map(client, range(self._concurrency)) for seconds in times]

    def _time_calls(self, run: Run) -> list[float]:
        run(self._feeds)  # wakes the engine's threads and refills the caches
        return call_times(partial(run, self._feeds), ROUND_SECONDS, FEWEST_CALLS)

    def facts(self) -> ModelFacts:
        model = self._model
        return ModelFacts(
            model.inputs, model.threads, model.from_cache, model.device_name, model.weight_bytes, model.arena_bytes
        )

    def memory(self) -> MemoryUse:
        return MemoryUse(*(host.resident_bytes() or (None, None)))

    def _report_progress(self, stage: str, done: int, total: int) -> None:
        self._pipe.send(("progress", (stage, done, total)))


def _end_with_parent() -> None:
    """Exit when the parent does. A parent that is killed cannot end this process, which may be in an endless run."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _serve(engine: str, concurrency: int, pipe: Connection) -> None:
    """The child's main loop: receive a call, make it, and send back its result or error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends this process
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # an engine's chatter must not get into the report
    threading.Thread(target=_end_with_parent, daemon=True).start()
    host = _Host(engine, concurrency, pipe)
    # A peer may raise anything. From Tilework, anything else is a bug, and its traceback is wanted.
    expected = (Exception,) if engine in PEERS else (TileworkError, OSError, MemoryError)
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            try:
                with memory_errors():
                    pipe.send(("result", method(host, *arguments)))
            except expected as error:
                pipe.send(("error", message_of(error).strip() or type(error).__name__))
