import io
import subprocess
import sys
from importlib.metadata import version

import pytest

from tilework.cli import terminal


def test_version(succeeds):
    assert succeeds("--version").stdout == f"tilework {version('tilework')}\n"


@pytest.mark.parametrize("command", [[], ["run"], ["bench"], ["demo"]])
def test_help_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "tilework", *command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert result.stdout.startswith("Usage: tilework")
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "llvmlite"}


@pytest.mark.parametrize(
    ("is_terminal", "quiet_seconds", "shown"),
    [(True, 0, True), (True, 3600, False), (False, 0, False)],
    ids=["long", "short", "piped"],
)
def test_only_long_work_on_a_terminal_shows_a_bar(monkeypatch, is_terminal, quiet_seconds, shown):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal, "QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(sys, "stderr", stream := Stream())
    with terminal.progress_bar() as progress:
        progress("[/kernels]", 3, 8)
    assert ("[/kernels] 3/8" in stream.getvalue()) == shown
    assert is_terminal or stream.getvalue() == ""
