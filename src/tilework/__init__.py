"""Tilework compiles ONNX models, and kernels written in its tile language, to native code.

The names in `__all__`, and those of `tilework.language`, are public. Every other name and module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tilework.core.errors import CompileError, DeviceError, InputError, ModelError, TileworkError

if TYPE_CHECKING:
    from tilework.engine.compiler import compile
    from tilework.engine.model import Model
    from tilework.language.builtins import cdiv
    from tilework.language.jit import jit

__all__ = [
    "CompileError",
    "DeviceError",
    "InputError",
    "Model",
    "ModelError",
    "TileworkError",
    "cdiv",
    "compile",
    "jit",
]

# Imported at first use, so that a program pays only for the half that it needs.
_HOMES = {"compile": "engine.compiler", "Model": "engine.model", "cdiv": "language.builtins", "jit": "language.jit"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tilework' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"tilework.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
