import importlib
from dataclasses import replace

import pytest

from tilework.runtime import Device, discovery
from tilework.runtime.backend import find_backend


@pytest.fixture
def open_gpu(monkeypatch):
    """Makes the device of a name such as "hip:1" the default: a real one if there is any, or else an emulated one."""
    drivers = []

    def opened(name: str) -> Device:
        kind, index = name.split(":")
        driver = importlib.import_module(f"drivers.{kind}")
        if int(index) >= len(driver.devices()):
            pytest.skip(f"the real GPUs do not include {name}")
        drivers.append(driver)
        monkeypatch.setitem(discovery._found, kind, driver.devices())
        monkeypatch.setenv("TILEWORK_DEVICE", name)
        # So that small models get the largest tiles on a real GPU too.
        backend = find_backend(name)
        monkeypatch.setattr(backend, "target", replace(backend.target, compute_units=1))
        return driver.devices()[int(index)]

    yield opened
    assert [complaint for driver in drivers for complaint in driver.complaints()] == []


@pytest.fixture(params=["cuda:0", "hip:0"])
def gpu(request, open_gpu):
    return open_gpu(request.param)
