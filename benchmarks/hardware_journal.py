"""A pytest plugin for hardware.py. It writes down each test as it starts and ends, and leaves out those written down.

So a crash loses no result, and a new process goes on where the last one stopped. A line of the journal is a JSON list:
a test's name, a status and a detail. The status "complete" says that no test is left.
"""

import json
import re
from pathlib import Path

import pytest

# A test that needs a package which the machine lacks says nothing of the hardware.
_LACKS = re.compile(r"^E +ModuleNotFoundError: (?:No module named '|import of )(?!tilework)(\w+)", re.MULTILINE)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, required=True)
    parser.addoption("--most", type=int, help="run only this many tests")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Journal(config.getoption("journal"), config.getoption("most")))


class Journal:
    def __init__(self, path: Path, most: int | None) -> None:
        self._path, self._most = path, most
        self._left: set[str] | None = None

    def _write(self, test: str, status: str, detail: str = "") -> None:
        with self._path.open("a", encoding="utf-8") as file:
            print(json.dumps([test, status, detail]), file=file)

    def _write_result(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "it is expected to fail"
            self._write(report.nodeid, "skipped", reason.removeprefix("Skipped: "))
        elif lacks := _LACKS.search(report.longreprtext):
            self._write(report.nodeid, "skipped", f"{report.nodeid.partition('::')[0]} needs the module {lacks[1]}")
        else:
            self._write(report.nodeid, report.outcome, f"{report.capstdout}\n{report.longreprtext}" * report.failed)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write_result(report)
            self._left = set()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        done = {json.loads(line)[0] for line in self._path.read_text(encoding="utf-8").splitlines()}
        items[:] = [item for item in items[: self._most] if item.nodeid not in done]
        self._left = {item.nodeid for item in items}

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(nodeid, "started")
        self._left.discard(nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._write_result(report)

    def pytest_sessionfinish(self) -> None:
        if self._left == set():
            self._write("", "complete")
