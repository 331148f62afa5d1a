import contextlib
import sys

import pytest

from tilework.backends.cpu import compile_pool, llvm
from tilework.backends.cpu.targets import host_target

TEXTS = [f"define i32 @kernel() {{ ret i32 {number} }}" for number in range(6)]


def run(pool: compile_pool.CompilePool, wait: bool = False) -> list[bytes]:
    with contextlib.closing(pool):
        for text in TEXTS:
            pool.add(text)
        if wait:
            pool._join_workers()
        objects = pool.finish()
    assert all(process.returncode is not None for process, _ in pool._workers)
    return objects


@pytest.fixture
def expected() -> list[bytes]:
    return [llvm.object_code(text, host_target()) for text in TEXTS]


def test_other_processes_give_the_same_code(expected, monkeypatch):
    monkeypatch.setattr(llvm, "object_code", None)
    assert run(compile_pool.CompilePool(host_target(), 2), wait=True) == expected


@pytest.mark.parametrize("start", ["raise SystemExit(1)", "print('not a pickle')"])
def test_work_that_a_process_drops_is_done_here(expected, monkeypatch, start):
    monkeypatch.setattr(compile_pool, "_START", start)
    assert run(compile_pool.CompilePool(host_target(), 2), wait=True) == expected


@pytest.mark.parametrize("executable", ["/no/such/python", "/bin/some-server", None])
def test_no_process_is_needed(expected, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    pool = compile_pool.CompilePool(host_target(), 2)
    assert (run(pool), pool._workers) == (expected, [])


def test_what_a_site_prints_at_start_is_not_taken_for_an_answer(expected, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('Tracing is on', flush=True)")  # to pickle, a very long string
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(llvm, "object_code", None)
    assert run(compile_pool.CompilePool(host_target(), 1), wait=True) == expected
