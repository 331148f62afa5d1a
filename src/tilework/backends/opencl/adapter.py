"""Finds OpenCL devices. PyOpenCL is optional, so everything that imports it is in `driver`."""

import importlib.util

from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime.adapter import Adapter
from tilework.system.forks import lazy_imports
from tilework.system.shortage import raise_if_out_of_memory


def find_driver() -> list[str]:
    """Check only for PyOpenCL, since to look for a driver is to start it."""
    if importlib.util.find_spec("pyopencl") is None:
        raise DeviceError("PyOpenCL is not installed", ErrorCode.DEVICE_NOT_FOUND)
    return []


def adapters() -> list[Adapter]:
    try:
        with lazy_imports():
            from tilework.backends.opencl import driver
    except ImportError as error:
        raise_if_out_of_memory(error)
        message = f"PyOpenCL cannot be imported ({error}); install Tilework's opencl extra, or: pip install pyopencl"
        raise DeviceError(message, ErrorCode.DEVICE_NOT_FOUND) from None
    found = driver.list_devices()
    if not found:
        raise DeviceError(
            "no OpenCL driver has a device; install your GPU's (on Debian: intel-opencl-icd, nvidia-opencl-icd or "
            "mesa-opencl-icd), or pocl-opencl-icd for the CPU",
            ErrorCode.DEVICE_NOT_FOUND,
        )
    return [driver.OpenClAdapter(index, device) for index, device in enumerate(found)]
