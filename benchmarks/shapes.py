#!/usr/bin/env python3
"""Measure what a new shape costs: one compiled MiniLM, its first call at each shape against repeated calls.

    python benchmarks/shapes.py [minilm | minilm-int8] [--threads N]

Each order of shapes gets a freshly loaded model, so every shape is new to it. Ascending order is the worst case
for memory, which has to grow at every step. A model's very first call also pays for starting up (threads, first
touch of the weights), so it is made at a shape that is not in the run, and is reported apart.
Length 3 is the worst case for binding a shape, since there is next to no arithmetic to hide it behind.
"""

import argparse
import random
import statistics
import sys
import time
from dataclasses import dataclass

import tilework
import zoo

Shape = tuple[int, int]
SHAPES: list[Shape] = [
    *((1, length) for length in (1, 3, 7, 16, 33, 64, 100, 128, 257, 384, 512)),
    *((2, 5), (2, 200), (3, 77), (4, 31), (4, 512), (8, 12), (8, 128), (13, 45)),
    *((16, 64), (16, 250), (32, 1), (32, 20), (32, 128), (32, 512)),
]
START_UP_SHAPE = (1, 2)
SHORT_SHAPE = (1, 3)
SHORT_TRIALS = 5
REPEATS = 3
RUN_TARGET = 1.3
SHORT_TARGET = 3.0


@dataclass(frozen=True)
class Timing:
    shape: Shape
    first: float
    repeated: float

    @property
    def ratio(self) -> float:
        return self.first / self.repeated

    def __str__(self) -> str:
        return f"{self.shape[0]} x {self.shape[1]}, {1e3 * self.first:.2f} ms against {1e3 * self.repeated:.2f} ms"


def measure(name: str, threads: int | None, shapes: list[Shape], feeds: dict[Shape, zoo.Feeds]) -> list[Timing]:
    model = tilework.compile(zoo.model_path(name), threads=threads)

    def seconds(shape: Shape) -> float:
        start = time.perf_counter()
        model.run(feeds[shape])
        return time.perf_counter() - start

    return [
        Timing(shape, seconds(shape), statistics.median(seconds(shape) for _ in range(REPEATS))) for shape in shapes
    ]


def meets(label: str, ratio: float, target: float, detail: str) -> bool:
    verdict = "" if ratio <= target else "  MISSED"
    print(f"{label:10} first / repeated {ratio:5.2f}  target {target}{verdict}  ({detail})", flush=True)
    return ratio <= target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", nargs="?", default="minilm", choices=["minilm", "minilm-int8"])
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    longest = zoo.tokens(max(batch for batch, _ in SHAPES), max(length for _, length in SHAPES))
    feeds = {
        (batch, length): {name: array[:batch, :length].copy() for name, array in longest.items()}
        for batch, length in [START_UP_SHAPE, *SHAPES]
    }
    orders = {
        "shuffled": random.Random(0).sample(SHAPES, len(SHAPES)),
        "ascending": sorted(SHAPES, key=lambda shape: shape[0] * shape[1]),
    }
    met = []
    for order, shapes in orders.items():
        _, *timings = measure(arguments.name, arguments.threads, [START_UP_SHAPE, *shapes], feeds)
        ratio = sum(timing.first for timing in timings) / sum(timing.repeated for timing in timings)
        worst = max(timings, key=lambda timing: timing.ratio)
        met.append(meets(order, ratio, RUN_TARGET, f"{len(shapes)} shapes; the worst is {worst.ratio:.2f} at {worst}"))
    trials = [
        measure(arguments.name, arguments.threads, [START_UP_SHAPE, SHORT_SHAPE], feeds) for _ in range(SHORT_TRIALS)
    ]
    start_up, typical = (sorted(each, key=lambda t: t.ratio)[SHORT_TRIALS // 2] for each in zip(*trials, strict=True))
    met.append(meets("length 3", typical.ratio, SHORT_TARGET, f"median of {SHORT_TRIALS} loads: {typical}"))
    print(f"{'start-up':10} first / repeated {start_up.ratio:5.2f}  (median of {SHORT_TRIALS} loads: {start_up})")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
