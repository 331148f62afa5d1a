"""Each tutorial checks its own results against NumPy."""

import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "examples"
EXAMPLES = [path for path in sorted(FOLDER.glob("*.py")) if "@tw.jit" in path.read_text(encoding="utf-8")]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_tutorial(path, capsys, monkeypatch):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out
