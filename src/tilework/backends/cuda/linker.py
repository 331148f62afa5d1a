"""Links PTX and relocatable cubins, through nvJitLink. It needs no device.

The driver has a linker too, but it refuses PTX and objects from a newer toolkit than its own, even within one major
version. It does load their finished cubins.
"""

import functools
from collections.abc import Sequence

from tilework.backends.cuda import compiler
from tilework.backends.streams import elf
from tilework.backends.streams.adapter import CompilerOutput
from tilework.runtime.adapter import BuildFailure

_nvjitlink = functools.partial(compiler.toolkit_library, "nvJitLink", "version")


def version() -> tuple[int, int]:
    major, minor = _nvjitlink().version()
    return major, minor


def link(inputs: Sequence[bytes], architecture: str) -> CompilerOutput:
    """Link into one cubin for an architecture like "sm_90". Raises `BuildFailure` with the linker's log."""
    library = _nvjitlink()
    flags = [f"-arch={architecture}", "-lineinfo", "-no-cache"]
    try:
        handle = library.create(len(flags), flags)
    except library.nvJitLinkError as error:
        raise BuildFailure(f"nvJitLink cannot link for {architecture}: {error}{_version_hint()}") from None
    try:
        for number, code in enumerate(inputs):
            is_cubin = code.startswith(elf.MAGIC)
            kind, data = (library.InputType.CUBIN, code) if is_cubin else (library.InputType.PTX, code + b"\0")
            library.add_data(handle, kind, data, len(data), f"input{number}")
        library.complete(handle)
        return CompilerOutput(_output(handle, "linked_cubin"), _log(handle, "info_log"))
    except library.nvJitLinkError as error:
        raise BuildFailure((_log(handle, "error_log") or str(error)) + _version_hint()) from None
    finally:
        library.destroy(handle)


def _output(handle: int, what: str) -> bytes:
    data = bytearray(getattr(_nvjitlink(), f"get_{what}_size")(handle))
    if data:
        getattr(_nvjitlink(), f"get_{what}")(handle, data)
    return bytes(data)


def _log(handle: int, which: str) -> str:
    return _output(handle, which).rstrip(b"\0").decode(errors="replace").strip()


def _version_hint() -> str:
    """A hint if nvJitLink is older than NVRTC, whose output it then refuses. pip does not tie their versions."""
    if version() >= compiler.version():
        return ""
    versions = "nvJitLink {}.{} is older than NVRTC {}.{}".format(*version(), *compiler.version())
    return f"\nhint: {versions}; upgrade nvidia-nvjitlink"
