"""Which driver is loaded, when it is started, and which GPUs are offered. Most tests need a process of their own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import toolchains
from drivers import cuda, hip
from runtime_checks import python
from tilework import runtime
from tilework.backends.cuda import adapter
from tilework.runtime import discovery, survey
from tilework.system.libraries import loaded_copies

pytestmark = pytest.mark.toolchain
DIGITS = Path(__file__).parents[2] / "src/tilework/cli/digits/float32.onnx"
TOO_OLD = "compiles for sm_75 and later, and this GPU is sm_70"


def with_cuda(script: str, visible: str = "0,1") -> subprocess.CompletedProcess:
    """Run a script on a machine whose only driver is the test driver. Its GPUs are an sm_90, an sm_80 and an sm_70."""
    start = """if True:
        import tilework.compat.onnxruntime as ort
        from tilework import DeviceError, runtime
        from tilework.runtime import discovery
        discovery._found.update(dict.fromkeys(["hip", "level_zero", "opencl"], "absent"))
    """
    folder = str(cuda.emulated_driver().path.parent)
    return python("-c", start + script, LD_LIBRARY_PATH=folder, CUDA_VISIBLE_DEVICES=visible)


def test_listing_providers_leaves_cuda_to_a_forked_child():
    with_cuda("""
        from cuda.bindings import driver
        from runtime_checks import in_forked_child

        def expect(status, providers):
            assert ort.get_available_providers() == providers
            assert driver.cuInit(0)[0].name == status

        both = ["CUDAExecutionProvider", "CPUExecutionProvider"]
        assert (ort.get_available_providers(), ort.get_device()) == (both, "GPU")
        in_forked_child(lambda: expect("CUDA_SUCCESS", both))
        runtime.device("cuda")
        in_forked_child(lambda: expect("CUDA_ERROR_NOT_INITIALIZED", both[1:]))
    """)


def test_the_providers_follow_the_visible_devices():
    with_cuda("""
        import os
        for visible, device in ("", "CPU"), ("2", "CPU"), ("1", "GPU"):
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
            assert ort.get_device() == device
    """)


def test_a_gpu_that_nvrtc_cannot_target_is_passed_over():
    script = f"""
        import tilework as tw
        from tilework.cli.devices import list_devices
        list_devices()
        print(ort.InferenceSession({str(DIGITS)!r}, providers=["CUDAExecutionProvider"]).get_providers())
        try:
            tw.compile({str(DIGITS)!r}, device="cuda:0")
        except DeviceError as error:
            print(error.code.name, error)
    """
    result = with_cuda(script, visible="2,1")
    *listing, providers, refusal = result.stdout.splitlines()
    listing = " ".join(" ".join(listing).split())
    assert listing.count("cannot run models") == listing.partition("cuda:1")[0].count(TOO_OLD) == 1
    assert listing.endswith("auto chooses cuda:1")
    assert providers == "['CPUExecutionProvider']"
    assert "<string>" in result.stderr  # the warning is about the caller's line
    assert TOO_OLD in result.stderr
    assert refusal.startswith("COMPILER_NOT_AVAILABLE")
    assert refusal.endswith(TOO_OLD)


def test_a_gpu_that_is_newer_than_nvrtc():
    newest = cuda.load_compiler().architectures()[-1]
    assert adapter._missing_compiler(newest) is None
    assert adapter._missing_compiler(newest + 10).endswith("upgrade nvidia-cuda-nvrtc")


@pytest.mark.parametrize(
    ("ending", "expected"), [("os.abort()", {"cuda": True}), ("time.sleep(600)", {"cuda": True}), (None, None)]
)
def test_a_survey_that_crashes_hangs_or_cannot_start(ending, expected, monkeypatch):
    monkeypatch.setattr(discovery, "_found", {"hip": "absent", "level_zero": "absent"})
    for kind in ("cuda", "opencl"):
        monkeypatch.setattr(discovery.adapter_module(kind), "find_driver", list)
    answer = f'chatter\n{survey._MARK}["cuda", true]'
    monkeypatch.setattr(survey, "_START", f"import os, time; print({answer!r}, flush=True); {ending}")
    monkeypatch.setattr(survey, "_TIMEOUT", 4)
    monkeypatch.setattr(survey, "_ask_child", survey._ask_child.__wrapped__)
    if not ending:
        monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert survey.usable_kinds() == (expected or {"cuda": True, "opencl": True})


# HIP


def with_hip(script: str, **variables: str) -> list[str]:
    """Run a script, open HIP, and return the copies of its runtime that the process then has."""
    lines = f"""if True:
        import toolchains; toolchains.configure()
        import ctypes, os
        {script}
        from tilework import runtime
        from tilework.system.libraries import loaded_copies
        assert runtime.device("hip").description == "Emulated gfx942"
        print(*loaded_copies("libamdhip64"), sep="\\n")
    """
    return python("-c", lines, **variables).stdout.splitlines()


@pytest.mark.parametrize("name", ["libamdhip64.so", "libamdhip64-1a2b3c4d.so.6.3"])
def test_hip_uses_the_runtime_that_is_already_loaded(name, tmp_path):
    """ROCM_PATH has AMD's own, which finds no GPU. The survey's process must meet the loaded one too."""
    (folder := tmp_path / "a wheel").mkdir()
    copy = shutil.copy(hip.emulated_driver().path, folder / name)
    script = f"""ctypes.CDLL({str(copy)!r})
        from tilework.runtime import discovery, survey
        discovery._found.update(dict.fromkeys(["cuda", "level_zero", "opencl"], "absent"))
        os.environ["LD_PRELOAD"] = {str(toolchains.require("hip/lib/libstdc++.so.6"))!r}
        assert survey.usable_kinds() == {{"hip": True}}"""
    assert with_hip(script, ROCM_PATH=str(hip.rocm())) == [str(copy)]


def test_hip_takes_pytorchs_runtime_before_pytorch_is_imported(tmp_path):
    (folder := tmp_path / "torch" / "lib").mkdir(parents=True)
    (tmp_path / "torch" / "__init__.py").write_text("raise AssertionError('it is not imported')")
    copy = shutil.copy(hip.emulated_driver().path, folder)
    (folder / "libhiprtc.so").symlink_to(hip.rocm() / "lib" / "libhiprtc.so")
    script = f"os.environ.pop('ROCM_PATH', None); import sys; sys.path.insert(0, {str(tmp_path)!r})"
    compiler_libraries = str(hip.rocm() / "lib")  # which has AMD's runtime too
    assert with_hip(script, LD_LIBRARY_PATH=compiler_libraries) == [copy]


def test_a_library_that_is_not_loaded_has_no_copies():
    assert loaded_copies("libabsent") == []
    assert [Path(each).name.partition(".so")[0] for each in loaded_copies("libc")] == ["libc"]


@pytest.mark.parametrize(("architecture", "has_wmma"), [("gfx1151", True), *((f"gfx117{n}", False) for n in range(3))])
def test_the_prelude_calls_only_the_wmma_builtins_that_a_gpu_has(architecture, has_wmma):
    """LLVM's TargetParser gives gfx117x `wmma-128b-insts`, and these builtins need `wmma-256b-insts`."""
    command = [toolchains.require("g++"), "-E", "-D__GFX11__", f"-D__{architecture}__", "-xc++", "-"]
    text = subprocess.run(command, input=runtime.prelude("hip"), capture_output=True, text=True, check=True).stdout
    assert ("__builtin_amdgcn_wmma" in text) == has_wmma
