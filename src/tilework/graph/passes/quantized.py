"""Turns float operations between `Dequantize` and `Quantize` into operations on the integers themselves.

A matmul or conv comes out as the importer writes MatMulInteger: in int32, of operands less their zero points.
"""

from dataclasses import replace

import numpy as np

from tilework.core import dtypes
from tilework.graph.builder import Tensor, constant
from tilework.graph.graph import Graph
from tilework.graph.nodes import (
    BYTES,
    Cast,
    Concat,
    Const,
    Conv,
    Dequantize,
    Elementwise,
    Gather,
    MatMul,
    Node,
    Pad,
    Pool,
    Quantize,
    Reshape,
    Slice,
    Transpose,
    View,
)
from tilework.graph.passes.constants import fold_known
from tilework.graph.passes.patterns import (
    either_order,
    is_matrix,
    is_single,
    number,
    shrink,
    summed_axes,
    view_of_operand,
)
from tilework.graph.rewrite import Declined, Outcome, Uses, rewrite, rule
from tilework.graph.scaling import times_scales

INT32_MAX = 2**31 - 1


def recognize_quantized(graph: Graph) -> Graph:
    movement = [view_before_dequantize, gather_before_dequantize, cancel_pair, quantize_before_movement]
    return rewrite(graph, [fold_known, *movement, integer_matmul, integer_bias])


@rule(Reshape, Transpose, Slice)
def view_before_dequantize(node: View, uses: Uses) -> Outcome:
    """view(dequantize(x))  ->  dequantize(view(x))"""
    match node.x:
        case Dequantize(x, scale, zero) if x.shape == node.x.shape:
            moved_scale, moved_zero = _view_of_parameter(node, scale), _view_of_parameter(node, zero)
            if moved_scale is not None and moved_zero is not None:
                return Dequantize(replace(node, x=x), moved_scale, moved_zero)
    return None


@rule(Gather)
def gather_before_dequantize(node: Gather, uses: Uses) -> Outcome:
    """gather(dequantize(x))  ->  dequantize(gather(x)), so that an embedding table stays in bytes."""
    match node.x:
        case Dequantize(x, scale, zero) if is_single(scale) and is_single(zero):
            return Tensor(replace(node, x=x)).dequantize(Tensor(scale).reshape(()), Tensor(zero).reshape(()))
    return None


@rule(Quantize)
def cancel_pair(node: Quantize, uses: Uses) -> Outcome:
    """quantize(dequantize(x))  ->  x, for equal parameters."""
    return node.x.x if isinstance(node.x, Dequantize) and _undoes(node, node.x) else None


@rule(Quantize)
def quantize_before_movement(node: Quantize, uses: Uses) -> Outcome:
    """quantize(f(dequantize(x)))  ->  f(x), where f only picks elements: a max pool, a concat or a pad."""
    if not (is_single(node.scale) and is_single(node.zero)):
        return None
    match node.x:
        case Pool("maximum", Dequantize() as source) if _undoes(node, source):
            return replace(node.x, x=source.x)
        case Concat(parts) if all(isinstance(part, Dequantize) for part in parts):
            return replace(node.x, parts=tuple(replace(node, x=part) for part in parts))
        case Pad(Dequantize() as source, _, _, fill) if _undoes(node, source):
            quantized_fill = Tensor(fill).quantize(Tensor(node.scale), Tensor(node.zero)).reshape(())
            return replace(node.x, x=source.x, fill=quantized_fill.node)
    return None


@rule(Conv, MatMul)
def integer_matmul(node: Conv | MatMul, uses: Uses) -> Outcome:
    """product(dequantize(x), dequantize(w))  ->  float(product(x - zx, w - zw)) * (sx * sw)"""
    x, w = node.operands[:2]
    if not (isinstance(x, Dequantize) and isinstance(w, Dequantize)):
        return None
    if not (isinstance(w.x, Const) and isinstance(w.scale, Const) and isinstance(w.zero, Const)):
        return Declined("the second operand is not a constant")
    if x.x.dtype not in BYTES or w.x.dtype not in BYTES or x.x.shape != x.shape or w.x.shape != w.shape:
        return Declined("an operand is not made of 8-bit integers")
    if not (is_single(x.scale) and is_single(x.zero)):
        return Declined("the activations have more than one scale")
    weight_scale = constant(shrink(w.scale.value))
    if any(weight_scale.shape[axis] != 1 for axis in summed_axes(node)):
        return Declined("the scale of the weights varies along the sum")
    data, weights = (Tensor(each.x).cast(dtypes.int32) - Tensor(each.zero).cast(dtypes.int32) for each in (x, w))
    if isinstance(node, MatMul):
        product: Conv | MatMul = replace(node, a=data.node, b=weights.node)
    elif number(node.fill) == 0:
        product = replace(node, x=data.node, weight=weights.node, fill=constant(0, dtypes.int32).node)
        weight_scale = weight_scale.along(1, node.rank)
    else:
        return Declined("the padding is not zero")
    if not _fits_int32(product, np.array(0)):
        return Declined("the sums could overflow int32")
    return times_scales(Tensor(product).cast(dtypes.float32), Tensor(x.scale), weight_scale)


@rule(Elementwise)
def integer_bias(node: Elementwise, uses: Uses) -> Outcome:
    """float(sums) * s + float(b) * s  ->  float(sums + b) * s"""
    for pair in either_order(node, "add"):
        match pair:
            case (
                Elementwise("mul", (Cast(Conv() | MatMul() as sums), Const(scale))) as result,
                Dequantize(Const(bias), Const(bias_scale), Const(zero)),
            ) if sums.dtype == dtypes.int32 and uses[result] == 1 and sums.shape == node.shape:
                offsets = bias.astype(np.int64) - zero
                if not np.allclose(bias_scale, scale, rtol=3e-7, atol=0):
                    return Declined("the scale of the bias is not that of the sums")
                if not _fits_int32(sums, abs(offsets)):
                    return Declined("the biased sums could overflow int32")
                return (Tensor(sums) + constant(offsets, dtypes.int32)).cast(dtypes.float32) * constant(scale)
    return None


def _view_of_parameter(view: View, parameter: Node) -> Node | None:
    """Apply a view to a scale or zero point. One for each filter is repeated where a reshape merges its axis."""
    moved = view_of_operand(view, parameter)
    match view.x, parameter:
        case Dequantize(Const(codes)), Const(value) if moved is None and not is_matrix(parameter):
            expanded = Tensor(replace(view, x=Const(np.broadcast_to(value, codes.shape)))).value
            if expanded is not None and not is_matrix(repeated := Const(shrink(expanded).copy())):
                return repeated
    return moved


def _fits_int32(product: Conv | MatMul, bias: np.ndarray) -> bool:
    """Whether no input can make a sum overflow, with a bias of that magnitude added."""
    match product.operands[:2]:
        case [Elementwise("sub", (Cast(x), _)), Const(weights)] if x.dtype in BYTES:
            reach = 255 * abs(weights).sum(summed_axes(product), np.int64, keepdims=True)
            reach = reach.swapaxes(0, 1) if isinstance(product, Conv) else reach
            return bool((reach + bias <= INT32_MAX).all())
    return False


def _undoes(quantize: Node, source: Dequantize) -> bool:
    """Whether `quantize` restores exactly the integers that `source` dequantized, and the scale is positive."""
    match quantize, source:
        case Quantize(_, Const(scale), Const(zero)), Dequantize(x, Const(source_scale), Const(source_zero)):
            same = np.array_equal(scale, source_scale) and np.array_equal(zero, source_zero)
            ordinary = x.dtype.itemsize <= 2 and bool(((scale > 1e-30) & (scale < 1e30)).all())
            return same and ordinary and x.dtype == quantize.dtype and x.shape == source.shape
    return False
