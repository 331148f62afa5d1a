"""The runtime's contract: a test that takes `driver`, or anything made from it, runs on every adapter."""

import functools
import importlib

import numpy as np
import pytest

from tilework.runtime import Device, Program
from tilework.runtime.discovery import GPU_KINDS


@pytest.fixture(
    scope="session", params=["cpu", *(pytest.param(each, marks=pytest.mark.toolchain) for each in GPU_KINDS)]
)
def driver(request):
    return importlib.import_module(f"drivers.{request.param}")


@pytest.fixture
def device(driver):
    yield driver.device()
    assert not getattr(driver, "complaints", list)()  # the misuses that a test driver saw


@functools.cache
def _built(driver):
    return Program.from_source(driver.device(), driver.SOURCE).build()


@pytest.fixture
def program(driver):
    """SOURCE, built once for all tests. Do not change or release it."""
    return _built(driver)


@pytest.fixture
def queue(device):
    with device.queue() as made:
        yield made


@pytest.fixture
def upload(device, queue):
    def filled(array):
        buffer = device.allocate(array.nbytes)
        queue.write(buffer, array).wait()
        return buffer

    return filled


@pytest.fixture
def download(queue):
    def contents(buffer, dtype=np.float32):
        array = np.empty(buffer.size, np.uint8).view(dtype)
        queue.read(buffer, array).wait()
        return array

    return contents


class Spy:
    """An adapter that notes the name of every call."""

    def __init__(self, adapter):
        self._adapter, self.calls = adapter, []

    def __getattr__(self, name):
        member = getattr(self._adapter, name)

        def noted(*arguments):
            self.calls.append(name)
            return member(*arguments)

        return noted if callable(member) else member


@pytest.fixture(scope="session")
def twin(driver):
    """To the runtime, another device. `twin.calls` lists the calls that have reached its adapter."""
    made = Device(spy := Spy(driver.device()._adapter))
    made.calls = spy.calls
    return made
