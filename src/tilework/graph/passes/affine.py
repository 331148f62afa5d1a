"""Folds constant scales and shifts after a matmul or conv, such as a batch norm, into its weights and one bias."""

from dataclasses import replace

import numpy as np

from tilework.core import dtypes
from tilework.graph.builder import Tensor
from tilework.graph.graph import Graph
from tilework.graph.nodes import Cast, Const, Conv, Elementwise, MatMul, Node
from tilework.graph.passes.patterns import is_integer_matmul, summed_axes
from tilework.graph.rewrite import Declined, Outcome, Uses, rewrite, rule
from tilework.graph.scaling import fold_leaves_range

_LARGEST_MOVED_BIAS = 2**10


def fold_affine(graph: Graph) -> Graph:
    return rewrite(graph, [fold_scale_into_halves if graph.precision.name == "f16" else fold_scale, merge_biases])


@rule(Elementwise)
def fold_scale(node: Elementwise, uses: Uses) -> Outcome:
    """Fold a constant scale into the weights before it."""
    return _fold_scale(node, uses, as_halves=False)


@rule(Elementwise)
def fold_scale_into_halves(node: Elementwise, uses: Uses) -> Outcome:
    """Fold a constant scale into weights that a later pass will round to float16, if they still fit."""
    return _fold_scale(node, uses, as_halves=True)


def _fold_scale(node: Elementwise, uses: Uses, as_halves: bool) -> Outcome:
    """(product(x, w) + b) * s  ->  product(x, w * s) + b * s, for one s per channel. Likewise for a division."""
    bias: Const | None
    match node:
        case Elementwise("mul" | "div", (Elementwise("add", (product, Const() as bias)) as x, Const() as scale)):
            pass
        case Elementwise("mul" | "div", (x, Const() as scale)):
            product, bias = x, None
        case _:
            return None
    if not dtypes.is_float(node.dtype) or (found := _weights(product)) is None:
        return None
    if uses[x] > 1 or uses[product] > 1:
        return Declined("the unscaled result is used elsewhere")
    if bias and _may_round(bias):
        return Declined("the bias is so large that it rounds the product")
    weights, channel = found
    per_channel = all(size == 1 for axis, size in enumerate(scale.shape) if axis != channel)
    if channel is not None and not (per_channel and scale.shape[channel] in (1, product.shape[channel])):
        return Declined("the scale is not one value per channel")
    factors = Tensor(scale).along(0, node.rank) if isinstance(product, Conv) else Tensor(scale)
    folded = Tensor(weights).apply(node.op, factors)
    if folded.value is None or fold_leaves_range(Tensor(weights), factors, folded):
        return Declined("the scaled weights would overflow or underflow")
    if as_halves and isinstance(product, Conv | MatMul) and _leaves_float16(product, weights.value, folded.value):
        return Declined("the scaled weights would overflow or underflow in float16")
    shift = None if bias is None else Tensor(bias).apply(node.op, Tensor(scale))
    if bias and shift and fold_leaves_range(Tensor(bias), Tensor(scale), shift):
        return Declined("the scaled bias would overflow or underflow")
    match product:
        case Conv():
            result: Node = replace(product, weight=folded.node)
        case MatMul():
            result = replace(product, b=folded.node)
        case _:
            result = Elementwise("mul", (product.operands[0], folded.node))
    return result if shift is None else Tensor(result) + shift


def _leaves_float16(product: Conv | MatMul, weights: np.ndarray, scaled: np.ndarray) -> bool:
    """Whether a channel's largest weight moves out of float16's normal range. Small ones often lie below it."""
    before, after = (abs(x).max(summed_axes(product), initial=0) for x in (weights, scaled))
    half = np.finfo(np.float16)
    return bool(((after > 0) & (after < np.minimum(before, half.tiny)) | (after > np.maximum(before, half.max))).any())


@rule(Elementwise)
def merge_biases(node: Elementwise, uses: Uses) -> Outcome:
    """(product + a) + b  ->  product + (a + b)"""
    match node:
        case Elementwise("add", (Elementwise("add", (product, Const() as a)) as inner, Const() as b)):
            if _weights(product) and uses[inner] == 1 and (bias := Tensor(a) + Tensor(b)).value is not None:
                if _may_round(a) or _may_round(b):
                    return Declined("a bias is so large that it rounds the product")
                return Tensor(product) + bias
    return None


def _may_round(bias: Const) -> bool:
    """Whether the bias is so large that adding it drops digits that matter.

    Models do that on purpose to round, as in `x + 1.5 * 2**23 - 1.5 * 2**23`.
    """
    return dtypes.is_float(bias.dtype) and bool((abs(bias.value) > _LARGEST_MOVED_BIAS).any())


def _weights(node: Node) -> tuple[Const, int | None] | None:
    """Find the constant operand that a scale on this node can be folded into, or return None.

    The second result is the one axis of the node along which the scale may vary, or None if it may vary along all.
    """
    match node:
        case Conv(_, Const() as weights):
            return weights, 1
        case MatMul(_, Const() as weights):
            return weights, node.rank - 1
        case Elementwise("mul", (Cast(sums), Const() as weights)) if sums.dtype == dtypes.int32:
            return (weights, None) if is_integer_matmul(sums) else None
    return None
