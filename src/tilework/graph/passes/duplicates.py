"""Common subexpression elimination."""

from dataclasses import replace
from typing import Any

import numpy as np

from tilework.graph.graph import Graph
from tilework.graph.nodes import Node
from tilework.graph.rewrite import merged_origin

MAX_COMPARED = 4096  # larger arrays are weights, which are rarely equal and slow to hash


def merge_duplicates(graph: Graph) -> Graph:
    """Merge the nodes that apply the same operation to the same operands, and merge their origins."""
    first: dict[Node, Node] = {}
    classes: dict[tuple[type[Node], Any], list[Node]] = {}
    for node in graph.nodes():
        equals = classes.setdefault((type(node), _key(tuple(node.parameters().values()), first)), [])
        equals.append(node)
        first[node] = equals[0]

    merged: dict[Node, Node] = {}
    for equals in classes.values():
        node = equals[0].with_operands(merged)
        if len(equals) > 1:
            node = replace(node, origin=merged_origin(equals))
        merged.update(dict.fromkeys(equals, node))
    # A value that the model also computes in float32 must not be rounded.
    halves = frozenset(merged[equals[0]] for equals in classes.values() if graph.halves.issuperset(equals))
    return replace(graph.with_nodes(merged), halves=halves)


def _key(value: Any, first: dict[Node, Node]) -> Any:
    """A hashable stand-in for a node's field. `first` maps each node to the first one that is equal to it."""
    match value:
        case Node():
            return first[value]
        case tuple():
            return tuple(_key(item, first) for item in value)
        case np.ndarray() if value.size > MAX_COMPARED:
            return id(value)
        case np.ndarray():
            return value.dtype.str, value.shape, tuple(value.flat) if value.dtype == object else value.tobytes()
        case np.dtype():
            return value.str
    return value
