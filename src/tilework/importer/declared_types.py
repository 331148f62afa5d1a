"""Reads the type that a model declares for a value."""

from typing import NamedTuple

import onnx

from tilework.core.dtypes import DType
from tilework.core.errors import require
from tilework.executor.signature import Kind
from tilework.importer.element_types import element_type

UNNAMED = ("", "?", "*", "-1", "None")  # what exporters call a dimension that has no name


class Declaration(NamedTuple):
    """The declared type of an input or output. For a sequence, `dtype` and `shape` are those of its tensors.

    For a map, `dtype` is that of its values. None stands for what the model leaves open.
    """

    name: str
    dtype: DType | None
    shape: tuple[int | str, ...] | None
    kind: Kind = "tensor"
    optional: bool = False
    key_dtype: DType | None = None  # of a map's keys

    @property
    def is_plain(self) -> bool:
        """Whether this declares a required tensor of known rank, which a graph can take as an input."""
        return self.kind == "tensor" and not self.optional and self.shape is not None


def declaration(info: onnx.ValueInfoProto) -> Declaration:
    """Read the declared type of an input or output. An unnamed dimension is named after its tensor and axis."""
    optional = info.type.HasField("optional_type")
    outer = info.type.optional_type.elem_type if optional else info.type
    is_sequence = outer.HasField("sequence_type")
    inner = outer.sequence_type.elem_type if is_sequence else outer
    if inner.HasField("map_type"):
        values = inner.map_type.value_type
        require(values.HasField("tensor_type"), "the values of a map must be numbers or strings")
        kind: Kind = "sequence of maps" if is_sequence else "map"
        keys = element_type(inner.map_type.key_type) if inner.map_type.key_type else None
        return Declaration(info.name, element_type(values.tensor_type.elem_type), None, kind, optional, keys)
    require(inner.WhichOneof("value") in ("tensor_type", None), "only tensors, maps and their sequences are supported")
    shape = tuple(_declared_size(dim, f"{info.name}.{axis}") for axis, dim in enumerate(inner.tensor_type.shape.dim))
    dtype = element_type(inner.tensor_type.elem_type) if inner.tensor_type.elem_type else None
    declared = shape if inner.tensor_type.HasField("shape") else None
    return Declaration(info.name, dtype, declared, "sequence" if is_sequence else "tensor", optional)


def _declared_size(dim: onnx.TensorShapeProto.Dimension, fallback: str) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return fallback if dim.dim_param in UNNAMED else str(dim.dim_param)
