"""The manual's links, and the snippets of the pages that no other test runs."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilework as tw
import tilework.language as tl
from small_models import model_of
from tilework.cli.demo import FILES
from tilework.core import plugins

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def run_snippets(page: str, **given) -> dict:
    """From a file, since a kernel needs its source."""
    Path("snippets.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)))
    return runpy.run_path(str(Path("snippets.py").absolute()), given)


@pytest.fixture(autouse=True)
def _folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FILES / "float32.onnx", "model.onnx")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md"])
def test_running_a_model(page):
    (scores,) = run_snippets(page)["results"].values()
    assert scores.shape[1:] == (10,)


def test_kernels():
    x, out = np.arange(3000, dtype=np.float32), np.zeros(3000, np.float32)
    run_snippets("docs/kernels.md", x=x, y=x, out=out)
    np.testing.assert_array_equal(out, 2 * x)


def test_custom_operators():
    before, x = dict(plugins.OPERATORS), np.linspace(-3, 3, 300, dtype=np.float32)
    model = model_of("y = com.example.Swish<beta = 2.0>(x)", {"x": (np.float32, ["n"])})
    model.opset_import.append(onnx.helper.make_opsetid("com.example", 1))
    try:
        run_snippets("docs/operators.md", tw=tw, tl=tl)
        np.testing.assert_allclose(tw.compile(model).run({"x": x})["y"], x / (1 + np.exp(-2 * x)), 1e-5, 1e-7)
    finally:
        plugins.OPERATORS.clear()
        plugins.OPERATORS.update(before)


def test_the_onnx_backend():
    x = np.float32([-1, 2])
    found = run_snippets("docs/models.md", model_proto=model_of("y = Relu(x)", {"x": (np.float32, [2])}), x=x)
    np.testing.assert_array_equal(found["y"], [0, 2])
