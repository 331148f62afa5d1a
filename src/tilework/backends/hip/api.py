"""The parts of hip_runtime_api.h and hiprtc.h that Tilework calls, as of ROCm 6, and where to find the libraries."""

import ctypes
import os
import sys
from ctypes import POINTER, c_byte, c_char, c_char_p, c_float, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from pathlib import Path
from typing import Any

from tilework.core.errors import DeviceError, ErrorCode
from tilework.system.shortage import raise_if_out_of_memory

INSTALL_HINT = "install ROCm 6 or later, and set ROCM_PATH if it is not in /opt/rocm"

CONSTANTS = {
    "hipErrorNotReady": 600,
    "hipStreamNonBlocking": 1,
    "hipMemcpyHostToDevice": 1,
    "hipMemcpyDeviceToHost": 2,
    "hipMemcpyDeviceToDevice": 3,
    "HIPRTC_JIT_INPUT_LLVM_BITCODE": 100,
}


class dim3(ctypes.Structure):
    _fields_ = (("x", c_uint), ("y", c_uint), ("z", c_uint))


class hipKernelNodeParams(ctypes.Structure):
    _fields_ = (
        ("blockDim", dim3),
        ("extra", c_void_p),
        ("func", c_void_p),
        ("gridDim", dim3),
        ("kernelParams", c_void_p),
        ("sharedMemBytes", c_uint),
    )


class hipDeviceProp_tR0600(ctypes.Structure):
    """A device's properties. Each field that starts with an underscore stands for several that are not read."""

    _fields_ = (
        ("name", c_char * 256),
        ("_identity", c_byte * 40),
        ("sharedMemPerBlock", c_size_t),
        ("regsPerBlock", c_int),
        ("warpSize", c_int),
        ("memPitch", c_size_t),
        ("maxThreadsPerBlock", c_int),
        ("maxThreadsDim", c_int * 3),
        ("maxGridSize", c_int * 3),
        ("_clock_and_alignments", c_byte * 40),
        ("multiProcessorCount", c_int),
        ("_capabilities", c_byte * 768),
        ("gcnArchName", c_char * 256),
        ("_amd_capabilities", c_byte * 56),
    )


_OUT = POINTER(c_void_p)
_NODE = (_OUT, c_void_p, POINTER(c_void_p), c_size_t)  # the new node, its graph, and the nodes before it

# The parameters of each function. All give a status.
RUNTIME: dict[str, tuple[Any, ...]] = {
    "hipGetDeviceCount": (POINTER(c_int),),
    "hipGetDevicePropertiesR0600": (POINTER(hipDeviceProp_tR0600), c_int),
    "hipRuntimeGetVersion": (POINTER(c_int),),
    "hipGetDevice": (POINTER(c_int),),
    "hipSetDevice": (c_int,),
    "hipDeviceSynchronize": (),
    "hipMalloc": (_OUT, c_size_t),
    "hipFree": (c_void_p,),
    "hipMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_int, c_void_p),
    "hipModuleLoadData": (_OUT, c_char_p),
    "hipModuleUnload": (c_void_p,),
    "hipModuleGetFunction": (_OUT, c_void_p, c_char_p),
    "hipModuleLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "hipStreamCreateWithFlags": (_OUT, c_uint),
    "hipStreamDestroy": (c_void_p,),
    "hipEventCreate": (_OUT,),
    "hipEventRecord": (c_void_p, c_void_p),
    "hipEventSynchronize": (c_void_p,),
    "hipEventQuery": (c_void_p,),
    "hipEventElapsedTime": (POINTER(c_float), c_void_p, c_void_p),
    "hipEventDestroy": (c_void_p,),
    "hipGraphCreate": (_OUT, c_uint),
    "hipGraphAddKernelNode": (*_NODE, POINTER(hipKernelNodeParams)),
    "hipGraphAddMemcpyNode1D": (*_NODE, c_void_p, c_void_p, c_size_t, c_int),
    "hipGraphInstantiateWithFlags": (_OUT, c_void_p, c_ulonglong),
    "hipGraphDestroy": (c_void_p,),
    "hipGraphLaunch": (c_void_p, c_void_p),
    "hipGraphExecDestroy": (c_void_p,),
}
COMPILER: dict[str, tuple[Any, ...]] = {
    "hiprtcVersion": (POINTER(c_int), POINTER(c_int)),
    "hiprtcCreateProgram": (_OUT, c_char_p, c_char_p, c_int, c_void_p, c_void_p),
    "hiprtcCompileProgram": (c_void_p, c_int, POINTER(c_char_p)),
    "hiprtcGetProgramLogSize": (c_void_p, POINTER(c_size_t)),
    "hiprtcGetProgramLog": (c_void_p, c_char_p),
    "hiprtcGetCodeSize": (c_void_p, POINTER(c_size_t)),
    "hiprtcGetCode": (c_void_p, c_char_p),
    "hiprtcGetBitcodeSize": (c_void_p, POINTER(c_size_t)),
    "hiprtcGetBitcode": (c_void_p, c_char_p),
    "hiprtcDestroyProgram": (_OUT,),
    "hiprtcLinkCreate": (c_uint, c_void_p, c_void_p, _OUT),
    "hiprtcLinkAddData": (c_void_p, c_int, c_char_p, c_size_t, c_char_p, c_uint, c_void_p, c_void_p),
    "hiprtcLinkComplete": (c_void_p, _OUT, POINTER(c_size_t)),
    "hiprtcLinkDestroy": (c_void_p,),
}


def load(name: str, functions: dict[str, tuple[Any, ...]], code: ErrorCode) -> ctypes.CDLL:
    """Load the library `name` and declare these functions. On failure, raises a `DeviceError` with this code."""
    files = [f"{name}.so.7", f"{name}.so.6", f"{name}.so"]
    if "ROCM_PATH" in os.environ:
        candidates = [str(Path(os.environ["ROCM_PATH"], "lib", file)) for file in files]
    else:
        # Bare names come first: they find the copy that torch has loaded, whose memory we may be given.
        candidates = files + [str(Path(root, "lib", file)) for root in (sys.prefix, "/opt/rocm") for file in files]
    reason = f"{name}.so was not found"
    for candidate in candidates:
        try:
            library = ctypes.CDLL(candidate)
            for function, parameters in functions.items():
                getattr(library, function).argtypes = parameters
        except (OSError, AttributeError) as error:
            raise_if_out_of_memory(error)
            if not str(error).startswith(f"{candidate}: cannot open shared object file"):
                reason = f"{name}.so cannot be used ({error})"
        else:
            return library
    raise DeviceError(f"{reason}; {INSTALL_HINT}", code)
