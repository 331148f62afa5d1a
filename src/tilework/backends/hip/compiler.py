"""Compiles HIP C++ to AMD machine code, through hipRTC. Only `link` needs a device."""

import ctypes
import functools
import re
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

from tilework.backends.hip import api
from tilework.backends.streams.adapter import CompilerOutput
from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime.adapter import BuildFailure

DEFAULT_OPTIONS = (
    "-O3",
    "-gline-tables-only",
    "-fhip-fp32-correctly-rounded-divide-sqrt",
    "-fno-gpu-flush-denormals-to-zero",
)


@functools.cache
def _hiprtc() -> ctypes.CDLL:
    library = api.load("libhiprtc", api.COMPILER, ErrorCode.COMPILER_NOT_AVAILABLE)
    library.hiprtcGetErrorString.restype = c_char_p
    return library


def _error_name(status: int) -> str:
    return str(_hiprtc().hiprtcGetErrorString(status).decode())


def _call(name: str, *arguments: object) -> None:
    status = getattr(_hiprtc(), name)(*arguments)
    if status:
        raise DeviceError(f"{name} failed with {_error_name(status)}", ErrorCode.PROGRAM_BUILD_FAILURE)


def _output(program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    _call(f"hiprtcGet{what}Size", program, byref(size))
    data = ctypes.create_string_buffer(size.value + 1)
    if size.value:
        _call(f"hiprtcGet{what}", program, data)
    return data.raw[: size.value]


def version() -> tuple[int, int]:
    major, minor = c_int(), c_int()
    _call("hiprtcVersion", byref(major), byref(minor))
    return major.value, minor.value


def translate(
    source: bytes, architecture: str, options: Sequence[str] = (), *, relocatable: bool = False
) -> CompilerOutput:
    """Compile source to a code object for an architecture like "gfx942", or if `relocatable`, to bitcode for `link`.

    Raises `BuildFailure` with the compiler's log.
    """
    if not re.fullmatch(r"gfx[0-9a-f]{3,4}", architecture):
        raise BuildFailure(f"{architecture!r} is not an AMD architecture, such as gfx942")
    flags = [f"--offload-arch={architecture}", *DEFAULT_OPTIONS, *options, *(["-fgpu-rdc"] if relocatable else [])]
    program = c_void_p()
    _call("hiprtcCreateProgram", byref(program), source, b"kernel.hip", 0, None, None)
    try:
        encoded = (c_char_p * len(flags))(*(flag.encode() for flag in flags))
        status = _hiprtc().hiprtcCompileProgram(program, len(flags), encoded)
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise BuildFailure(log or _error_name(status))
        return CompilerOutput(_output(program, "Bitcode" if relocatable else "Code"), log)
    finally:
        _call("hiprtcDestroyProgram", byref(program))


def link(objects: Sequence[bytes]) -> CompilerOutput:
    """Link bitcode into a code object for the thread's current device."""
    state, address, size = c_void_p(), c_void_p(), c_size_t()
    _call("hiprtcLinkCreate", 0, None, None, byref(state))
    try:
        for number, code in enumerate(objects):
            kind, name = api.CONSTANTS["HIPRTC_JIT_INPUT_LLVM_BITCODE"], f"input{number}.bc".encode()
            _call("hiprtcLinkAddData", state, kind, code, len(code), name, 0, None, None)
        _call("hiprtcLinkComplete", state, byref(address), byref(size))
        return CompilerOutput(ctypes.string_at(address, size.value), "")
    except DeviceError as error:
        # hipRTC's linker has no call that gives its log.
        raise BuildFailure(f"{error}; AMD_COMGR_REDIRECT_LOGS=stderr shows the linker's words") from None
    finally:
        _call("hiprtcLinkDestroy", state)
