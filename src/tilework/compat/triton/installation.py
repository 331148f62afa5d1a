"""Makes `import triton` give this package, and lays Tilework's names out in Triton's submodules."""

import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

import tilework.language as tl
from tilework import testing
from tilework.compat.triton import decorators, drivers
from tilework.core.errors import CompileError, DeviceError
from tilework.language import math, random
from tilework.language.compiled import CompiledKernel
from tilework.language.descriptors import TensorDescriptor
from tilework.language.extra import libdevice

_PACKAGE = __name__.rpartition(".")[0]


class OutOfResources(DeviceError):
    """Triton's error for a kernel that does not fit its device. Libraries catch it; Tilework raises `CompileError`."""


def _get_int_dtype(bitwidth: int, signed: bool) -> Any:
    return tl.int1 if bitwidth == 1 else getattr(tl, np.dtype(f"{'i' if signed else 'u'}{bitwidth // 8}").name)


def _log2(n: int) -> int:
    return max(n.bit_length() - 1, 0)


def _triton_key() -> str:
    """What PyTorch puts in its cache keys to stand for the Triton in use."""
    return "tilework"


def _submodules() -> dict[str, ModuleType | dict[str, Any]]:
    """Each submodule, after its parent: one of Tilework's, or the names for a new one."""
    language = {name: getattr(tl, name) for name in tl.__all__}
    jit = {name: getattr(decorators, name) for name in ("JITFunction", "KernelInterface", "jit", "constexpr_function")}
    tuning = {
        name: getattr(decorators, name) for name in ("Autotuner", "Config", "Heuristics", "autotune", "heuristics")
    }
    errors = {"OutOfResources": OutOfResources}
    compiler = {"CompiledKernel": CompiledKernel, "CompilationError": CompileError}
    return {
        "backends": {"backends": {}},  # with none, PyTorch's Inductor does not write Triton kernels of its own
        "backends.compiler": {"GPUTarget": drivers.GPUTarget},
        "compiler": compiler,
        "compiler.compiler": compiler,
        "compiler.errors": {"CompilationError": CompileError},
        "language": tl,
        "language.core": language | {"get_int_dtype": _get_int_dtype, "CONSTEXPR_0": tl.constexpr(0)},
        "language.standard": language | {"_log2": _log2},
        "language.math": math,
        "language.random": random,
        "language.extra": tl.extra,
        "language.extra.libdevice": libdevice,
        "language.extra.cuda": {},
        "language.extra.cuda.libdevice": libdevice,
        "language.extra.hip": {},
        "language.extra.hip.libdevice": libdevice,
        "runtime": jit | tuning | errors | {"driver": drivers.driver},
        "runtime.autotuner": tuning | errors,
        "runtime.cache": {"triton_key": _triton_key},
        "runtime.driver": {"driver": drivers.driver},
        "runtime.errors": errors,
        "runtime.jit": jit,
        "testing": testing,
        "tools": {},
        "tools.tensor_descriptor": {"TensorDescriptor": TensorDescriptor},
    }


def install() -> None:
    """Stand in for `triton` in this process. Call it before anything imports the real one, which need not be there."""
    package, present = sys.modules[_PACKAGE], sys.modules.get("triton")
    if present is package:
        return
    if present is not None:
        message = "triton has already been imported, and the modules that did so keep it; call install() earlier"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    for name in [name for name in sys.modules if name.startswith("triton.")]:
        del sys.modules[name]
    sys.modules["triton"] = package
    for path, contents in _submodules().items():
        name = f"triton.{path}"
        module = sys.modules[name] = contents if isinstance(contents, ModuleType) else _module(name, contents)
        parent, _, last = name.rpartition(".")
        if path != "runtime.driver":  # as in Triton, that attribute is the driver and not its module
            setattr(sys.modules[parent], last, module)


def _module(name: str, contents: dict[str, Any]) -> ModuleType:
    # It is named as one of Tilework's, since a kernel need not check whether those have changed.
    module = ModuleType(f"{_PACKAGE}.{name.partition('.')[2]}")
    vars(module).update(contents, __path__=[], __spec__=ModuleSpec(name, None, is_package=True))
    return module
