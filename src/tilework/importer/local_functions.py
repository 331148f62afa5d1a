"""Inlines a model's own functions. onnx does the work, once it has been told what it would overlook."""

import copy
from collections.abc import Iterable, Iterator

import onnx.inliner
from onnx import FunctionProto, ModelProto, NodeProto

from tilework.core import plugins
from tilework.importer.node_names import domain_of, subgraphs


def inlined(model: ModelProto) -> ModelProto:
    """It changes `model` on the way. A user's operator takes the place of a function of its name."""
    imported = {domain_of(entry.domain) for entry in model.opset_import}
    for entry in [entry for function in model.functions for entry in function.opset_import]:
        if domain_of(entry.domain) not in imported:
            imported.add(domain_of(entry.domain))
            model.opset_import.append(entry)
    if any(function.attribute_proto for function in model.functions):
        _apply_defaults(model)
    if replaced := [(function.domain, function.name) for function in model.functions if _is_replaced(function)]:
        return onnx.inliner.inline_selected_functions(model, replaced, exclude=True)
    return onnx.inliner.inline_local_functions(model, convert_version=True)


def _is_replaced(function: FunctionProto) -> bool:
    return (domain_of(function.domain), function.name) in plugins.OPERATORS


def _apply_defaults(model: ModelProto) -> None:
    """The inliner drops an attribute that a call leaves out, default or not.

    A call may also pass on an attribute that its own caller left out. So each function gets an overload for every set
    of attributes that it is called with, in which the others are settled.
    """
    originals = {(each.domain, each.name, each.overload): each for each in model.functions if not _is_replaced(each)}
    overloads: dict[tuple[object, ...], FunctionProto] = {}
    calls = list(_every_node(model.graph.node))
    while calls:
        call = calls.pop()
        if (called := (call.domain, call.op_type, call.overload)) not in originals:
            continue
        given = frozenset(each.name for each in call.attribute)
        if (called, given) not in overloads:
            overloads[called, given] = overload = _settled(originals[called], given)
            overload.overload = str(len(overloads))
            calls += _every_node(overload.node)
        call.overload = overloads[called, given].overload
    kept = [function for function in model.functions if _is_replaced(function)]
    del model.functions[:]
    model.functions.extend([*kept, *overloads.values()])


def _settled(original: FunctionProto, given: frozenset[str]) -> FunctionProto:
    """A copy that refers only to the `given` attributes."""
    function = copy.deepcopy(original)
    defaults = {each.name: each for each in original.attribute_proto}
    for node in _every_node(function.node):
        for attribute in [each for each in node.attribute if each.ref_attr_name and each.ref_attr_name not in given]:
            if attribute.ref_attr_name in defaults:
                name = attribute.name
                attribute.CopyFrom(defaults[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
    return function


def _every_node(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _every_node(graph.node)
