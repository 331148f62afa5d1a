"""Tilework compiles ONNX models, and kernels written in its tile language, to native code.

The names in `__all__`, and those of `tilework.language`, are public. Every other name and module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tilework.core import forks as _forks  # noqa: F401 (its hook must be in place before the first lazy import)
from tilework.core.errors import CompileError, DeviceError, InputError, ModelError, TileworkError
from tilework.core.shortage import memory_errors as _memory_errors

if TYPE_CHECKING:
    from tilework import language, ops, profiler, testing
    from tilework.engine.compiler import compile
    from tilework.engine.model import Model
    from tilework.engine.operators import operator
    from tilework.language.builtins import cdiv, next_power_of_2
    from tilework.language.jit import jit
    from tilework.language.tuning import Config, autotune, heuristics
    from tilework.quantization import quantize

__all__ = [
    "CompileError",
    "Config",
    "DeviceError",
    "InputError",
    "Model",
    "ModelError",
    "TileworkError",
    "autotune",
    "cdiv",
    "compile",
    "heuristics",
    "jit",
    "language",
    "next_power_of_2",
    "operator",
    "ops",
    "profiler",
    "quantize",
    "testing",
]

# Imported at first use, so that a program pays only for the half that it needs.
_MODULES = ("language", "ops", "profiler", "runtime", "testing")
_HOMES = {
    "Config": "language.tuning",
    "Model": "engine.model",
    "autotune": "language.tuning",
    "cdiv": "language.builtins",
    "compile": "engine.compiler",
    "heuristics": "language.tuning",
    "jit": "language.jit",
    "next_power_of_2": "language.builtins",
    "quantize": "quantization",
    "operator": "engine.operators",
}


@_memory_errors()
def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"tilework.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tilework' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"tilework.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
