"""Reads a model's declared inputs, outputs and metadata as plain data, without importing its nodes."""

from pathlib import Path
from typing import Any

from onnx import TensorProto, TypeProto, ValueInfoProto

from tilework.importer.caches import cache_updates
from tilework.importer.loading import read_model


def read_declarations(source: Path | bytes) -> dict[str, Any]:
    model = read_model(source)
    graph = model.graph
    given = {each.name for each in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    return {
        "inputs": [_declared(each) for each in graph.input if each.name not in given],
        "outputs": list(map(_declared, graph.output)),
        # Before version 4 every initializer had to be listed, so the list promises nothing.
        "overridable": [_declared(each) for each in graph.input if each.name in given and model.ir_version >= 4],
        "caches": cache_updates(graph),
        "producer_name": _text(model.producer_name),
        "graph_name": _text(graph.name),
        "graph_description": _text(graph.doc_string),
        "domain": _text(model.domain),
        "description": _text(model.doc_string),
        "version": model.model_version if model.HasField("model_version") else None,
        "metadata": {_text(each.key): _text(each.value) for each in model.metadata_props},
    }


def _text(value: str | bytes) -> str:
    """Decode a protobuf string, which arrives as bytes if it is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def _declared(info: ValueInfoProto) -> dict[str, Any]:
    tensor = (info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type).tensor_type
    sizes = [
        each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else _text(each.dim_param) or None
        for each in tensor.shape.dim
    ]
    return {
        "name": _text(info.name),
        "type": _type_string(info.type),
        "shape": sizes if tensor.HasField("shape") else None,
        "denotations": [_text(each.denotation) for each in tensor.shape.dim],
    }


def _type_string(kind: TypeProto) -> str | None:
    """Write a type as ONNX does, such as "seq(tensor(float))". Returns None for any other kind of type."""
    match kind.WhichOneof("value"):
        case "tensor_type" if kind.tensor_type.elem_type in TensorProto.DataType.values()[1:]:
            return f"tensor({TensorProto.DataType.Name(kind.tensor_type.elem_type).lower()})"
        case "sequence_type" if inner := _type_string(kind.sequence_type.elem_type):
            return f"seq({inner})"
        case "map_type" if kind.map_type.key_type in TensorProto.DataType.values()[1:]:
            inner = _type_string(kind.map_type.value_type)
            return inner and f"map({TensorProto.DataType.Name(kind.map_type.key_type).lower()},{inner})"
        case "optional_type" if inner := _type_string(kind.optional_type.elem_type):
            return f"optional({inner})"
    return None
