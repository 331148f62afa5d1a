"""Gives a bfloat16 model's matmuls, convs and attentions bfloat16 factors, for a GPU's matrix instructions.

The imported graph carries bfloat16 in float32, whose lower 16 bits are then zero. Dropping those rounds nothing.
"""

import functools
from dataclasses import replace

import numpy as np

from tilework.core.dtypes import float32, is_bfloat16, uint16, uint32
from tilework.graph.builder import Tensor
from tilework.graph.graph import Graph
from tilework.graph.nodes import Bitcast, Cast, Concat, Const, Conv, Elementwise, MatMulLike, Node, View
from tilework.graph.passes.patterns import number, suits_matrix_instructions
from tilework.graph.rewrite import pass_on_origin
from tilework.system.stored_types import dtype_named

_Move = View | Concat
_LOWER_HALF = 0xFFFF


def multiply_bfloat16(graph: Graph) -> Graph:
    """On a GPU, matmul(a, b)  ->  matmul(bfloat16(a), bfloat16(b)), if bfloat16 holds every factor exactly.

    A factor's other users widen its bits again, each for itself, so that fusion stores only the bits.
    """
    order = graph.nodes() if graph.precision.device_multiplies_halves else []
    exact: set[Node] = set()
    for node in order:
        if _is_exact(node, exact):
            exact.add(node)
    suited = (node for node in order if isinstance(node, MatMulLike) and suits_matrix_instructions(node))
    matmuls = {node for node in suited if exact.issuperset(node.factors)}
    if not matmuls:
        return graph
    narrowed = {x for node in matmuls for x in node.factors}
    for node in reversed(order):
        narrowed.update(node.operands if node in narrowed and isinstance(node, _Move) else ())
    new, bits, known = dict[Node, Node](), dict[Node, Node](), set(order)

    def wide(x: Node) -> Node:
        return (Tensor(bits[x]).cast(uint32) << 16).bitcast(float32).node if x in bits and x.operands else new[x]

    for old in order:
        if old in narrowed and isinstance(old, _Move):
            bits[old] = old.map_operands(bits.__getitem__)
        elif isinstance(old, MatMulLike) and old in matmuls:
            new[old] = _with_bfloat16(old, [bits[x] for x in old.factors], {x: wide(x) for x in old.operands})
        else:
            is_changed = any(x in bits or new[x] is not x for x in old.operands)
            new[old] = old.map_operands(functools.cache(wide)) if is_changed else old
            if old in narrowed:
                bits[old] = _upper_half(new[old])
        pass_on_origin(bits.get(old) or new[old], old.origin, known)
    return replace(graph, outputs={name: wide(node) for name, node in graph.outputs.items()})


def _is_exact(node: Node, exact: set[Node]) -> bool:
    """Whether a node is bfloat16, or has 32 bits of which the lower 16 are zero. `exact` has the earlier ones."""
    if node.dtype.itemsize != 4:
        return isinstance(node, Const) and is_bfloat16(node.dtype)
    match node:
        case Const(value):  # its first few elements rule out float32 weights
            return not any((x.view(uint32) & _LOWER_HALF).any() for x in (value.flat[:64], value))
        case Elementwise("shl", (_, count)):
            return number(count) == 16
        case Elementwise("and", arguments):
            return not exact.isdisjoint(arguments)
        case Elementwise("where", (_, a, b)):
            return a in exact and b in exact
    return isinstance(node, _Move | Bitcast) and exact.issuperset(node.operands)


def _upper_half(node: Node) -> Node:
    """The bits of a node that bfloat16 holds exactly."""
    match node:
        case Const(value):
            return Const((value.view(uint32) >> 16).astype(uint16) if node.dtype == float32 else value.view(uint16))
        case Bitcast(Elementwise("shl", (Cast(stored), _))) if (stored.dtype, stored.shape) == (uint16, node.shape):
            return stored
    return (Tensor(node).bitcast(uint32) >> 16).cast(uint16).node


def _with_bfloat16(node: MatMulLike, factors: list[Node], others: dict[Node, Node]) -> Node:
    """Copy a matmul, conv or attention, given the bits of its factors and the new form of its other operands."""
    bfloat16 = dtype_named("bfloat16")
    fields = {name: others[x] for name, x in node.parameters().items() if isinstance(x, Node)}
    fields |= {name: Bitcast(x, bfloat16) for name, x in zip(node.FACTORS, factors, strict=True)}
    if isinstance(node, Conv):
        fields["fill"] = Const(np.zeros((), bfloat16))
    return replace(node, **fields)  # type: ignore[arg-type]
