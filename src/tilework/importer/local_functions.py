"""Inlines a model's local functions with `onnx.inliner`, after supplying the opsets and defaults that it overlooks."""

import copy
from collections.abc import Container, Iterable, Iterator

import onnx.inliner
from onnx import FunctionProto, ModelProto, NodeProto

from tilework.importer.node_names import domain_of, subgraphs


def inlined(model: ModelProto, custom_operators: Container[tuple[str, str]]) -> ModelProto:
    """Return the model with its local functions inlined. `model` itself is changed along the way.

    A function that has the name of a custom operator is not inlined, since the operator replaces it.
    """
    imported = {domain_of(entry.domain) for entry in model.opset_import}
    for entry in [entry for function in model.functions for entry in function.opset_import]:
        if domain_of(entry.domain) not in imported:
            imported.add(domain_of(entry.domain))
            model.opset_import.append(entry)
    replaced = [(x.domain, x.name) for x in model.functions if (domain_of(x.domain), x.name) in custom_operators]
    if any(function.attribute_proto for function in model.functions):
        _apply_defaults(model, replaced)
    if replaced:
        return onnx.inliner.inline_selected_functions(model, replaced, exclude=True)
    return onnx.inliner.inline_local_functions(model, convert_version=True)


def needs_conversion(model: ModelProto) -> bool:
    """Whether a function's opsets differ from the model's or another function's.

    The inliner then runs onnx's shape inference, which reads initializers and fails on external ones.
    """
    opsets = {(domain_of(x.domain), x.version) for each in (model, *model.functions) for x in each.opset_import}
    return bool(model.functions) and len(opsets) > len(dict(opsets))


def _apply_defaults(model: ModelProto, replaced: Container[tuple[str, str]]) -> None:
    """Write the functions' default attributes into their bodies, since the inliner drops any that a call leaves out.

    A call may also pass on an attribute that its own caller left out. So each function gets an overload for every set
    of attributes that it is called with, in which the others are replaced by their defaults.
    """
    originals = {(x.domain, x.name, x.overload): x for x in model.functions if (x.domain, x.name) not in replaced}
    overloads: dict[tuple[object, ...], FunctionProto] = {}
    calls = list(_every_node(model.graph.node))
    while calls:
        call = calls.pop()
        if (called := (call.domain, call.op_type, call.overload)) not in originals:
            continue
        given = frozenset(each.name for each in call.attribute)
        if (called, given) not in overloads:
            overloads[called, given] = overload = _with_defaults(originals[called], given)
            overload.overload = str(len(overloads))
            calls += _every_node(overload.node)
        call.overload = overloads[called, given].overload
    kept = [function for function in model.functions if (function.domain, function.name) in replaced]
    del model.functions[:]
    model.functions.extend([*kept, *overloads.values()])


def _with_defaults(original: FunctionProto, given: frozenset[str]) -> FunctionProto:
    """Copy a function, replacing each reference to an attribute not in `given` by its default, or else removing it."""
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
