"""Times from device events on every GPU back end, and CUDA's sampling against a test library."""

import ctypes
import importlib
import io
import json
from pathlib import Path

import numpy as np
import pytest

import tilework as tw
from command_line import invoke
from drivers import cuda, emulator
from profiles import convolutions, costly, counts, images, launch_double, line_name, read, samples
from tilework import profiler
from tilework.backends.cuda import cupti
from tilework.profiler import limits
from tilework.runtime import discovery
from tilework.runtime.backend import find_backend

pytestmark = pytest.mark.toolchain
ADDRESSES = 2500  # more than one buffer holds, and more than the kernel has


@pytest.fixture
def use(monkeypatch):
    drivers = []

    def use(kind):
        driver = importlib.import_module(f"drivers.{kind}")
        monkeypatch.setitem(discovery._found, kind, [driver.device()])
        monkeypatch.setenv("TILEWORK_DEVICE", kind)
        if kind == "opencl":
            monkeypatch.setenv("TILEWORK_BUILD_OPTIONS", "-cl-opt-disable")
        else:
            drivers.append(driver)

    yield use
    assert [complaint for driver in drivers for complaint in driver.complaints()] == []


@pytest.fixture
def library(use, monkeypatch):
    built_library = cuda.emulated_cupti()
    use("cuda")
    monkeypatch.setattr(cupti, "library", lambda: built_library)
    built_library.is_idle.restype = ctypes.c_bool
    yield built_library
    assert built_library.is_idle()


def teach_lines(library, cubin):
    """From the table that NVIDIA's compiler wrote."""
    from elftools.elf.elffile import ELFFile  # not above, so that the test on a real GPU needs no pyelftools

    dwarf = ELFFile(io.BytesIO(cubin)).get_dwarf_info(relocate_dwarf_sections=False)
    program = dwarf._parse_line_program_at_offset(0, dwarf.structs)
    for row in (entry.state for entry in program.get_entries() if entry.state):
        file = program["file_entry"][row.file - 1]
        folder = [b"", *program["include_directory"]][file.dir_index]
        library.add_place(ctypes.c_uint64(row.address), folder, file.name, row.line)


def test_a_models_steps_are_timed_by_the_device(use):
    use("opencl")
    model, feeds = tw.compile(convolutions()), images(1)
    expected = model.run(feeds)["y"]
    profiler.start("p"), profiler.start("t", data="trace"), profiler.start("host", backend="cpu")
    with profiler.cpu_timed_scope("run"):
        np.testing.assert_array_equal(model.run(feeds)["y"], expected)
    profiler.finalize()
    frames, devices = read("p")
    (step,) = [metrics for path, metrics in frames.items() if path and path[-1].startswith("first, relu1")]
    assert step.items() >= {"count": 1, "device_type": "OPENCL", "device_id": "0", "flops": 8192 * 65}.items()
    assert 0 < sum(metrics.get("time (ns)", 0) for metrics in frames.values()) < frames["run",]["cpu_time (ns)"]
    assert (list(devices), counts("host")) == (["OPENCL"], {})
    events = json.loads(Path("t.chrome_trace").read_text())["traceEvents"]
    (scope,), kernels = ([event for event in events if event.get("cat") == kind] for kind in ("scope", "kernel"))
    assert len(kernels) == len(counts("p"))
    assert all(scope["ts"] <= x["ts"] <= scope["ts"] + scope["dur"] and x["tid"] != scope["tid"] for x in kernels)


@pytest.mark.parametrize("kind", ["opencl", "hip"])
def test_a_back_end_that_cannot_sample_says_so_and_is_timed(use, kind, monkeypatch):
    use(kind)
    profiler.start("p", mode="pcsampling")
    with pytest.warns(RuntimeWarning, match=f"the {kind} back end cannot sample") as caught:
        launch_double(), launch_double()
    monkeypatch.setenv("TILEWORK_DEVICE", "cpu")
    launch_double()
    profiler.finalize()
    assert len(caught) == 1
    assert counts("p") == {("double",): 2, ("double on cpu:0",): 1}
    assert read("p")[0]["double",]["time (ns)"] > 0


def test_a_gpus_limits_are_measured(use, monkeypatch):
    use("opencl")
    monkeypatch.setattr(limits, "_READ_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "_ITERATIONS", 16)
    measured = limits.measure_limits(find_backend("opencl"))
    assert measured.keys() == {"peak flop/s", "peak byte/s"}
    assert all(1e5 < rate < 1e15 for rate in measured.values())


def test_cuda_samples_have_lines_and_stall_reasons(library):
    x = np.ones(16, np.float32)
    ((loaded, _),) = costly.warmup(x, x.copy(), 50, False)._table.launches
    checksum = cupti.checksum(loaded.code)
    teach_lines(library, loaded.code)
    profiler.start("p", backend="cupti", mode="pcsampling:interval=100")
    for scope, identity in [("ours", checksum), ("another library's", checksum ^ 1)]:
        library.expect_launch(ctypes.c_uint64(identity), loaded.kernel.name.encode(), ctypes.c_size_t(ADDRESSES))
        with profiler.scope(scope):
            costly[(1,)](x, x.copy(), 50, False)
    profiler.finalize()
    frames, devices = read("p")
    assert samples("p") == samples("p", "ours") == 4 * ADDRESSES
    line = frames["ours", "costly", line_name("the costly line")]
    assert line.keys() == {"num_samples", "stalled_long_scoreboard", "stalled_wait"}
    assert line["num_samples"] == 4 * line["stalled_wait"] == line["stalled_long_scoreboard"] + line["stalled_wait"]
    # Each instruction has as many samples, and most of them are in the builtins that this line calls.
    assert line["num_samples"] > (samples("p") - frames["ours", "costly"]["num_samples"]) / 2
    assert frames["ours", "costly"]["time (ns)"] > 0
    assert ctypes.c_uint32.in_dll(library, "period").value == 17  # the nearest to 100 us at 1.5 GHz
    assert devices["CUDA"]["0"]["lost_samples"] == 10
    assert devices["CUDA"]["0"]["unknown_samples"] == 4 * ADDRESSES + 2 * 7  # the other library's, and the driver's
    assert devices["CUDA"]["0"]["failed_samplings"] == 0
    assert "10 lost, 10014 in unknown code\n" in invoke("view", "p.hatchet").output


def fail_once(library, function: bytes, status: int, after: int = 0):
    ctypes.c_char_p.in_dll(library, "failing").value = function
    ctypes.c_int.in_dll(library, "failure").value = status
    ctypes.c_int.in_dll(library, "calls_before_failure").value = after


@pytest.mark.parametrize(
    ("function", "after", "kept"),
    [(b"Start", 0, 0), (b"Stop", 0, 0), (b"GetData", 0, 1024), (b"GetData", 1, 2048), (b"GetCubinCrc", 0, 0)],
)
def test_an_error_from_cupti_loses_samples_and_not_the_run(library, function, after, kept):
    x, results = np.ones(16, np.float32), np.zeros((3, 16), np.float32)
    ((loaded, _),) = costly.warmup(x, results[0], 50, False)._table.launches
    costly[(1,)](x, results[0], 50, False)
    launch = ctypes.c_uint64(cupti.checksum(loaded.code)), loaded.kernel.name.encode(), ctypes.c_size_t(ADDRESSES)
    for _ in range(1 if function == b"Start" else 2):
        library.expect_launch(*launch)
    fail_once(library, function, 8, after)
    profiler.start("p", backend="cuda", mode="pcsampling")
    with pytest.warns(RuntimeWarning, match="OUT_OF_MEMORY\nhint: .* longer interval"), profiler.scope("failed"):
        costly[(1,)](x, results[1], 50, False)
    with profiler.scope("next"):
        costly[(1,)](x, results[2], 50, False)
    profiler.finalize()
    frames, devices = read("p")
    assert results.any()
    assert (results == results[0]).all()
    assert (samples("p", "failed"), samples("p", "next")) == (4 * kept, 4 * ADDRESSES)
    assert frames["failed", "costly"]["time (ns)"] > 0
    assert devices["CUDA"]["0"]["failed_samplings"] == 1
    assert "failed for 1 of the launches" in invoke("view", "p.hatchet").output


def test_a_refusal_by_cupti_is_explained_and_the_run_is_timed(library):
    fail_once(library, b"Enable", 35)
    profiler.start("p", mode="pcsampling")
    with pytest.warns(RuntimeWarning, match="INSUFFICIENT_PRIVILEGES\nhint: let this user"):
        launch_double()
    profiler.finalize()
    assert counts("p") == {("double",): 1}


def test_sampling_on_a_real_nvidia_gpu(use):
    if not emulator.real_devices("cuda"):
        pytest.skip("there is no NVIDIA GPU")
    use("cuda")
    x = np.ones(16 * 4096, np.float32)
    profiler.start("p", backend="cuda", mode="pcsampling")
    costly[(4096,)](x, x.copy(), 2000, False)
    profiler.finalize()
    print(read("p")[1]["CUDA"])  # its counts say why, if there are no samples
    assert samples("p", line_name("the costly line")) > 0.8 * samples("p") > 0
