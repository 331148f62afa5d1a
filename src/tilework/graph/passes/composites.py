"""Recognises layer norms, GELUs and softmaxes that an exporter has decomposed, and makes each one node."""

import math

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.graph.graph import Graph
from tilework.graph.nodes import Cast, Elementwise, Node, Normalize, Reduce, Reshape, Sizes, Softmax
from tilework.graph.passes.patterns import either_order, number, quotient, scaled
from tilework.graph.rewrite import Declined, Outcome, Uses, rewrite, rule

WIDE_FLOATS = (dtypes.float32, dtypes.float64)


def recognize_composites(graph: Graph) -> Graph:
    return rewrite(
        graph, [layer_norm, layer_norm_through_float64, gelu, softmax, *([gelu_in_float16] if graph.halves else [])]
    )


@rule(Elementwise)
def layer_norm(node: Elementwise, uses: Uses) -> Outcome:
    """(x - mean(x)) / sqrt(mean((x - mean(x))^2) + epsilon)  ->  normalize(x)"""
    match quotient(node):
        case (centred, deviation) if node.dtype in WIDE_FLOATS:
            return _normalized(centred, centred, deviation)
    return None


@rule(Cast)
def layer_norm_through_float64(node: Cast, uses: Uses) -> Outcome:
    """Recognise torch's float16 layer norm, whose variance is computed in float64.

    The float16 result cannot hold the extra digits, so the norm runs in float32.
    """
    match quotient(node.x) if isinstance(node.x, Elementwise) and node.dtype == dtypes.float16 else ():
        case (Cast(difference) as centred, deviation) if difference.dtype == dtypes.float32:
            found = _normalized(difference, centred, deviation)
            return Cast(found, node.dtype) if isinstance(found, Node) else found
    return None


def _normalized(difference: Node, centred: Node, deviation: Node) -> Node | Declined | None:
    """Match `centred / deviation` as a `Normalize`. `centred` is `difference`, perhaps in a wider type."""
    match difference, deviation:
        case Elementwise("sub", (x, centre)), Elementwise("sqrt", (Elementwise("add", (variance, guard)),)):
            total, squares, epsilon = _mean(centre), _mean(variance), number(guard)
            if total is None or squares is None or epsilon is None:
                return Declined("the statistics are not means that keep their axes, or epsilon is not one number")
            if (
                total.x is not x
                or total.axes != squares.axes
                or (centred, centred) not in either_order(squares.x, "mul")
            ):
                return Declined("the mean and the variance are not of the same elements")
            return Normalize(x, total.axes, epsilon)
    return None


@rule(Elementwise)
def gelu(node: Elementwise, uses: Uses) -> Outcome:
    """x * (1 + erf(x / sqrt(2))) * 0.5, with the factors in any order  ->  gelu(x)"""
    return _gelu(node, math.sqrt(0.5))


@rule(Elementwise)
def gelu_in_float16(node: Elementwise, uses: Uses) -> Outcome:
    """Recognise a GELU whose divisor sqrt(2), or factor sqrt(1 / 2), has been rounded to float16."""
    return _gelu(node, 1 / float(np.float16(math.sqrt(2)))) or _gelu(node, float(np.float16(math.sqrt(0.5))))


def _gelu(node: Elementwise, slope: float) -> Node | None:
    for inner, a in either_order(node, "mul"):
        for b, c in either_order(inner, "mul"):
            for x, step, half in ((a, b, c), (b, a, c), (b, c, a)):
                if number(half) == 0.5 and _erf_step_of(step, slope) is x:
                    return Elementwise("gelu", (x,))
    return None


@rule(Elementwise)
def softmax(node: Elementwise, uses: Uses) -> Outcome:
    """e / sum(e), where e = exp(x - max(x))  ->  softmax(x)"""
    match quotient(node):
        case (Elementwise("exp", (shifted,)) as powers, Reduce("add", summed, (axis,))) if summed is powers:
            match shifted:
                case Elementwise("sub", (x, Reduce("maximum", of, axes))) if of is x and axes == (axis,):
                    return Softmax(x, axis) if node.dtype in WIDE_FLOATS else None
            return Declined("the largest element is not subtracted first, so the exponentials may overflow")
    return None


def _mean(node: Node) -> Reduce | None:
    """Match a sum divided by its number of terms, and return the sum."""
    match node:
        case Elementwise("div" | "mul", (Reduce("add", x, axes) as total, divisor)):
            count = symbolic.product(x.shape[axis] for axis in axes)
            if isinstance(count, int):
                factor = scaled(node)
                return total if factor and math.isclose(factor[1] * count, 1, rel_tol=1e-7) else None
            match divisor:
                case Reshape(Cast(Sizes(value))) | Cast(Sizes(value)) if list(value.flat) == [count]:
                    return total if node.op == "div" else None
    return None


def _erf_step_of(node: Node, slope: float) -> Node | None:
    """Match `1 + erf(x * slope)`, and return x."""
    match node:
        case Elementwise("add", (Elementwise("erf", (argument,)), one)) if number(one) == 1:
            factor = scaled(argument)
            if factor and math.isclose(factor[1], slope, rel_tol=1e-6):
                return factor[0]
    return None
