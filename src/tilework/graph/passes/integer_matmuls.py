"""Lowers int32 matmuls and convs of 8-bit data less zero points to the byte products that a processor has.

Those multiply activations of one 8-bit type by int8 weights. The zero points become corrections to the sums.
"""

from dataclasses import replace

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.symbolic import Shape
from tilework.graph.builder import Tensor, constant
from tilework.graph.graph import Graph
from tilework.graph.nodes import (
    BYTES,
    Broadcast,
    Cast,
    Concat,
    Const,
    Conv,
    Dequantize,
    Elementwise,
    MatMul,
    Node,
    Pad,
    Pool,
    Quantize,
    Reshape,
    Slice,
    Transpose,
)
from tilework.graph.passes.constants import fold_known
from tilework.graph.passes.patterns import is_single, number, summed_axes
from tilework.graph.rewrite import Declined, Outcome, Uses, rewrite, rule


def lower_integer_matmuls(graph: Graph, activations: DType) -> Graph:
    """Rewrite each int32 matmul or conv of 8-bit data to read its bytes directly.

    `activations` is the target's type for the data.
    """

    @rule(Conv, MatMul)
    def byte_matmul(node: Conv | MatMul, uses: Uses) -> Outcome:
        return _byte_matmul(node, activations) if node.operands[0].dtype == dtypes.int32 else None

    @rule(Dequantize)
    def retype_dequantize(node: Dequantize, uses: Uses) -> Outcome:
        """Dequantize from the type that matmuls read, so that a tensor is stored once."""
        if node.x.dtype in BYTES and node.x.dtype != activations and _is_computed(node.x):
            return replace(node, x=_retyped(node.x, activations).node, zero=_retyped(node.zero, activations).node)
        return None

    return rewrite(graph, [fold_known, byte_matmul, retype_dequantize, retype_at_source])


@rule(Cast)
def retype_at_source(node: Cast, uses: Uses) -> Outcome:
    """Move a change of 8-bit type back to the `Quantize` that made the data, where it only moves the zero point."""
    match node.x:
        case Elementwise("xor", (x, mask)) if {x.dtype, node.to} == set(BYTES) and number(mask) in (128, -128):
            if isinstance(x, Quantize):
                return replace(x, zero=_retyped(x.zero, node.to).node)
            if _moves_bytes(x):
                return x.map_operands(lambda operand: _retyped(operand, node.to).node)
    return None


def _byte_matmul(node: Conv | MatMul, activations: DType) -> Outcome:
    """Move the zero points out of a matmul or conv, so that it multiplies plain bytes.

    (x - zero) . w == x . narrow + offset * sum(x) - zero * sum(w), where w == narrow + offset.
    """
    data, weights = node.operands[:2]
    centred, split = _centred(data), _split_weights(weights, summed_axes(node))
    if centred is None or split is None:
        return Declined("an operand is not 8-bit data less a zero point")
    if isinstance(node, Conv) and not (is_single(centred[1]) and number(node.fill) == 0):
        return Declined("the padding is not one zero point")
    if isinstance(node, MatMul) and centred[1].shape[-1] != 1:
        return Declined("the zero point varies along the sum")
    x, zero = (_retyped(each, activations) for each in centred)
    narrow, offset = split
    weight_sums = Tensor(weights).sum(summed_axes(node))

    def times(other: Tensor) -> Tensor:
        if isinstance(node, MatMul):
            return Tensor(replace(node, a=x.node, b=other.node))
        return Tensor(replace(node, x=x.node, weight=other.node, fill=zero.reshape(()).node))

    if isinstance(node, Conv):
        offset, weight_sums = offset.along(1, node.rank), weight_sums.along(1, node.rank)
        ones_shape = (1 if node.groups == 1 else narrow.shape[0], *narrow.shape[1:])
    else:
        ones_shape = (*[1] * (node.rank - 2), narrow.shape[-2], 1)
    result = times(narrow)
    if offset.value is None or offset.value.any():
        result = result + times(_ones(ones_shape)) * offset
    return result + zero.cast(dtypes.int32) * -weight_sums


def _centred(node: Node) -> tuple[Node, Node] | None:
    """Match `int32(x) - int32(zero)` for 8-bit x and zero, and return (x, zero)."""
    match node:
        case Cast(x) if x.dtype in BYTES:
            return x, Const(np.zeros((1,) * x.rank, x.dtype))
        case Elementwise("sub", (Cast(x), Cast(zero))) if x.dtype == zero.dtype and x.dtype in BYTES:
            return (x, zero) if x.shape == node.shape else None
        case Elementwise("sub", (Const(value), Cast(zero))) if zero.dtype in BYTES and value.shape == node.shape:
            return (Const(value.astype(zero.dtype)), zero) if (value.astype(zero.dtype) == value).all() else None
        case Elementwise("sub" | "add", (Cast(x), Const(value))) if x.dtype in BYTES and x.shape == node.shape:
            point = np.asarray(value if node.op == "sub" else -value)
            return (x, Const(point.astype(x.dtype))) if (point.astype(x.dtype) == point).all() else None
    return None


def _split_weights(weights: Node, summed: tuple[int, ...]) -> tuple[Tensor, Tensor] | None:
    """Split int32 weights into int8 weights plus an int32 offset for each output, or return None.

    The offset is zero wherever the weights already fit in int8.
    """
    if isinstance(weights, Const):
        excess = np.maximum(weights.value.max(summed, keepdims=True, initial=0), 127) - 127
        shortfall = np.minimum(weights.value.min(summed, keepdims=True, initial=0), -128) + 128
        offset = excess + shortfall
        narrow = weights.value - offset if offset.any() else weights.value
        if narrow.min(initial=0) < -128 or narrow.max(initial=0) > 127:
            return None
        return constant(narrow.astype(np.int8)), constant(offset, dtypes.int32)
    centred = _centred(weights)
    if centred is None or any(centred[1].shape[axis] != 1 for axis in summed):
        return None
    return _retyped(centred[0], dtypes.int8), -_retyped(centred[1], dtypes.int8).cast(dtypes.int32)


def _ones(shape: Shape) -> Tensor:
    static = [size if isinstance(size, int) else 1 for size in shape]
    return constant(np.ones(static, np.int8)).broadcast(shape)


def _retyped(node: Node, dtype: DType) -> Tensor:
    """Convert between int8 and uint8 by adding or subtracting 128."""
    if node.dtype == dtype:
        return Tensor(node)
    return Tensor(node).apply("xor", 128 if node.dtype == dtypes.uint8 else -128).cast(dtype)


def _moves_bytes(node: Node) -> bool:
    """Whether the node only picks elements, so that it commutes with `_retyped`."""
    is_max_pool = isinstance(node, Pool) and node.op == "maximum"
    return is_max_pool or isinstance(node, Reshape | Transpose | Slice | Broadcast | Concat | Pad)


def _is_computed(node: Node) -> bool:
    """Whether a `Quantize` makes the data, so that its type can be chosen for free."""
    while _moves_bytes(node):
        node = node.operands[0]
    return isinstance(node, Quantize)
