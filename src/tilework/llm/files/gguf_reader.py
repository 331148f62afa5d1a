"""Reads one GGUF file with the `gguf` package, and says what is wrong with a damaged one."""

from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilework.core.errors import ModelError, require
from tilework.graph.block_formats import GGML_FORMATS, BlockWeights
from tilework.llm.checkpoint import Matrix
from tilework.system.stored_types import dtype_named

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_TYPE_NAMES = {each.value: each.name for each in gguf.GGMLQuantizationType}


def read_gguf(path: Path) -> tuple[dict[str, Any], dict[str, Matrix]]:
    """A file's metadata, and its tensors as views of it."""
    with path.open("rb") as file:
        require(file.read(4) == b"GGUF", f"{path} is not a GGUF file; for safetensors, name their folder")
    try:
        reader = _CheckedReader(path)
    except EOFError:
        raise ModelError(f"{path} is cut short, or damaged: its header runs past the end of the file") from None
    except (ValueError, KeyError, IndexError, ArithmeticError, RecursionError) as error:
        raise ModelError(f"{path} is damaged, or of an unknown version: {error}") from None
    require(reader.byte_order == "I", f"{path} is for processors of the other byte order")
    tensors = {tensor.name: _matrix(tensor, path) for tensor in reader.tensors}
    require(len(tensors) == len(reader.tensors), f"{path} has two tensors of one name")
    return {name: _value(field) for name, field in reader.fields.items()}, tensors


class _CheckedReader(gguf.GGUFReader):
    """A reader that checks offsets. The package's own reads on past the end of a file, for as long as a count says."""

    def __init__(self, path: Path) -> None:
        self._path = path
        super().__init__(path)

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Literal["I", "S", "<"] | None = None
    ) -> NDArray[Any]:
        kind, order = np.dtype(dtype), override_order or self.byte_order
        if offset + kind.itemsize * int(count) > len(self.data):
            raise EOFError
        # Several times as fast as a slice of the memmap, and a vocabulary takes up to a million of these.
        return np.ndarray(int(count), kind if order == "I" else kind.newbyteorder(order), self.data, offset)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        tensors = []
        for field in fields:
            where, code = f"{self._path}: the tensor {field.name}", int(field.parts[4][0])
            if (kind := _TYPE_NAMES.get(code, f"number {code}")) not in _FLOATS and kind not in GGML_FORMATS:
                known = ", ".join([*_FLOATS, *GGML_FORMATS])
                raise ModelError(f"{where} has the format {kind}, which is not supported; these are: {known}")
            try:
                with np.errstate(over="raise"):
                    super()._build_tensors(int(start_offs), [field])
            except (EOFError, FloatingPointError):
                raise ModelError(f"{where} lies outside the file, which may be cut short") from None
            except (ValueError, IndexError, OverflowError):
                raise ModelError(f"{where} cannot have shape {field.parts[3][::-1].tolist()} in {kind}") from None
            tensors += self.tensors
        self.tensors = tensors


def _matrix(tensor: gguf.ReaderTensor, path: Path) -> Matrix:
    if (kind := tensor.tensor_type.name) in _FLOATS:
        return np.asarray(tensor.data.view(dtype_named(_FLOATS[kind])))
    require(tensor.data.ndim == 2, f"{path}: the tensor {tensor.name} is in {kind}, but is not a matrix")
    return BlockWeights.of_ggml(kind, tensor.data)


def _value(field: gguf.ReaderField) -> Any:
    try:
        return field.contents()
    except UnicodeDecodeError:
        return b"invalid UTF-8"  # an error only if something needs this setting
