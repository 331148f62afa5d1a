"""Reads ONNX files, and the tensors and attributes in them."""

import math
import os
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx.inliner
from onnx import AttributeProto, ModelProto, TensorProto

from tilework.core import plugins
from tilework.core.dtypes import DType
from tilework.core.errors import InputError, ModelError
from tilework.graph.nodes import require
from tilework.importer.element_types import bit_width, element_type

Source: TypeAlias = str | os.PathLike[str] | bytes | ModelProto


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


class ModelFile:
    """A parsed model with its local functions inlined. It reads external data on demand, and never changes `source`."""

    def __init__(self, source: Source) -> None:
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.external_files: dict[Path, tuple[int, int]] = {}  # with the size and change time that each had at first
        self.label = str(self.path or "the model")
        self.model = source if isinstance(source, ModelProto) else self._parse(source)
        require(len(self.model.graph.output) > 0, f"{self.label} is not an ONNX model: it has no graph outputs")
        if self.model.functions:
            self._inline_functions()

    @property
    def opsets(self) -> dict[str, int]:
        return {domain_of(entry.domain): entry.version for entry in self.model.opset_import}

    def _inline_functions(self) -> None:
        """A user's operator takes the place of a function of its name."""
        replaced = [
            (f.domain, f.name) for f in self.model.functions if (domain_of(f.domain), f.name) in plugins.OPERATORS
        ]
        try:
            if replaced:
                self.model = onnx.inliner.inline_selected_functions(self.model, replaced, exclude=True)
            else:
                self.model = onnx.inliner.inline_local_functions(self.model, convert_version=True)
        except Exception as error:  # the C++ inliner raises many types
            raise ModelError(f"the functions of {self.label} are invalid: {error}") from None

    def _parse(self, source: object) -> ModelProto:
        if self.path:
            try:
                source = self.path.read_bytes()
            except OSError as error:
                raise ModelError(f"cannot read {self.path}: {error.strerror}") from None
        if not isinstance(source, bytes | bytearray | memoryview):
            raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
        try:
            model: ModelProto = ModelProto.FromString(bytes(source))
        except Exception:  # protobuf's own error type differs between its implementations
            pointer = bytes(source[:23]) == b"version https://git-lfs"
            reason = "it is a Git LFS pointer" if pointer else "it is damaged, cut short or in another format"
            raise ModelError(f"{self.label} is not an ONNX model: {reason}") from None
        return model

    def array(self, tensor: TensorProto) -> np.ndarray:
        dtype = element_type(tensor.data_type)
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("a size is negative")
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external_array(tensor, dtype)
            return onnx.numpy_helper.to_array(tensor)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read the tensor {tensor.name!r}: {error}") from None

    def sparse_array(self, tensor: onnx.SparseTensorProto) -> np.ndarray:
        values, indices = self.array(tensor.values), self.array(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        return dense

    def attribute(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return self.array(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self.sparse_array(attribute.sparse_tensor)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
        return onnx.helper.get_attribute_value(attribute)

    def _external_array(self, tensor: TensorProto, dtype: DType) -> np.ndarray:
        if self.path is None:
            raise ValueError("its data is in another file, so the model must be given by its path")
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = self.path.absolute().parent / entries.get("location", "")
        # A download cache links the model and its data into one other folder, which is as good as the model's own.
        folders = self.path.parent.resolve(), self.path.resolve().parent
        if not any(file.resolve().is_relative_to(folder) for folder in folders):
            raise ValueError(f"its data file {entries['location']!r} is outside the model's folder")
        count, offset = math.prod(tensor.dims), int(entries.get("offset", 0))
        bits = bit_width(dtype)
        size, status = -(-count * bits // 8), file.stat()
        if int(entries.get("length", size)) < size or status.st_size < offset + size:
            raise ValueError(f"{file} holds too little data")
        version = status.st_size, status.st_ctime_ns
        if self.external_files.setdefault(file, version) != version:
            raise ValueError(f"{file} has changed since the model was loaded")
        data = np.fromfile(file, np.uint8, size, offset=offset)
        if bits < 8:
            packed = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
            return onnx.numpy_helper.to_array(packed)
        return data.view(dtype).reshape(tuple(tensor.dims))
