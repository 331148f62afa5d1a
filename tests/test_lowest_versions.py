"""The demo and the commands work on the lowest versions that pyproject.toml allows."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from fault_cases import build
from language_models import write_folder, write_gguf

CHECKOUT = Path(__file__).resolve().parents[1]
DIGITS = CHECKOUT / "src" / "tilework" / "cli" / "digits"


def lowest_versions():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = [
        each for name in ("cuda", "images", "llm", "opencl", "bench") for each in project["optional-dependencies"][name]
    ]
    floors = [re.fullmatch(r"([\w-]+)>=([\d.]+)(,<[\d.]+)?", each) for each in project["dependencies"] + extras]
    assert all(floors), "every dependency needs a floor, which must be a release"
    return [f"{floor[1]}=={floor[2]}" for floor in floors if floor[1] != "openvino"]  # it would bring its telemetry


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lowest")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    packages = [CHECKOUT, *lowest_versions(), "soundfile"]  # the last is for a recipe
    subprocess.run([folder / "bin" / "pip", "install", "--quiet", "--no-compile", *packages], check=True)
    yield folder / "bin"
    shutil.rmtree(folder)


@pytest.fixture
def shell(installed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DIGITS / "float32.onnx", "model.onnx")
    kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TILEWORK_CACHE") if name in os.environ}
    environment = kept | {
        "PATH": str(installed),
        "HOME": str(tmp_path),
        "PYTHONUTF8": "1",
        "ORT_DISABLE_TELEMETRY": "1",
    }

    def run(command, status=0):
        result = subprocess.run(command, shell=True, env=environment, capture_output=True, encoding="utf-8")
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run


def test_the_demo(shell):
    accuracies = re.findall(r"([\d.]+)%", shell("tilework demo").partition("Hottest")[0])
    assert [float(each) >= 97 for each in accuracies] == [True, True]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--help", "Compile ONNX models"),
        ("cache warm --help", "--shared"),
        ("--version", "tilework "),
        ("devices", "cpu"),
        ("run model.onnx --seed 1", "scores: float32"),
        ("verify model.onnx", "agrees"),
        ("inspect model.onnx", "steps"),
        ("bench model.onnx --against onnxruntime", "output distance"),
        ("quantize model.onnx", "Saved to"),
        ("tune model.onnx --seconds 2", "Measured"),
        ("profile model.onnx --html page.html && tilework view model.hatchet --source", "dot("),
        ("cache warm model.onnx && tilework cache", "plans"),
    ],
)
def test_a_command(shell, command, expected):
    assert expected in shell(f"tilework {command}")


@pytest.mark.parametrize("write", [write_folder, write_gguf])
def test_a_chat(shell, write):
    write(Path("small"))
    assert "tokens a second" in shell("tilework chat small Hello --max-tokens 5")


def test_a_model_that_is_not_downloaded(shell):
    assert "cannot be downloaded" in shell("HF_HUB_OFFLINE=1 tilework chat owner/model Hello", status=2)


def test_a_bad_option_gives_a_short_message(shell):
    assert "Invalid value for '--threads'" in shell("tilework run model.onnx --threads 0", status=2)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_weights_of_a_type_that_numpy_lacks(shell, dtype):
    graph = "(float[3] x) => (y) { wide = Cast<to = 1>(w) y = Add(x, wide) }"
    model = build(graph, opset=21, w=np.array([1, -2, 3]).astype(dtype))
    onnx.save(model, "narrow.onnx")
    Path("x.json").write_text("[10, 20, 30]")
    shell("tilework run narrow.onnx x.json --save y.json")
    assert json.loads(Path("y.json").read_text()) == {"y": [11, 18, 33]}


def test_the_cuda_compiler_and_profiler_load(shell):
    code = "from tilework.backends.cuda import compiler, cupti, driver; print(compiler.version(), cupti.library())"
    assert re.search(r"\(13, 0\).*libcupti", shell(f"python -c '{code}'"))


@pytest.mark.parametrize(("name", "encoding"), [("voice.flac", "PCM_16"), ("voice.wav", "FLOAT")])
def test_the_recipe_for_a_sound_that_python_cannot_read(shell, name, encoding):
    shell(f"python -c \"import soundfile; soundfile.write('{name}', [[-0.5, -0.5], [0, 0.5]], 8000, '{encoding}')\"")
    shell(shell(f"tilework run model.onnx {name}", status=2).splitlines()[-1])
    assert_allclose(np.load("voice.npy"), np.float32([[-0.5, 0.25]]), atol=1e-4, strict=True)
