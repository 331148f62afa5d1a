#!/usr/bin/env python3
"""Time Tilework beside ONNX Runtime where the cost of running a plan counts: small calls, branches and loops.

    python benchmarks/programs.py [NAME ...] [--threads N] [--rounds N]

    mlp      three small layers at a batch of 1
    silero   the voice detector of the `silero-vad` package, called chunk by chunk with its state fed back
    loop     one call of a Loop of 10,000 small iterations

Each engine lives in its own process. The engines take turns, round after round, so that a noisy machine slows them
alike. A speed-up is the median over rounds of (ONNX Runtime's time / Tilework's time). A timed call takes NumPy arrays
in and gives NumPy arrays out, and it counts only if its results are within 1e-4 (relative L2) of ONNX Runtime's.

silero's file comes from the installed package, or else from its wheel, which `pip download` fetches once.
"""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import tilework
import zoo
from race import FLOAT_TOLERANCE
from tilework.cli.bench.engines import Run, load_onnxruntime, tilework_runner
from tilework.cli.bench.worker import ROUND_SECONDS, SETTLE_SECONDS
from tilework.graph.distance import distance
from tilework.runtime.timing import call_times

ENGINES = ("tilework", "onnxruntime")
CALLS, ITERATIONS = 100, 10_000
RATE, CHUNK, CONTEXT = 16_000, 512, 64  # silero's samples: in a second, in a call, and repeated from the call before
SILERO_FILE = "silero_vad/data/silero_vad.onnx"

Job = Callable[[Run], list[np.ndarray]]  # makes some calls, and returns the results to check


@dataclass(frozen=True)
class Program:
    model: Callable[[], bytes]
    job: Callable[[], Job]
    calls: int  # in one job


def noise(*shape: int, scale: float = 1) -> np.ndarray:
    return np.random.default_rng(shape).normal(0, scale, shape).astype(np.float32)


def parsed(graph: str, **constants: np.ndarray) -> bytes:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> main {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in constants.items())
    return model.SerializeToString()


def mlp_model() -> bytes:
    graph = """(float[1,48] input) => (float[1,12] output) {
        a = Gemm<transB = 1>(input, w0, b0) b = Tanh(a)
        c = Gemm<transB = 1>(b, w1, b1) d = Tanh(c)
        output = Gemm<transB = 1>(d, w2, b2) }"""
    layers = list(enumerate([(128, 48), (128, 128), (12, 128)]))
    weights = {f"w{at}": noise(*shape, scale=shape[1] ** -0.5) for at, shape in layers}
    return parsed(graph, **weights, **{f"b{at}": noise(shape[0], scale=0.1) for at, shape in layers})


def mlp_job() -> Job:
    requests = [{"input": row} for row in noise(CALLS, 1, 48)]
    return lambda run: [run(feeds)[0] for feeds in requests]


def silero_model() -> bytes:
    if (package := importlib.util.find_spec("silero_vad")) and package.origin:  # importing it would import torch
        return (Path(package.origin).parents[1] / SILERO_FILE).read_bytes()
    folder = zoo.CACHE / "silero-vad"
    if not any(folder.glob("*.whl")):
        options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", str(folder)]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, "silero-vad"], check=True)
    with zipfile.ZipFile(max(folder.glob("*.whl"))) as wheel:
        return wheel.read(SILERO_FILE)


def silero_job() -> Job:
    """Streams a buzz whose pitch and loudness rise and fall, as a voice's do."""
    seconds = np.arange(CONTEXT + CALLS * CHUNK) / RATE
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(5 * seconds)) / RATE
    buzz = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 20)) * np.sin(6 * seconds) ** 2
    sound = (0.2 * buzz).astype(np.float32) + noise(len(seconds), scale=0.01)
    chunks, rate = [sound[None, at * CHUNK :][:, : CONTEXT + CHUNK] for at in range(CALLS)], np.array(RATE)

    def stream(run: Run) -> list[np.ndarray]:
        state, results = np.zeros((2, 1, 128), np.float32), []
        for chunk in chunks:
            probability, state = run({"input": chunk, "state": state, "sr": rate})
            results.append(probability)
        return [*results, state]

    return stream


def loop_model() -> bytes:
    graph = """(int64 count, float[1,16] x) => (float[1,16] y, float[n,1,16] all) {
        y, all = Loop(count, , x) <body = step (int64 i, bool go, float[1,16] h)
                => (bool again, float[1,16] next, float[1,16] row) {
            again = Identity(go) p = MatMul(h, w) q = Add(p, x) next = Tanh(q) row = Identity(next) }> }"""
    return parsed(graph, w=noise(16, 16, scale=0.15))


def loop_job() -> Job:
    feeds = {"count": np.array(ITERATIONS), "x": noise(1, 16)}
    return lambda run: list(run(feeds))


PROGRAMS = {
    "mlp": Program(mlp_model, mlp_job, CALLS),
    "silero": Program(silero_model, silero_job, CALLS),
    "loop": Program(loop_model, loop_job, 1),
}
_loaded: list[Callable[[], list[np.ndarray]]] = []  # in an engine's process, its job


def load(engine: str, name: str, path: Path, threads: int) -> np.ndarray:
    """Load a model in this process, and return all the results of its job."""
    if engine == "tilework":
        run = tilework_runner(tilework.compile(path, "cpu", threads))
    else:
        run = load_onnxruntime(path, threads)
    job = PROGRAMS[name].job()
    _loaded.append(lambda: job(run))
    return np.concatenate([x.ravel() for x in job(run)])


def time_round() -> float:
    """Repeat this process's job for a while, and return the median of its seconds."""
    time.sleep(SETTLE_SECONDS)
    return statistics.median(call_times(_loaded[0], ROUND_SECONDS))


def race(name: str, threads: int, rounds: int) -> bool:
    """Print one program's figures, and return whether its results are right."""
    program, spawn = PROGRAMS[name], multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / f"{name}.onnx"
        path.write_bytes(program.model())
        workers = {engine: stack.enter_context(ProcessPoolExecutor(1, spawn)) for engine in ENGINES}
        results = [each.submit(load, engine, name, path, threads).result() for engine, each in workers.items()]
        seconds = [[worker.submit(time_round).result() for worker in workers.values()] for _ in range(rounds)]
    calls = np.median(seconds, axis=0) / program.calls
    times = "  ".join(f"{engine} {1e6 * each:9.2f} us" for engine, each in zip(ENGINES, calls, strict=True))
    speedup, error = statistics.median(peer / own for own, peer in seconds), distance(*results)
    is_right = error <= FLOAT_TOLERANCE
    print(f"{name:8} {times}  speed-up {speedup:.2f}  error {error:.1e}{'' if is_right else '  WRONG'}", flush=True)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    if not set(arguments.names) <= set(PROGRAMS):
        parser.error(f"the programs are {', '.join(PROGRAMS)}")
    verdicts = [race(name, arguments.threads, arguments.rounds) for name in arguments.names]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
