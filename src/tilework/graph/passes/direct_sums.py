"""Finds the float convolutions whose place in the graph rules out Winograd's method.

The method's rounding error is relative to the largest input in a patch, and not in a window. So a sum that should be
exactly zero comes out a little above or below it, and one huge pixel spoils its neighbours. A trained layer, or a norm,
absorbs that. A square root or a comparison does not, and a model's own input may hold anything.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tilework.core import dtypes, scalar
from tilework.graph import nodes
from tilework.graph.block_nodes import BlockMatMul
from tilework.graph.graph import Graph
from tilework.graph.nodes import Cast, Const, Conv, Elementwise, Input, Node, Reduce, View
from tilework.graph.passes.patterns import number, quotient
from tilework.graph.scans import Recurrence

_BOUNDED = ("tanh", "sigmoid", "erf", "sin", "cos")
_STEPS = dict.fromkeys(("floor", "ceil", "round"), "a rounding") | {"rem": "a remainder"}
# Each of these misbehaves where one operand, given by its position, is near zero.
_SINGULAR = {"sqrt": (0, "a square root"), "log": (0, "a logarithm"), "pow": (0, "a power"), "div": (1, "a divisor")}
_CLEAR_OF_ZERO = 0.01  # an operand that is at least this magnifies no error much
_LEAST_EPSILON = 5e-7  # with less, a norm of zeros blows their rounding errors up
_MOST_BRANCH_DEPTH = 8


def require_direct_sums(graph: Graph) -> Graph:
    """Set `direct_because` on each float convolution that could use Winograd's method, but must not."""
    order = graph.nodes()
    convolutions = {
        x: x.x for x in order if isinstance(x, Conv) and dtypes.is_float(x.dtype) and x.window.suits_winograd
    }
    if not convolutions:
        return graph
    raw = _raw_inputs(order)
    reasons = {node: f"its result reaches {what}" for node, what in _fragile_uses(graph, order).items()}
    reasons |= {node: "it reads an input, which may hold any values" for node, x in convolutions.items() if x in raw}
    new: dict[Node, Node] = {}
    for node in order:
        new[node] = made = node.with_operands(new)
        if isinstance(made, Conv) and node in convolutions and node in reasons:
            new[node] = replace(made, direct_because=reasons[node])
    return graph.with_nodes(new)


def _absorbs(node: Node) -> bool:
    """Whether the node absorbs small errors: a norm, or a layer that mixes channels.

    A matmul or conv that only scales or blurs does not count.
    """
    match node:
        case Conv(_, weight, window, groups):
            return weight.shape[1] != 1 or (groups == 1 and math.prod(window.taps) > 1)
        case nodes.MatMul(a):
            return a.shape[-1] != 1
        case nodes.Normalize():
            return node.epsilon >= _LEAST_EPSILON
    is_layer = isinstance(node, nodes.BlockQuantizedMatMul | BlockMatMul | nodes.Attention | Recurrence)
    return is_layer or _rms_norm_operand(node) is not None


def _raw_inputs(order: list[Node]) -> set[Node]:
    """Find the tensors that hold an input's values: moved, scaled or added to, but not through any layer."""
    raw = set[Node]()
    for node in order:
        is_bounded = isinstance(node, nodes.Softmax) or (isinstance(node, Elementwise) and node.op in _BOUNDED)
        data = [node.x] if isinstance(node, nodes.Gather) else node.operands
        if isinstance(node, Input) or not (raw.isdisjoint(data) or is_bounded or _absorbs(node)):
            raw.add(node)
    return raw


def _fragile_uses(graph: Graph, order: list[Node]) -> dict[Node, str]:
    """Map each tensor that reaches a discontinuous or domain-limited operator before any layer to its name."""
    least: dict[Node, float] = {}
    for node in order:
        least[node] = _lower_bound(node, least)
    found = {graph.outputs[name]: "a later block" for name in graph.passed_on if name in graph.outputs}
    # A comparison is harmless if it only chooses between branches that meet, and so is a root that only a norm uses.
    decisive = set(graph.outputs.values())
    for node in reversed(order):
        if normalized := _rms_norm_operand(node):
            decisive.add(normalized)
        elif node in decisive:
            decisive.update(node.operands[1:] if _is_continuous_choice(node) else node.operands)
        if _absorbs(node):
            continue
        if node in found:
            found.update((x, found[node]) for x in node.operands if dtypes.is_float(x.dtype))
        operands, what = _fragile_operands(node, least) if node in decisive else ([], "")
        named = f"{what} ({node.origin[-1]})" if node.origin else what
        found.update((x, named) for x in operands if dtypes.is_float(x.dtype))
    return found


def _fragile_operands(node: Node, least: Mapping[Node, float]) -> tuple[list[Node], str]:
    """Return the operands in which a tiny error can change the result entirely, and the node's name."""
    match node:
        case Elementwise(op, operands) if op in _SINGULAR:
            position, what = _SINGULAR[op]
            # At a base of zero or less, a power also jumps with its exponent.
            exposed = list(operands) if op == "pow" else [operands[position]]
            return [] if least[operands[position]] >= _CLEAR_OF_ZERO else exposed, what
        case Elementwise(op) if op in _STEPS:
            return node.operands, _STEPS[op]
        case Elementwise(op) if scalar.OPS[op].compares:
            return node.operands, "a comparison"
        case nodes.Normalize():
            return node.operands, "a norm with a tiny epsilon"
        case nodes.Custom():
            return node.operands, "a custom operator"
        case Cast() | nodes.Bitcast() | nodes.Quantize() if not dtypes.is_float(node.dtype):
            return node.operands, f"a conversion to {node.dtype}"
    return [], ""


def _lower_bound(node: Node, least: Mapping[Node, float]) -> float:
    """A lower bound of the node's elements, given its operands' in `least`. A negative one may be -inf."""
    bounds = [least[x] for x in node.operands]
    match node:
        case Const(value) if value.size == max(value.shape, default=1):  # the larger ones are weights
            return float(value.min(initial=math.inf) if dtypes.is_float(node.dtype) else -math.inf)
        case Elementwise("abs" | "exp" | "sigmoid") | nodes.Softmax() | nodes.Sizes():
            return 0
        case Elementwise("mul", (a, b)) if a is b:
            return 0
        case Elementwise("maximum"):
            return max(bounds)
        case _ if not bounds or not all(bound >= 0 for bound in bounds):
            pass
        case Elementwise("add"):
            return sum(bounds)
        case Elementwise("mul"):
            return math.prod(bounds)
        case Elementwise("sqrt"):
            return math.sqrt(bounds[0])
        case Elementwise("div") | Reduce("add") | nodes.Pool("add"):
            return 0
        case Elementwise("pow") if bounds[0] >= 1:
            return 1
        case _ if isinstance(node, View | Cast | nodes.Pad | nodes.Concat):
            return min(bounds)
        case Elementwise("minimum"):
            return min(bounds)
    return -math.inf


def _rms_norm_operand(node: Node) -> Node | None:
    """Match `x / sqrt(s + epsilon)`, where s is a mean or sum of x's squares, and return x.

    A tiny epsilon does not match.
    """
    match quotient(node) if isinstance(node, Elementwise) else ():
        case (x, Elementwise("sqrt", (Elementwise("add", (total, epsilon)),))):
            if isinstance(total, Elementwise) and total.op in ("mul", "div"):
                total = total.arguments[0]
            match total:
                case Reduce("add", Elementwise("mul", (a, b))) if a is b is x:
                    return a if (number(epsilon) or 0) >= _LEAST_EPSILON else None
    return None


def _is_continuous_choice(node: Node) -> bool:
    """Whether the node is `where(x < c, f(x), g(x))` with f(c) == g(c), as LeakyRelu and Elu are."""
    match node:
        case Elementwise("where", (Elementwise("lt" | "le", (left, right)), first, second)):
            x, edge = (right, left) if isinstance(left, Const) else (left, right)
            if isinstance(edge, Const):
                a, b = (_value_at(branch, x, edge.value, _MOST_BRANCH_DEPTH) for branch in (first, second))
                return a is not None and b is not None and bool(np.allclose(a, b, rtol=1e-6, atol=0))
    return False


def _value_at(node: Node, x: Node, value: np.ndarray, depth: int) -> np.ndarray | None:
    """Evaluate the node at `x = value`. Returns None unless it is an element-wise function of `x` alone."""
    if node is x:
        return value
    if isinstance(node, Const):
        return node.value
    if not isinstance(node, Elementwise | Cast) or depth == 0:
        return None
    operands = [_value_at(operand, x, value, depth - 1) for operand in node.operands]
    known = [each for each in operands if each is not None]
    if len(known) < len(operands):
        return None
    return scalar.cast(known[0], node.dtype) if isinstance(node, Cast) else scalar.compute(node.op, *known)
