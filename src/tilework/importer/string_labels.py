"""Splits a classifier whose labels are strings in two: a compiled one that numbers its classes, and a host lookup."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from onnx import AttributeProto, NodeProto, helper

from tilework.importer.node_names import node_name
from tilework.importer.registry import ML

_INTEGER_LABELS = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}


def with_numbered_classes(nodes: Iterable[NodeProto], custom: Container[tuple[str, str]]) -> Iterator[NodeProto]:
    """Yield a graph's nodes, with two new ones for each such classifier that is no `custom` operator."""
    for node in nodes:
        is_built_in = node.domain == ML and (ML, node.op_type) not in custom
        integers = _INTEGER_LABELS.get(node.op_type) if is_built_in and node.output else None
        if not integers or not (strings := [x for x in node.attribute if x.name == "classlabels_strings"]):
            yield node
            continue
        name, labels = node_name(node), list(strings[0].strings)
        classifier = helper.make_node(node.op_type, node.input, node.output, name, domain=ML)
        replaced = ("classlabels_strings", integers) if labels else ("classlabels_strings",)
        classifier.attribute.extend(each for each in node.attribute if each.name not in replaced)
        if not labels:
            yield classifier
            continue
        classifier.output[0] = numbers = f"the class numbers of {node.output[0] or name}"
        classifier.attribute.append(helper.make_attribute(integers, range(len(labels)), attr_type=AttributeProto.INTS))
        yield classifier
        table: dict[str, Any] = {"keys_int64s": range(len(labels)), "values_strings": labels}
        yield helper.make_node("LabelEncoder", [numbers], node.output[:1], name, None, ML, **table)
