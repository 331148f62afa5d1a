import contextlib
import functools
import os
import sys
import threading
import time

import pytest

from tilework.backends.cpu import compile_pool, llvm
from tilework.backends.cpu.compile_pool import KERNELS_PER_PROCESS, CompilePool, Job
from tilework.backends.cpu.native import loading
from tilework.backends.cpu.pool import POOL_ENTRIES
from tilework.backends.cpu.targets import baseline_of, host_target
from tilework.runtime import cache
from tilework.system import host

JOBS = [Job(llvm.object_code, (f"define i32 @kernel() {{ ret i32 {number} }}", host_target())) for number in range(6)]


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 3)


@functools.cache
def expected() -> list[bytes]:
    return [job.run() for job in JOBS]


def drain(pool: CompilePool) -> None:
    """Wait until the workers have done all the queued jobs, or failed."""
    for _ in pool._workers:
        pool._waiting.put(None)
    for _, thread in pool._workers:
        thread.join()


def run(processes: int, jobs: list[Job] = JOBS) -> tuple[list[bytes], int]:
    """The jobs' results, and how many of them came from workers."""
    with contextlib.closing(CompilePool()) as pool:
        pool.expect(processes * KERNELS_PER_PROCESS)
        for job in jobs:
            pool.add(job)
        drain(pool)
        delivered = len(pool._results)
        results = list(map(pool.result, jobs))
    assert all(process.returncode is not None for process, _ in pool._workers)
    return results, delivered


def test_other_processes_give_the_same_code():
    assert run(2) == (expected(), len(JOBS))


@pytest.mark.parametrize("start", ["raise SystemExit(1)", "print('not a pickle')"])
def test_work_is_done_here_if_no_process_starts(monkeypatch, start):
    monkeypatch.setattr(compile_pool, "_START", start)
    assert run(2) == (expected(), 0)


def test_a_worker_gets_a_queued_job_before_it_is_ready_and_nobody_waits_for_it(monkeypatch, tmp_path):
    never_ready = f"""
import pathlib, pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
pathlib.Path({str(tmp_path / "code")!r}).write_bytes(pickle.load(sys.stdin.buffer).run())
pathlib.Path({str(tmp_path / "done")!r}).touch()
sys.stdin.read()
"""
    monkeypatch.setattr(compile_pool, "_START", never_ready)
    with contextlib.closing(CompilePool()) as pool:
        pool.add(JOBS[0])
        pool.expect(KERNELS_PER_PROCESS)
        while not (tmp_path / "done").exists():
            assert pool._workers[0][0].poll() is None
            time.sleep(0.01)
        assert pool.result(JOBS[0]) == (tmp_path / "code").read_bytes() == expected()[0]


def test_a_job_that_ends_its_process_raises_its_error_here():
    with pytest.raises(RuntimeError, match="parsing error"):
        run(1, [Job(llvm.object_code, ("not LLVM", host_target())), *JOBS])


@pytest.mark.parametrize("executable", ["/no/such/python", "/bin/some-server", None])
def test_no_process_is_needed(monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert run(2) == (expected(), 0)


def test_what_a_site_prints_at_start_is_not_taken_for_an_answer(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('Tracing is on', flush=True)")  # to pickle, a very long string
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert run(1) == (expected(), len(JOBS))


def test_workers_start_as_work_adds_up_and_leave_a_core_for_the_caller(monkeypatch):
    started, pool = [], CompilePool()
    monkeypatch.setattr(pool, "_start_worker", lambda: started.append(None))
    for kernels, workers in (KERNELS_PER_PROCESS - 1, 0), (1, 1), (1000, 2):
        pool.expect(kernels)
        assert len(started) == workers


def test_only_its_own_thread_and_process_join_an_open_pool(monkeypatch):
    def join() -> CompilePool:
        with compile_pool.compile_pool() as pool:
            joined.append(pool)
            return pool

    joined = []
    with compile_pool.compile_pool() as outer:
        assert join() is outer
        (thread := threading.Thread(target=join)).start()
        thread.join()
        assert joined[-1] is not outer
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: -1)
            assert join() is not outer
    assert join() is not outer


def test_a_worker_builds_native_code_ahead_of_its_use(monkeypatch, tmp_path):
    target = baseline_of(host_target())
    own = loading.object_code(POOL_ENTRIES, target)
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    monkeypatch.setattr(loading, "_linked", set())
    monkeypatch.setattr(llvm, "object_code", None)
    with compile_pool.compile_pool() as pool:
        loading.start_building(POOL_ENTRIES, KERNELS_PER_PROCESS)
        drain(pool)
        assert loading.object_code(POOL_ENTRIES, target) == own
    assert len(cache.entries()) == 1
    with compile_pool.compile_pool() as pool:
        loading.start_building(POOL_ENTRIES, KERNELS_PER_PROCESS)
        assert not pool._workers
