"""Reads kernels' parameters from SPIR-V, since neither OpenCL nor Level Zero tells their types for such a program."""

import struct
from collections.abc import Iterator

import numpy as np

from tilework.runtime.adapter import BuildFailure, Parameter

MAGIC, HEADER_WORDS = 0x07230203, 5
ENTRY_POINT, TYPE_INT, TYPE_FLOAT, TYPE_POINTER, TYPE_FUNCTION, FUNCTION = 15, 21, 22, 32, 33, 54
SIGNED_DOT = 4450
UNIFORM_CONSTANT, CROSS_WORKGROUP = 0, 5  # the storage classes of OpenCL's `constant` and `global`


def instructions(module: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yield the opcode and operands of each instruction of a SPIR-V module."""
    if len(module) % 4 or len(module) <= 4 * HEADER_WORDS or module[:4] != struct.pack("<I", MAGIC):
        raise BuildFailure("the IL is not SPIR-V")
    words, at = struct.unpack(f"<{len(module) // 4}I", module), HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        if not 0 < length <= len(words) - at:
            raise BuildFailure("the SPIR-V is cut short")
        yield opcode, words[at + 1 : at + length]
        at += length


def signatures(module: bytes) -> dict[str, tuple[Parameter, ...]]:
    """Return the parameters of each kernel, by name.

    A malformed module raises `BuildFailure` here, since it might crash a driver.
    """
    names: dict[int, str] = {}
    types: dict[int, Parameter] = {}
    function_types: dict[int, tuple[Parameter, ...]] = {}
    kernels = {}
    for instruction in instructions(module):
        match instruction:
            case opcode, (_, function, *text) if opcode == ENTRY_POINT:
                names[function] = struct.pack(f"<{len(text)}I", *text).partition(b"\0")[0].decode(errors="replace")
            case opcode, (result, 8 | 16 | 32 | 64 as bits, _) if opcode == TYPE_INT:
                types[result] = Parameter(False, bits // 8, np.dtype(f"int{bits}"))
            case opcode, (result, 16 | 32 | 64 as bits) if opcode == TYPE_FLOAT:
                types[result] = Parameter(False, bits // 8, np.dtype(f"float{bits}"))
            case opcode, (result, storage, _) if opcode == TYPE_POINTER:
                types[result] = Parameter(is_buffer=storage in (UNIFORM_CONSTANT, CROSS_WORKGROUP))
            case opcode, (result, _, *parameters) if opcode == TYPE_FUNCTION:
                function_types[result] = tuple(types.get(each, Parameter(is_buffer=False)) for each in parameters)
            case opcode, (_, result, _, signature) if opcode == FUNCTION and signature in function_types:
                if result in names:
                    kernels[names[result]] = function_types[signature]
    if len(kernels) < len(set(names.values())):
        raise BuildFailure("the SPIR-V lacks the code of a kernel that it names")
    return kernels
