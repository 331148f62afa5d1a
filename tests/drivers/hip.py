"""AMD's GPUs where there are any, and otherwise an emulated gfx942, gfx90a and gfx1100."""

import functools
import os
from pathlib import Path
from unittest import mock

import pytest

import toolchains
from drivers import emulator
from drivers.emulator import BROKEN_SOURCE, CALLEE, CALLER, SOURCE
from tilework.backends.hip import adapter, compiler
from tilework.runtime import Device

__all__ = ["BROKEN_SOURCE", "CALLEE", "CALLER", "SOURCE"]


def rocm() -> Path:
    toolchains.x86_only("ROCm")
    return toolchains.require("hip/lib/libhiprtc.so").parents[1]


def headers() -> Path:
    toolchains.x86_only("ROCm")
    return toolchains.require("hip-headers/include")


@functools.cache
def load_compiler():
    if not emulator.real_devices("hip"):
        with mock.patch.dict(os.environ, ROCM_PATH=str(rocm())):
            compiler.version()
    emulator.remember_sources(compiler)
    return compiler


@functools.cache
def emulated_driver() -> emulator.TestDriver:
    load_compiler()
    if emulator.real_devices("hip"):
        pytest.skip("this is about the test driver, and there is a real GPU")
    # By this name, without a version, hipRTC's linker asks it for the current device.
    return emulator.TestDriver("hip", "libamdhip64.so", "-isystem", headers())


@functools.cache
def devices() -> list[Device]:
    if real := emulator.real_devices("hip"):
        return real
    return list(map(emulated_driver().device, adapter.adapters()))


def device() -> Device:
    return devices()[0]


def complaints() -> list[str]:
    return [] if emulator.real_devices("hip") else emulated_driver().complaints()
