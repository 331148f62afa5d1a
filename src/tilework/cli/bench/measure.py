"""The measurements of `tilework bench`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from tilework.cli.bench.worker import MemoryUse, ModelFacts, Worker
from tilework.cli.tensors.feeds import InputRequest
from tilework.cli.terminal import progress_bar
from tilework.core.errors import TileworkError
from tilework.graph.distance import distance
from tilework.system.array_files import flattened

ROUNDS = 5


@dataclass(frozen=True, slots=True)
class Measurement:
    engine: str
    version: str | None
    compile_seconds: float
    call_seconds: list[float]
    memory: MemoryUse
    distance: float | None  # of its farthest output from Tilework's; None for Tilework itself


@dataclass(frozen=True, slots=True)
class Report:
    model: Path
    facts: ModelFacts
    shapes: dict[str, tuple[int, ...]]
    measurements: list[Measurement]  # Tilework's is first
    failures: dict[str, str]  # why a peer could not run the model
    concurrency: int = 1


def benchmark(
    path: Path,
    request: InputRequest,
    peers: list[str],
    device: str,
    threads: int | None,
    precision: str | None = None,
    concurrency: int = 1,
    plugins: Sequence[Path] = (),
) -> Report:
    """Compile and time a model in Tilework and in each peer, on the same inputs."""
    with ExitStack() as stack:
        ours = stack.enter_context(Worker("tilework", concurrency))
        with progress_bar() as progress:
            compile_seconds = {ours: ours.load(path, threads, device, progress, precision, plugins)}
        facts = ours.facts()
        with request.explaining_failure():
            feeds = request.checked_feeds(facts.inputs)  # a peer converts nothing
            expected = ours.run(feeds)

        distances, failures = {}, {}
        with progress_bar() as progress:
            for done, name in enumerate(peers):
                progress(f"loading {name}", done, len(peers))
                peer = stack.enter_context(Worker(name, concurrency))
                try:
                    seconds = peer.load(path, facts.threads)
                    distances[peer] = _farthest(peer.run(feeds), expected)
                    compile_seconds[peer] = seconds
                except TileworkError as error:
                    failures[name] = str(error)
        if failures:
            request.note_made_up()

        times = _time_interleaved(list(compile_seconds))
        measurements = [
            Measurement(w.engine, _version(w.engine), seconds, times[w], w.memory(), distances.get(w))
            for w, seconds in compile_seconds.items()
        ]
        shapes = {name: array.shape for name, array in flattened(feeds).items()}
        return Report(path, ours.facts(), shapes, measurements, failures, concurrency)


def _farthest(result: Any, truth: Any) -> float:
    """The largest distance between corresponding outputs, which may be sequences, maps, strings or empty optionals."""
    if type(result) is not type(truth):
        return np.inf
    if isinstance(truth, list):
        return max(map(_farthest, result, truth), default=0.0) if len(result) == len(truth) else np.inf
    if isinstance(truth, dict):
        pair = (np.array([each[key] for key in truth]) for each in (result, truth))
        return _farthest(*pair) if result.keys() == truth.keys() else np.inf
    if truth is None or truth.dtype.kind in "OU":
        return 0.0 if np.array_equal(result, truth) else np.inf
    return distance(result, truth)


def _time_interleaved(workers: list[Worker]) -> dict[Worker, list[float]]:
    """Time the engines in short alternating rounds, so that a noisy machine slows them all alike.

    No progress bar is drawn, since drawing takes a core.
    """
    times: dict[Worker, list[float]] = {worker: [] for worker in workers}
    for _ in range(ROUNDS):
        for worker in workers:
            times[worker] += worker.time_round()
    return times


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # installed under another name, such as onnxruntime-gpu
        return None
