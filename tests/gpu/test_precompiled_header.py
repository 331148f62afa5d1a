"""`runtime.precompiled_header("hip")` serves tools that compile HIP with their own Clang, and have no HIP headers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import toolchains
from drivers import emulator, hip
from tilework import DeviceError, runtime

pytestmark = pytest.mark.toolchain
EXAMPLE = Path(__file__).parents[2] / "examples" / "hip_precompiled_header.py"


def test_the_example_saves_hips_device_headers_as_clang_parsed_them(tmp_path):
    """In a process of its own, since here the test driver may hold the name of AMD's library."""
    settings = {"ROCM_PATH": str(hip.rocm()), "LD_PRELOAD": str(toolchains.require("hip/lib/libstdc++.so.6"))}
    subprocess.run([sys.executable, EXAMPLE, tmp_path / "hip.pch"], env=os.environ | settings, check=True)
    header = (tmp_path / "hip.pch").read_bytes()
    assert header.startswith(b"CPCH")
    assert b"__builtin_amdgcn" in header
    assert b"__syncthreads" in header


@pytest.mark.parametrize("source", ["", 'extern "C" void __hipGetPCH(const char **, unsigned *) {}'])
def test_a_library_without_one(source, tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    emulator.gxx("-shared", "-xc++", "-", "-o", tmp_path / "lib" / "libamdhip64.so", source=source)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with pytest.raises(DeviceError, match="built without a precompiled header") as caught:
        runtime.precompiled_header("hip")
    assert caught.value.code.name == "UNSUPPORTED_FEATURE"


def test_no_library(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with pytest.raises(DeviceError, match=r"libamdhip64\.so was not found; install ROCm"):
        runtime.precompiled_header("hip")
