import importlib
import os

import pytest

from tilework.runtime import discovery

_ON_GPU = [pytest.param(name, marks=pytest.mark.toolchain) for name in ("opencl", "cuda", "hip")]


@pytest.fixture
def open_device(monkeypatch):
    """Makes a device the default. CUDA and HIP are real if there is such a GPU, and emulated if not."""

    def opened(kind: str) -> str:
        if kind == "opencl":
            monkeypatch.setenv("TILEWORK_BUILD_OPTIONS", os.environ.get("TILEWORK_BUILD_OPTIONS", "-cl-opt-disable"))
            importlib.import_module("drivers.opencl").device()
        elif kind != "cpu":
            monkeypatch.setitem(discovery._found, kind, importlib.import_module(f"drivers.{kind}").devices())
        monkeypatch.setenv("TILEWORK_DEVICE", kind)
        return kind

    return opened


@pytest.fixture(params=["cpu", _ON_GPU[0]])
def device(request, open_device):
    return open_device(request.param)


@pytest.fixture(params=["cpu", *_ON_GPU])
def every_device(request, open_device):
    return open_device(request.param)


@pytest.fixture
def cpu(open_device):
    return open_device("cpu")
