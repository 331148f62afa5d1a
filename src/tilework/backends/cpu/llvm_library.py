"""Loads llvmlite's shared library, whose initializers abort the process if it only just fits in memory."""

import importlib
import sys
from pathlib import Path
from typing import Any

import llvmlite

from tilework.core.shortage import require_memory

_INITIALIZER_BYTES = 8 << 20


def _load() -> Any:
    if "llvmlite.binding" not in sys.modules:
        libraries = Path(llvmlite.__file__).parent.glob("binding/libllvmlite*")
        require_memory(sum(each.stat().st_size for each in libraries) + _INITIALIZER_BYTES, "loading LLVM")
    return importlib.import_module("llvmlite.binding")


binding = _load()
