"""Constant folding: computes at compile time whatever does not depend on the inputs."""

from tilework.core.errors import InputError
from tilework.graph.fold import fold
from tilework.graph.graph import Graph
from tilework.graph.nodes import Dequantize, Node
from tilework.graph.rewrite import Declined, Outcome, Uses, rewrite, rule


def fold_constants(graph: Graph) -> Graph:
    return rewrite(graph, [fold_known, fold_quantized_constant])


@rule(Node)
def fold_known(node: Node, uses: Uses) -> Outcome:
    """Replace a node whose operands are constants by its value."""
    try:
        return fold(node)
    except InputError as error:
        return Declined(f"{error}, which a run will report")


@rule(Dequantize)
def fold_quantized_constant(node: Dequantize, uses: Uses) -> Outcome:
    """dequantize(constant)  ->  a float constant"""
    return fold(node, dequantize=True)
