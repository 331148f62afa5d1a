import os
import subprocess
import sys

import onnx
import pytest
from numpy.testing import assert_array_equal

from fault_cases import build, floats
from tilework import ModelError
from tilework.engine.compiler import compile_model

X = floats(2, 3)


def product(seed):
    return build("(float[n,3] x) => (float[n,4] y) { p = MatMul(x, w) y = Neg(p) }", w=floats(3, 4, seed=seed))


def check(path, seed, cached):
    model = compile_model(path)
    assert model.from_cache == cached
    assert_array_equal(model.run({"x": X})["y"], -X @ floats(3, 4, seed=seed))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path / "cache"))
    onnx.save(product(1), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_warm_start_imports_neither_onnx_nor_the_compiler(path):
    check(path, 1, cached=False)
    script = f"""
import sys, numpy, tilework
print(tilework.compile({str(path)!r}).run({{"x": numpy.float32({X.tolist()})}})["y"].tolist())
print([name for name in ("onnx", "ml_dtypes", "tilework.graph", "tilework.language") if name in sys.modules])
"""
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert lines.splitlines() == [str((-(X @ floats(3, 4, seed=1))).tolist()), "[]"]


def test_a_changed_file_is_compiled_again_even_with_its_old_size_and_time(path):
    check(path, 1, cached=False)
    check(path, 1, cached=True)
    status = path.stat()
    onnx.save(product(2), path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    check(path, 2, cached=False)


def test_changed_external_data_is_read_again(path):
    onnx.save(product(1), path, save_as_external_data=True, location="weights", size_threshold=0)
    check(path, 1, cached=False)
    check(path, 1, cached=True)
    path.with_name("weights").write_bytes(floats(3, 4, seed=2).tobytes())
    check(path, 2, cached=False)


def test_options_have_entries_of_their_own(path):
    check(path, 1, cached=False)
    assert compile_model(path, shapes={"n": 2}).inputs[0].shape == (2, 3)
    assert compile_model(path, outputs=["p"]).outputs[0].name == "p"


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"?", lambda data: b""])
def test_a_damaged_entry_costs_only_a_compile(path, damage):
    check(path, 1, cached=False)
    for entry in path.with_name("cache").iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    check(path, 1, cached=False)
    check(path, 1, cached=True)


def test_a_model_is_not_specialised_from_a_file_that_has_changed(path):
    onnx.save(build("(float[a] x, float[b] z) => (float[] y) { y = Add(x, z) }"), path)
    model = compile_model(path)
    onnx.save(build("(float[a] x, float[b] z) => (float[] y) { y = Sub(x, z) }"), path)
    with pytest.raises((ModelError, ValueError), match="has changed"):
        model.run({"x": floats(1), "z": floats(4)})
