"""The envelope around a program's binary, which adds its kernels' signatures and a checksum.

Drivers do not keep the signatures, and the checksum stops damaged code before a driver sees it.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from tilework.runtime.adapter import BuildFailure, Parameter

Signatures: TypeAlias = Mapping[str, tuple[Parameter, ...]]  # by kernel
_MAGIC = b"tilework binary 1\n"  # then a checksum of the rest: a line of JSON, and the driver's own binary


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")


def seal(kind: str, code: bytes, signatures: Signatures, **notes: object) -> bytes:
    """Wrap a driver's binary in an envelope. `kind` is the kind of device, and `notes` are any further JSON values."""
    kernels = {
        name: [(each.is_buffer, each.size, None if each.dtype is None else each.dtype.name) for each in parameters]
        for name, parameters in signatures.items()
    }
    body = json.dumps([kind, kernels, notes]).encode() + b"\n" + code
    return _MAGIC + _checksum(body) + body


def unseal(kind: str, data: bytes) -> tuple[bytes, Signatures, dict[str, Any]]:
    """Open an envelope, and return the code, signatures and notes.

    Data that has no envelope, such as the output of a vendor's tool, is taken to be all code.
    """
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        return data, {}, {}
    body = data[len(_MAGIC) + 4 :]
    if not body or not data.startswith(_MAGIC + _checksum(body)):
        raise BuildFailure("the binary is damaged")
    line, _, code = body.partition(b"\n")
    its_kind, kernels, notes = json.loads(line)
    if its_kind != kind:
        raise BuildFailure(f"the binary is for {its_kind}, not {kind}")
    signatures = {
        name: tuple(Parameter(is_buffer, size, dtype and np.dtype(dtype)) for is_buffer, size, dtype in parameters)
        for name, parameters in kernels.items()
    }
    return code, signatures, notes
