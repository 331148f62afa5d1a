"""Upgrades nodes from before opset 7, so that the definitions of later opsets serve them.

onnx's own converter is not used, since it needs every shape to be static, and cannot broadcast along an `axis`.
"""

from typing import Any

from onnx import NodeProto, TensorProto, helper

from tilework.graph.builder import Tensor
from tilework.importer.registry import Value

OLDEST_OPSET = 7
_IGNORED = ("consumed_inputs", "is_test", "output_sequence")  # a model is never trained here
_RENAMED = {"paddings": "pads"}


def upgraded(node: NodeProto) -> tuple[NodeProto, int | None]:
    """Return a copy of the node with opset 7's attributes, and its broadcast axis if it has one.

    The broadcast axis is the axis of the first input at which the second input's shape starts.
    """
    given: dict[str, Any] = {
        _RENAMED.get(each.name, each.name): each for each in node.attribute if each.name not in _IGNORED
    }
    axis = 1 if node.op_type == "PRelu" else None
    if given.pop("broadcast", None) and "axis" in given:
        axis = given.pop("axis").i
    values = {name: helper.get_attribute_value(each) for name, each in given.items()}
    if node.op_type == "Concat":
        values.setdefault("axis", 1)
    if isinstance(values.get("to"), bytes) and values["to"].decode() in TensorProto.DataType.keys():  # noqa: SIM118
        values["to"] = TensorProto.DataType.Value(values["to"].decode())
    if {"height_scale", "width_scale"} <= values.keys():
        values["scales"] = [1.0, 1.0, values.pop("height_scale"), values.pop("width_scale")]
    result = helper.make_node(node.op_type, node.input, node.output, node.name, domain=node.domain)
    result.attribute.extend(helper.make_attribute(name, value) for name, value in values.items() if value != [])
    return result, axis


def aligned(inputs: list[Value | None], axis: int) -> list[Value | None]:
    """Reshape the second of two inputs so that NumPy broadcasting lines it up with `axis` of the first."""
    match inputs:
        case [Tensor() as a, Tensor() as b] if 0 < b.rank < a.rank:
            return [a, b.reshape([*b.shape, *[1] * (a.rank - a.axis(axis) - b.rank)])]
    return inputs
