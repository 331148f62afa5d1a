"""A fork while another thread is in the middle of something leaves neither process waiting for ever."""

import os
import threading
import time
from contextlib import contextmanager

import pytest

from runtime_checks import in_forked_child, python
from tilework.backends.cpu import llvm
from tilework.backends.cpu.targets import host_target
from tilework.core import forks


@contextmanager
def another_thread_in(work):
    """`work` is given a function to call at the place where the fork is to find it."""
    arrived = threading.Event()
    thread = threading.Thread(target=work, args=[lambda: (arrived.set(), time.sleep(0.2))])
    thread.start()
    assert arrived.wait(60)
    yield
    thread.join()


def holding(lock):
    def work(linger):
        with lock:
            linger()

    return work


def test_a_lock_is_free_in_the_child():
    work = holding(lock := forks.Lock())
    with another_thread_in(work):
        in_forked_child(lambda: work(lambda: None))
    with lock:
        in_forked_child(lambda: work(lambda: None))


def test_a_block_that_forks_ends_in_the_child_too():
    script = """import os
from tilework.core.forks import Lock
with Lock():
    child = os.fork()
print(child and os.wait()[1])"""
    assert python("-c", script).stdout == "0\n0\n"


def test_a_property_can_be_computed_in_the_child():
    class Thing:
        def __init__(self, compute):
            self.compute = compute

        @forks.cached_property
        def value(self):
            return self.compute()

    def check():
        thing = Thing(object)
        assert thing.value is thing.value

    with another_thread_in(lambda linger: Thing(linger).value):
        in_forked_child(check)


def test_a_fork_waits_while_it_is_held_off():
    steps = []

    def work(linger):
        with forks.held_off:
            linger()
            steps.append("ended")

    with another_thread_in(work):
        in_forked_child(steps.pop)


def test_code_loads_in_the_child_while_another_thread_frees_some():
    code = llvm.object_code("define void @f() { ret void }", host_target())
    libraries = [llvm.Library(code, "f")]

    def free(linger):
        callbacks = lambda: None, once(linger)
        llvm.binding.ffi.register_lock_callback(*callbacks)
        libraries.clear()
        llvm.binding.ffi.unregister_lock_callback(*callbacks)

    def once(call):
        calls = [call]
        return lambda: calls and calls.pop()()

    with another_thread_in(free):
        in_forked_child(lambda: llvm.Library(code, "f"))


@pytest.mark.parametrize(("importer", "awaited"), [("tilework.example", True), ("a_server", False)])
def test_a_fork_waits_for_our_own_imports_only(importer, awaited, tmp_path):
    slow = f"from __main__ import arrived, forked\narrived.set()\nforked.wait({0.3 if awaited else 60})\nended = True"
    (tmp_path / "slow.py").write_text(slow)
    script = f"""import os, sys, threading, tilework.core.forks
arrived, forked = threading.Event(), threading.Event()
sys.path.append({os.fspath(tmp_path)!r})
threading.Thread(target=exec, args=["import slow", {{"__name__": {importer!r}}}]).start()
arrived.wait()
if not os.fork():
    os._exit(hasattr(sys.modules["slow"], "ended"))
forked.set()
print(os.wait()[1] != 0)"""
    assert python("-c", script).stdout == f"{awaited}\n"
