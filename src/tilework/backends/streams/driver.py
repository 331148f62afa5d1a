"""The calls that CUDA's driver and HIP's runtime share, under one set of names."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tilework.runtime.adapter import Handle, Launch


class Arguments:
    """A launch's arguments as both drivers take them: the `address` of an array of pointers, one to each value."""

    def __init__(self, values: Sequence[Any]) -> None:
        encoded = [value.tobytes() if isinstance(value, np.generic) else struct.pack("Q", value) for value in values]
        slot = max([8, *map(len, encoded)])
        self._values = np.frombuffer(b"".join(value.ljust(slot, b"\0") for value in encoded), np.uint8)
        self._pointers = np.arange(len(encoded), dtype=np.uint64) * slot + self._values.ctypes.data
        self.address: int = self._pointers.ctypes.data if encoded else 0


class Driver(ABC):
    """The driver calls for one device.

    Every call needs the device to be `current`, and a failure is a `DeviceError`. Memory is given by its address.
    """

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Make this the thread's device within a context, then restore the one that another library may rely on."""

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def load_module(self, binary: bytes) -> Handle: ...

    @abstractmethod
    def unload_module(self, module: Handle) -> None: ...

    @abstractmethod
    def create_stream(self) -> Handle:
        """Create a stream that does not wait for the default stream."""

    @abstractmethod
    def destroy_stream(self, stream: Handle) -> None: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for every stream."""

    @abstractmethod
    def upload(self, stream: Handle, destination: int, source: int, size: int) -> None: ...

    @abstractmethod
    def download(self, stream: Handle, destination: int, source: int, size: int) -> None: ...

    @abstractmethod
    def copy(self, stream: Handle, destination: int, source: int, size: int) -> None: ...

    @abstractmethod
    def launch(self, stream: Handle, launch: Launch, arguments: Arguments) -> None: ...

    @abstractmethod
    def create_event(self) -> Handle: ...

    @abstractmethod
    def record_event(self, event: Handle, stream: Handle) -> None: ...

    @abstractmethod
    def wait(self, event: Handle) -> None: ...

    @abstractmethod
    def is_done(self, event: Handle) -> bool: ...

    @abstractmethod
    def milliseconds(self, start: Handle, end: Handle) -> float: ...

    @abstractmethod
    def destroy_event(self, event: Handle) -> None: ...

    @abstractmethod
    def create_graph(self) -> Handle: ...

    @abstractmethod
    def add_launch(self, graph: Handle, after: list[Handle], launch: Launch, arguments: Arguments) -> Handle:
        """Add a kernel node that follows the nodes `after`, and return it. The driver copies the arguments."""

    @abstractmethod
    def add_copy(self, graph: Handle, after: list[Handle], destination: int, source: int, size: int) -> Handle: ...

    @abstractmethod
    def instantiate(self, graph: Handle) -> Handle:
        """Make a graph into an executable, which stays valid after the graph is destroyed."""

    @abstractmethod
    def destroy_graph(self, graph: Handle) -> None: ...

    @abstractmethod
    def launch_executable(self, stream: Handle, executable: Handle) -> None: ...

    @abstractmethod
    def destroy_executable(self, executable: Handle) -> None: ...
