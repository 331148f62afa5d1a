#!/usr/bin/env python3
"""Prove Tilework on a machine with a GPU and many cores, and write one report.

    python benchmarks/hardware.py [PART ...] [--report FILE] [--seconds N]
    python benchmarks/hardware.py --rehearse       checks this script without a GPU, on the test driver

It runs from a checkout, and installs and downloads nothing. The machine needs NumPy, onnx, llvmlite, ml_dtypes, typer,
rich and the `cuda` extra's packages; pytest and hypothesis for the tests; and PyTorch, Triton, onnxscript and
ONNX Runtime for the benchmarks.

Each part ends within --seconds, and a failure stops nothing else. A later run keeps the report's other parts, so they
can be run one at a time.
"""

import argparse
import importlib.metadata
import os
import platform
import re
import signal
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hardware_steps import CHECKOUT, Outcome, Runner

PACKAGES = r"cuda-|nvidia-(cuda|cublas|cudnn|nvjitlink)|(llvmlite|numpy|onnx|onnxruntime|pytest|torch|triton)$"
SAMPLER_TESTS = "cuda or cupti or nvidia"
LAST_ROW = 0.85  # a benchmark starts no row after this share of its time, so that it can finish and print its means
REHEARSED_TESTS = 1  # of each file, since the test driver is slow
PROBE = """
import sys
from tilework import DeviceError
from tilework.runtime.discovery import device_for_models
try:
    print("the GPU is", device_for_models(sys.argv[1]))
except DeviceError as error:
    sys.exit(str(error))
"""


@dataclass(frozen=True)
class Setup:
    runner: Runner
    device: str
    rehearses: bool

    @property
    def python(self) -> list[str]:
        """The command that starts a program on the GPU."""
        return [sys.executable, "-m", "drivers"] if self.rehearses else [sys.executable]

    def benchmark_options(self) -> list[str]:
        return ["--seconds", f"{LAST_ROW * self.runner.seconds_left():.0f}", *["--tiny"] * self.rehearses]

    def pytest(self, python: list[str], patterns: list[str], *options: str, **variables: str) -> Outcome:
        files = [file for pattern in patterns for file in sorted(CHECKOUT.glob(f"tests/{pattern}.py"))]
        return self.runner.pytest(python, files, options, variables, REHEARSED_TESTS if self.rehearses else None)


def adapter_tests(setup: Setup) -> Outcome:
    """These choose their devices themselves: a real one if there is any, and else a test driver."""
    return setup.pytest([sys.executable], ["gpu/test_*", "runtime/test_*", "precision/test_*"], "-m", "toolchain")


def device_tests(folder: str, setup: Setup) -> Outcome:
    return setup.pytest(setup.python, [f"{folder}/test_*"], "-m", "not toolchain", TILEWORK_DEVICE=setup.device)


def sampler(setup: Setup) -> Outcome:
    tested = setup.pytest([sys.executable], ["profiler/test_gpus"], "-k", SAMPLER_TESTS)
    command = [*setup.python, CHECKOUT / "benchmarks/gpu_sampling.py", "--device", setup.device]
    return tested + setup.runner.run([*command, *["--size", "32"] * setup.rehearses])


def gpu_benchmark(suite: str, setup: Setup) -> Outcome:
    command = [*setup.python, CHECKOUT / "benchmarks/gpu.py", suite, "--device", setup.device]
    return setup.runner.run([*command, *setup.benchmark_options()])


def cpu_scaling(setup: Setup) -> Outcome:
    return setup.runner.run([sys.executable, CHECKOUT / "benchmarks/scaling.py", *setup.benchmark_options()])


# Whether results are right comes before how fast they are.
PARTS: dict[str, Callable[[Setup], Outcome]] = {
    "adapters": adapter_tests,
    "kernels": partial(device_tests, "kernels"),
    "language": partial(device_tests, "language"),
    "sampler": sampler,
    **{suite: partial(gpu_benchmark, suite) for suite in ("matmul", "attention", "models", "conv")},
    "scaling": cpu_scaling,
}
WITHOUT_GPU = {"scaling"}


def describe_machine(setup: Setup) -> Outcome:
    """Say what the machine has. It fails if the GPU cannot run models."""
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions() if each.name}
    versions = [f"{name} {version}" for name, version in sorted(installed.items()) if re.match(PACKAGES, name)]
    lines = [
        f"{platform.platform()}, Python {platform.python_version()}",
        *textwrap.wrap(", ".join(versions), 110, break_on_hyphens=False),
        setup.runner.run(["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv"]).text,
    ]
    lines.append(setup.runner.run([*setup.python, "-m", "tilework", "devices"]).text)
    (probe := setup.runner.scratch / "probe.py").write_text(PROBE)
    return Outcome(text="\n".join(lines)) + setup.runner.run([*setup.python, probe, setup.device])


class Report:
    """A Markdown file with a section for each part. It is saved after each, and keeps the sections of earlier runs."""

    TITLE = "# Tilework on hardware"

    def __init__(self, path: Path, stamp: str) -> None:
        self._path, self._stamp = path, stamp
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        if text and not text.startswith(self.TITLE):
            raise OSError(f"{path} is not a report of this script, so it is left as it is")
        # Output is indented, so only a heading starts a line in this way.
        self._sections = {each.partition(":")[0]: each.strip() for each in re.split(r"(?m)^## ", text)[1:]}
        self._save()

    def add(self, part: str, outcome: Outcome, seconds: float) -> None:
        heading = f"{part}: {outcome.verdict} in {seconds:.0f} s"
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
        self._sections[part] = f"{heading}\n\n{when}, {self._stamp}\n\n{textwrap.indent(outcome.text, '    ')}"
        self._save()
        print(f"{outcome.text}\n== {heading}\n", flush=True)

    def summary(self) -> str:
        headings = {part: section.partition("\n")[0] for part, section in self._sections.items()}
        return "\n".join(f"- {headings.get(part, f'{part}: not run')}" for part in ("machine", *PARTS))

    def _save(self) -> None:
        sections = [f"## {self._sections[part]}" for part in ("machine", *PARTS) if part in self._sections]
        self._path.write_text("\n\n".join([self.TITLE, self.summary(), *sections]) + "\n", encoding="utf-8")


def run_parts(parts: list[str], setup: Setup, report: Report, seconds: float) -> bool:
    """Run each part within its time, and return whether all passed."""
    passed, has_gpu, started = True, True, time.monotonic()
    for part in ("machine", *parts):
        setup.runner.deadline = started + seconds
        if not has_gpu and part not in WITHOUT_GPU:  # its tests would skip, or pass on a test driver
            outcome = Outcome("FAILED", f"there is no {setup.device} device that can run models")
        else:
            outcome = PARTS.get(part, describe_machine)(setup)
        if part == "machine":  # its time counts against the first part, so that one part's whole run keeps the limit
            has_gpu = outcome.verdict == "passed"
            report.add(part, outcome, time.monotonic() - started)
            continue
        report.add(part, outcome, time.monotonic() - started)
        passed, started = passed and outcome.verdict == "passed", time.monotonic()
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--report", type=Path, default=Path("hardware-report.md"))
    parser.add_argument("--seconds", type=float, default=540, help="the limit for each part")
    parser.add_argument("--device", default="cuda", help="on any but CUDA, the peers run on the CPU")
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="test files at once")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes and few tests; needs `make toolchains`")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if arguments.jobs < 1 or not arguments.seconds > 0:
        parser.error("--jobs and --seconds must be positive")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the children are ended too
    with tempfile.TemporaryDirectory(prefix="tilework") as scratch, Runner(Path(scratch), arguments.jobs) as runner:
        commit = runner.run(["git", "describe", "--always", "--dirty"])
        stamp = f"commit {commit.text if commit.verdict == 'passed' else 'unknown'}, on {arguments.device}"
        try:
            report = Report(arguments.report, stamp + ". A REHEARSAL: its times mean nothing." * arguments.rehearse)
        except (OSError, UnicodeError) as error:
            parser.error(str(error))
        setup = Setup(runner, arguments.device, arguments.rehearse)
        passed = run_parts(arguments.parts, setup, report, arguments.seconds)
    print(f"{report.summary()}\nThe report is {arguments.report}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
