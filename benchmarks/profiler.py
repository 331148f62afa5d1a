"""What the profiler costs, whether its memory stays flat, and whether its times add up.

    python benchmarks/profiler.py [--model mobilenetv2] [--rounds 20] [--seconds 60]

The exit status is 1 if a target is missed.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import tilework as tw
import zoo
from tilework import profiler
from tilework.system import host

ROUND_SECONDS = 0.6  # longer than the sampler's own period of work, so that each round pays for some
# The options of `start`, and the most that each may cost. "off" shows the noise of the comparison itself.
VARIANTS = {
    "off": (None, None),
    "timing": ({}, 0.03),
    "trace": ({"data": "trace"}, None),
    "sampling, perf": ({"mode": "pcsampling:sampler=perf"}, 0.05),
    "sampling, timer": ({"mode": "pcsampling:sampler=timer"}, 0.05),
    "sampling, interval=100": ({"mode": "pcsampling:interval=100"}, None),
}
MOST_GROWTH = 2 << 20
LEAST_COVERED = 0.95


def runner(name):
    model, feeds = tw.compile(zoo.model_path(name)), zoo.ENTRIES[name].feeds()
    model.run(feeds)
    return lambda: model.run(feeds)


def mean_seconds(run, seconds):
    """A mean, since a median would hide the work that is done only now and then."""
    runs, start = 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < seconds:
        run()
        runs += 1
    return spent / runs


def overhead(run, options, rounds, name):
    """The quartiles of how much slower a round is than the unprofiled one beside it."""

    def one_round(options):
        if options is not None:
            profiler.start(name, **options)
        mean_seconds(run, ROUND_SECONDS / 10)
        seconds = mean_seconds(run, ROUND_SECONDS)
        profiler.finalize()
        return seconds

    ratios = []
    for number in range(rounds):
        first, second = (one_round(each) for each in ((None, options) if number % 2 else (options, None)))
        ratios.append((second / first if number % 2 else first / second) - 1)
    return statistics.quantiles(ratios, n=4)


def growth(run, seconds, name):
    """Over the last three quarters of a sampled session."""
    profiler.start(name, mode="pcsampling")
    scoped = profiler.scope("request", {"images": 1})(run)
    mean_seconds(scoped, seconds / 4)
    before = host.resident_bytes()[0]
    runs = 0.75 * seconds / mean_seconds(scoped, 0.75 * seconds)
    grown = host.resident_bytes()[0] - before
    profiler.finalize()
    return grown, round(runs)


def covered(run, name):
    """The steps' share of the wall time."""
    profiler.start(name)
    with profiler.cpu_timed_scope("all"):
        mean_seconds(run, 3)
    profiler.finalize()
    (scope,) = json.loads(name.with_suffix(".hatchet").read_text())[0]["children"]
    return sum(step["metrics"]["time (ns)"] for step in scope["children"]) / scope["metrics"]["cpu_time (ns)"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="mobilenetv2", choices=list(zoo.ENTRIES))
    parser.add_argument("--rounds", type=int, default=20, help="pairs of rounds for each variant")
    parser.add_argument("--seconds", type=float, default=60, help="of the session whose memory is watched")
    arguments = parser.parse_args()
    run, met = runner(arguments.model), []

    def report(label, text, is_met):
        met.append(is_met)
        print(f"{label:24}{text}{'' if is_met else '   MISSED'}", flush=True)

    print(f"{arguments.model}: {mean_seconds(run, 1) * 1e3:.2f} ms a run")
    with tempfile.TemporaryDirectory() as folder:
        name = Path(folder, "profile")
        for label, (options, most) in VARIANTS.items():
            try:
                low, middle, high = overhead(run, options, max(arguments.rounds, 2), name)
            except tw.DeviceError as error:
                print(f"{label:24}{str(error).splitlines()[0]}")
                continue
            report(label, f"{middle:+.1%} (quartiles {low:+.1%} and {high:+.1%})", most is None or middle < most)
        grown, runs = growth(run, arguments.seconds, name)
        report("memory", f"{grown / 1e6:+.2f} MB over {runs} runs", grown < MOST_GROWTH)
        share = covered(runner("resnet50"), name)
        report("resnet50's steps", f"{share:.1%} of the wall time", LEAST_COVERED < share <= 1)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
