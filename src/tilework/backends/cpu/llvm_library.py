"""Loads llvmlite's shared library, after checking that there is memory enough.

Its initializers abort the process if the library only just fits.
"""

import importlib
import struct
import sys
from pathlib import Path
from typing import Any

import llvmlite

from tilework.system.shortage import require_memory

_INITIALIZER_BYTES = 4 << 20
_ELF64, _PT_LOAD = b"\x7fELF\x02\x01", 1  # little-endian


def _mapped_bytes(library: Path) -> int:
    """Return the address space that a shared library takes. Its file is larger, by the symbol tables.

    The ELF header is parsed by hand, since every start runs this and pyelftools is slow to import.
    """
    with library.open("rb") as file:
        if not (header := file.read(64)).startswith(_ELF64):
            return 0
        start, entry_size, count = struct.unpack_from("<32xQ14xHH", header)
        file.seek(start)
        segments = [struct.unpack_from("<I12xQ16xQ", file.read(entry_size)) for _ in range(count)]
    return max((address + size for kind, address, size in segments if kind == _PT_LOAD), default=0)


def _load() -> Any:
    if "llvmlite.binding" not in sys.modules:
        libraries = Path(llvmlite.__file__).parent.glob("binding/libllvmlite*")
        require_memory(sum(map(_mapped_bytes, libraries)) + _INITIALIZER_BYTES, "loading LLVM")
    return importlib.import_module("llvmlite.binding")


binding = _load()
