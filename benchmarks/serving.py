#!/usr/bin/env python3
"""What a service cares about: requests side by side, and flat memory.

    python benchmarks/serving.py [throughput] [runs] [loads]

It prints the table of docs/serving.md, and ends with status 1 if a target is missed. The times need a quiet machine.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import tilework as tw
import zoo
from tilework.system import host

Row = tuple[str, str, str, bool]  # what, the figure, the target, and whether it is met
MODEL = "minilm"
RUNS, LOADS = 100_000, 200
FLAT_MEGABYTES = 10


def alone(function: Callable[..., float], *arguments: object) -> float:
    """In a process of its own, so that no other engine's threads or memory count."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def mean_seconds(run: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def requests_per_second(hint: str) -> float:
    with tw.compile(zoo.model_path(MODEL), hint=hint) as model:
        feeds = zoo.tokens(1, 16)
        return 200 / mean_seconds(lambda: [each.result() for each in [model.submit(feeds) for _ in range(200)]], 5)


def throughput() -> Iterator[Row]:
    rates = [alone(requests_per_second, hint) for hint in ("latency", "throughput")]
    yield (
        "Requests a second of 16 tokens, by hint",
        "{:.0f} for latency, {:.0f} for throughput".format(*rates),
        "",
        True,
    )


def growth(step: Callable[[], object], count: int) -> float:
    """From the end of the first tenth, by when every cache is full, to the end."""
    for done in range(count):
        if done == count // 10:
            before = host.resident_bytes()[0]
        step()
    return (host.resident_bytes()[0] - before) / 1e6


def growth_over_runs(count: int) -> float:
    """The model is cut after its first matmul, which keeps 100,000 runs to a few minutes."""
    import onnx

    path, random = zoo.model_path(MODEL), np.random.default_rng(0)
    matmul = next(node for node in onnx.load(path).graph.node if node.op_type == "MatMul")
    model = tw.compile(path, outputs=matmul.output[:1])

    def step() -> None:
        batch = random.integers(1, 65)
        ids = random.integers(1000, size=(batch, random.integers(1, 512 // batch + 1)))
        model.run({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})

    return growth(step, count)


def growth_over_loads(count: int) -> float:
    path, feeds = zoo.model_path(MODEL), zoo.tokens(1, 16)

    def step() -> None:
        with tw.compile(path) as model:
            model.submit(feeds).result()

    return growth(step, count)


def runs() -> Iterator[Row]:
    grown = alone(growth_over_runs, RUNS)
    yield f"Growth over {RUNS:,} runs of 2,400 shapes", f"{grown:.1f} MB", "flat", grown < FLAT_MEGABYTES


def loads() -> Iterator[Row]:
    grown = alone(growth_over_loads, LOADS)
    yield f"Growth over {LOADS} loads and closes", f"{grown:.1f} MB", "flat", grown < FLAT_MEGABYTES


CHECKS = {check.__name__: check for check in (throughput, runs, loads)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK")
    names, missed = parser.parse_args().checks or list(CHECKS), False
    if unknown := set(names) - set(CHECKS):
        parser.error(f"there is no check {min(unknown)!r}")
    print("| What | Measured | Target |\n|---|---|---|")
    for name in names:
        for what, figure, target, is_met in CHECKS[name]():
            print(f"| {what} | {figure}{'' if is_met else ', MISSED'} | {target} |", flush=True)
            missed |= not is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
