"""An installed Tilework works away from its checkout, with only its required dependencies and no C compiler."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

CHECKOUT = Path(__file__).resolve().parents[1]
DIGITS = CHECKOUT / "src" / "tilework" / "cli" / "digits"


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """The bin folder of a fresh environment. The git URL gives the last commit, not the working tree."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "wheel":
        call(sys.executable, "-m", "build", "--outdir", folder, CHECKOUT)
        (source,) = folder.glob("*.whl")
    else:
        source = f"git+{CHECKOUT.as_uri()}"
    call(sys.executable, "-m", "venv", folder / "venv")
    call(folder / "venv" / "bin" / "python", "-m", "pip", "install", "--no-compile", source, cwd=folder)
    yield folder / "venv" / "bin"
    shutil.rmtree(folder)


@pytest.fixture
def tilework(installed, tmp_path):
    environment = {"PATH": str(installed), "HOME": str(tmp_path), "PYTHONUTF8": "1"}
    environment |= {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    assert not any(shutil.which(tool, path=environment["PATH"]) for tool in ("cc", "gcc", "clang", "as", "ld"))
    return lambda *arguments: call("tilework", *arguments, cwd=tmp_path, env=environment)


def test_type_checkers_are_told_of_its_annotations(installed):
    assert len(list(installed.parent.glob("lib/*/site-packages/tilework/py.typed"))) == 1


def test_a_program_finds_onnxruntime_installed_where_it_is_not(installed, tmp_path):
    script = "import importlib.metadata as m, onnxruntime as ort; print(m.version('onnxruntime') == ort.__version__)"
    assert call(installed / "python", "-m", "tilework.compat.onnxruntime", "-c", script, cwd=tmp_path) == "True\n"


def test_demo_reads_the_digits(tilework):
    accuracies = re.findall(r"([\d.]+)%", tilework("demo").partition("Hottest")[0])
    assert len(accuracies) == 2
    assert min(map(float, accuracies)) >= 97


def test_chat_says_which_extra_it_needs(installed):
    result = subprocess.run([installed / "tilework", "chat", "a.gguf"], capture_output=True, encoding="utf-8")
    assert (result.returncode, result.stderr.splitlines()[-1]) == (2, "hint: pip install 'tilework[llm]'")


def test_run_classifies_a_file_of_pictures(tilework, tmp_path):
    with np.load(DIGITS / "held_out.npz") as held_out:
        pictures, labels = held_out["pictures"], held_out["labels"]
    np.save(tmp_path / "pictures.npy", pictures[:, None] / np.float32(16))
    shutil.copy(DIGITS / "float32.onnx", tmp_path / "model.onnx")
    tilework("run", "model.onnx", "pictures=pictures.npy", "--save", "result.json")
    scores = json.loads((tmp_path / "result.json").read_text())["scores"]
    assert np.mean(np.argmax(scores, axis=1) == labels) >= 0.97
