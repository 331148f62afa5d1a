"""NVIDIA's driver API, through cuda-bindings."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from tilework.backends.streams.driver import Arguments, Driver
from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime.adapter import Handle, Launch

CODES = {
    "CUDA_ERROR_INVALID_VALUE": ErrorCode.INVALID_VALUE,
    "CUDA_ERROR_OUT_OF_MEMORY": ErrorCode.OUT_OF_DEVICE_MEMORY,
    "CUDA_ERROR_NOT_INITIALIZED": ErrorCode.UNINITIALIZED,
    "CUDA_ERROR_NO_DEVICE": ErrorCode.DEVICE_NOT_FOUND,
    "CUDA_ERROR_INVALID_DEVICE": ErrorCode.INVALID_DEVICE,
    "CUDA_ERROR_INVALID_IMAGE": ErrorCode.INVALID_BINARY,
    "CUDA_ERROR_INVALID_SOURCE": ErrorCode.INVALID_BINARY,
    "CUDA_ERROR_NO_BINARY_FOR_GPU": ErrorCode.INVALID_BINARY,
    "CUDA_ERROR_NOT_FOUND": ErrorCode.INVALID_KERNEL_NAME,
    "CUDA_ERROR_NOT_SUPPORTED": ErrorCode.UNSUPPORTED_FEATURE,
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": ErrorCode.OUT_OF_RESOURCES,
    # After these the context is of no more use.
    "CUDA_ERROR_ILLEGAL_ADDRESS": ErrorCode.DEVICE_LOST,
    "CUDA_ERROR_ILLEGAL_INSTRUCTION": ErrorCode.DEVICE_LOST,
    "CUDA_ERROR_MISALIGNED_ADDRESS": ErrorCode.DEVICE_LOST,
    "CUDA_ERROR_LAUNCH_FAILED": ErrorCode.DEVICE_LOST,
    "CUDA_ERROR_LAUNCH_TIMEOUT": ErrorCode.DEVICE_LOST,
}


def check(name: str, status: Any) -> None:
    if status:
        raise DeviceError(f"{name} failed with {status.name}", CODES.get(status.name, ErrorCode.UNKNOWN))


def call(name: str, *arguments: object) -> Any:
    """Call a driver function, check its status, and return its other results: one value, or else a list."""
    status, *results = getattr(cu, name)(*arguments)
    check(name, status)
    return results[0] if len(results) == 1 else results


def _text(name: bytes) -> str:
    return name.partition(b"\0")[0].decode(errors="replace")


class CudaDriver(Driver):
    def __init__(self, index: int) -> None:
        self._device = call("cuDeviceGet", index)
        self._context: Handle = None
        self._context_lock = threading.RLock()

    def name(self) -> str:
        return _text(call("cuDeviceGetName", 256, self._device))

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self._device))

    @contextmanager
    def current(self) -> Iterator[None]:
        if self._context is None:
            with self._context_lock:
                if self._context is None:
                    # The primary context is the one that torch and CuPy use, so their memory is ours too.
                    self._context = call("cuDevicePrimaryCtxRetain", self._device)
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def allocate(self, size: int) -> int:
        return int(call("cuMemAlloc", size))

    def free(self, address: int) -> None:
        call("cuMemFree", address)

    def load_module(self, binary: bytes) -> Handle:
        return call("cuModuleLoadData", binary)

    def unload_module(self, module: Handle) -> None:
        call("cuModuleUnload", module)

    def function_names(self, module: Handle) -> list[str]:
        count = call("cuModuleGetFunctionCount", module)
        functions = call("cuModuleEnumerateFunctions", count, module) if count else []
        return [_text(call("cuFuncGetName", function)) for function in functions]

    def function(self, module: Handle, name: str) -> Handle:
        return call("cuModuleGetFunction", module, name.encode())

    def max_threads(self, function: Handle) -> int:
        return int(
            call("cuFuncGetAttribute", cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)
        )

    def allow_shared(self, function: Handle, size: int) -> None:
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", function, attribute, size)

    def parameter_sizes(self, function: Handle) -> Iterator[int]:
        for position in itertools.count():
            status, _, size = cu.cuFuncGetParamInfo(function, position)
            if status == cu.CUresult.CUDA_ERROR_INVALID_VALUE:  # past the last one
                return
            check("cuFuncGetParamInfo", status)
            yield size

    def create_stream(self) -> Handle:
        return call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def destroy_stream(self, stream: Handle) -> None:
        call("cuStreamDestroy", stream)

    def synchronize(self) -> None:
        call("cuCtxSynchronize")

    def upload(self, stream: Handle, destination: int, source: int, size: int) -> None:
        call("cuMemcpyHtoDAsync", destination, source, size, stream)

    def download(self, stream: Handle, destination: int, source: int, size: int) -> None:
        call("cuMemcpyDtoHAsync", destination, source, size, stream)

    def copy(self, stream: Handle, destination: int, source: int, size: int) -> None:
        call("cuMemcpyDtoDAsync", destination, source, size, stream)

    def launch(self, stream: Handle, launch: Launch, arguments: Arguments) -> None:
        block = launch.threads, 1, 1
        call("cuLaunchKernel", launch.kernel, *launch.grid, *block, launch.shared_bytes, stream, arguments.address, 0)

    def create_event(self) -> Handle:
        return call("cuEventCreate", cu.CUevent_flags.CU_EVENT_DEFAULT)

    def record_event(self, event: Handle, stream: Handle) -> None:
        call("cuEventRecord", event, stream)

    def wait(self, event: Handle) -> None:
        call("cuEventSynchronize", event)

    def is_done(self, event: Handle) -> bool:
        (status,) = cu.cuEventQuery(event)
        if status == cu.CUresult.CUDA_ERROR_NOT_READY:
            return False
        check("cuEventQuery", status)
        return True

    def milliseconds(self, start: Handle, end: Handle) -> float:
        return float(call("cuEventElapsedTime", start, end))

    def destroy_event(self, event: Handle) -> None:
        call("cuEventDestroy", event)

    def create_graph(self) -> Handle:
        return call("cuGraphCreate", 0)

    def add_launch(self, graph: Handle, after: list[Handle], launch: Launch, arguments: Arguments) -> Handle:
        node = cu.CUDA_KERNEL_NODE_PARAMS()
        node.func = launch.kernel
        node.gridDimX, node.gridDimY, node.gridDimZ = launch.grid
        node.blockDimX, node.blockDimY, node.blockDimZ = launch.threads, 1, 1
        node.sharedMemBytes = launch.shared_bytes
        node.kernelParams = arguments.address
        return call("cuGraphAddKernelNode", graph, after, len(after), node)

    def add_copy(self, graph: Handle, after: list[Handle], destination: int, source: int, size: int) -> Handle:
        node = cu.CUDA_MEMCPY3D()
        node.dstMemoryType = node.srcMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
        node.dstDevice, node.srcDevice = destination, source
        node.WidthInBytes, node.Height, node.Depth = size, 1, 1
        return call("cuGraphAddMemcpyNode", graph, after, len(after), node, self._context)

    def instantiate(self, graph: Handle) -> Handle:
        return call("cuGraphInstantiate", graph, 0)

    def destroy_graph(self, graph: Handle) -> None:
        call("cuGraphDestroy", graph)

    def launch_executable(self, stream: Handle, executable: Handle) -> None:
        call("cuGraphLaunch", executable, stream)

    def destroy_executable(self, executable: Handle) -> None:
        call("cuGraphExecDestroy", executable)
