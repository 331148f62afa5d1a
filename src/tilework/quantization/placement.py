"""Decides which activations become uint8 in a calibrated model.

Every layer reads a quantized input. Beyond that, a tensor is quantized for all its readers where that keeps a run of
nodes in integers: after a convolution and its ReLU, and then through the sums, pools and views that follow. A matmul's
result stays float, since a norm, a softmax or the model's caller usually takes it.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from onnx import NodeProto

from tilework.importer.node_names import node_name
from tilework.quantization.draft import ACTIVATIONS, VALUE_PRESERVING, Draft, op_type

_COMBINING = ("Add", "Concat", "AveragePool", "GlobalAveragePool")
_SHAPE_ONLY = ("Shape", "Size")


@dataclass
class Placement:
    """The activations to quantize."""

    # For each tensor that is quantized, the one whose range it takes: itself, or the source of its elements.
    ranges: dict[str, str] = field(default_factory=dict)
    everywhere: set[str] = field(default_factory=set)  # those that every node reads quantized


def place(draft: Draft, layers: Container[int], excluded: Container[str]) -> Placement:
    """Choose the activations to quantize. `layers` are the positions of the quantized convolutions and matmuls."""
    nodes, readers, placement = list(draft.graph.node), draft.readers(), Placement()
    feeds_layer: set[str] = set()
    for position, node in reversed(list(enumerate(nodes))):
        if op_type(node) not in _SHAPE_ONLY and (position in layers or feeds_layer.intersection(node.output)):
            feeds_layer.update(node.input)
    for position, node in enumerate(nodes):
        if position in layers:
            placement.ranges.setdefault(node.input[0], node.input[0])
        if node_name(node) in excluded or len(node.output) != 1 or node.output[0] not in feeds_layer:
            continue
        if op_type(node) in VALUE_PRESERVING and node.input[0] in placement.everywhere:
            result, source = node.output[0], placement.ranges[node.input[0]]
        elif (op_type(node) == "Conv" and position in layers) or (
            op_type(node) in _COMBINING and placement.everywhere.issuperset(node.input)
        ):
            result = source = _after_activation(node.output[0], readers, excluded)
        else:
            continue
        placement.ranges[result] = source
        placement.everywhere.add(result)
    return placement


def _after_activation(tensor: str, readers: Mapping[str, Sequence[NodeProto | None]], excluded: Container[str]) -> str:
    """The result of the Relu or Clip that is a tensor's only reader, or else the tensor itself."""
    match readers[tensor]:
        case [NodeProto() as node] if op_type(node) in ACTIVATIONS and node_name(node) not in excluded:
            return str(node.output[0])
    return tensor
