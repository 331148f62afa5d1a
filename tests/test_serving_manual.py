"""The snippets of docs/serving.md run as they are written. Its Ray command is run by tests/models/test_ray.py."""

import re
import shlex
from pathlib import Path

import onnx
import pytest
from typer.testing import CliRunner

from runtime_checks import python
from serving_models import LAYER
from tilework.cli.app import app
from tilework.core import limits

MANUAL = (Path(__file__).parents[1] / "docs/serving.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(LAYER, "model.onnx")


@pytest.mark.parametrize("snippet", re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL), ids=lambda text: "")
def test_python(snippet):
    Path("snippet.py").write_text(snippet)
    assert python("snippet.py").stderr == ""


def test_commands(monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE", "cache")
    commands = re.findall(r"^(?:RUN )?tilework (.*)", MANUAL.replace("/models/model", "model"), re.MULTILINE)
    assert [CliRunner().invoke(app, shlex.split(each, comments=True)).exit_code for each in commands] == [0] * 4


def test_the_stated_limits_are_the_real_ones():
    stated = (
        f"{limits.MAX_NESTING} deep",
        f"{limits.MAX_NODES:,}",
        limits.MAX_RANK,
        f"{limits.MAX_TENSOR_BYTES >> 30} GiB",
    )
    assert [each for each in stated if f"| {each} |" not in MANUAL] == []
