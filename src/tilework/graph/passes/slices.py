"""Slice pushdown: moves a slice in front of the matmuls that make its operand, so that they skip the unread rows.

A classifier reads one token of a transformer's last layer, which then needs every token only for its keys and values.
The pass first walks from the outputs to find the part of each node that is read, and then rebuilds those nodes.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tilework.core import dtypes
from tilework.core.symbolic import Size, exact_div, product, typical
from tilework.graph.builder import Tensor, as_tensor
from tilework.graph.graph import Graph
from tilework.graph.nodes import (
    Attention,
    BlockQuantizedMatMul,
    Const,
    Gather,
    MatMul,
    Node,
    Normalize,
    Pointwise,
    Reduce,
    Reshape,
    Slice,
    Softmax,
    Transpose,
)
from tilework.graph.passes.patterns import number
from tilework.graph.rewrite import pass_on_origin


@dataclass(frozen=True)
class Part:
    """`size` consecutive positions of one axis, from `start` on."""

    axis: int
    start: Size
    size: Size
    gather: Gather | None = None  # that picks the one position. It moves in the place of a slice, to keep its check


Reads = list[Part | None]  # what a node reads of each of its operands. None is all of one
MayReplace = Callable[[Node, Node], bool]  # whether a node may give way to the second, which computes a part of it


def push_slices(graph: Graph, may_replace: MayReplace) -> Graph:
    """Compute only the part of a node that its users read, if they all read the same and that spares a matmul work."""
    order = graph.nodes()
    parts, reads = _parts_read(graph, order, may_replace)
    new: dict[Node, Node] = {}
    narrowed: set[Node] = set()
    for node in order:
        # With no matmul in front, a moved slice would save nothing, and might part a kernel from its epilogue.
        pays = isinstance(node, MatMul | BlockQuantizedMatMul | Attention) or not narrowed.isdisjoint(node.operands)
        if pays and node in parts:
            pairs = zip(node.operands, reads[node], strict=True)
            operands = [new[x] if x in narrowed else _sliced(new[x], part) for x, part in pairs]
            new[node] = _narrowed(node, parts[node], operands)
            pass_on_origin(new[node], node.origin, {new[x] for x in node.operands})
            narrowed.add(node)
        elif isinstance(node, Slice) and node.x in narrowed:
            starts = tuple(0 if axis == parts[node.x].axis else at for axis, at in enumerate(node.starts))
            new[node] = replace(node, x=new[node.x], starts=starts)
        elif isinstance(node, Gather) and node.x in narrowed:
            new[node] = Reshape(new[node.x], node.shape, origin=node.origin)
        else:
            new[node] = node.with_operands(new)
    return replace(graph.with_nodes(new), halves=frozenset(new[node] for node in graph.halves if node in new))


def _parts_read(graph: Graph, order: list[Node], may_replace: MayReplace) -> tuple[dict[Node, Part], dict[Node, Reads]]:
    """Find the nodes of which only a part is read and can be computed alone, and what each then reads itself."""
    wanted: dict[Node, set[Part | None]] = defaultdict(set, {node: {None} for node in graph.outputs.values()})
    parts: dict[Node, Part] = {}
    reads: dict[Node, Reads] = {}
    for node in reversed(order):
        part, *others = wanted[node]
        reads[node] = [None] * len(node.operands)
        if taken := _part_taken(node):
            reads[node][0] = taken
        needed = _reads(node, part) if part and not others else None
        if part and needed and may_replace(node, _narrowed(node, part, list(map(_sliced, node.operands, needed)))):
            parts[node], reads[node] = part, needed
        for x, read in zip(node.operands, reads[node], strict=True):
            wanted[x].add(read)
    return parts, reads


def _part_taken(node: Node) -> Part | None:
    """What a gather of one known index takes, or a slice along an axis that it typically cuts to half or less."""
    match node:
        case Gather(x, indices, axis) if (index := number(indices)) is not None and not isinstance(x.shape[axis], int):
            return Part(axis, int(index) + (x.shape[axis] if index < 0 else 0), 1, node)
        case Slice(x, starts, steps, sizes):
            for axis, size in enumerate(sizes):
                if steps[axis] == 1 and isinstance(size, int) and 0 < 2 * size <= typical(x.shape[axis]):
                    return Part(axis, starts[axis], size)
    return None


def _reads(node: Node, part: Part) -> Reads | None:
    """What a node needs of its operands for a part of its result, or None if it cannot compute that part alone."""

    def unless_broadcast(x: Node) -> Part | None:
        return None if x.shape[part.axis] == 1 else part

    is_rows = part.axis == node.rank - 2
    match node:
        case _ if isinstance(node, Pointwise):
            return [unless_broadcast(x) for x in node.operands]
        case Normalize(_, axes) | Reduce(_, _, axes) if part.axis not in axes:
            return [part]
        case Softmax(_, axis) if part.axis != axis:
            return [part]
        case Transpose(_, order):
            return [replace(part, axis=order[part.axis])]
        case Reshape() if before := _before_reshape(node, part):
            return [before]
        case MatMul() | BlockQuantizedMatMul() if is_rows:
            return [part, *[None] * (len(node.operands) - 1)]
        case MatMul() if part.axis < node.rank - 2:
            return [unless_broadcast(x) for x in node.operands]
        case Attention() if is_rows:
            fields = node.by_field(node.operands)
            return [None if name in ("key", "value") else unless_broadcast(x) for name, x in fields.items()]
    return None


def _before_reshape(node: Reshape, part: Part) -> Part | None:
    """The part of a reshape's operand that has the same elements as a part of its result, if there is one."""
    new_stride = product(node.shape[part.axis + 1 :])
    for axis, length in enumerate(node.x.shape):
        old_stride = product(node.x.shape[axis + 1 :])
        if length != 1 and length * old_stride == node.shape[part.axis] * new_stride:
            if part.gather:
                return replace(part, axis=axis) if length == node.shape[part.axis] else None
            start, size = (exact_div(each * new_stride, old_stride) for each in (part.start, part.size))
            return None if start is None or size is None else Part(axis, start, size)
    return None


def _sliced(x: Node, part: Part | None) -> Node:
    if part and (gather := part.gather):
        return replace(gather, x=x, indices=Const(np.array([number(gather.indices)], dtypes.int64)), axis=part.axis)
    return Tensor(x).slice(part.axis, part.start, part.size).node if part else x


def _narrowed(node: Node, part: Part, operands: list[Node]) -> Node:
    """Make the node that computes a part of `node`, from what that part reads of its operands."""
    if isinstance(node, Reshape):
        return replace(node, x=operands[0], sizes=(*node.shape[: part.axis], part.size, *node.shape[part.axis + 1 :]))
    remaining = iter(operands)  # by position, since one node may be read in two ways, as queries and as keys
    result = node.map_operands(lambda _: next(remaining))
    if isinstance(result, Attention) and result.limits_positions:
        start = as_tensor(part.start, dtypes.int64).with_rank(node.rank)
        return replace(result, offset=(start if result.offset is None else Tensor(result.offset) + start).node)
    return result
