"""optimum and sentence-transformers run unchanged, and give what they give with ONNX Runtime.

They need an older transformers, so they have an environment of their own: `make test-models` builds it inside the
tests' one, and OPTIMUM_ENV names another.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import zoo
from tilework.graph.distance import distance

PYTHON = Path(os.environ.get("OPTIMUM_ENV") or Path(sys.prefix, "optimum"), "bin", "python")
PROGRAM = Path(__file__).with_name("optimum_clients.py")


def call(*arguments):
    assert PYTHON.exists(), f"{PYTHON} is missing; `make test-models` makes it"
    result = subprocess.run([PYTHON, *arguments], capture_output=True, text=True, timeout=850)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def exported():
    if not (folder := zoo.CACHE / "optimum").exists():
        call(PROGRAM, "export", unfinished := folder.with_suffix(".partial"))
        unfinished.rename(folder)
    return folder


@pytest.fixture(scope="module")
def results(exported, tmp_path_factory):
    """With Tilework, and with ONNX Runtime."""
    ours, theirs = (tmp_path_factory.mktemp("optimum") / "results.npz" for _ in range(2))
    call(PROGRAM, "run", exported, theirs)
    call("-m", "tilework.compat.onnxruntime", PROGRAM, "run", exported, ours)
    found = dict(np.load(ours)), dict(np.load(theirs))
    assert [each["engine"] for each in found] == ["tilework.compat.onnxruntime", "onnxruntime"]
    return found


@pytest.mark.parametrize("name", ["minilm unbound features", "minilm bound features", "sentences"])
def test_features_are_the_same(results, name):
    found, expected = (each[name] for each in results)
    assert expected.shape[-1] == 384
    assert distance(found, expected) < 1e-4


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("binding", ["unbound", "bound"])
@pytest.mark.parametrize("model", ["distilgpt2", "t5"])
def test_generation_is_the_same(results, model, binding, beams):
    tokens, logits = ([each[f"{model} {binding} {beams} {kind}"] for each in results] for kind in ("tokens", "logits"))
    np.testing.assert_array_equal(*tokens, strict=True)
    assert len(logits[1]) > 4
    assert distance(*logits) < 1e-4
