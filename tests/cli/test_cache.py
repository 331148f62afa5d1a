import shutil
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
from numpy.testing import assert_array_equal

from fault_cases import f32, floats, i64
from serving_models import ENDLESS
from tilework.api import compile as compiler
from tilework.api.compile import compile_model
from tilework.backends.cpu import targets
from tilework.backends.cpu.backend import CpuBackend
from tilework.runtime import cache

LEAST, FOREIGN = ("sse4", "neon") if targets.host_architecture() == "x86_64" else ("neon", "sse4")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def move(monkeypatch):
    """Once this has been called, the processor is another model with the least features, and has other cache sizes."""
    other = replace(targets.level_target(LEAST), cpu="generic", l1_bytes=12345)
    return lambda: monkeypatch.setattr(compiler, "find_backend", lambda name: CpuBackend(other))


def test_show_and_clear(succeeds):
    assert "holds 0.0 kB" in succeeds("cache").stdout
    succeeds("run", "relu.onnx")
    (other := cache.folder() / "notes.txt").write_text("mine")
    assert ["plans", "1"] in [line.split()[:2] for line in succeeds("cache", "show").stdout.splitlines()]
    assert "Removed" in succeeds("cache", "clear").stdout
    assert list(cache.folder().iterdir()) == [other]


@pytest.mark.posix
def test_a_warmed_cache_serves_another_processor_and_path(succeeds, move, monkeypatch):
    succeeds("cache", "warm", "relu.onnx", "--cpu", f"{LEAST},{FOREIGN}", "--shared")
    assert {path.stat().st_mode & 0o777 for path in cache.entries()} == {0o644}
    assert cache.folder().stat().st_mode & 0o777 == 0o755
    monkeypatch.setenv("TILEWORK_CACHE", shutil.copytree(cache.folder(), "image"))
    move()
    model = compile_model(shutil.copy("relu.onnx", "moved.onnx"))
    assert model.from_cache
    assert_array_equal(model.run({"x": floats(2, 3)})["y"], floats(2, 3).clip(0))


@pytest.mark.posix
def test_code_for_another_processor_is_never_loaded(succeeds, move):
    better = [level for level in targets.LEVELS if level != LEAST]
    succeeds("cache", "warm", "relu.onnx", "--cpu", ",".join(better))
    move()
    assert not compile_model("relu.onnx").from_cache


def test_a_lesser_level_is_used_only_if_it_was_warmed(monkeypatch):
    monkeypatch.setenv("TILEWORK_CPU", LEAST)
    compile_model("relu.onnx")
    monkeypatch.delenv("TILEWORK_CPU")
    assert not compile_model("relu.onnx").from_cache


def test_warming_reaches_the_plans_inside_a_loop(succeeds, move, monkeypatch):
    onnx.save(ENDLESS, "loop.onnx")
    Path("inputs.json").write_text('{"iterations": 2, "x": [0]}')
    succeeds("cache", "warm", "loop.onnx", "inputs.json", "--cpu", LEAST)
    move()
    monkeypatch.setattr(CpuBackend, "compile_all", lambda *_: pytest.fail("something was compiled"))
    assert compile_model("loop.onnx").run({"iterations": i64(5), "x": f32([1])})["y"] == 6


def test_a_warming_that_fails_says_so(fails, monkeypatch):
    assert "avx512-vnni" in fails("cache", "warm", "relu.onnx", "--cpu", "pentium")
    monkeypatch.setattr(cache.Draft, "publish", lambda *_: None)
    assert "not every plan was kept" in fails("cache", "warm", "relu.onnx")
