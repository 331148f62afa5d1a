"""Reads ONNX files, and the tensors and attributes in them."""

import copy
import functools
import os
from collections.abc import Collection
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, ModelProto, TensorProto

from tilework.core.errors import InputError, ModelError, require
from tilework.core.options import Operators
from tilework.importer import limits, local_functions
from tilework.importer.element_types import element_type
from tilework.importer.external_data import ExternalData
from tilework.importer.formats import from_other_form
from tilework.importer.large_tensors import LargeTensors
from tilework.importer.node_names import domain_of
from tilework.system.shortage import raise_if_out_of_memory, require_memory

OnnxSource: TypeAlias = str | os.PathLike[str] | bytes | ModelProto
NO_CUSTOM_OPERATORS: Operators = MappingProxyType({})


@functools.cache
def _load_schemas() -> None:
    """Make `onnx` build its operator schemas now, after checking that there is memory for them.

    It builds them at their first use, and silently drops for good any that it has no memory for.
    """
    require_memory(16 << 20, "loading ONNX's operators")
    onnx.defs.has("Identity")


def read_model(source: Path | bytes) -> ModelProto:
    """Parse a model, or raise a `ModelError` that says what the file is instead."""
    label = str(source) if isinstance(source, Path) else "the model"
    try:
        content = source.read_bytes() if isinstance(source, Path) else source
    except OSError as error:
        raise_if_out_of_memory(error)
        raise ModelError(f"cannot read {label}: {error.strerror}") from None
    try:
        model: ModelProto = ModelProto.FromString(content)
    except Exception as error:  # protobuf's own error type differs between its implementations
        raise_if_out_of_memory(error)
        return from_other_form(content, label, is_protobuf=False)
    return model if model.graph.output else from_other_form(content, label, is_protobuf=True)


class ModelFile:
    """A parsed and checked ONNX model, with its local functions inlined and the custom operators that apply to it.

    External data is read on demand. Opening a `ModelProto` does not change it. Unless `model` is to be
    `complete`, as for saving, only `array` may have the data of a file's large initializers.
    """

    def __init__(
        self, source: OnnxSource, *, operators: Operators = NO_CUSTOM_OPERATORS, complete: bool = True
    ) -> None:
        _load_schemas()
        self._large = LargeTensors()
        self.custom_operators = dict(operators)
        self.uses_custom_operators = False  # so far
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.label, self.external = str(self.path or "the model"), ExternalData(self.path)
        self.model = (None if complete else self._parse_without_copies()) or self._parse(source)
        try:
            limits.check_model(self.model)
        except ModelError as error:
            raise ModelError(f"cannot import {self.label}: {error}") from None
        if self.model.functions:
            self._inline_functions(self.model is source)

    @property
    def opsets(self) -> dict[str, int]:
        return {domain_of(entry.domain): entry.version for entry in self.model.opset_import}

    def _inline_functions(self, is_borrowed: bool) -> None:
        try:
            model = copy.deepcopy(self.model) if is_borrowed else self.model
            self.model = local_functions.inlined(model, self.custom_operators)
        except Exception as error:  # the C++ inliner raises many types
            raise_if_out_of_memory(error)
            raise ModelError(f"the functions of {self.label} are invalid: {error}") from None

    def _parse_without_copies(self) -> ModelProto | None:
        """Parse a binary model's file, or return None to have `_parse` read it whole or say what is wrong."""
        if not self.path or not os.path.isfile(self.path):  # a pipe gives its bytes only once
            return None
        large = LargeTensors()
        try:
            with self.path.open("rb") as file:
                model = large.parse(file)
        except Exception as error:  # protobuf's own error type differs between its implementations
            raise_if_out_of_memory(error)
            return None
        if not model.graph.output or local_functions.needs_conversion(model):
            return None
        self._large = large
        return model

    def _parse(self, source: object) -> ModelProto:
        if self.path:
            return read_model(self.path)
        if isinstance(source, bytes | bytearray | memoryview):
            return read_model(bytes(source))
        if not isinstance(source, ModelProto):
            raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
        require(len(source.graph.output) > 0, f"{self.label} is not an ONNX model: it has no graph outputs")
        return source

    def feed(self, names: Collection[str]) -> None:
        """Remove the named initializers, so that the inputs of the same names must be given at run time.

        This changes the model in place, so it is only for one that was parsed here, from a path or from bytes.
        """
        graph = self.model.graph
        for at in reversed([at for at, each in enumerate(graph.initializer) if each.name in names]):
            del graph.initializer[at]
        for at in reversed([at for at, each in enumerate(graph.sparse_initializer) if each.values.name in names]):
            del graph.sparse_initializer[at]

    def array(self, tensor: TensorProto) -> np.ndarray:
        """Read a tensor's data, from the model or from its external file."""
        dtype = element_type(tensor.data_type)
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("a size is negative")
            if tensor.data_location == TensorProto.EXTERNAL:
                large = self._large.find(tensor)
                return self.external.array(tensor, dtype) if large is None else large
            return onnx.numpy_helper.to_array(tensor)
        except (OSError, OverflowError, TypeError, ValueError) as error:
            raise_if_out_of_memory(error)
            raise ModelError(f"cannot read the tensor {tensor.name!r} of {self.label}: {error}") from None

    def sparse_array(self, tensor: onnx.SparseTensorProto) -> np.ndarray:
        """Read a sparse tensor as a dense array."""
        values, indices = self.array(tensor.values), self.array(tensor.indices)
        try:
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        except (IndexError, TypeError, ValueError) as error:
            raise ModelError(f"cannot read the sparse tensor {tensor.values.name!r} of {self.label}: {error}") from None
        return dense

    def attribute(self, attribute: AttributeProto) -> Any:
        """An attribute's value in Python: arrays for tensors, and `str` for strings."""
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
