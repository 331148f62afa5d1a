"""What is Level Zero's own: its header, its compiler, its clock and its driver's failures."""

import ctypes
import gc
import os
import re
import subprocess

import numpy as np
import pytest

import gpu_code
import tilework as tw
import toolchains
from drivers import level_zero
from runtime_checks import fails_with
from tilework.backends import binaries, spirv
from tilework.backends.level_zero import api, ocloc
from tilework.backends.level_zero.adapter import LevelZeroAdapter
from tilework.backends.level_zero.clock import Clock
from tilework.cli.devices import list_devices
from tilework.compat.onnxruntime import get_available_providers
from tilework.runtime import CommandList, Program, discovery


def header_facts():
    """What api.py says, as C expressions and their values."""
    yield from ((f"ZE_{constant}", value) for constant, value in api.ZE.__members__.items())
    yield from ((f"ZE_RESULT_ERROR_{name}", value) for value, (name, _) in api.ERRORS.items())
    yield f'__builtin_strcmp(ZE_MODULE_PROGRAM_EXP_NAME, "{api.LINK_EXTENSION.decode()}")', 0
    for name, structure in vars(api).items():
        if name.startswith("ze_"):
            fields = [field for field, _ in structure._fields_]
            if issubclass(structure, api.Typed):
                fields += ["stype", "pNext"]
                yield f"ZE_STRUCTURE_TYPE_{structure.STYPE[0]}", structure().stype
                assert structure.STYPE[0].startswith(name[3:-2].upper())
            yield f"sizeof({name})", ctypes.sizeof(structure)
            for field in fields:
                yield f"offsetof({name}, {field})", getattr(structure, field).offset
                yield f"sizeof((({name} *)0)->{field})", getattr(structure, field).size


def parameter_facts(header):
    for name, ours in api.FUNCTIONS.items():
        theirs = re.search(rf"\n{name}\((.*?)\);", header, re.DOTALL)[1].split(",")
        for our, their in zip(ours, (each.rsplit(maxsplit=1)[0] for each in theirs), strict=True):
            yield f"sizeof({their})", ctypes.sizeof(our)
            if issubclass(our, ctypes._Pointer):
                yield f"sizeof(*({their})0)", ctypes.sizeof(our._type_)
                if issubclass(our._type_, ctypes.Structure):
                    assert f"{our._type_.__name__}*" in their.split()


@pytest.mark.toolchain
def test_every_structure_constant_and_function_matches_the_header():
    level_zero.library()
    gcc, include = toolchains.require("gcc"), "#include <level_zero/ze_api.h>\n"
    header = subprocess.run([gcc, "-E", "-P", "-xc", "-"], input=include, text=True, capture_output=True).stdout
    facts = [*header_facts(), *parameter_facts(header)]
    text = include + "".join(f"_Static_assert({fact} == {int(value)});\n" for fact, value in facts)
    result = subprocess.run([gcc, "-fsyntax-only", "-xc", "-"], input=text, text=True, capture_output=True)
    assert result.returncode == 0, [text.splitlines()[int(n) - 1] for n in re.findall(r">:(\d+):", result.stderr)]


@pytest.mark.toolchain
def test_the_validation_layer_is_on():
    gpu, description = level_zero.device()._adapter._gpu, api.ze_command_list_desc_t(commandQueueGroupOrdinal=1)
    description.stype = api.ze_fence_desc_t().stype  # the test driver does not look at it
    with fails_with("INVALID_ARGUMENT"):
        gpu.ze.create("zeCommandListCreate", gpu.context, gpu.handle, description)


@pytest.mark.toolchain
def test_limits_are_the_drivers():
    device = level_zero.device()
    limits = device.limits
    assert (device.name, device.description, device.is_gpu) == ("level_zero:0", "Test driver", True)
    assert (limits.warp_widths, limits.max_threads, limits.shared_bytes) == ((32, 16, 8), 512, 65536)
    assert limits.features == {"float16", "float64", "exact_division", "il", "link"}
    assert re.search(r"ocloc \d+\.\d+", limits.compiler)
    with fails_with("DEVICE_NOT_FOUND"):
        tw.runtime.device("level_zero:1")  # the driver's other device is an NPU


@pytest.mark.toolchain
def test_a_binary_from_a_vendors_tool_runs_and_leaves_nothing_behind():
    device, alive = level_zero.device(), ctypes.c_int.in_dll(level_zero.library(), "alive")

    def scaled():
        native, _, _ = binaries.unseal("level_zero", Program.from_il(device, level_zero.il()).build().binary)
        program = Program.from_binary(device, native).build()
        assert sorted(program.kernel_names) == ["add", "place", "scale"]
        queue, commands, x, result = device.queue(), CommandList(device), device.allocate(8), np.zeros(2, np.float32)
        commands.launch(program.kernel("scale"), 2, [x, np.float32(3), np.int64(2)])
        queue.write(x, np.float32([1, 2]))
        queue.submit(commands)
        queue.read(x, result).wait()
        assert alive.value > before
        return result.tolist()

    gc.collect()
    before = alive.value
    assert scaled() == [3, 6]
    gc.collect()
    assert alive.value == before


@pytest.mark.toolchain
def test_a_lost_device_is_an_error():
    device, lost = level_zero.device(), ctypes.c_int.in_dll(level_zero.library(), "device_is_lost")
    queue, x = device.queue(), device.allocate(4)
    event = queue.write(x, bytes(4))
    lost.value = 1
    try:
        for call in (event.wait, lambda: event.end_ns, lambda: queue.write(x, bytes(4))):
            with fails_with("DEVICE_LOST", "ZE_RESULT_ERROR_DEVICE_LOST"):
                call()
        queue.release()
    finally:
        lost.value = 0


@pytest.mark.toolchain
@pytest.mark.parametrize("label", ["softmax", "transpose", "gather"])
def test_a_model_runs(label):
    case = gpu_code.CASES[label]
    case.check(tw.compile(case.model, device=level_zero.device().name).run(case.feeds)["y"])


@pytest.mark.toolchain
@pytest.mark.parametrize("label", gpu_code.CASES)
def test_library_kernels_compile_to_valid_spirv(label):
    toolchains.x86_only("ocloc")
    toolchains.require("ocloc")
    for _, source in gpu_code.case_sources(gpu_code.CASES[label], gpu_code.target_for("opencl", "Intel", 32)):
        code = ocloc.to_spirv(source.text).code
        result = subprocess.run([toolchains.require("spirv-val"), "-"], input=code, capture_output=True)
        assert result.returncode == 0, result.stderr
        assert list(spirv.signatures(code)) == [source.name]


def test_a_missing_compiler_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert ocloc.version() == "no ocloc"
    with fails_with("COMPILER_NOT_AVAILABLE", "install the package intel-ocloc"):
        ocloc.to_spirv(level_zero.SOURCE)


@pytest.mark.toolchain
def test_without_ocloc_a_gpu_takes_spirv_but_is_not_offered(monkeypatch, tmp_path, capsys):
    gpu, il = level_zero.device()._adapter._gpu, level_zero.il()
    monkeypatch.setattr(discovery, "_found", dict.fromkeys(discovery.GPU_KINDS, "absent"))
    for path, offered in (os.environ["PATH"], True), (str(tmp_path), False):
        monkeypatch.setenv("PATH", path)
        discovery._found["level_zero"] = [device := tw.runtime.Device(LevelZeroAdapter(0, gpu))]
        list_devices()
        assert ("cannot run models: Level Zero takes SPIR-V" not in capsys.readouterr().out) == offered
        assert (tw.runtime.device("auto") is device) == offered
        assert ("LevelZeroExecutionProvider" in get_available_providers()) == offered
    assert "add" in Program.from_il(device, il).build().kernel_names


def test_a_missing_loader_says_what_to_install(monkeypatch):
    monkeypatch.setattr(api, "LIBRARY", "libze_absent.so.1")
    with fails_with("DEVICE_NOT_FOUND", "was not found; install the Level Zero loader"):
        api.Loader()


def test_the_clock_counts_the_wraps_of_a_short_counter():
    rate, bits = 19_200_000, 36  # it wraps every hour
    clock, first = Clock(rate, bits), 2**bits - rate
    for seconds in (0, 5, 3, 100_000, 100_001):  # the first wraps while it runs, and the third is read out of order
        start, end = first + seconds * rate, first + (seconds + 2) * rate
        times = clock.times((seconds + 777) * 10**9 + 12_345, start % 2**bits, end % 2**bits)
        assert times == (start * 10**9 // rate, end * 10**9 // rate)
