#!/usr/bin/env python3
"""Measure exported libraries from a C program: their speed beside `tilework.compile`, their size, and their start.

    python benchmarks/export.py [NAME ...] [--rounds N] [--cpu LEVELS] [--keep FOLDER]

A NAME is one of zoo.py's, or silero. The start is from launching the C program to its first result, with the weights in
the system's file cache. ONNX Runtime's is from its import, in a Python that has already started and read the inputs.
Each figure is a median over rounds, in which the engines take turns. It needs `cc`.
"""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import export_runner
import startup
import tilework
import zoo
from tilework.runtime.timing import call_times

SECONDS = 0.5  # for which an engine runs in each round
MOST_SLOWDOWN, MOST_START = 1.03, 0.5  # of tilework.compile's time, and of ONNX Runtime's
MOST_BYTES = {"resnet50": 1_000_000}  # of the shared library, for each level


def median_time(model: tilework.Model, feeds: zoo.Feeds) -> float:
    return statistics.median(call_times(partial(model.run, feeds), SECONDS))


def verdict(name: str, what: str, value: float, target: float | None) -> bool:
    is_met = target is None or value <= target
    print(f"{name:14} {what}{f'  target {target:,}' if target else ''}{'' if is_met else '  MISSED'}", flush=True)
    return is_met


def measure(name: str, folder: Path, cpu: str | None, rounds: int) -> int:
    """Print a model's figures, and return how many miss their targets."""
    is_in_zoo = name in zoo.ENTRIES
    path, feeds = (zoo.model_path(name), zoo.ENTRIES[name].feeds()) if is_in_zoo else startup.with_control_flow(name)
    if not (folder / "model.h").exists():
        tilework.export(path, folder, name="model", cpu=cpu, samples=[feeds])
    program, model = export_runner.build(folder, ["cc", "-O2"], shared=True), tilework.compile(path)
    request, figures = [feeds[info.name] for info in model.inputs], []
    for _ in range(rounds):
        outcome = export_runner.run(program, [request], len(model.outputs), seconds=SECONDS)
        peer = startup.one_round(path, feeds, ["onnxruntime"])["onnxruntime"][startup.SECONDS]
        figures.append((outcome.median, median_time(model, feeds), outcome.first_result, peer))
    exported, compiled, start, peer = map(statistics.median, zip(*figures, strict=True))
    slowdown = statistics.median(a / b for a, b, _, _ in figures)
    share = statistics.median(a / b for _, _, a, b in figures)
    levels = (folder / "model.h").read_text().partition("CPU levels ")[2].partition(".\n")[0].split(", ")
    code, weights = ((folder / each).stat().st_size for each in ("libmodel.so", "model.weights"))
    speed = f"a run on {outcome.level} {1e3 * exported:.3f} ms, compile {1e3 * compiled:.3f} ms: {slowdown:.2f}"
    first = f"first result {1e3 * start:.0f} ms, onnxruntime {1e3 * peer:.0f} ms: {share:.2f}"
    size = f"weights {weights:,} bytes, library {code:,} for {', '.join(levels)}: {code // len(levels):,} a level"
    checks = [
        (speed, slowdown, MOST_SLOWDOWN),
        (first, share, MOST_START),
        (size, code / len(levels), MOST_BYTES.get(name)),
    ]
    return sum(not verdict(name, *each) for each in checks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["resnet50", "resnet50-int8", "minilm-int8", "silero"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cpu", metavar="LEVELS", help="default: those of `tilework export`")
    parser.add_argument("--keep", metavar="FOLDER", type=Path, help="keep the exports here, and use any that it has")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root = (arguments.keep or Path(temporary)).absolute()
        return min(1, sum(measure(name, root / name, arguments.cpu, arguments.rounds) for name in arguments.names))


if __name__ == "__main__":
    sys.exit(main())
