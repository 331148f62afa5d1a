"""The thread pool, at sizes and on processors that this machine does not have."""

import os
import re

import numpy as np
import pytest

from runtime_checks import in_forked_child, python
from tilework.backends.cpu import linux, llvm, pool
from tilework.backends.cpu.targets import host_target, level_target

# Each program adds 1 to its own counter, through its worker's scratch.
COUNT = """
define void @kernel(ptr %words, i64 %begin, i64 %end, ptr %scratch, ptr %run) {
entry:
  %counters.at = getelementptr i64, ptr %words, i64 4
  %counters = load ptr, ptr %counters.at
  br label %program
program:
  %number = phi i64 [%begin, %entry], [%next, %program]
  %at = getelementptr i64, ptr %counters, i64 %number
  %old = load i64, ptr %at
  store volatile i64 %old, ptr %scratch
  call i32 @sched_yield()
  %kept = load volatile i64, ptr %scratch
  %new = add i64 %kept, 1
  store i64 %new, ptr %at
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %program, label %done
done:
  ret void
}
declare i32 @sched_yield()
"""


def check_each_program_runs_once(workers, sizes):
    library = llvm.Library(llvm.object_code(COUNT, host_target()), "kernel")
    kernel, counters = pool.NativeKernel(library, library.addresses["kernel"], 8), np.arange(max(sizes)) * 1000
    expected = counters + sum(np.arange(len(counters)) < size for size in sizes)
    words = np.array([(size, 1, 1, 1 << 40, counters.ctypes.data) for size in sizes])
    pool.StepList([(kernel, 1)] * len(sizes), workers).run_at(words.ctypes.data)
    np.testing.assert_array_equal(counters, expected)


def test_a_hundred_workers_run_each_program_once():
    def check():
        linux.usable_cores = lambda: 100
        pool._pools.clear()
        for workers in (100, 3, 65):
            check_each_program_runs_once(workers, [101, 0, 1, 2, 64, 300, 99, 7])
        assert len(pool.pool().threads()) == 99

    in_forked_child(check)


def test_the_pool_stays_within_the_affinity_mask():
    script = """import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from tilework.backends.cpu.pool import pool
print(pool().size)"""
    assert python("-c", script).stdout == "1\n"


@pytest.mark.skipif(linux.usable_cores() < 2, reason="the pool has no thread on one core")
def test_a_forked_child_that_is_pinned_starts_no_workers():
    size = pool.pool().size

    def check():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        check_each_program_runs_once(size, [50, 3])
        assert not pool.pool().threads()

    in_forked_child(check)


def test_the_pool_orders_its_memory_on_arm():
    """x86 orders these accesses by itself, so no run there would show that an ordering is missing."""
    target = level_target("neon")
    text = llvm.assembly(pool.pool_module(target.triple), target)
    serve, run_steps = (re.search(rf"^{name}:.*?^\.Lfunc_end", text, re.S | re.M)[0] for name in ("serve", "run_steps"))
    assert {"ldar", "stlr", "isb"} <= set(serve.split()) & set(run_steps.split())
    assert {"ldaxr", "stlxr"} <= set(text.split())
