#!/usr/bin/env python3
"""Time `torch.compile(backend="tilework")` beside eager mode and Inductor, on Hugging Face's own modules.

    python benchmarks/torch_compile.py [NAME ...] [--threads N] [--rounds N] [--freezing]

The engines take turns, round after round, so that a noisy machine slows them alike. A timed call takes tensors and
gives the module's own output, under `torch.no_grad()`. Tilework's time includes its check of every weight. A model
counts only if Tilework is within 1e-4 (relative L2) of eager mode, and faster than every other engine.

`--freezing` adds Inductor with frozen weights, which it packs. That mode does not see later changes to them.
Inductor needs a C++ compiler.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModel, AutoModelForImageClassification

import zoo
from tilework.graph.distance import distance
from tilework.runtime.timing import call_times

TOLERANCE = 1e-4
ROUND_SECONDS = 0.25
REST_SECONDS = 0.05  # for the last engine's threads to stop spinning
MODELS = {
    "resnet50": (
        partial(AutoModelForImageClassification.from_pretrained, "microsoft/resnet-50"),
        lambda: {"pixel_values": zoo.photo()["input"]},
    ),
    "minilm": (partial(AutoModel.from_pretrained, "sentence-transformers/all-MiniLM-L6-v2"), zoo.tokens),
}
ENGINES: dict[str, Callable[[Any], Any]] = {
    "tilework": partial(torch.compile, backend="tilework"),
    "eager": lambda module: module,
    "inductor": torch.compile,
    "frozen": partial(torch.compile, options={"freezing": True}),
}


def time_round(call: Callable[[], Any]) -> float:
    time.sleep(REST_SECONDS)
    return statistics.median(call_times(call, ROUND_SECONDS, least_calls=3))


def race(name: str, engines: list[str], rounds: int) -> bool:
    """Print one model's times, and return whether Tilework is right and the fastest."""
    load, feeds = MODELS[name]
    tensors = {key: torch.from_numpy(array) for key, array in feeds().items()}
    torch.compiler.reset()
    calls, results, first = {}, {}, {}
    for engine in engines:
        calls[engine], start = partial(ENGINES[engine](load().eval()), **tensors), time.perf_counter()
        with torch._inductor.config.patch(freezing=engine == "frozen"):  # Dynamo reads this too, and not the option
            results[engine] = calls[engine]()[0].numpy()
        first[engine] = time.perf_counter() - start
    with torch.compiler.set_stance("fail_on_recompile"):
        times = [{engine: time_round(call) for engine, call in calls.items()} for _ in range(rounds)]
    speedups = {engine: statistics.median(each[engine] / each["tilework"] for each in times) for engine in engines}
    for engine in engines:
        print(
            f"{name:9} {engine:9} {1e3 * statistics.median(each[engine] for each in times):7.2f} ms"
            f"  {speedups[engine]:.2f} times Tilework's  first call {first[engine]:5.1f} s"
            f"  error {distance(results[engine], results['eager']):.1e}",
            flush=True,
        )
    is_fastest = all(speedups[engine] > 1 for engine in engines[1:])
    return is_fastest and distance(results["tilework"], results["eager"]) <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--freezing", action="store_true")
    arguments = parser.parse_args()
    if not set(arguments.names) <= set(MODELS):
        parser.error(f"the models are {', '.join(MODELS)}")
    torch.set_num_threads(arguments.threads)
    engines = [engine for engine in ENGINES if arguments.freezing or engine != "frozen"]
    with torch.no_grad():
        verdicts = [race(name, engines, arguments.rounds) for name in arguments.names]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
