"""Finds the writes that may update a state where it lies, as the append to a key-value cache must."""

from dataclasses import replace

from tilework.graph.graph import Graph
from tilework.graph.nodes import Input, Node, Reshape
from tilework.graph.paged import PagedAttention, PagedWrite
from tilework.graph.rewrite import Declined, Outcome, Uses, rewrite, rule
from tilework.graph.scans import Scatter


def update_in_place(graph: Graph) -> Graph:
    """Mark each write to a state whose earlier value nothing else reads. This must be the last pass."""
    states = set(graph.states.values())

    @rule(Scatter)
    def scatter_in_place(node: Scatter, uses: Uses) -> Outcome:
        x: Node = node.x
        is_only_reader = uses[x] == 1
        while isinstance(x, Reshape):
            x = x.operands[0]
            is_only_reader &= uses[x] == 1
        if node.in_place or not (x.name in states if isinstance(x, Input) else isinstance(x, Scatter) and x.in_place):
            return None
        return replace(node, in_place=True) if is_only_reader else Declined("the state's earlier value is read too")

    return _write_pages_in_place(rewrite(graph, [scatter_in_place])) if states else graph


def _write_pages_in_place(graph: Graph) -> Graph:
    """Mark the writes to a paged cache whose earlier values are read only by attention, and only in other layers."""
    order = graph.nodes()
    users = graph.users(order)
    # For each value that lies in a state's own buffer, the layers that are read from the values before it.
    layers_read: dict[Node, set[int]] = {x: set() for x in graph.inputs if x.name in graph.states.values()}
    new: dict[Node, Node] = {}
    for old in order:
        node = old.with_operands(new)
        if isinstance(old, PagedWrite) and isinstance(node, PagedWrite) and old.cache in layers_read:
            others = [x for x in users[old.cache] if x is not old]
            layers = layers_read[old.cache] | {x.layer if isinstance(x, PagedAttention) else old.layer for x in others}
            if old.layer not in layers:
                node, layers_read[old] = replace(node, in_place=True), layers
        new[old] = node
    return graph.with_nodes(new)
