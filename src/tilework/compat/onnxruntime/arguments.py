"""A model's inputs, outputs and metadata, as ONNX Runtime describes them."""

from collections.abc import Collection
from dataclasses import dataclass, field

from tilework.api.declarations import Declarations, Declared
from tilework.compat.onnxruntime.element_types import type_string
from tilework.executor.signature import TensorInfo

_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    """A model's input or output. In `shape`, None is a dimension with no name. An unknown rank is an empty list."""

    name: str
    type: str
    shape: list[int | str | None] = field(hash=False)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def node_arg(declared: Declared, found: TensorInfo | None = None, names: Collection[str] = ()) -> NodeArg:
    """Describe a tensor as the file declares it, with any type or size that the compiler has `found` beyond that.

    `names` are the dimensions that the model's inputs declare.
    """
    kind, shape = declared["type"], declared["shape"]
    if found and found.shape is not None and found.kind == "tensor":
        if shape is None or len(shape) != len(found.shape):
            shape = [None] * len(found.shape)
        shape = [
            size if isinstance(size, int) or (stated is None and size in names) else stated
            for stated, size in zip(shape, found.shape, strict=True)
        ]
    if kind is None and found and found.dtype is not None:
        kind = type_string(found.dtype)
    return NodeArg(declared["name"], kind or "", list(shape or ()))


def metadata(model: Declarations) -> ModelMetadata:
    texts = model["producer_name"], model["graph_name"], model["graph_description"], model["domain"]
    version = _NO_VERSION if model["version"] is None else model["version"]
    return ModelMetadata(*texts, model["description"], version, dict(model["metadata"]))
