"""Runs the commands and tests of hardware.py in processes of their own, up to a deadline. It needs no package."""

import contextlib
import json
import math
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

CHECKOUT = Path(__file__).resolve().parents[1]
VERDICTS = ("passed", "OUT OF TIME", "FAILED")  # the worst last
OUT_OF_TIME = 124  # a benchmark's exit status when nothing failed but rows were left out, as with `timeout`
TEST_SECONDS = 200  # a test that takes longer has hung
SHOWN_FAILURES, SHOWN_LINES = 30, 25


@dataclass(frozen=True)
class Outcome:
    verdict: str = "passed"
    text: str = ""

    def __add__(self, other: "Outcome") -> "Outcome":
        return Outcome(max(self.verdict, other.verdict, key=VERDICTS.index), f"{self.text}\n{other.text}".strip())


@dataclass(frozen=True)
class TestResult:
    name: str
    status: str  # passed, failed, skipped or unfinished
    detail: str = ""


class Runner:
    """Starts processes on the checkout's source. Leaving its `with` block ends those that still run."""

    def __init__(self, scratch: Path, jobs: int) -> None:
        self.scratch, self.deadline, self._jobs = scratch, math.inf, jobs
        self._running: set[int] = set()
        self._lock = threading.Lock()
        folders = [CHECKOUT / each for each in ("src", "tests", "tests/support", "benchmarks")]
        self._environment = {name: x for name, x in os.environ.items() if name not in ("CI", "TILEWORK_DEVICE")} | {
            "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the machine's own plugins are no part of the tests
            "TILEWORK_CACHE": str(scratch / "cache"),
            "ORT_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "1",
            "COLUMNS": "120",
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def run(self, command: Sequence[object], variables: Mapping[str, str] | None = None) -> Outcome:
        """Run a command, and return all that it printed. At the deadline it is killed, with its children."""
        with tempfile.TemporaryFile() as output:
            settings = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "process_group": 0}
            environment = self._environment | dict(variables or {})
            with self._lock:
                if not self.seconds_left():
                    return Outcome("OUT OF TIME")
                try:
                    process = subprocess.Popen(list(map(str, command)), cwd=CHECKOUT, env=environment, **settings)
                except OSError as error:
                    return Outcome("FAILED", f"{command[0]} cannot be run: {error.strerror}")
                self._running.add(process.pid)
            try:
                status = process.wait(min(self.seconds_left(), 1e6))
            except subprocess.TimeoutExpired:
                status = None
            finally:
                self._kill(process.pid)
            output.seek(0)
            text = output.read().decode(errors="replace").rstrip()
        if status in (None, OUT_OF_TIME):
            return Outcome("OUT OF TIME", f"{text}\nstopped at the time limit")
        return Outcome("FAILED", f"{text}\nended with status {status}") if status else Outcome(text=text)

    def pytest(
        self,
        python: Sequence[str],
        files: Sequence[Path],
        options: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
        most: int | None = None,
    ) -> Outcome:
        """Run test files side by side, or only the first `most` tests of each, and summarize their results."""
        command = [*python, "-m", "pytest", "-p", "hardware_journal", "-p", "no:cacheprovider", "--exitfirst", "-q"]
        command += ["--tb=short", f"--override-ini=faulthandler_timeout={TEST_SECONDS}", *options]
        command += [f"--most={most}"] if most else []
        with ThreadPoolExecutor(self._jobs) as pool:
            try:
                results = list(pool.map(lambda file: self._test_file(command, file, variables), files))
            except BaseException:  # such as Ctrl-C, after which the pool would wait for every file
                self._stop()
                raise
        return summarize([each for of_file in results for each in of_file])

    def _test_file(self, command: list[str], file: Path, variables: Mapping[str, str] | None) -> list[TestResult]:
        """Run one file's tests. After a failure or a crash, a new process takes the rest.

        A faulty kernel spoils its CUDA context, so that every later test in that process would fail too.
        """
        folder, name = Path(tempfile.mkdtemp(dir=self.scratch)), os.path.relpath(file, CHECKOUT)
        (journal := folder / "journal").touch()
        results: dict[str, TestResult] = {}
        while True:
            ended = self.run([*command, f"--journal={journal}", f"--basetemp={folder / 'tmp'}", file], variables)
            known, is_complete = len(results), False
            for line in journal.read_text(encoding="utf-8").split("\n")[:-1]:  # a kill may cut the last one short
                test, status, detail = json.loads(line)
                if status == "complete":
                    is_complete = True
                elif status != "started":
                    results[test] = TestResult(test, status, detail)
                elif test not in results:  # unless a later line says otherwise, the process ended in this test
                    timed_out = ended.verdict == "OUT OF TIME"
                    results[test] = TestResult(test, "unfinished" if timed_out else "failed", ended.text)
            if is_complete:
                return list(results.values())
            if ended.verdict == "OUT OF TIME":
                return [*results.values(), TestResult(f"the rest of {name}", "unfinished")]
            if len(results) == known:  # pytest did not get as far as a test
                return [*results.values(), TestResult(name, "failed", ended.text)]

    def _kill(self, group: int) -> None:
        with self._lock, contextlib.suppress(KeyError, ProcessLookupError):
            self._running.remove(group)
            os.killpg(group, signal.SIGKILL)

    def _stop(self) -> None:
        with self._lock:
            self.deadline, running = 0.0, list(self._running)
        for group in running:
            self._kill(group)


def summarize(results: list[TestResult]) -> Outcome:
    """Count the results, and give the reasons for skips and the end of each failure. No test at all is a failure."""
    counts = Counter(each.status for each in results)
    failures = [each for each in results if each.status == "failed"]
    lines = [", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped", "unfinished"))]
    skips = Counter(each.detail for each in results if each.status == "skipped")
    lines += [f"skipped {count}: {reason}" for reason, count in skips.most_common()]
    lines += [f"unfinished: {each.name}" for each in results if each.status == "unfinished"]
    for number, each in enumerate(failures):
        detail = each.detail.splitlines()[-(SHOWN_LINES if number < SHOWN_FAILURES else 1) :]
        lines += [f"FAILED {each.name}", *(f"    {line[:200]}" for line in detail)]
    if failures or not (counts["passed"] or counts["unfinished"]):
        return Outcome("FAILED", "\n".join(lines))
    return Outcome("OUT OF TIME" if counts["unfinished"] else "passed", "\n".join(lines))
