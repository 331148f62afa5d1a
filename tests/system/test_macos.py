"""What can be known about macOS without a Mac."""

import importlib
import inspect
import pkgutil
import subprocess
from dataclasses import replace
from pathlib import Path

import capstone
import numpy as np
import pytest
from llvmlite import binding

import emulated_macos
import tilework.kernels
import toolchains
from gpu_code import TINY_CASES, Case, language_model_graph
from planned_steps import scheduled
from runtime_checks import fails_with, python
from small_models import sample, trained_weights
from system_headers import libsystem_exports
from tilework.backends.cpu import targets
from tilework.backends.cpu.backend import CpuBackend
from tilework.backends.cpu.driver import DRIVER_ENTRIES
from tilework.backends.cpu.native import loading
from tilework.backends.cpu.native.launch import guarded_launch
from tilework.backends.cpu.pool import POOL_ENTRIES
from tilework.compiler.codegen import generate_code
from tilework.core.options import Precision
from tilework.graph.passes import optimize
from tilework.importer import import_model
from tilework.language.jit import Kernel
from tilework.system import host, macos
from tilework.system.progress import silent

M2_PRO = {
    "hw.nperflevels": 2,
    "hw.physicalcpu": 12,
    "hw.l1dcachesize": 64 << 10,
    "hw.l2cachesize": 4 << 20,
    "hw.perflevel0.name": "Performance",
    "hw.perflevel0.physicalcpu": 8,
    "hw.perflevel0.l1dcachesize": 128 << 10,
    "hw.perflevel0.l2cachesize": 16 << 20,
    "hw.perflevel0.cpusperl2": 4,
    "hw.perflevel1.name": "Efficiency",
    "hw.perflevel1.physicalcpu": 4,
    "hw.optional.arm.FEAT_DotProd": 1,
    "hw.optional.arm.FEAT_LSE": 1,
}


@pytest.fixture
def mac(monkeypatch) -> dict[str, int | str]:
    """The host is a Mac with these variables."""

    def sysctl(name: str) -> bytes:
        value = variables.get(name, b"")
        return value.to_bytes(4, "little") if isinstance(value, int) else value and f"{value}\0".encode()

    variables = dict(M2_PRO)
    monkeypatch.setattr(macos, "_sysctl", sysctl)
    for name in ("NAME", "arm_features", "cache_sizes"):
        monkeypatch.setattr(host, name, getattr(macos, name))
    monkeypatch.setattr(host, "symbol_address", lambda name: 1)
    monkeypatch.setattr(binding, "get_process_triple", lambda: "arm64-apple-darwin24.1.0")
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: "apple-m2")
    monkeypatch.setattr(binding, "get_host_cpu_features", dict)  # LLVM looks for none there
    return variables


def test_the_target_is_that_of_a_fast_core(mac):
    target = targets.host_target.__wrapped__()
    assert (target.name, target.system, target.l1_bytes, target.l2_bytes) == ("neon-dot", "macos", 128 << 10, 4 << 20)
    assert targets.baseline_of(target).features == "+lse"


def test_only_efficiency_cores_are_left_out(mac):
    assert macos.usable_cores() == 8
    mac["hw.perflevel0.name"], mac["hw.perflevel1.name"] = "Super", "Performance"
    assert macos.usable_cores() == 12
    del mac["hw.nperflevels"]
    assert (macos.usable_cores(), macos.cache_sizes()) == (12, {1: 64 << 10, 2: 4 << 20})


def test_an_old_version_is_refused(mac, monkeypatch):
    monkeypatch.setattr(host, "symbol_address", lambda name: None)
    with fails_with("UNSUPPORTED_FEATURE", "needs macOS 14.4"):
        targets.host_target.__wrapped__()


def cpu_kernels() -> set[tuple[str, str]]:
    """The module and name of each library kernel that a CPU may launch."""
    names = [x.name for x in pkgutil.walk_packages(tilework.kernels.__path__, "tilework.kernels.")]
    modules = [importlib.import_module(name) for name in names if ".gpu" not in name]
    functions = {inspect.unwrap(x) for module in modules for x in vars(module).values() if isinstance(x, Kernel)}
    inlined = {name for each in functions for name in each.__code__.co_names}
    launched = (x for x in functions if inspect.signature(x).return_annotation is None and x.__name__ not in inlined)
    return {(each.__module__, each.__name__) for each in launched}


def convolution(channels: int, side: int) -> Case:
    weights = {"w": sample([channels, channels, 3, 3])}
    return Case("t = Tanh(x)  y = Conv(t, w)", {"x": sample([1, channels, side, side])}, weights)


def check_arm64_object(code: bytes, entry: str) -> None:
    """It is Mach-O, leaves Apple's register alone, calls only what macOS has, and can be linked."""
    assert code[:8] == b"\xcf\xfa\xed\xfe\x0c\x00\x00\x01"
    (text,) = [x.data() for x in binding.ObjectFileRef.from_data(code).sections() if x.is_text() and x.size()]
    listing = list(capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM).disasm_lite(text, 0))
    assert 4 * len(listing) == len(text)
    assert not {"x18", "w18"} & {word.strip("[],!") for *_, operands in listing for word in operands.split()}
    needed = emulated_macos.undefined_symbols(code)
    assert {name for name in needed - libsystem_exports() if not name.startswith(("Py", "_Py"))} == set()
    assert emulated_macos.Library(code, entry, find=lambda name: 1 << 46).addresses[entry]  # beyond a branch's reach


@pytest.mark.toolchain
def test_every_library_kernel_compiles_for_apple_silicon(mac):
    target, compiled = targets.host_target.__wrapped__(), set()
    single_query = {name: sample([1, 2, 1 if name == "q" else 300, 16]) for name in "qkv"}
    cases = [
        *TINY_CASES.values(),
        *(convolution(*each) for each in [(48, 26), (48, 100)]),
        Case("y = Attention(q, k, v)", single_query),
        Case("n = Neg(x)  y = Transpose(n)", {"x": sample([16, 16])}),
        Case("s = Sin(x)  c = Cos(x)  m = Mod<fmod = 1>(s, c)  y = Pow(m, x)", {"x": sample([9]).astype(np.float64)}),
    ]
    graphs = [(graph, target) for graph in [*(import_model(case.model) for case in cases), language_model_graph()]]
    # Only x86 without VNNI chooses to recentre bytes.
    body, weights = "q, s, z = DynamicQuantizeLinear(x)  y = MatMulInteger(q, w)", trained_weights([256, 256], 30)
    recentred = Case(body, {"x": sample([64, 256])}, {"w": weights})
    graphs.append((import_model(recentred.model), targets.level_target("avx2")))
    for graph, chooser in graphs:
        graph = optimize(replace(graph, precision=Precision.on(chooser)), activations=chooser.activation_type)
        for launch in scheduled(graph, chooser).launches:
            if (name := (inspect.unwrap(launch.kernel).__module__, launch.name)) not in compiled:
                (binary,) = generate_code([launch], CpuBackend(target), None, silent).binaries
                check_arm64_object(binary[binary.index(b"\xcf\xfa\xed\xfe") :], "kernel")
                compiled.add(name)
    assert cpu_kernels() - compiled == set()


@pytest.mark.toolchain
@pytest.mark.parametrize("entries", [POOL_ENTRIES, DRIVER_ENTRIES, (guarded_launch,)], ids=["pool", "driver", "launch"])
def test_the_native_code_compiles_for_apple_silicon(mac, entries):
    target = targets.baseline_of(targets.host_target.__wrapped__())
    check_arm64_object(loading.object_code(entries, target), entries[0].__name__)


@pytest.mark.toolchain
def test_its_path_runs_on_linux(tmp_path):
    toolchains.x86_only("the stand-in for macOS")  # on Arm, the two systems pass variadic arguments differently
    source, library = Path(emulated_macos.__file__).with_name("libsystem.c"), tmp_path / "libsystem.so"
    subprocess.run([toolchains.require("gcc"), "-shared", "-fPIC", source, "-o", library], check=True)
    script = """import ctypes, sys, time, emulated_macos
libsystem = emulated_macos.install(sys.argv[1])
import numpy as np, tilework as tw
from runtime_checks import fails_with
from small_models import model_of, sample
from tilework import profiler
from tilework.system import host

body = '''y = Loop(count, , x) <body = b (int64 i, bool go, float[600, 256] s) => (go, t) {
    p = MatMul(s, w)  t = Sin(p) }>'''
w, x = sample([256, 256]) / 16, sample([600, 256])
model = tw.compile(model_of(body, {"count": (np.int64, []), "x": (np.float32, x.shape)}, w=w), "cpu", threads=2)
profiler.start(sys.argv[2])
for _ in range(5):
    time.sleep(0.05)
    y = model.run({"count": np.array(2), "x": x})["y"]
    np.testing.assert_allclose(y, np.sin(np.sin(x @ w) @ w), atol=1e-4)
profiler.finalize()
assert all(ctypes.c_int.in_dll(libsystem, name).value for name in ("waits", "wakes"))
with fails_with("UNSUPPORTED_FEATURE", "needs Linux"):
    profiler.start(sys.argv[2], mode="pcsampling")
host.return_freed_memory()
print(host.processor_name(), host.usable_cores(), host.cache_sizes(), host.resident_bytes())"""
    result = python("-c", script, library, tmp_path / "profile")
    assert result.stdout == "A Mac 2 {1: 32768, 2: 262144} (1000, 2000)\n"
    assert "MatMul" in (tmp_path / "profile.hatchet").read_text()
