"""NVIDIA's GPUs where there are any, and otherwise an emulated sm_90 and sm_80."""

import ctypes
import functools
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import toolchains
from drivers import emulator
from drivers.emulator import BROKEN_SOURCE, CALLEE, CALLER, SOURCE
from tilework.backends.cuda import adapter, compiler, cupti
from tilework.core.errors import DeviceError
from tilework.runtime import Device

__all__ = ["BROKEN_SOURCE", "CALLEE", "CALLER", "SOURCE"]


@functools.cache
def load_compiler():
    try:
        compiler.version()
    except DeviceError as error:
        toolchains.missing(str(error))
    emulator.remember_sources(compiler)
    return compiler


@functools.cache
def emulated_driver() -> emulator.TestDriver:
    load_compiler()
    if emulator.real_devices("cuda"):
        pytest.skip("this is about the test driver, and there is a real GPU")
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return emulator.TestDriver("cuda", "libcuda.so.1", f"-I{toolchains.require('cuda/include/cuda.h').parent}")
    toolchains.missing("NVIDIA's driver offers no GPU, and leaves no room for the test driver")


@functools.cache
def emulated_cupti() -> ctypes.CDLL:
    emulated_driver()
    try:
        real = Path(cupti.library()._name)
    except DeviceError as error:
        toolchains.missing(str(error))
    headers = [f"-I{folder}" for folder in (real.parents[1] / "include", toolchains.require("cuda/include"))]
    with tempfile.TemporaryDirectory() as folder:
        emulator.gxx("-shared", *headers, emulator.HERE / "cupti.cpp", "-o", f"{folder}/libtestcupti.so")
        return ctypes.CDLL(f"{folder}/libtestcupti.so")


@functools.cache
def devices() -> list[Device]:
    if real := emulator.real_devices("cuda"):
        return real
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0,1"):
        return list(map(emulated_driver().device, adapter.adapters()))


def device() -> Device:
    return devices()[0]


def il() -> bytes:
    return load_compiler().translate(SOURCE.encode(), device().limits.architecture.replace("sm", "compute")).code


def complaints() -> list[str]:
    return [] if emulator.real_devices("cuda") else emulated_driver().complaints()
