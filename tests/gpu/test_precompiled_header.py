"""`runtime.precompiled_header("hip")` serves tools that compile HIP with their own Clang, and have no HIP headers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import toolchains
from drivers import emulator, hip
from runtime_checks import python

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


def refusal(rocm) -> str:
    script = """if True:
        from tilework import DeviceError, runtime
        try:
            runtime.precompiled_header("hip")
        except DeviceError as error:
            print(error.code.name, error)
    """
    return python("-c", script, ROCM_PATH=str(rocm)).stdout


@pytest.mark.parametrize("source", ["", 'extern "C" void __hipGetPCH(const char **, unsigned *) {}'])
def test_a_library_without_one(source, tmp_path):
    (tmp_path / "lib").mkdir()
    emulator.gxx("-shared", "-xc++", "-", "-o", tmp_path / "lib" / "libamdhip64.so", source=source)
    assert refusal(tmp_path).startswith("UNSUPPORTED_FEATURE this libamdhip64 was built without a precompiled header")


def test_no_library(tmp_path):
    assert "libamdhip64.so was not found; install ROCm" in refusal(tmp_path)
