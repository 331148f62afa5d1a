"""Replaces a costly function of one quantized tensor, such as an activation, by a table of its 256 values."""

import numpy as np

from tilework.core import dtypes
from tilework.graph.evaluate import evaluate_node
from tilework.graph.graph import Graph
from tilework.graph.nodes import BYTES, Cast, Const, Dequantize, Elementwise, Lookup, Node, Quantize
from tilework.graph.passes.patterns import is_single
from tilework.graph.rewrite import Outcome, Uses, rewrite, rule

_CHEAP = ("add", "sub", "mul", "neg", "abs", "maximum", "minimum")
_MAX_NODES = 24


def tabulate(graph: Graph) -> Graph:
    return rewrite(graph, [function_of_a_byte])


@rule(Quantize)
def function_of_a_byte(node: Quantize, uses: Uses) -> Outcome:
    """quantize(f(dequantize(x)))  ->  table[x]"""
    if node.dtype not in BYTES or not (found := _only_source(node)):
        return None
    source, between = found
    if not any(map(_is_costly, between)):
        return None
    values = {source: np.arange(256, dtype=dtypes.uint8).view(source.dtype)}

    def value(x: Node) -> np.ndarray:
        if x not in values:
            values[x] = evaluate_node(x, list(map(value, x.operands)), {}).ravel()
        return values[x]

    return Lookup(source, value(node))


def _only_source(root: Quantize, looks_past_bytes: bool = True) -> tuple[Node, list[Node]] | None:
    """Find the one tensor of bytes that `root` is an element-wise function of, and the nodes between the two."""
    between, sources, pending = list[Node](), set[Node](), list(root.operands)
    while pending and len(between) <= _MAX_NODES:
        node = pending.pop()
        if node in between or (isinstance(node, Const) and is_single(node)):
            continue
        # Bytes may themselves be a function of earlier ones, as the gate of a hard swish is.
        continues = looks_past_bytes and isinstance(node, Quantize) and _only_source(node, False) is not None
        is_wide = isinstance(node, Elementwise | Cast | Quantize | Dequantize) and node.dtype not in BYTES
        if continues or is_wide or isinstance(node, Lookup):
            between.append(node)
            pending += node.operands
        elif node.dtype in BYTES:
            sources.add(node)
        else:
            return None
    return (sources.pop(), between) if len(sources) == 1 and not pending else None


def _is_costly(node: Node) -> bool:
    """Whether the node is worth replacing by a lookup, which is slower than a few plain vector operations."""
    return isinstance(node, Lookup | Quantize) or (isinstance(node, Elementwise) and node.op not in _CHEAP)
