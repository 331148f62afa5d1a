"""The passes over the graph IR, and their order."""

from collections.abc import Callable

from tilework.core.dtypes import DType
from tilework.graph.graph import Graph
from tilework.graph.nodes import Node
from tilework.graph.passes.affine import fold_affine
from tilework.graph.passes.attention import recognize_attention
from tilework.graph.passes.bfloat16 import multiply_bfloat16
from tilework.graph.passes.composites import recognize_composites
from tilework.graph.passes.constants import fold_constants
from tilework.graph.passes.direct_sums import require_direct_sums
from tilework.graph.passes.duplicates import merge_duplicates
from tilework.graph.passes.halves import multiply_halves, narrow_constants, round_stored_halves
from tilework.graph.passes.integer_matmuls import lower_integer_matmuls as lower_matmuls
from tilework.graph.passes.precision import convert_precision
from tilework.graph.passes.quantized import recognize_quantized
from tilework.graph.passes.requantize import shorten_requantization
from tilework.graph.passes.simplify import simplify
from tilework.graph.passes.slices import MayReplace
from tilework.graph.passes.slices import push_slices as push
from tilework.graph.passes.states import update_in_place
from tilework.graph.passes.tables import tabulate


def _always(whole: Node, part: Node) -> bool:
    return True


def passes(activations: DType, may_replace: MayReplace = _always) -> list[Callable[[Graph], Graph]]:
    """List the passes in the order in which they run.

    `activations` is the 8-bit type that the target multiplies by int8 weights: uint8 or int8. `may_replace` can keep a
    node whole although only a part of it is read.
    """

    def lower_integer_matmuls(graph: Graph) -> Graph:
        return lower_matmuls(graph, activations)

    def push_slices(graph: Graph) -> Graph:
        return push(graph, may_replace)

    return [
        simplify,
        merge_duplicates,  # patterns ask whether two operands are the same node
        recognize_composites,
        recognize_attention,
        round_stored_halves,  # its casts would hide the patterns above, and must keep scales out of weights below
        recognize_quantized,
        lower_integer_matmuls,
        fold_constants,  # not earlier, since it turns the remaining quantized weights into floats
        simplify,
        merge_duplicates,
        fold_affine,
        shorten_requantization,
        push_slices,  # not earlier, since its slices would hide the patterns above
        simplify,
        merge_duplicates,
        tabulate,
        require_direct_sums,
        narrow_constants,
        convert_precision,
        multiply_halves,
        multiply_bfloat16,
        update_in_place,
    ]


def optimize(graph: Graph, *, activations: DType, may_replace: MayReplace = _always) -> Graph:
    """Run every pass on the graph."""
    for each in passes(activations, may_replace):
        graph = each(graph)
    return graph
