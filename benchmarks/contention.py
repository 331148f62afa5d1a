#!/usr/bin/env python3
"""Tilework as a neighbour, beside ONNX Runtime: its slowdown on a busy machine, and what it costs while idle.

    python benchmarks/contention.py [MODEL] [--rounds N]

It prints the table of docs/serving.md, and ends with status 1 if a target is missed. The times need a quiet machine.

There is one busy process for each core, so a fair share is a slowdown of 2. Each round starts new ones, since the
system may settle on another placement of the threads. The second row forces one that it often keeps: an engine's
threads paired with each other, and the busy processes likewise.
"""

import argparse
import contextlib
import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import tilework as tw
import zoo
from tilework.cli.bench.engines import load_onnxruntime
from tilework.runtime.timing import call_times
from tilework.system.host import usable_cores

ENGINES = ("tilework", "onnxruntime")
MOST_SLOWDOWN, MOST_IDLE_MILLISECONDS = 2.6, 5
QUIET_SECONDS, BUSY_SECONDS = 0.3, 1.0


@functools.cache
def runner(engine: str, model: str) -> Callable[[], object]:
    path, feeds = zoo.model_path(model), zoo.MODELS[model].feeds()
    run = tw.compile(path).run if engine == "tilework" else load_onnxruntime(path, usable_cores())
    run(feeds)
    time.sleep(1)  # NumPy's own threads spin for a while too
    return lambda: run(feeds)


def mean_seconds(run: Callable[[], object], duration: float) -> float:
    run()
    return statistics.fmean(call_times(run, duration))


@contextlib.contextmanager
def busy_processes(count: int, cores: Iterable[int]) -> Iterator[None]:
    others = [subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) for _ in range(count)]
    try:
        for process in others:
            os.sched_setaffinity(process.pid, cores)
        time.sleep(0.2)
        yield
    finally:
        for process in others:
            process.kill()
            process.wait()


@contextlib.contextmanager
def own_threads_on(cores: Iterable[int]) -> Iterator[None]:
    before = {thread: os.sched_getaffinity(thread) for thread in map(int, os.listdir("/proc/self/task"))}
    try:
        for thread in before:
            os.sched_setaffinity(thread, cores)
        yield
    finally:
        for thread, mask in before.items():
            os.sched_setaffinity(thread, mask)


def slowdown(engine: str, model: str, stacked: bool = False) -> float:
    """One round's time with busy processes over its time without. `stacked` gives each side half of the cores."""
    run, cores = runner(engine, model), sorted(os.sched_getaffinity(0))
    ours, theirs = (cores[::2], cores[1::2] or cores) if stacked else (cores, cores)
    before = mean_seconds(run, QUIET_SECONDS)
    with busy_processes(len(cores), theirs), own_threads_on(ours) if stacked else contextlib.nullcontext():
        busy = mean_seconds(run, BUSY_SECONDS)
    return busy / statistics.mean([before, mean_seconds(run, QUIET_SECONDS)])


def idle_milliseconds(engine: str, model: str) -> float:
    runner(engine, model)()
    start = time.process_time()
    time.sleep(1)
    return 1e3 * (time.process_time() - start)


stacked_slowdown = functools.partial(slowdown, stacked=True)
ROWS = [  # what, its measurement, its unit and its target
    ("Slowdown while other processes keep every core busy", slowdown, "times", MOST_SLOWDOWN),
    ("The same, with its threads paired on cores", stacked_slowdown, "times", MOST_SLOWDOWN),
    ("Processor time in the second after a run", idle_milliseconds, "ms", MOST_IDLE_MILLISECONDS),
]


def summary(figures: list[float], unit: str) -> str:
    return f"{statistics.median(figures):.1f} {unit} ({min(figures):.1f} to {max(figures):.1f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="mobilenetv2", choices=zoo.MODELS, metavar="MODEL")
    parser.add_argument("--rounds", type=int, default=7)
    options, missed = parser.parse_args(), False
    print(f"Load average before the start: {os.getloadavg()[0]:.1f}. Medians of {options.rounds} rounds, and ranges.\n")
    print("| What | Tilework | ONNX Runtime | Target |\n|---|---|---|---|")
    with contextlib.ExitStack() as stack:
        # Each engine has a process of its own, so that the other's threads do not count. They take turns.
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in ENGINES}
        for what, measure, unit, target in ROWS:
            figures: dict[str, list[float]] = {name: [] for name in ENGINES}
            for name in ENGINES * options.rounds:
                time.sleep(0.2)  # the other engine's threads stop spinning
                figures[name].append(processes[name].submit(measure, name, options.model).result())
            ours, theirs = (summary(figures[name], unit) for name in ENGINES)
            is_met = statistics.median(figures["tilework"]) <= target
            print(f"| {what} | {ours}{'' if is_met else ', MISSED'} | {theirs} | at most {target} {unit} |", flush=True)
            missed |= not is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
