"""What the CUDA and HIP adapters do beyond the runtime's contract."""

import gc
import importlib
import re
import struct

import numpy as np
import pytest

from drivers import cuda, hip
from drivers.emulator import SOURCE
from small_models import assert_matches, compiled, sample
from tilework import DeviceError
from tilework.backends.cuda import linker
from tilework.backends.streams import clock
from tilework.runtime import CommandList, Program

pytestmark = pytest.mark.toolchain


def two_step_model():
    return compiled("s = Softmax(x)  y = Transpose(s)", {"x": (np.float32, [3, 5])})


def test_a_run_replays_one_graph(gpu, monkeypatch):
    model, x, calls = two_step_model(), sample([3, 5]), []
    driver = gpu._adapter._driver
    for name in ("launch", "instantiate", "launch_executable"):
        method = getattr(driver, name)
        monkeypatch.setattr(driver, name, lambda *rest, n=name, call=method: calls.append(n) or call(*rest))
    for scale in (1, 2, 3):
        powers = np.exp(x.astype(np.float64) * scale)
        assert_matches(model.run({"x": x * scale})["y"], (powers / powers.sum(1, keepdims=True)).T)
    assert calls == ["instantiate", *["launch_executable"] * 3]


def test_a_model_leaves_nothing_in_the_driver(gpu):
    driver = importlib.import_module(f"drivers.{gpu.kind}").emulated_driver()
    gpu.queue().release()  # the first queue makes the device's clock
    gc.collect()
    before = driver.count_live()
    model = two_step_model()
    model.run({"x": sample([3, 5])})
    assert driver.count_live() > before
    del model
    gc.collect()
    assert driver.count_live() == before


def test_cuda_leaves_the_threads_context_as_it_was(open_gpu):
    device = open_gpu("cuda:0")
    from tilework.backends.cuda.driver import call

    before = int(call("cuCtxGetCurrent"))
    with pytest.raises(DeviceError, match="OUT_OF_MEMORY"):
        device.allocate(1 << 50)
    assert int(call("cuCtxGetCurrent")) == before


def test_cuda_links_ptx_that_is_too_new_for_the_drivers_linker(open_gpu):
    cuda.emulated_driver()
    device, ptx = open_gpu("cuda:0"), cuda.il()
    from tilework.backends.cuda.driver import call, cu

    def add(state, text):
        call("cuLinkAddData", state, cu.CUjitInputType.CU_JIT_INPUT_PTX, text + b"\0", len(text) + 1, b"", 0, [], [])

    with device._adapter._driver.current():
        state = call("cuLinkCreate", 0, [], [])
        add(state, re.sub(rb"\.version \S+", b".version 9.0", ptx))
        with pytest.raises(DeviceError, match="UNSUPPORTED_PTX_VERSION"):
            add(state, ptx if cuda.load_compiler().version() > (13, 0) else ptx.replace(b"n 9.0", b"n 9.1"))
        call("cuLinkDestroy", state)
    assert Program.from_il(device, ptx).build().kernel_names == ["add", "place", "scale"]


def test_an_nvjitlink_that_is_older_than_nvrtc_is_named(open_gpu, monkeypatch):
    device, ptx = open_gpu("cuda:0"), re.sub(rb"\.version \S+", b".version 99.0", cuda.il())
    monkeypatch.setattr(linker, "version", lambda: (12, 9))
    with pytest.raises(DeviceError, match=r"(?s)99\.0.*hint: nvJitLink 12.9 is older than NVRTC"):
        Program.from_il(device, ptx).build()


def test_hip_leaves_the_threads_device_as_it_was(open_gpu):
    device = open_gpu("hip:1")
    with pytest.raises(DeviceError, match="OutOfMemory"):
        device.allocate(1 << 50)
    assert device._adapter._driver.runtime.number("hipGetDevice") == 0


def test_hip_refuses_more_threads_than_its_hardware_counts(open_gpu):
    device = open_gpu("hip:0")
    launch = Program.from_source(device, SOURCE).build().kernel("place"), 1 << 24, [device.allocate(4)], 256
    commands = CommandList(device)
    commands.launch(*launch)
    with pytest.raises(DeviceError, match="16777216 work groups of 256 threads are too many"):
        device.queue().launch(*launch)
    with pytest.raises(DeviceError, match="too many"):
        device.queue().submit(commands)


@pytest.mark.parametrize(
    ("name", "driver", "architecture", "words"),
    [
        ("cuda:0", cuda, "sm_75", "does not load on sm_"),
        ("hip:0", hip, "gfx1010", "does not load on gfx"),
        ("hip:0", cuda, "sm_75", "another kind of processor"),
    ],
)
def test_a_binary_for_another_gpu(open_gpu, name, driver, architecture, words):
    binary = driver.load_compiler().translate(SOURCE.encode(), architecture).code
    with pytest.raises(DeviceError, match=words) as caught:
        Program.from_binary(open_gpu(name), binary).build()
    assert caught.value.code.name == "INVALID_BINARY"


def test_a_damaged_binary_never_reaches_the_driver(gpu):
    binary = Program.from_source(gpu, SOURCE).build().binary
    endless = bytearray(binary)
    struct.pack_into("<Q", endless, struct.unpack_from("<Q", binary, 40)[0] + 64 + 32, 1 << 40)  # a section's size
    for damaged in (binary[:40], binary[: len(binary) // 2], binary[:-1], bytes(endless)):
        with pytest.raises(DeviceError, match=r"not a 64-bit ELF file|cut short or damaged"):
            Program.from_binary(gpu, damaged).build()


def test_times_stay_on_one_clock_as_its_anchor_moves(gpu, monkeypatch):
    monkeypatch.setattr(clock, "PRECISE_MILLISECONDS", 0.0)
    queue, buffer, times = gpu.queue(), gpu.allocate(1 << 20), []
    for _ in range(5):
        event = queue.write(buffer, np.zeros(1 << 20, np.uint8))
        times += [event.start_ns, event.end_ns]
    assert times == sorted(set(times))
