"""Decides which tensors of a float16 model take 16 bits in memory.

The imported graph computes in float32, and a CPU runs it so. A GPU is bound by memory and has matrix instructions for
float16 ("halves"), so there each result that may be stored is rounded. The intermediate values of norms and sums stay
in float32. They are found by following the dataflow around each reduction, and from each square to its root.
"""

import functools
from dataclasses import replace

import numpy as np

from tilework.core import scalar
from tilework.core.dtypes import float16, float32
from tilework.graph import nodes
from tilework.graph.graph import Graph
from tilework.graph.nodes import (
    Attention,
    Cast,
    Concat,
    Const,
    Elementwise,
    Gather,
    Input,
    MatMul,
    MatMulLike,
    Node,
    Pad,
    View,
)
from tilework.graph.passes.patterns import is_matrix, quotient, suits_matrix_instructions, with_factors
from tilework.graph.rewrite import Outcome, Uses, rewrite, rule
from tilework.graph.scans import Scatter


def round_stored_halves(graph: Graph) -> Graph:
    """On a GPU, x  ->  float32(float16(x)) for each float16 result that may be stored. Fusion stores the inner cast."""
    if not graph.halves or not graph.precision.device_multiplies_halves or graph.precision.name is not None:
        return graph
    order = graph.nodes()
    halves = graph.halves | {_rearranged(node) for node in graph.halves}
    halves -= _squared_quantities(order)
    rounded = {x for x in halves - _kept_in_float32(graph, order) if not _is_view_of(x, halves)}
    new: dict[Node, Node] = {}
    for old in order:
        operands = {x: new[x] for x in old.operands}
        if isinstance(old, MatMulLike):  # matrix instructions take float16 only
            operands |= {x: _widened(_narrowed(new[x])) for x in old.factors if _is_left_wide(x, halves, rounded)}
        node = old.with_operands(operands)
        if isinstance(node, View) and _is_widened(node.x):  # so that what fusion stores for a view is float16 too
            new[old] = _widened(node.map_operands(_narrowed))
        else:
            new[old] = _widened(_stored(node)) if old in rounded else node
    return replace(graph.with_nodes(new), halves=frozenset())


def narrow_constants(graph: Graph) -> Graph:
    """Store large constants of a float16 model as float16 again, after folding has left them in float32.

    It applies to gather tables and element-wise operands that float16 holds exactly, and not to a matmul's weights.
    """
    order = graph.nodes()
    if graph.precision.name is not None or not (graph.halves or any(node.dtype == float16 for node in order)):
        return graph
    users, new, narrowed = graph.users(order), dict[Node, Node](), functools.cache(_narrowed)
    for old in order:
        new[old] = node = old.with_operands(new)
        match node:
            case Gather(Const(value) as table) if table.dtype == float32 and is_matrix(table) and _fits(value):
                new[old] = _widened(replace(node, x=narrowed(table)))
            case Const(value) if node.dtype == float32 and is_matrix(node):
                if all(isinstance(user, Elementwise) for user in users[old]) and _fits(value):
                    new[old] = _widened(narrowed(node))
    return graph.with_nodes(new)


def multiply_halves(graph: Graph) -> Graph:
    """On a GPU, give float16 factors to each matmul, conv and attention whose factors are all exactly float16.

    It rounds nothing. It runs last, so that the other passes need only match float32 factors.
    """
    return rewrite(graph, [half_factors]) if graph.precision.device_multiplies_halves else graph


@rule(MatMulLike)
def half_factors(node: MatMulLike, uses: Uses) -> Outcome:
    """matmul(float32(a), float32(b))  ->  matmul(a, b), for float16 a and b. A constant that fits is narrowed too."""
    if not suits_matrix_instructions(node) or all(x.dtype == float16 for x in node.factors):
        return None
    sources = [_beneath_views(x) for x in node.factors]
    others = [x for x in sources if x.dtype != float16 and not _is_widened(x)]
    if len(others) == len(sources) or not all(_is_tensor_of_halves(x) for x in others):
        return None
    return with_factors(node, [_narrowed_beneath_views(x) for x in node.factors])


def _beneath_views(node: Node) -> Node:
    while isinstance(node, View):
        node = node.x
    return node


def _narrowed_beneath_views(node: Node) -> Node:
    if node.dtype == float16:
        return node
    return node.map_operands(_narrowed_beneath_views) if isinstance(node, View) else _narrowed(node)


def _is_tensor_of_halves(node: Node) -> bool:
    """Whether the node is a float32 constant that float16 holds exactly. A scalar is not worth narrowing."""
    return isinstance(node, Const) and node.dtype == float32 and node.value.size > 1 and _fits(node.value)


def _kept_in_float32(graph: Graph, order: list[Node]) -> set[Node]:
    """Find the nodes not to round: the parts of norms and sums, and those that are never stored anyway."""
    users = graph.users(order)
    statistics, terms = _statistics(order), _summed_terms(order, users)
    kernels = _kernels_behind(order, statistics)
    kept = statistics | terms

    def divides_by_statistic(node: Node | None) -> bool:
        return isinstance(node, Elementwise) and not statistics.isdisjoint(quotient(node)[1:])

    for node in order:
        match node, list(set(users[node])):
            case Input(), _:
                kept.add(node)
            case Const(value), _ if not is_matrix(node) or _overflows(value):
                kept.add(node)
            case Elementwise("add" | "sub"), readers if statistics & set(node.operands) and terms & set(readers):
                kept.add(node)  # x - mean(x), on its way to the variance
            case Elementwise(), readers if any(map(_is_reduction, readers)) and any(map(divides_by_statistic, readers)):
                kept.add(node)  # the x of x / sum(x)
            case Elementwise(), readers if any(_is_own_norm(node, reader, terms) for reader in readers):
                kept.add(node)  # the sum inside a skip norm
            case Elementwise(), [Elementwise() as user] if (user.shape, kernels[user]) == (node.shape, kernels[node]):
                kept.add(node)  # it is fused into its one user
    return kept


def _is_own_norm(node: Node, reader: Node | None, terms: set[Node]) -> bool:
    """Whether `reader` normalizes the node, and both came from the same ONNX node."""
    is_own = reader is not None and reader.origin == node.origin
    return is_own and (isinstance(reader, nodes.Normalize) or reader in terms)


def _squared_quantities(order: list[Node]) -> set[Node]:
    """Find the nodes between a square or higher power and the root that undoes it, which may overflow."""
    after_square: set[Node] = set()
    for node in order:
        is_end = _is_root(node) or _is_bounded(node)
        if _is_square(node) or (not is_end and not after_square.isdisjoint(node.operands)):
            after_square.add(node)
    found: set[Node] = set()
    for node in reversed(order):
        if _is_root(node) or (node in found and not _is_square(node)):
            found.update(after_square.intersection(node.operands))
    return found


def _is_square(node: Node) -> bool:
    """Whether the node may raise its operand to a power above 1."""
    match node:
        case Elementwise("mul", (a, b)):
            return a is b
        case Elementwise("pow", (_, Const(exponent))):
            return bool((exponent > 1).all())
        case Elementwise("pow"):
            return True
    return False


def _is_root(node: Node) -> bool:
    """Whether the node may undo a square: a root, a logarithm, or a power whose exponent is not known."""
    match node:
        case Elementwise("pow", (_, Const())):
            return not _is_square(node)
        case Elementwise("sqrt" | "log" | "pow"):
            return True
    return False


def _is_bounded(node: Node) -> bool:
    """Whether the result is small however large the operand is, like the tanh after a GELU's cube."""
    is_squashing = isinstance(node, Elementwise) and node.op in ("tanh", "sigmoid", "erf")
    return is_squashing or isinstance(node, nodes.Softmax | nodes.Normalize)


def _is_reduction(node: Node | None) -> bool:
    """Whether the node is a reduction, or a pool over the whole image, as some converters write a mean."""
    return isinstance(node, nodes.Reduce) or (isinstance(node, nodes.Pool) and set(node.shape[2:]) == {1})


def _statistics(order: list[Node]) -> set[Node]:
    """Find the means and deviations: reductions, and what is computed from only those, constants and sizes."""
    found: set[Node] = set()
    fixed: set[Node] = set()
    for node in order:
        is_dot_product = isinstance(node, MatMul) and node.shape[-2:] == (1, 1)
        if not isinstance(node, Input) and fixed.issuperset(node.operands):
            fixed.add(node)
        elif (
            _is_reduction(node)
            or is_dot_product
            or (
                isinstance(node, Elementwise | Cast | View | Concat | Gather)
                and all(x in found or x in fixed for x in node.operands)
            )
        ):
            found.add(node)
    return found


def _summed_terms(order: list[Node], users: dict[Node, list[Node | None]]) -> set[Node]:
    """Find the element-wise results that only reductions and softmaxes read, like squares and masked scores."""
    found: set[Node] = set()
    for node in reversed(order):
        if isinstance(node, Elementwise | View) and all(
            _is_reduction(user)
            or isinstance(user, nodes.Softmax)
            or (isinstance(user, Attention) and node not in user.factors)
            or user in found
            for user in users[node]
        ):
            found.add(node)
    return found


def _kernels_behind(order: list[Node], statistics: set[Node]) -> dict[Node, frozenset[Node]]:
    """Map each node to the kernels whose results it is an element-wise function of.

    This predicts fusion: where the results of two kernels meet, one of them is stored.
    """
    found: dict[Node, frozenset[Node]] = {}
    for node in order:
        if node in statistics or not node.operands:
            found[node] = frozenset()
        elif isinstance(node, Elementwise | Cast | View):
            found[node] = frozenset().union(*(found[x] for x in node.operands))
        else:
            found[node] = frozenset([node])
    return found


def _rearranged(node: Node) -> Node:
    """Skip any reshapes, transposes and broadcasts, and return the node beneath them."""
    while isinstance(node, nodes.Reshape | nodes.Transpose | nodes.Broadcast):
        node = node.x
    return node


def _is_view_of(node: Node, halves: frozenset[Node]) -> bool:
    return isinstance(node, View) and _rearranged(node.x) in halves


def _is_left_wide(node: Node, halves: frozenset[Node], rounded: set[Node]) -> bool:
    """Whether a node is float16 in the model, and has not been rounded."""
    is_half = node in halves
    while isinstance(node, View) and node not in rounded:
        node = node.x
        is_half |= node in halves
    return is_half and node not in rounded


def _stored(node: Node) -> Node:
    """Return the node in float16. One that only copies elements gets float16 operands, and needs no cast after it."""
    if isinstance(node, Concat | Pad | Gather) or (isinstance(node, Scatter) and node.op is None):
        return node.map_operands(lambda x: _narrowed(x) if x.dtype == float32 else x)
    return _narrowed(node)


def _narrowed(node: Node) -> Node:
    """Return the node rounded to float16, with no cast if it is a constant or was widened from float16."""
    if isinstance(node, Const):
        return replace(node, value=scalar.cast(node.value, float16))
    return node.operands[0] if _is_widened(node) else Cast(node, float16, origin=node.origin)


def _is_widened(node: Node) -> bool:
    return isinstance(node, Cast) and (node.x.dtype, node.dtype) == (float16, float32)


def _widened(node: Node) -> Node:
    return Cast(node, float32, origin=node.origin)


def _fits(value: np.ndarray) -> bool:
    """Whether float16 holds every element exactly."""
    return bool((scalar.cast(value, float16) == value).all())


def _overflows(value: np.ndarray) -> bool:
    """Whether a finite element would become infinite in float16."""
    return bool((np.isinf(scalar.cast(value, float16)) != np.isinf(value)).any())
