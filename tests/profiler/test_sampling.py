"""PC sampling on the CPU. Work is measured in CPU time, so that a loaded machine gives as many samples."""

import functools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl
from profiles import costly, counts, images, launch_costly, launch_double, line_name, read, samples, spend
from tilework import profiler
from tilework.backends.cpu import linux_sampling, llvm
from tilework.backends.cpu.lower import lower
from tilework.backends.cpu.native.compiler import llvm_module
from tilework.backends.cpu.pool import pool
from tilework.backends.cpu.targets import level_target
from tilework.profiler import cpu_sampling
from tilework.profiler.recorder import recorder
from tilework.profiler.symbols import KernelCode

COSTLY, WAITING = line_name("the costly line"), "<waiting in the pool>"
needs_two_cores = pytest.mark.skipif(pool().size < 2, reason="the pool has no thread on one core")


def facts(name):
    return read(name)[1]["CPU"]["0"]


@pytest.mark.parametrize("comment", ["the costly line", "calls the C library"])
def test_the_costly_line_gets_the_samples(sampler, comment):
    profiler.start("p", mode=f"pcsampling:interval=200:sampler={sampler}")
    spend(0.15, functools.partial(launch_costly, library="library" in comment))
    profiler.finalize()
    assert samples("p") > 100
    assert samples("p", "costly", line_name(comment)) > 0.8 * samples("p")
    assert not any("tilework/language" in path[-1] for path in read("p")[0] if path)
    assert facts("p")["sampler"] == sampler


def test_code_from_the_cache_has_its_lines(sampler):
    launch_costly()
    script = f"""if True:
        import sys, profiles, tilework.profiler
        from tilework.backends.cpu import lower
        lower.lower = None
        tilework.profiler.start("p", mode="pcsampling:interval=200:sampler={sampler}")
        profiles.spend(0.15)
    """
    path = os.pathsep.join([str(Path(__file__).parents[1] / "support"), os.environ.get("PYTHONPATH", "")])
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": path})
    assert samples("p", COSTLY) > 0.8 * samples("p") > 80


@pytest.mark.parametrize("entry", ["start", "decorator"])
def test_the_interval_reaches_the_sampler(sampler, entry):
    for name, interval in [("often", 200), ("seldom", 10_000)]:
        options = {"name": name, "mode": f"pcsampling:sampler={sampler}:interval={interval}"}
        if entry == "start":
            profiler.start(**options)
            spend(0.1)
        else:
            profiler.profile(**options)(spend)(0.1)
        profiler.finalize()
    assert samples("often") > max(100, 4 * samples("seldom"))


def test_the_timer_serves_where_perf_is_refused(monkeypatch):
    def refuse(*arguments):
        raise PermissionError(13, "perf_event_open: Permission denied")

    monkeypatch.setattr(linux_sampling.PerfSampler, "_open", refuse)
    with pytest.raises(tw.DeviceError, match=r"Permission denied\nhint: use sampler=timer"):
        profiler.start("p", mode="pcsampling:sampler=perf")
    profiler.start("p", mode="pcsampling")
    spend(0.3)
    profiler.finalize()
    assert (facts("p")["sampler"], samples("p") > 20) == ("timer", True)
    assert signal.getsignal(signal.SIGPROF) == signal.SIG_DFL


def test_samples_follow_their_thread_scope_and_session(sampler):
    def work(library):
        with profiler.scope(f"library={library}"):
            spend(0.1, functools.partial(launch_costly, library=library))

    launch_costly(library=False), launch_costly(library=True)
    mode = f"pcsampling:interval=200:sampler={sampler}"
    profiler.start("a", mode=mode), profiler.start("b", mode=mode)
    profiler.deactivate(profiler.start("paused", mode=mode))
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, [False, True]))
    profiler.finalize()
    assert samples("a", "library=False", COSTLY) == samples("b", COSTLY) > 30
    assert samples("a", "library=True", line_name("calls the C library")) > 30
    assert samples("paused") == 0


def test_nodes_that_share_a_kernel_get_their_own_samples(model, sampler):
    feeds = images(32)
    profiler.start("p", mode=f"pcsampling:interval=100:sampler={sampler}")
    spend(0.2, lambda: model.run(feeds))
    profiler.finalize()
    for node in ("stem", "first", "second"):
        paths = [path for path in read("p")[0] if len(path) == 2 and path[0].startswith(node)]
        assert any("matmul.py" in line for _, line in paths)


@tw.jit
def uneven(x, iterations):
    """The second program, which is the pool's, takes twice as long as the caller's."""
    tile = x.load([16 * tl.program_id(0)], [16])
    for _ in range(iterations * (1 + tl.program_id(0))):
        tile = tile / 1.5 + 1.0
    x.store([16 * tl.program_id(0)], tile)


@needs_two_cores
def test_the_pools_threads_and_their_waiting_are_sampled(sampler, monkeypatch):
    workers, attribute = set(), cpu_sampling._Batch.attribute
    x = np.ones(32, np.float32)

    def noting(batch, sampled, found):
        workers.update([sampled.worker] * bool(len(found)))
        attribute(batch, sampled, found)

    monkeypatch.setattr(cpu_sampling._Batch, "attribute", noting)
    for _ in range(50):  # on a loaded machine the caller may do everything itself for a while
        profiler.start("p", mode=f"pcsampling:interval=100:sampler={sampler}")
        spend(0.1, lambda: uneven[(2,)](x, 100_000))
        profiler.finalize()
        if 1 in workers and samples("p", WAITING):
            break
    assert workers >= {0, 1}
    assert 0 < samples("p", "uneven", WAITING) < samples("p", "uneven")


def test_lost_samples_are_counted(sampler):
    if sampler == "perf" and tuple(map(int, os.uname().release.split(".")[:1])) < (6,):
        pytest.skip("before Linux 6.0 a loss is told only with the next sample")
    launch_costly()
    profiler.start("p", mode=f"pcsampling:interval=50:sampler={sampler}")
    with recorder.cpu._collecting:  # as if the profiler's thread got no time
        spend(0.4)
    profiler.finalize()
    assert facts("p")["lost_samples"] > 0
    assert 0 < samples("p") < 2 * linux_sampling.RING_SAMPLES


def test_sampling_lets_go_of_threads_and_files(sampler):
    launch_costly(4)
    before = len(os.listdir("/proc/self/fd"))
    profiler.start("p", mode=f"pcsampling:sampler={sampler}")
    for _ in range(20):
        (thread := threading.Thread(target=launch_double)).start()
        thread.join()
    recorder.cpu.collect()
    time.sleep(0.01)
    recorder.cpu.collect()
    assert len(recorder.cpu._threads) <= pool().size
    assert not any(each.running or len(each.waiting) for each in recorder.cpu._threads)
    profiler.finalize()
    assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.parametrize("level", ["avx2", "neon"])
def test_each_architecture_has_a_handler_and_readable_code(level):
    target, x = level_target(level), np.ones(16, np.float32)
    assert llvm.object_code(llvm_module([linux_sampling.on_signal], target.triple), target).startswith(b"\x7fELF")
    function = costly.warmup(x, x.copy(), 2000, False)._function
    code = KernelCode("costly", llvm.object_code(lower(function, target).text, target), target.architecture)
    lines = [str(code.line(at)) for at in range(len(code.instructions))]
    assert lines.count(COSTLY) > len(lines) / 2
    assert not any(each.text.startswith(".byte") for each in code.instructions)
    # A sample counts for the instruction before it, except at the head of a loop.
    kept = [at for at, each in enumerate(code.instructions) if at and code.blamed(each.offset) != at - 1]
    assert 0 < len(kept) < len(lines) / 4
    assert all(code.blamed(code.instructions[at].offset) == at for at in kept)


def test_a_thread_for_each_request_does_not_use_up_the_descriptors(sampler, monkeypatch):
    monkeypatch.setattr("tilework.profiler.cpu_sampling.COLLECTION_SECONDS", 600)
    launch_double()
    profiler.start("p", mode=f"pcsampling:sampler={sampler}:interval=1000000")
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(100):
        (thread := threading.Thread(target=launch_double)).start()
        thread.join()
    assert len(os.listdir("/proc/self/fd")) < before + 50
    profiler.finalize()
    assert counts("p") == {("double",): 100}
