"""Finds a model's caches: the outputs that are an input with a few elements replaced, and so can share its buffer."""

from onnx import GraphProto, NodeProto, helper

from tilework.core.options import States

_ATTENTION = "GroupQueryAttention"
# For each operator that updates a tensor, the position of the old value among its inputs, by that of the output.
_UPDATES = {_ATTENTION: {1: 3, 2: 4}} | {
    name: {0: 0} for name in ("Scatter", "ScatterElements", "ScatterND", "TensorScatter")
}
_VIEWS = {name: {0: 0} for name in ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")}


def cache_updates(graph: GraphProto) -> dict[str, str]:
    """For each output that updates an input, directly or through reshapes, that input's name."""
    sources = {each.name: (each.name, False) for each in graph.input}  # each with whether it has been updated
    for node in graph.node:
        for old, new in _old_and_new(node, _UPDATES.get(node.op_type) or _VIEWS.get(node.op_type, {})):
            if old in sources:
                sources[new] = sources[old][0], sources[old][1] or node.op_type in _UPDATES
    found = {each.name: sources[each.name] for each in graph.output if each.name in sources}
    # A name that is not UTF-8 arrives as bytes, and no caller can bind it.
    return {new: old for new, (old, updated) in found.items() if updated and type(new) is type(old) is str}


def mark_shared_caches(graph: GraphProto, states: States) -> None:
    """Tell each GroupQueryAttention whose presents share the buffers of its pasts, as ONNX Runtime's sees at run time.

    It then leaves the rest of the cache as it is, instead of clearing it. This changes the graph in place.
    """
    pasts = cache_updates(graph) if states else {}
    shared = {pasts[output] for output, name in states if pasts.get(output) == name}
    for node in graph.node if shared else ():
        if node.op_type == _ATTENTION and len(node.input) > 4 and shared.issuperset(node.input[3:5]):
            node.attribute.append(helper.make_attribute("past_present_share_buffer", 1))


def _old_and_new(node: NodeProto, positions: dict[int, int]) -> list[tuple[str, str]]:
    pairs = positions.items()
    return [
        (node.input[old], node.output[new]) for new, old in pairs if old < len(node.input) and new < len(node.output)
    ]
