"""Fusion: decides which nodes' results are materialized in memory. Every other node is inlined into its users.

A view or an element-wise node needs no kernel of its own. It becomes the epilogue of the kernel before it, or the
prologue of the one after. This stage reads only the graph. Selection may materialize more, where a kernel needs its
operand in another layout.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tilework.compiler.expressions import COSTLY_OPS, are_cheap
from tilework.core import dtypes
from tilework.graph import nodes, paged, scans
from tilework.graph.graph import Graph, Refusal
from tilework.graph.nodes import Node

SOURCES = nodes.Input | nodes.Const | nodes.Sizes | nodes.Iota
# Their results are in memory, and so take no epilogue.
_WRITE_IN_PLACE = nodes.Concat | scans.Scatter | scans.TopK | paged.PagedWrite
_MOST_TERMS = 96  # bounds the code of one kernel, and keeps compile time linear in a long chain
_TERMS_PER_FUNCTION = 10  # a function such as `exp` is written out as about this many plain operations


@dataclass(frozen=True)
class Fusion:
    """The result of fusion: which nodes are materialized, and which kernel computes each epilogue."""

    graph: Graph
    order: list[Node]  # operands first
    materialized: dict[Node, str]  # each with the reason
    anchors: dict[Node, Node]  # for the dump: the node whose kernel computes each one, if their layouts allow that

    @property
    def refusals(self) -> list[Refusal]:
        return [Refusal("fusion", x.origin, f"its result is stored: {why}") for x, why in self.materialized.items()]


@dataclass(frozen=True)
class _Inlined:
    """The code that a node's users would inline: every operation between the node and memory."""

    terms: Mapping[Node, int]  # the size of each part's code
    operations: Mapping[Node, tuple[str, ...]] = field(default_factory=dict)
    anchor: Node | None = None  # the node whose kernel has not been launched yet


def fuse(graph: Graph) -> Fusion:
    """Choose the nodes to materialize, in one walk over the graph, operands first."""
    order = graph.nodes()
    users = graph.users(order)
    joins, depths = _post_dominators(order, users), _depths(order)
    inlined: dict[Node, _Inlined] = {}
    materialized: dict[Node, str] = {}
    anchors: dict[Node, Node] = {}

    def materialize(node: Node, reason: str) -> None:
        if _widens(node):  # the narrow operand takes less memory, and widening it again at each use is nearly free
            for operand in node.operands:
                materialize(operand, reason)
            inlined[node] = _inline(node, inlined, depths)
        elif inlined[node].anchor or inlined[node].operations:
            materialized[node], inlined[node] = reason, _Inlined({node: 1})

    for node in order:
        for operand in _unfused_operands(node, inlined, depths):
            materialize(operand, "its result meets that of another kernel, which takes the epilogue")
        inlined[node] = _inline(node, inlined, depths)
        if sum(inlined[node].terms.values()) > _MOST_TERMS:
            materialize(node, "the fused expression would grow too long")
        elif len(users[node]) > 1 and joins[node] is node:
            materialize(node, "several nodes or outputs read its result")
    # A late decision can cut an earlier node off from its kernel, so the epilogues are read off at the end.
    for node in order:
        pending = {x: anchors[x] for x in node.operands if x in anchors and x not in materialized}
        if anchor := _anchor(node, pending, depths):
            anchors[node] = anchor
    return Fusion(graph, order, materialized, anchors)


def _inline(node: Node, inlined: Mapping[Node, _Inlined], depths: Mapping[Node, int]) -> _Inlined:
    """Work out the code that this node's users would inline, given that of its operands."""
    anchor = _anchor(node, {x: anchor for x in node.operands if (anchor := inlined[x].anchor)}, depths)
    if 0 in node.shape or not isinstance(node, nodes.View | nodes.Pointwise):
        return _Inlined({node: 1}, anchor=anchor)
    parts = [_Inlined({x: 1}) if _reads_from_memory(node, x, inlined[x]) else inlined[x] for x in node.operands]
    terms = {x: size for part in parts for x, size in part.terms.items()}
    operations = {x: ops for part in parts for x, ops in part.operations.items()}
    if isinstance(node, nodes.View):  # a view makes a copy of its operand's terms, which other views cannot share
        own = tuple(op for ops in operations.values() for op in ops)
        return _Inlined({node: sum(terms.values())}, {node: own} if own else {}, anchor)
    own = _operations(node)
    size = sum(1 + min(COSTLY_OPS.get(op, 0), _TERMS_PER_FUNCTION) for op in own)
    return _Inlined(terms | {node: size}, operations | {node: own}, anchor)


def _anchor(node: Node, anchors: Mapping[Node, Node], depths: Mapping[Node, int]) -> Node | None:
    """The node whose kernel can compute this one, given the anchors of those operands that have one.

    It is the last operand's, whose own operands are the likeliest to be in cache. But among GEMMs alone the deepest
    comes first, so that a residual block ends in the same kernel whether or not its shortcut has a layer.
    """
    if 0 in node.shape or isinstance(node, SOURCES | _WRITE_IN_PLACE):
        return None
    if not isinstance(node, nodes.View | nodes.Pointwise):
        return node
    able = [anchors[x] for x in reversed(node.operands) if x in anchors and _is_one_to_one(node, x)]
    are_gemms = all(isinstance(x, nodes.Conv | nodes.MatMul) for x in able)
    return max(able, key=lambda x: depths[x] if are_gemms else 0, default=None)


def _is_one_to_one(node: Node, operand: Node) -> bool:
    """Whether a view or element-wise node reads each element of this operand exactly once, as an epilogue must."""
    return isinstance(node, nodes.Reshape | nodes.Transpose) or (
        operand.shape == node.shape and not isinstance(node, nodes.Slice)
    )


def _reads_from_memory(node: Node, operand: Node, inlined: _Inlined) -> bool:
    """Whether a slice or broadcast has its operand materialized first. `Dataflow` does that as it makes the view."""
    if _is_one_to_one(node, operand):
        return False
    is_cheap = are_cheap(op for ops in inlined.operations.values() for op in ops)
    return inlined.anchor is not None or not (is_cheap or isinstance(node, nodes.Slice))


def _unfused_operands(node: Node, inlined: Mapping[Node, _Inlined], depths: Mapping[Node, int]) -> list[Node]:
    """The operands whose kernels cannot take this element-wise node as their epilogue, since only one can."""
    if 0 in node.shape or not isinstance(node, nodes.Pointwise):
        return []
    anchors = {x: anchor for x in node.operands if (anchor := inlined[x].anchor)}
    return [x for x, anchor in anchors.items() if anchor is not _anchor(node, anchors, depths)]


def _operations(node: Node) -> tuple[str, ...]:
    """The scalar operations that an element-wise node usually comes to."""
    match node:
        case nodes.Elementwise(op):
            return (op,)
        case nodes.Quantize(_, nodes.Const(scale)) if scale.size == 1 and scale.flat[0] == 1:
            return "round", "add", "cast"
        case nodes.Quantize():
            return "div", "round", "add", "cast"
        case nodes.Dequantize():
            return "cast", "sub", "cast", "mul"
    return (type(node).__name__.lower(),)


def _widens(node: Node) -> bool:
    """Whether the node only converts its operand to a wider type, or reads bits as bfloat16, which nothing stores."""
    if isinstance(node, nodes.Bitcast):
        return dtypes.is_bfloat16(node.dtype)
    return isinstance(node, nodes.Cast | nodes.Dequantize) and node.x.dtype.itemsize < node.dtype.itemsize


def _depths(order: Sequence[Node]) -> dict[Node, int]:
    """For each node, the most kernels on any path that ends in it."""
    depths: dict[Node, int] = {}
    for node in order:
        needs_kernel = not isinstance(node, SOURCES | nodes.View | nodes.Pointwise)
        depths[node] = max((depths[x] for x in node.operands), default=0) + needs_kernel
    return depths


def _post_dominators(order: Sequence[Node], users: Mapping[Node, Sequence[Node | None]]) -> dict[Node, Node]:
    """For each node, its last post-dominator that is reached through element-wise nodes alone, or else itself.

    A node with several users need not be materialized if they all flow together again, as in `x * sigmoid(x)`.
    """
    joins: dict[Node, Node] = {}
    for node in reversed(order):
        ends = {joins[x] if isinstance(x, nodes.Pointwise) and x.shape == node.shape else node for x in users[node]}
        joins[node] = ends.pop() if len(ends) == 1 else node
    return joins
