"""The test drivers notice what they are there to notice."""

import os
import subprocess
import sys

import numpy as np
import pytest

from drivers import cuda
from tilework import DeviceError
from tilework.runtime import Program, prelude

pytestmark = pytest.mark.toolchain

COPY = "if (t < 16) tw_copy((u8 *)s, 16 * t, x + 4 * t, true); tw_commit_copies(); tw_barrier();"
FAULTS = {
    "a race in shared memory": "s[t] = 1; x[t] = s[63 - t];",
    "a misaligned access": "*(u32x4 *)x = *(u32x4 *)(x + 6);",
    "an access outside the device's memory": "x[t + 1] = 0;",
    "only some threads came to a barrier": "if (t < 32) tw_barrier();",
    "only some lanes came to an instruction of the whole warp": "if (t % 2) x[t] = tw_shuffle_xor(t, 1);",
    "an access to shared memory before the wait for its copy": f"{COPY} tw_wait_for_copies<1>(); x[t] = s[t];",
    "a thread ended with a copy under way": COPY,
}


def run_warp(body: str, x: np.ndarray) -> np.ndarray:
    """Run 32 threads on a copy of `x`, with 4 KB of shared memory in `s`."""
    device = cuda.device()
    source = f"TW_KERNEL(32) void warp(u32 *x) {{ TW_SHARED u32 s[1024]; i32 t = tw_thread(); {body} }}"
    kernel = Program.from_source(device, prelude("cuda") + source).build().kernel("warp")
    queue, buffer, result = device.queue(), device.allocate(x.nbytes), np.empty_like(x)
    queue.write(buffer, x)
    queue.launch(kernel, 1, [buffer], threads=32)
    queue.read(buffer, result).wait()
    return result


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_has_the_layout_of_cutlass(transposed):
    """The layouts are those of SM75_U32x4_LDSM_N and SM75_U16x8_LDSM_T in CuTe's traits, counted in 16-bit elements."""
    body = f"""tw_copy((u8 *)s, 16 * t, x + 4 * t, true); tw_commit_copies(); tw_wait_for_copies<0>(); tw_barrier();
               u32 words[4]; tw_read_fragment{"_transposed" * transposed}(words, (u8 *)s, 16 * t);
               for (i32 i = 0; i < 4; i++) x[4 * t + i] = words[i];"""
    quad, lane, register, half = np.indices((8, 4, 4, 2))
    within = 16 * lane + quad + 8 * half if transposed else 2 * (4 * quad + lane) + half
    np.testing.assert_array_equal(run_warp(body, np.arange(256, dtype=np.uint16)), (within + 64 * register).ravel())


@pytest.mark.parametrize(
    ("access", "needed", "lost"),
    [
        ("x[t] = s[t];", 1, 0),
        ("x[t] = s[t / 2 * 33 % 1024];", 1, 0),  # two lanes may share a word
        ("x[t] = s[2 * t];", 1, 1),
        ("s[32 * t] = t;", 1, 31),
        ("tw_read_fragment(a, (u8 *)s, 16 * t);", 4, 0),
        ("tw_read_fragment(a, (u8 *)s, 64 * t);", 4, 12),
        ("tw_copy((u8 *)s, 32 * t, x, true); tw_commit_copies(); tw_wait_for_copies<0>();", 4, 4),
    ],
)
def test_bank_conflicts_are_counted_between_matrix_instructions(access, needed, lost):
    driver, multiply = cuda.emulated_driver(), "tw_mma_i8(sums, 4, a, a);"
    driver.bank_passes()
    body = f"i32 sums[8]; u32 a[4]; {multiply} {access} {multiply} tw_barrier(); s[32 * t] = 0;"
    run_warp(body, np.zeros(32, np.uint32))
    assert driver.bank_passes() == (needed, lost)


@pytest.mark.parametrize("words", FAULTS)
def test_a_faulty_kernel(words):
    driver, device = cuda.emulated_driver(), cuda.device()
    source = f"TW_KERNEL(64) void faulty(u32 *x) {{ TW_SHARED u32 s[64]; i32 t = tw_thread(); {FAULTS[words]} }}"
    kernel = Program.from_source(device, prelude("cuda") + source).build().kernel("faulty")
    queue = device.queue()
    with pytest.raises(DeviceError) as caught:
        queue.launch(kernel, 1, [device.allocate(256)], threads=64).wait()
    assert caught.value.code.name == "DEVICE_LOST"
    assert driver.complaints() == [f"faulty: {words}"]


def test_misuse_of_the_driver():
    driver = cuda.emulated_driver()
    first, second = (device._adapter._driver for device in cuda.devices())
    with first.current():
        event = first.create_event()
    with pytest.raises(DeviceError, match="INVALID_CONTEXT"):
        first.destroy_event(event)
    with second.current(), pytest.raises(DeviceError, match="INVALID_CONTEXT"):
        second.destroy_event(event)
    with first.current():
        first.destroy_event(event)
        with pytest.raises(DeviceError, match="INVALID_HANDLE"):
            first.destroy_event(event)
    assert len(driver.complaints()) == 3


def test_work_is_put_off_until_it_is_waited_for():
    cuda.emulated_driver()
    queue, buffer, host = cuda.device().queue(), cuda.device().allocate(4), np.zeros(4, np.uint8)
    event = queue.read(buffer, host)
    assert host.tolist() == [0] * 4
    event.wait()
    assert host.tolist() == [0xFF] * 4


def test_an_installed_driver_is_found_and_not_shadowed():
    """To a new process that finds the test driver on its library path, it is the machine's own."""
    script = """if True:
        from drivers import cuda
        from tilework import runtime
        assert cuda.device() is runtime.device("auto") is runtime.device("cuda:0")
        assert cuda.emulated_driver.cache_info().misses == 0
        print(runtime.device("cuda:1").limits.architecture)
    """
    settings = {"LD_LIBRARY_PATH": str(cuda.emulated_driver().path.parent), "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True)
    assert result.stdout == "sm_80\n", result.stderr
