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

FAULTS = {
    "a race in shared memory": "s[t] = 1; x[t] = s[63 - t];",
    "a misaligned access": "*(u32x4 *)x = *(u32x4 *)(x + 6);",
    "an access outside the device's memory": "x[t + 1] = 0;",
    "only some threads came to a barrier": "if (t < 32) tw_barrier();",
    "only some lanes came to an instruction of the whole warp": "if (t % 2) x[t] = tw_shuffle_xor(t, 1);",
}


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
