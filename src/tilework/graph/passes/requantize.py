"""Shortens requantization: the arithmetic between one quantized tensor and the next."""

from dataclasses import replace

import numpy as np

from tilework.core import dtypes
from tilework.graph.builder import Tensor, constant
from tilework.graph.graph import Graph
from tilework.graph.nodes import Cast, Const, Dequantize, Elementwise, MatMul, Node, Quantize, Reshape, Transpose
from tilework.graph.passes.patterns import is_integer_matmul, number, scaled
from tilework.graph.rewrite import Outcome, Uses, rewrite, rule
from tilework.graph.scaling import fold_leaves_range

MAX_STEPS = 4  # a bias, a residual, and the two sides of a clip


def shorten_requantization(graph: Graph) -> Graph:
    # A factor that is later rounded to float16 could leave its range once it is scaled.
    scaling = [] if graph.precision.name == "f16" else [fold_scale_into_dequantize]
    return rewrite(graph, [drop_saturated_bound, fold_division, *scaling])


@rule(Quantize)
def drop_saturated_bound(node: Quantize, uses: Uses) -> Outcome:
    """quantize(max(x, low))  ->  quantize(x), where `low` quantizes to the lowest integer. Likewise for min."""
    match node.x:
        case Elementwise("maximum" | "minimum" as op, (x, bound)) if number(bound) is not None:
            edge = Tensor(bound).quantize(Tensor(node.scale), Tensor(node.zero)).value
            limit = dtypes.lowest(node.dtype) if op == "maximum" else dtypes.highest(node.dtype)
            if (number(node.scale) or 0) > 0 and edge is not None and (edge == limit).all():
                return replace(node, x=x)
    return None


@rule(Quantize)
def fold_division(node: Quantize, uses: Uses) -> Outcome:
    """quantize(float(sums) * a + b, s)  ->  quantize(float(sums) * (a / s) + b / s, 1)"""
    scale = number(node.scale)
    if scale is None or scale == 1 or not 1e-20 < scale < 1e20 or isinstance(node.x, Const | Dequantize):
        return None
    divided = _divided(node.x, scale, uses, MAX_STEPS)
    return None if divided is None else replace(node, x=divided, scale=Const(np.ones((1,) * node.rank, np.float32)))


@rule(Elementwise)
def fold_scale_into_dequantize(node: Elementwise, uses: Uses) -> Outcome:
    """(a @ dequantize(b, s)) * c  ->  a @ dequantize(b, s * c), as in a quantized model's attention. Likewise for /."""
    match scaled(node):
        case MatMul(Dequantize(), Dequantize(_, scale) as b) as product, factor if uses[product] == 1:
            if product.shape == node.shape and 1e-20 < abs(folded := (number(scale) or 0) * factor) < 1e20:
                return replace(product, b=replace(b, scale=Const(np.full([1] * scale.rank, folded, np.float32))))
    return None


def _quotient(value: Const, scale: float) -> Node | None:
    """Fold `value / scale`. Returns None if that overflows or underflows."""
    dividend, divisor = Tensor(value), constant(scale, value.dtype)
    return None if fold_leaves_range(dividend, divisor, result := dividend / divisor) else result.node


def _divided(node: Node, scale: float, uses: Uses, steps: int) -> Node | None:
    """Build `node / scale` by changing only constants, at most `steps` nodes deep. Returns None if it cannot."""
    match node:
        case Const():
            return _quotient(node, scale)
        case Dequantize(_, Const() as factor):
            return (divided := _quotient(factor, scale)) and replace(node, scale=divided)
        case _ if uses[node] > 1:
            return None
        case Reshape() | Transpose() if _follows_integer_matmul(node):
            return (inner := _divided(node.x, scale, uses, steps)) and replace(node, x=inner)
        case Elementwise("mul", (Cast(sums) as x, Const() as factor)) if is_integer_matmul(sums):
            return (divided := _quotient(factor, scale)) and replace(node, arguments=(x, divided))
        case Elementwise("maximum" | "minimum", (x, Const() as bound)) if steps:  # an infinite bound is as good
            inner = _divided(x, scale, uses, steps - 1)
            return inner and replace(node, arguments=(inner, (Tensor(bound) / scale).node))
        case Elementwise("add" | "sub" | "maximum" | "minimum", arguments) if steps:
            a, b = (_divided(argument, scale, uses, steps - 1) for argument in arguments)
            return None if a is None or b is None else replace(node, arguments=(a, b))
    return None


def _follows_integer_matmul(node: Node) -> bool:
    """Whether the node's first operands lead to an integer matmul, through views and element-wise nodes.

    Dequantized bytes alone often lie on ties of the next rounding, which a folded division would break the other way.
    """
    while isinstance(node, Reshape | Transpose | Elementwise | Cast) and not is_integer_matmul(node):
        node = node.operands[0]
    return is_integer_matmul(node)
