"""AMD's HIP runtime, through ctypes."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_float, c_int, c_void_p

from tilework.backends.hip import api
from tilework.backends.hip.api import CONSTANTS
from tilework.backends.streams.driver import Arguments, Driver
from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime.adapter import Launch

CODES = {
    "hipErrorInvalidValue": ErrorCode.INVALID_VALUE,
    "hipErrorOutOfMemory": ErrorCode.OUT_OF_DEVICE_MEMORY,
    "hipErrorNotInitialized": ErrorCode.UNINITIALIZED,
    "hipErrorInvalidConfiguration": ErrorCode.INVALID_WORK_GROUP_SIZE,
    "hipErrorNoDevice": ErrorCode.DEVICE_NOT_FOUND,
    "hipErrorInvalidDevice": ErrorCode.INVALID_DEVICE,
    "hipErrorInvalidImage": ErrorCode.INVALID_BINARY,
    "hipErrorInvalidKernelFile": ErrorCode.INVALID_BINARY,
    "hipErrorNoBinaryForGpu": ErrorCode.INVALID_BINARY,
    "hipErrorSharedObjectInitFailed": ErrorCode.INVALID_BINARY,
    "hipErrorNotFound": ErrorCode.INVALID_KERNEL_NAME,
    "hipErrorNotSupported": ErrorCode.UNSUPPORTED_FEATURE,
    "hipErrorLaunchOutOfResources": ErrorCode.OUT_OF_RESOURCES,
    "hipErrorIllegalAddress": ErrorCode.DEVICE_LOST,
    "hipErrorLaunchFailure": ErrorCode.DEVICE_LOST,
}


class Runtime:
    """The library libamdhip64, with its error statuses raised as `DeviceError`."""

    def __init__(self) -> None:
        self.library = api.load(api.RUNTIME_LIBRARY, api.RUNTIME, ErrorCode.DEVICE_NOT_FOUND)
        self.library.hipGetErrorName.restype = ctypes.c_char_p

    def check(self, name: str, status: int) -> None:
        if status:
            error = self.library.hipGetErrorName(status).decode()
            raise DeviceError(f"{name} failed with {error}", CODES.get(error, ErrorCode.UNKNOWN))

    def call(self, name: str, *arguments: object) -> None:
        self.check(name, getattr(self.library, name)(*arguments))

    def create(self, name: str, *arguments: object) -> int:
        """Call a function that gives a handle through its first parameter, and return the handle."""
        handle = c_void_p()
        self.call(name, byref(handle), *arguments)
        return handle.value or 0

    def number(self, name: str) -> int:
        """Call a function whose only parameter gives an int, and return that."""
        value = c_int()
        self.call(name, byref(value))
        return value.value


class HipDriver(Driver):
    def __init__(self, runtime: Runtime, index: int) -> None:
        self.runtime, self._index = runtime, index
        self._call, self._create = runtime.call, runtime.create

    def properties(self) -> api.hipDeviceProp_tR0600:
        properties = api.hipDeviceProp_tR0600()
        self._call("hipGetDevicePropertiesR0600", byref(properties), self._index)
        return properties

    @contextmanager
    def current(self) -> Iterator[None]:
        previous = self.runtime.number("hipGetDevice")
        if previous == self._index:
            yield
            return
        self._call("hipSetDevice", self._index)
        try:
            yield
        finally:
            self._call("hipSetDevice", previous)

    def allocate(self, size: int) -> int:
        return self._create("hipMalloc", size)

    def free(self, address: int) -> None:
        self._call("hipFree", address)

    def load_module(self, binary: bytes) -> int:
        return self._create("hipModuleLoadData", binary)

    def unload_module(self, module: int) -> None:
        self._call("hipModuleUnload", module)

    def function(self, module: int, name: str) -> int:
        return self._create("hipModuleGetFunction", module, name.encode())

    def create_stream(self) -> int:
        return self._create("hipStreamCreateWithFlags", CONSTANTS["hipStreamNonBlocking"])

    def destroy_stream(self, stream: int) -> None:
        self._call("hipStreamDestroy", stream)

    def synchronize(self) -> None:
        self._call("hipDeviceSynchronize")

    def upload(self, stream: int, destination: int, source: int, size: int) -> None:
        self._call("hipMemcpyAsync", destination, source, size, CONSTANTS["hipMemcpyHostToDevice"], stream)

    def download(self, stream: int, destination: int, source: int, size: int) -> None:
        self._call("hipMemcpyAsync", destination, source, size, CONSTANTS["hipMemcpyDeviceToHost"], stream)

    def copy(self, stream: int, destination: int, source: int, size: int) -> None:
        self._call("hipMemcpyAsync", destination, source, size, CONSTANTS["hipMemcpyDeviceToDevice"], stream)

    def launch(self, stream: int, launch: Launch, arguments: Arguments) -> None:
        shape = (*_grid(launch), launch.threads, 1, 1)
        self._call("hipModuleLaunchKernel", launch.kernel, *shape, 0, stream, arguments.address, None)

    def create_event(self) -> int:
        return self._create("hipEventCreate")

    def record_event(self, event: int, stream: int) -> None:
        self._call("hipEventRecord", event, stream)

    def wait(self, event: int) -> None:
        self._call("hipEventSynchronize", event)

    def is_done(self, event: int) -> bool:
        status = self.runtime.library.hipEventQuery(event)
        if status == CONSTANTS["hipErrorNotReady"]:
            return False
        self.runtime.check("hipEventQuery", status)
        return True

    def milliseconds(self, start: int, end: int) -> float:
        elapsed = c_float()
        self._call("hipEventElapsedTime", byref(elapsed), start, end)
        return elapsed.value

    def destroy_event(self, event: int) -> None:
        self._call("hipEventDestroy", event)

    def create_graph(self) -> int:
        return self._create("hipGraphCreate", 0)

    def _add_node(self, name: str, graph: int, after: list[int], *arguments: object) -> int:
        return self._create(name, graph, (c_void_p * len(after))(*after) if after else None, len(after), *arguments)

    def add_launch(self, graph: int, after: list[int], launch: Launch, arguments: Arguments) -> int:
        node = api.hipKernelNodeParams(
            func=launch.kernel,
            gridDim=api.dim3(*_grid(launch)),
            blockDim=api.dim3(launch.threads, 1, 1),
            kernelParams=arguments.address,
        )
        return self._add_node("hipGraphAddKernelNode", graph, after, byref(node))

    def add_copy(self, graph: int, after: list[int], destination: int, source: int, size: int) -> int:
        direction = CONSTANTS["hipMemcpyDeviceToDevice"]
        return self._add_node("hipGraphAddMemcpyNode1D", graph, after, destination, source, size, direction)

    def instantiate(self, graph: int) -> int:
        return self._create("hipGraphInstantiateWithFlags", graph, 0)

    def destroy_graph(self, graph: int) -> None:
        self._call("hipGraphDestroy", graph)

    def launch_executable(self, stream: int, executable: int) -> None:
        self._call("hipGraphLaunch", executable, stream)

    def destroy_executable(self, executable: int) -> None:
        self._call("hipGraphExecDestroy", executable)


def _grid(launch: Launch) -> tuple[int, int, int]:
    """Return a launch's grid, after checking that it has fewer than 2**32 threads along its first axis.

    AMD's hardware counts threads, and not work groups, in 32 bits. HIP's own limits do not show that.
    """
    if launch.grid[0] * launch.threads >= 2**32:
        message = f"{launch.grid[0]} work groups of {launch.threads} threads are too many: HIP runs fewer than 2**32"
        raise DeviceError(message, ErrorCode.INVALID_WORK_GROUP_SIZE)
    return launch.grid
