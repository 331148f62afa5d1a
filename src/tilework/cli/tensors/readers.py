"""Reading tensors from .npy, .npz, .json and ONNX .pb files. Nothing is ever unpickled."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

from tilework.cli.tensors.json_tensors import JsonTensor, parse_json
from tilework.cli.tensors.recipes import recipe_hint
from tilework.core.errors import InputError
from tilework.system.shortage import raise_if_out_of_memory, require_memory

Stored: TypeAlias = np.ndarray | JsonTensor
Contents: TypeAlias = dict[str, Stored]
UNNAMED = ""


def read_tensors(path: Path) -> Contents:
    """The file's tensors by their stored names. A tensor that has no name is under UNNAMED."""
    suffix = path.suffix.lower()
    if suffix not in READERS:
        reason = f"an input file's name must end in one of {', '.join(READERS)}"
        raise InputError(f"cannot read {path}: {reason}{recipe_hint(path)}")
    try:
        if path.stat().st_size == 0:
            raise ValueError("the file is empty")
        return READERS[suffix](path)
    except OSError as error:
        raise_if_out_of_memory(error)
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # on damaged files, NumPy, zipfile, zlib and protobuf raise a dozen unrelated types
        raise_if_out_of_memory(error)
        raise InputError(f"cannot read {path}: {error}") from None


def _read_array(file: IO[bytes]) -> np.ndarray:
    if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
        raise ValueError("it is not in NumPy's format; write it with numpy.save or numpy.savez")
    file.seek(0)
    try:
        array: np.ndarray = np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise ValueError(
                "it holds pickled Python objects, which are never loaded; save arrays of numbers"
            ) from None
        raise
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _read_numpy(path: Path) -> Contents:
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        if not is_archive:
            return {UNNAMED: _read_array(file)}
        with zipfile.ZipFile(file) as archive:
            return {member.removesuffix(".npy"): _read_array(archive.open(member)) for member in archive.namelist()}


def _read_json(path: Path) -> Contents:
    document = parse_json(path.read_bytes())
    named = document if isinstance(document, dict) else {UNNAMED: document}
    return {name: JsonTensor(values) for name, values in named.items()}


def _read_protobuf(path: Path) -> Contents:
    from google.protobuf.message import DecodeError
    from onnx import TensorProto, numpy_helper

    try:
        tensor = TensorProto.FromString(path.read_bytes())
    except DecodeError:
        require_memory(2 * path.stat().st_size, f"reading {path}")  # older versions of protobuf do not give the cause
        tensor = TensorProto()
    if tensor.data_type == TensorProto.UNDEFINED:
        raise ValueError("it is not an ONNX TensorProto")
    if tensor.data_location == TensorProto.EXTERNAL:
        raise ValueError("the tensor's data is in another file; save it with its data inside")
    return {tensor.name: numpy_helper.to_array(tensor)}


READERS: dict[str, Callable[[Path], Contents]] = {
    ".npy": _read_numpy,
    ".npz": _read_numpy,
    ".json": _read_json,
    ".pb": _read_protobuf,
}
