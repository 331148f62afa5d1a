"""The precompiled header that some builds of libamdhip64 carry.

It is HIP's device headers as a Clang precompiled header, for tools that compile HIP with a Clang of their own on a
machine without those headers. Tilework's kernels do not use it: their prelude needs no header at all.
"""

import ctypes
from ctypes import byref

from tilework.backends.hip import api
from tilework.core.errors import DeviceError, ErrorCode


def precompiled_header() -> bytes:
    library = api.load(api.RUNTIME_LIBRARY, {}, ErrorCode.DEVICE_NOT_FOUND)
    address, size = ctypes.c_void_p(), ctypes.c_uint()
    if hasattr(library, "__hipGetPCH"):
        library["__hipGetPCH"](byref(address), byref(size))
    if not address or not size:
        message = "this libamdhip64 was built without a precompiled header; Tilework's own kernels do not need one"
        raise DeviceError(message, ErrorCode.UNSUPPORTED_FEATURE)
    return ctypes.string_at(address, size.value)
