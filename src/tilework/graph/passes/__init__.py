"""The passes over the graph IR, and their order."""

from tilework.core.dtypes import DType
from tilework.graph.graph import Graph
from tilework.graph.passes.affine import fold_affine
from tilework.graph.passes.attention import recognize_attention
from tilework.graph.passes.composites import recognize_composites
from tilework.graph.passes.constants import fold_constants
from tilework.graph.passes.duplicates import merge_duplicates
from tilework.graph.passes.integer_products import lower_integer_products
from tilework.graph.passes.quantized import recognize_quantized
from tilework.graph.passes.requantize import shorten_requantization
from tilework.graph.passes.simplify import simplify


def optimize(graph: Graph, *, activations: DType) -> Graph:
    """`activations` is the 8-bit type that the target multiplies by int8 weights: uint8 or int8."""
    graph = merge_duplicates(simplify(graph))  # patterns ask whether two operands are the same node
    graph = recognize_composites(graph)
    graph = recognize_attention(graph)
    graph = recognize_quantized(graph)
    graph = lower_integer_products(graph, activations)
    graph = fold_constants(graph)  # not earlier, since it turns the remaining quantized weights into floats
    graph = merge_duplicates(simplify(graph))
    graph = fold_affine(graph)
    graph = shorten_requantization(graph)
    return merge_duplicates(simplify(graph))
