#!/usr/bin/env python3
"""Each model's share of the processor's limit.

    python benchmarks/limit.py [NAME ...] [--rounds N]

The limit is the time that all cores need for a model's operations at their best rates, in float32 and in int8. A
convolution counts by its definition, so Winograd's method can pass 100%. Rates and times are the best of the rounds.
"""

import argparse
from functools import partial

import tilework
import wide
import zoo
from tilework.profiler.analysis import PEAK_BYTE_FLOPS, PEAK_FLOPS
from tilework.profiler.frames import BYTE_FLOPS, FLOPS
from tilework.profiler.limits import measure_limits
from tilework.profiler.sessions import private_tree
from tilework.runtime.backend import find_backend
from tilework.runtime.timing import call_times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*zoo.MODELS, *wide.WIDE])
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    limits = measure_limits(find_backend("cpu"))
    float_rate, byte_rate = limits[PEAK_FLOPS], limits[PEAK_BYTE_FLOPS]
    print(f"limits: {float_rate / 1e9:.0f} GFLOP/s in float32, {byte_rate / 1e9:.0f} Gop/s in int8")
    for name in arguments.names:
        model, feeds = tilework.compile(zoo.model_path(name), "cpu"), zoo.ENTRIES[name].feeds()
        with private_tree() as tree:
            model.run(feeds)
        frames = list(tree.profile().root.walk())
        operations, on_bytes = (sum(frame.metrics.get(kind, 0) for frame in frames) for kind in (FLOPS, BYTE_FLOPS))
        best = min(call_times(partial(model.run, feeds), least_calls=arguments.rounds))
        least = (operations - on_bytes) / float_rate + on_bytes / byte_rate
        print(f"{name:18} {operations / 1e9:6.2f} Gop  {1e3 * best:7.2f} ms  {least / best:.0%} of the limit")


if __name__ == "__main__":
    main()
