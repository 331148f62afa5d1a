"""What only users' kernels need of a GPU, in CUDA, in HIP, and under Oclgrind. All of tests/language runs on OpenCL."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl
import toolchains

pytestmark = pytest.mark.toolchain
HERE = Path(__file__).parent
CASES = [
    ("atomics", "colliding_updates_all_count", tl.int8),
    ("atomics", "colliding_updates_all_count", tl.float32),
    ("atomics", "colliding_updates_all_count", tl.int64),
    ("atomics", "each_update_sees_a_different_old_value"),
    ("control_flow", "while_loops_agree_with_python"),
    ("pointers", "pointers_and_offsets_are_carried_through_loops_and_branches"),
    ("reductions", "sorting_and_counting", (5, 3)),
    ("reductions", "scans", (5, 3)),
    ("shapes", "shape_operations", 3),
]


def run_case(file, name, *arguments):
    runpy.run_path(str(HERE.parent / "language" / f"test_{file}.py"))[f"test_{name}"](*arguments)


def test_cases_of_the_language(gpu):
    for case in [*CASES, ("atomics", "a_lock_orders_plain_loads_and_stores")]:
        run_case(*case)


def test_no_case_has_a_race_or_a_stray_access():
    command = [toolchains.require("oclgrind"), "--data-races", "--num-threads", "1", sys.executable, __file__]
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TILEWORK_DEVICE": "opencl"}
    settings |= {"TILEWORK_BUILD_OPTIONS": "", "TILEWORK_WARP": ""}
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert (result.returncode, result.stderr, "Oclgrind" in result.stdout) == (0, "", True)


def test_strided_device_arrays_choose_the_device_and_are_used_in_place(gpu, monkeypatch):
    @tw.jit
    def kernel(x, out, bias):
        out.store([0, 0], x.load([0, 0], [3, 4]) + bias.load([0], [4]))

    helpers = runpy.run_path(str(HERE / "test_dlpack.py"))
    whole, bias = np.arange(48, dtype=np.int8).reshape(6, 8), np.int8([0, 10, 20, 30])
    x = helpers["Foreign"](gpu, whole, lambda x: x[::-2, 1::2])
    out = helpers["Foreign"](gpu, np.zeros_like(whole), lambda x: x[:4, 1:4].T)
    monkeypatch.delenv("TILEWORK_DEVICE")
    compiled = kernel[(1,)](x, out, bias)
    assert gpu.name in repr(compiled)
    assert gpu.kind != "cuda" or ".entry tw_kernel_kernel" in compiled.asm["assembly"]
    found, expected = np.empty_like(whole), np.zeros_like(whole)
    gpu.queue().read(out._buffer, found).wait()
    expected[:4, 1:4] = (whole[::-2, 1::2] + bias).T
    np.testing.assert_array_equal(found, expected)


def test_nvrtc_loads_again_what_another_thread_has_stored(open_gpu):
    """The test driver runs g++'s code and not NVRTC's, so this looks at the instructions."""

    @tw.jit
    def kernel(x, out):
        tl.store(x, tl.load(x) + 1)
        tl.store(out + tl.arange(0, 64), tl.load(x))

    open_gpu("cuda:0")
    compiled = kernel[(1,)](np.int32([4]), out := np.zeros(64, np.int32))
    assert out.tolist() == [5] * 64
    assert "ld.global" in compiled.asm["assembly"].rpartition("bar.sync")[2]


def test_a_repeated_launch_is_recorded_once(gpu, monkeypatch):
    @tw.jit
    def kernel(x, amount):
        x.store([0], x.load([0], [4]) + amount)

    x, driver, graphs = np.zeros(4, np.float32), gpu._adapter._driver, []
    monkeypatch.setattr(
        driver, "instantiate", lambda graph, call=driver.instantiate: graphs.append(graph) or call(graph)
    )
    for amount in (1.0, 1.0, 10.0, 1.0):
        kernel[(1,)](x, amount)
    assert (x.tolist(), len(graphs)) == ([13] * 4, 2)


if __name__ == "__main__":
    print(tw.runtime.device("opencl"))
    for each in CASES:
        run_case(*each)
