#!/usr/bin/env python3
"""Time Tilework beside ONNX Runtime on 1, 2, 4 and so on up to all of the CPU's cores.

    python benchmarks/scaling.py [--threads N,N] [--rounds N] [--seconds N]

It needs PyTorch, onnxscript and ONNX Runtime, and downloads nothing: the networks have seeded weights. As in race.py,
each engine has its own process, they take turns, and a result must be within 1e-4 (relative L2) of ONNX Runtime's.
After each time stands its speed-up over the first thread count. A ratio is ONNX Runtime's time over Tilework's.
"""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from hardware_steps import OUT_OF_TIME
from tilework.cli.bench.worker import Worker
from tilework.graph.distance import distance

ENGINES = ("tilework", "onnxruntime")
MODELS = (("ResNet-50", 1), ("MiniLM", 1), ("ResNet-50", 16), ("MiniLM", 32))  # each with its batch
TOLERANCE = 1e-4
Feeds = dict[str, np.ndarray]


def thread_counts(cores: int) -> list[int]:
    return sorted({cores, *(1 << power for power in range(cores.bit_length()))})


def export(name: str, batch: int, tiny: bool, path: Path) -> Feeds:
    import torch  # not above, where each engine's process would import it too

    import torch_networks

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.manual_seed(0)
    module, inputs = torch_networks.NETWORKS[name](batch, tiny)
    names = [f"input{number}" for number in range(len(inputs))]
    torch.onnx.export(module.eval(), tuple(inputs), path, input_names=names, external_data=False, verbose=False)
    return {name: x.numpy() for name, x in zip(names, inputs, strict=True)}


def measure(path: Path, feeds: Feeds, threads: int, rounds: int) -> tuple[list[float], float]:
    """Return each engine's seconds, and how far apart their results are."""
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(engine)) for engine in ENGINES]
        for worker in workers:
            worker.load(path, threads)
        error = distance(*(worker.run(feeds)[0] for worker in workers))
        times = [[statistics.median(worker.time_round()) for worker in workers] for _ in range(rounds)]
    return list(map(statistics.median, zip(*times, strict=True))), error


def report(label: str, path: Path, feeds: Feeds, counts: list[int], rounds: int, deadline: float) -> list[bool]:
    """Print a row for each thread count that there is time for, and return whether each was right."""
    first, right = None, []
    for threads in counts:
        if time.monotonic() > deadline:
            break
        seconds, error = measure(path, feeds, threads, rounds)
        first = first or seconds
        cells = (f"{e} {1e3 * t:8.2f} ms ({t1 / t:5.2f})" for e, t, t1 in zip(ENGINES, seconds, first, strict=True))
        right.append(error <= TOLERANCE)
        verdict = f"ratio {seconds[1] / seconds[0]:.2f}  error {error:.1e}{'' if right[-1] else '  WRONG'}"
        print(f"{label:20} {threads:3} threads  {'  '.join(cells)}  {verdict}", flush=True)
    return right


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=lambda text: list(map(int, text.split(","))))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=500, help="no row starts later than this")
    parser.add_argument("--tiny", action="store_true", help="sizes that only show whether the script works")
    arguments = parser.parse_args()
    counts = arguments.threads or thread_counts(len(os.sched_getaffinity(0)))
    if min(*counts, arguments.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    models, rounds = (MODELS[:2], 1) if arguments.tiny else (MODELS, arguments.rounds)
    deadline, right = started + arguments.seconds, []
    with tempfile.TemporaryDirectory() as folder:
        for name, batch in models:
            if time.monotonic() > deadline:
                break
            label, path = f"{name}, batch {batch}", Path(folder, f"{name}-{batch}.onnx")
            try:
                right += report(label, path, export(name, batch, arguments.tiny, path), counts, rounds, deadline)
            except Exception as error:  # the other models are still worth the machine's time
                traceback.print_exception(error, limit=-3)
                print(f"FAILED {label}", flush=True)
                right += [False] * len(counts)
    left = len(models) * len(counts) - len(right)
    print(f"{sum(right)} right, {len(right) - sum(right)} failed, {left} left out for lack of time")
    return OUT_OF_TIME * (left > 0) if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
