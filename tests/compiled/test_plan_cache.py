import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from fault_cases import build, floats
from runtime_checks import in_forked_child
from small_models import compiled, sample
from tilework import ModelError
from tilework.api.compile import compile_model
from tilework.executor import model_source as identity
from tilework.runtime import cache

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


@pytest.mark.parametrize("is_replaced", [False, True], ids=["deleted", "replaced"])
def test_a_model_outlives_its_file(path, is_replaced):
    text = "(float[a] x, float[b] z, float[1] w) => (float[] y) { t = Add(x, z) y = Mul(t, w) }"
    onnx.save(build(text, w=np.float32([2])), path)
    model, x, z = compile_model(path), floats(1), floats(4)
    path.unlink()
    if is_replaced:
        onnx.save(build(text.replace("Add", "Sub"), w=np.float32([2])), path)
    np.testing.assert_array_equal(model.run({"x": x, "z": z})["y"], (x + z) * 2)
    np.testing.assert_array_equal(model.run({"x": z, "z": z, "w": [3]})["y"], (z + z) * 3)


def test_a_model_that_has_moved_is_found_with_its_external_data(path, tmp_path):
    for seed, name in [(1, "first"), (2, "second")]:  # the same graph, and other weights
        (tmp_path / name).mkdir()
        onnx.save(product(seed), tmp_path / name / "m", save_as_external_data=True, location="w", size_threshold=0)
        check(tmp_path / name / "m", seed, cached=False)
    for seed, name in [(1, "first"), (2, "second")]:
        check(shutil.copytree(tmp_path / name, tmp_path / f"{name} copy") / "m", seed, cached=True)


def test_a_large_file_is_hashed_once_for_each_version(path, monkeypatch):
    def save(seed):
        (model := product(seed)).doc_string = " " * (5 << 20)
        onnx.save(model, path)

    for seed in (1, 2):
        save(seed)
        check(path, seed, cached=False)
    identity._remembered.cache_clear()
    monkeypatch.setattr(identity, "_hash", lambda path: pytest.fail("it was hashed again"))
    check(path, 2, cached=True)


@pytest.mark.parametrize("external", [False, True])
def test_a_file_that_changes_during_a_compile_leaves_no_wrong_plan(path, external):
    def save(seed):
        path.with_name("w").unlink(missing_ok=True)
        onnx.save(product(seed), path, save_as_external_data=external, location="w", size_threshold=0)

    def change(stage, done, total):
        if stage == ("optimizing the graph" if external else "reading the model"):
            time.sleep(0.02)  # the file system's clock is coarse
            save(2)

    save(1)
    compile_model(path, progress=change)
    check(path, 2, cached=False)
    save(1)
    check(path, 1, cached=False)


@pytest.mark.posix
def test_a_kill_during_a_write_leaves_no_entry_and_its_remains_are_swept_up(path):
    def work():
        checksum = cache._checksum
        cache._checksum = lambda name, data: signal.raise_signal(9) if name.endswith(".plan") else checksum(name, data)
        compile_model(path)

    (process := multiprocessing.get_context("fork").Process(target=work)).start()
    process.join()
    assert process.exitcode == -9
    (remains,) = cache.folder().glob("*.partial")
    check(path, 1, cached=False)
    cache.trim()
    assert remains.exists()  # it could be another process's work in progress
    os.utime(remains, (0, 0))
    cache.trim()
    assert not remains.exists()
    check(path, 1, cached=True)


@pytest.mark.posix
def test_eight_processes_compile_at_once(path):
    def work():
        together.wait()
        assert_array_equal(compile_model(path, device="cpu").run({"x": X})["y"], -X @ floats(3, 4, seed=1))

    forking = multiprocessing.get_context("fork")
    together, processes = forking.Barrier(8), [forking.Process(target=work) for _ in range(8)]
    for process in processes:
        process.start()
    assert [(process.join(), process.exitcode)[1] for process in processes] == [0] * 8
    assert not list(cache.folder().glob("*.partial"))
    check(path, 1, cached=True)


def test_a_full_disk_costs_only_a_compile(path):
    def in_child():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # writes then fail midway, as on a full disk
        check(path, 1, cached=False)
        check(path, 1, cached=False)

    in_forked_child(in_child)
    assert not list(cache.folder().iterdir())


@pytest.mark.posix
def test_a_home_that_cannot_be_written_costs_only_a_compile(path, monkeypatch):
    for name in ("TILEWORK_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(path))  # a file, since root can write to any folder
    check(path, 1, cached=False)
    check(path, 1, cached=False)


@pytest.mark.posix
def test_an_entry_that_others_could_write_is_not_run(path):
    check(path, 1, cached=False)
    for entry in cache.entries():
        entry.chmod(0o666)
    check(path, 1, cached=False)


def test_the_least_recently_used_entries_go_first_and_other_files_stay(path, monkeypatch):
    keys = [cache.key("kernel", number) for number in range(5)]
    for age, key in enumerate(keys):
        cache.store(key, [bytes(1000)])
        os.utime(cache.folder() / key, (age, age))
    (cache.folder() / "notes.txt").write_bytes(bytes(5000))
    cache.load(keys[0])
    monkeypatch.setattr(cache, "SIZE_LIMIT", 4500)
    cache.trim()
    assert {each.name for each in cache.folder().iterdir()} == {keys[0], *keys[2:], "notes.txt"}


def test_an_entry_over_the_limit_is_kept_until_it_has_long_been_unused(path, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 4500)
    cache.store(large := cache.key("plan", "large"), [bytes(10_000)])
    os.utime(cache.folder() / large, (0, 0))
    for number in range(3):
        assert (cache.folder() / large).exists()
        cache.store(cache.key("plan", number), [bytes(9000)])
        cache.trim()
    assert len(cache.entries()) == 3
    assert cache.load(large) is None


def test_a_compile_that_fails_after_packing_leaves_no_entry(monkeypatch, tmp_path):
    def fail(*_):
        assert [path.suffix for path in cache.entries() if ".plan" in path.name] == [".partial"]
        raise KeyboardInterrupt

    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path / "own"))
    monkeypatch.setattr("tilework.compiler.pipeline.build_block", fail)
    with pytest.raises(KeyboardInterrupt):
        compiled("y = Add(x, w)", {"x": (np.float32, [3])}, w=sample([3]))
    assert not [path for path in cache.entries() if ".plan" in path.name]
