"""The headers that generated GPU source is compiled with, so that the user needs none on disk."""

import importlib
from importlib import resources

from tilework.core.errors import DeviceError, ErrorCode
from tilework.system.forks import lazy_imports

_DIALECTS = ("cuda", "hip", "opencl")


def _check(dialect: str) -> None:
    if dialect not in _DIALECTS:
        message = f"{dialect!r} is not a GPU dialect; there is: {', '.join(_DIALECTS)}"
        raise DeviceError(message, ErrorCode.INVALID_ENUMERATION)


def prelude(dialect: str) -> str:
    """The text that every generated kernel of this dialect starts with."""
    _check(dialect)
    folder = resources.files("tilework.backends") / "gpu" / "preludes"
    return "".join((folder / name).read_text(encoding="utf-8") for name in (f"{dialect}.h", "portable.h"))


def precompiled_header(dialect: str) -> bytes:
    """The precompiled header inside the vendor's runtime library. Only HIP has one."""
    _check(dialect)
    if dialect != "hip":
        raise DeviceError(f"only hip has a precompiled header, not {dialect}", ErrorCode.UNSUPPORTED_FEATURE)
    with lazy_imports():
        module = importlib.import_module("tilework.backends.hip.precompiled")
    return bytes(module.precompiled_header())
