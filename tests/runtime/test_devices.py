"""Finding devices, listing them, and what they give a compiler."""

import importlib
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import runtime_saxpy
import tilework as tw
from runtime_checks import fails_with, python
from tilework import runtime
from tilework.cli.devices import list_devices
from tilework.runtime import discovery

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def machine(monkeypatch):
    """Pretend that the GPU drivers found these devices. Each is given as whether it is a GPU."""

    def install(**kinds):
        found = {kind: f"no {kind} driver; install one" for kind in discovery.GPU_KINDS}
        limits = runtime.Limits("opencl", "chip", "compiler 1.0", (), 1, 0, 7, frozenset())
        alike = {"description": "Card", "limits": limits, "missing_compiler": None}
        for kind, gpus in kinds.items():
            found[kind] = [
                runtime.Device(SimpleNamespace(kind=kind, index=index, is_gpu=gpu, **alike))
                for index, gpu in enumerate(gpus)
            ]
        monkeypatch.setattr(discovery, "_found", found)

    return install


def test_a_device_describes_itself(driver, device):
    limits = device.limits
    assert device.name == f"{driver.__name__.removeprefix('drivers.')}:0" == f"{device.kind}:0"
    assert all([device.description, limits.architecture, limits.compiler, limits.max_threads, limits.compute_units])
    assert limits.dialect == {"cpu": "llvm", "level_zero": "opencl"}.get(device.kind, device.kind)


def test_names_find_one_object_each(machine):
    machine(cuda=[True, True], opencl=[False])
    assert [each.name for each in runtime.devices()] == ["cpu:0", "cuda:0", "cuda:1", "opencl:0"]
    assert [runtime.device(name) for name in ("cpu", "cuda", "cuda:1", "opencl:0")] == runtime.devices()


@pytest.mark.parametrize(
    ("kinds", "chosen"),
    [
        ({}, "cpu:0"),
        ({"opencl": [False]}, "cpu:0"),
        ({"opencl": [False, True]}, "opencl:1"),
        ({"opencl": [True], "hip": [True]}, "hip:0"),
    ],
)
def test_auto_prefers_a_real_gpu_on_its_vendors_driver(machine, kinds, chosen):
    machine(**kinds)
    assert runtime.device("auto").name == chosen


def test_an_absent_device_is_an_error(machine):
    machine(cuda=[True])
    with fails_with("DEVICE_NOT_FOUND", "no hip driver; install one"):
        runtime.device("hip")
    with fails_with("DEVICE_NOT_FOUND", "there is: cuda:0"):
        runtime.device("cuda:1")
    with fails_with("DEVICE_NOT_FOUND", "no opencl driver"):
        tw.compile(CHECKOUT / "src/tilework/cli/digits/float32.onnx", device="opencl")


@pytest.mark.parametrize("name", ["", "gpu", "CUDA", "cuda:", "cuda:-1", "cpu:0:0", "auto:0", "cpu\n"])
def test_an_unknown_kind_is_an_error(name):
    with fails_with("INVALID_ENUMERATION", "cpu, cuda, hip, level_zero, opencl"):
        runtime.device(name)


def test_opencl_says_what_to_install(monkeypatch):
    package = importlib.import_module("tilework.backends.opencl")
    monkeypatch.setattr(discovery, "_found", {})
    monkeypatch.delattr(package, "driver", raising=False)
    monkeypatch.delitem(sys.modules, "tilework.backends.opencl.driver", raising=False)
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    with fails_with("DEVICE_NOT_FOUND", "pip install pyopencl"):
        runtime.device("opencl")


def test_the_cpu_loads_no_other_driver():
    code = "import sys, tilework.runtime as r; r.device('cpu').allocate(4); print(*sys.modules)"
    modules = python("-c", code).stdout
    assert "tilework.backends.cpu.adapter" in modules
    assert not re.search(r"cuda|\.hip|opencl|level_zero", modules)


def test_the_list_has_devices_and_reasons(machine, capsys):
    machine(cuda=[True, True])
    list_devices()
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].startswith("cpu:0 ")
    assert lines[2:] == [
        *("cuda:0 Card", "chip; 7 compute units; compiler 1.0", "cuda:1 Card", "chip; 7 compute units; compiler 1.0"),
        *(f"{kind} not available: no {kind} driver; install one" for kind in ("hip", "level_zero", "opencl")),
        "auto chooses cuda:0",
    ]


def test_the_command_accounts_for_every_back_end():
    output = python("-m", "tilework", "devices").stdout
    for kind in discovery.KINDS:
        assert re.search(rf"^{kind}(:0 | +not available: .*(install|see whether))", output, re.MULTILINE), output


@pytest.mark.parametrize("dialect", ["cuda", "hip", "opencl"])
def test_a_prelude_needs_no_header(dialect):
    assert "tw_dot4" in runtime.prelude(dialect)
    assert not re.search(r"#\s*include", runtime.prelude(dialect))


def test_headers_of_other_dialects_are_errors():
    for function in (runtime.prelude, runtime.precompiled_header):
        with fails_with("INVALID_ENUMERATION", "cuda, hip, opencl"):
            function("metal")
    with fails_with("UNSUPPORTED_FEATURE", "only hip"):
        runtime.precompiled_header("cuda")


def test_the_example(device, capsys):
    runtime_saxpy.main(device)
    assert capsys.readouterr().out.startswith(f"y = [ 1.  7. 13. 19.] ... on {device.name}")
