"""An engine in a process of its own, so that its memory is its own and its threads disturb no other engine."""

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
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tilework.backends.cpu import linux
from tilework.cli import plugins
from tilework.cli.engines import PEERS, Feeds, Run, tilework_runner
from tilework.cli.failures import message_of
from tilework.core.errors import DeviceError, TileworkError
from tilework.core.shortage import memory_errors

if TYPE_CHECKING:
    from tilework.core.progress import Progress
    from tilework.engine.signature import TensorInfo

ROUND_SECONDS = 0.4
FEWEST_CALLS = 3
SETTLE_SECONDS = 0.25  # lets the last engine's spinning workers go to sleep


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """What only Tilework can say about a model."""

    inputs: tuple[TensorInfo, ...]
    threads: int
    from_cache: bool
    device_name: str
    weight_bytes: int
    arena_bytes: int


@dataclass(frozen=True, slots=True)
class Memory:
    """Of a whole process, in bytes. None where the system does not say."""

    resident: int | None
    peak: int | None


class Worker:
    """The near end. A failure in the process is raised here, as a TileworkError."""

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
    ) -> float:
        """Import the engine and compile the model. Gives the seconds that this took."""
        return float(self._call(_Host.load, path, threads, device, precision, plugins.LOADED, progress=progress))

    def run(self, feeds: Feeds) -> list[np.ndarray]:
        """Run once, and keep the inputs for `time_round`."""
        return list(self._call(_Host.run, feeds))

    def time_round(self) -> list[float]:
        """The seconds that each of a round of calls took."""
        time.sleep(SETTLE_SECONDS)
        return list(self._call(_Host.time_round))

    def facts(self) -> ModelFacts:
        facts: ModelFacts = self._call(_Host.facts)
        return facts

    def memory(self) -> Memory:
        memory: Memory = self._call(_Host.memory)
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
    """The far end."""

    def __init__(self, engine: str, concurrency: int, pipe: Connection) -> None:
        self._engine, self._concurrency = engine, concurrency
        self._pipe = pipe

    def load(self, path: Path, threads: int, device: str, precision: str | None, plugin_files: Sequence[Path]) -> float:
        plugins.load_plugins(() if self._engine in PEERS else plugin_files)
        start = time.perf_counter()
        if self._engine in PEERS:
            peer, lanes = PEERS[self._engine], threads
            self._run = (peer.load_for_throughput if self._concurrency > 1 else peer.load)(path, threads)
        else:
            from tilework.engine.compiler import compile_model

            hint = "throughput" if self._concurrency > 1 else "latency"
            self._model = compile_model(
                path, device=device, threads=threads, precision=precision, hint=hint, progress=self._report_progress
            )
            self._run, lanes = tilework_runner(self._model), self._model.lanes
        self._lanes = ThreadPoolExecutor(min(lanes, self._concurrency))  # it starts no thread until it is used
        return time.perf_counter() - start

    def run(self, feeds: Feeds) -> Sequence[np.ndarray]:
        self._feeds = feeds
        return self._run(feeds)

    def time_round(self) -> list[float]:
        if self._concurrency == 1:
            return self._time_calls(self._run)

        def client(_: int) -> list[float]:
            return self._time_calls(lambda feeds: self._lanes.submit(self._run, feeds).result())

        with ThreadPoolExecutor(self._concurrency) as clients:
            return [seconds for times in clients.map(client, range(self._concurrency)) for seconds in times]

    def _time_calls(self, run: Run) -> list[float]:
        feeds = self._feeds
        run(feeds)  # wakes the engine's threads and refills the caches
        times: list[float] = []
        end = time.perf_counter() + ROUND_SECONDS
        while (start := time.perf_counter()) < end or len(times) < FEWEST_CALLS:
            run(feeds)
            times.append(time.perf_counter() - start)
        return times

    def facts(self) -> ModelFacts:
        model = self._model
        return ModelFacts(
            model.inputs, model.threads, model.from_cache, model.device_name, model.weight_bytes, model.arena_bytes
        )

    def memory(self) -> Memory:
        return Memory(*(linux.resident_bytes() or (None, None)))

    def _report_progress(self, stage: str, done: int, total: int) -> None:
        self._pipe.send(("progress", (stage, done, total)))


def _end_with_parent() -> None:
    """A parent that is killed cannot end this process, which may be in the middle of an endless run."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _serve(engine: str, concurrency: int, pipe: Connection) -> None:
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
