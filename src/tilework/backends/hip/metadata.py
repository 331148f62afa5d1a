"""Lists the kernels of an AMD code object, from a MessagePack note in the file. HIP has no call that does."""

import io
import struct
from typing import Any

from tilework.backends.streams import elf
from tilework.runtime.adapter import BuildFailure

EM_AMDGPU = 224
NT_AMDGPU_METADATA = 32

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
_COUNTED = {0xD9: "B", 0xDA: "H", 0xDB: "I", 0xDC: "H", 0xDD: "I", 0xDE: "H", 0xDF: "I"}


def kernels(binary: bytes) -> dict[str, dict[str, Any]]:
    """Return each kernel's metadata by name. Its keys are those of LLVM's AMDGPU guide, such as ".args"."""
    try:
        notes = [_unpack(io.BytesIO(note)) for note in _metadata_notes(binary)]
        return {kernel[".name"]: kernel for note in notes for kernel in note["amdhsa.kernels"]}
    except (struct.error, KeyError, TypeError, ValueError, RecursionError):
        raise BuildFailure("the binary's list of kernels is damaged") from None


def _metadata_notes(binary: bytes) -> list[bytes]:
    notes = []
    for kind, data in elf.sections(binary, EM_AMDGPU):
        at = 0
        while kind == elf.NOTE and at < len(data):
            name_size, size, note_kind = struct.unpack_from("<III", data, at)
            start = at + 12 + name_size + -name_size % 4
            if note_kind == NT_AMDGPU_METADATA:
                notes.append(data[start : start + size])
            at = start + size + -size % 4
    return notes


def _number(stream: io.BytesIO, code: str) -> Any:
    return struct.unpack(f">{code}", stream.read(struct.calcsize(f">{code}")))[0]


def _unpack(stream: io.BytesIO) -> Any:
    """Read one MessagePack value."""
    tag = _number(stream, "B")
    if tag < 0x80 or tag >= 0xE0:
        return tag if tag < 0x80 else tag - 0x100
    if tag in _CONSTANTS:
        return _CONSTANTS[tag]
    if tag in _NUMBERS:
        return _number(stream, _NUMBERS[tag])
    count = _number(stream, _COUNTED[tag]) if tag >= 0xC0 else tag & (0x1F if tag >= 0xA0 else 0x0F)
    if tag < 0x90 or tag in (0xDE, 0xDF):
        return {_unpack(stream): _unpack(stream) for _ in range(count)}
    if tag < 0xA0 or tag in (0xDC, 0xDD):
        return [_unpack(stream) for _ in range(count)]
    return stream.read(count).decode()
