"""Recognises attention, so that the scores need never be stored."""

from dataclasses import dataclass, replace

import numpy as np

from tilework.core import dtypes
from tilework.graph.builder import Tensor, constant, where
from tilework.graph.graph import Graph
from tilework.graph.nodes import Attention, Broadcast, Cast, Const, Elementwise, MatMul, Node, Slice, Softmax, Transpose
from tilework.graph.passes.patterns import either_order, number, scaled
from tilework.graph.rewrite import Declined, Outcome, Uses, rewrite, rule

MAX_STEPS = 6  # between the product and the softmax: scales, masks and position biases
ABSORBING = -1e30  # adding a score to anything below this leaves it as it is


@dataclass(frozen=True)
class _Scores:
    """`product * scale + bias`"""

    product: MatMul
    scale: float = 1.0
    bias: Tensor | None = None

    def plus(self, term: Tensor) -> "_Scores":
        term = term.cast(self.product.dtype)
        return replace(self, bias=term if self.bias is None else self.bias + term)

    def sliced(self, view: Slice) -> "_Scores":
        """Scores are sliced where the mask has other names for their sizes."""
        a, b, bias = Tensor(self.product.a), Tensor(self.product.b), self.bias and self.bias.with_rank(view.rank)
        for axis, picked in enumerate(zip(view.starts, view.sizes, view.steps, strict=True)):
            size = view.x.shape[axis]
            a = a.slice(axis, *picked) if axis != view.rank - 1 and a.shape[axis] == size else a
            b = b.slice(axis, *picked) if axis != view.rank - 2 and b.shape[axis] == size else b
            bias = bias.slice(axis, *picked) if bias and bias.shape[axis] == size else bias
        return _Scores(MatMul(a.node, b.node), self.scale, bias)


def recognize_attention(graph: Graph) -> Graph:
    return rewrite(graph, [attention])


@rule(MatMul)
def attention(node: MatMul, uses: Uses) -> Outcome:
    """softmax(q @ k * scale + bias) @ v  ->  attention(q, k^T, v, bias, scale)"""
    weights = _unrounded(node.a, uses)
    match weights:
        case Softmax() as softmax:
            guarded, shared = False, uses[softmax] > 1
        case Elementwise("where", (Elementwise("ne", (a, b)), zero, kept)) if a is b is kept and number(zero) == 0:
            rounded = kept.x if isinstance(kept, Cast) and kept.dtype == dtypes.float16 else kept
            if not isinstance(rounded, Softmax):
                return None
            softmax, guarded = rounded, True
            shared = uses[kept] > 3 or uses[weights] > 1 or (softmax is not kept and uses[softmax] > 1)
        case _:
            return None
    if softmax.dtype != node.dtype:
        return Declined("the softmax has another type than the products")
    if softmax.axis != softmax.rank - 1:
        return Declined("the softmax is not over the keys")
    if shared:
        return Declined("the probabilities are used elsewhere")
    scores = _scores(softmax.x, uses, MAX_STEPS)
    if scores is None or scores.product.dtype != node.dtype or scores.product.shape[-2:] != softmax.shape[-2:]:
        return Declined("the scores are not a scaled and biased product that only the softmax uses")
    (query, query_scale), (key, key_scale) = _unscaled(scores.product.a), _unscaled(scores.product.b)
    scale = scores.scale * query_scale * key_scale
    if not (isinstance(query.shape[-1], int) and isinstance(node.shape[-1], int)):
        return Declined("the size of a head is not static")
    if query.shape[-1] == 0:
        return Declined("the queries are empty")
    if not 1e-30 < scale < 1e30:
        return Declined("the scale is not an ordinary positive number")
    operands = (Tensor(query), Tensor(key).swap_last_axes(), Tensor(node.b))
    query, key, value = (x.broadcast((*node.shape[:-2], 1, 1)).node for x in operands)
    bias = scores.bias.node if scores.bias else None
    return Attention(query, key, value, bias, scale, guarded and bias is not None and not _is_finite(bias))


def _scores(node: Node, uses: Uses, steps: int) -> _Scores | None:
    node = _unrounded(node, uses)
    if uses[node] > 1 or steps < 0:
        return None
    if isinstance(node, MatMul):
        return _Scores(node)
    if isinstance(node, Slice) and (inner := _scores(node.x, uses, steps - 1)):
        return inner.sliced(node) if inner.product.shape == node.x.shape else None
    if (factor := scaled(node)) and (inner := _scores(factor[0], uses, steps - 1)):
        return _Scores(inner.product, inner.scale * factor[1], inner.bias * factor[1] if inner.bias else None)
    for x, term in either_order(node, "add"):
        if inner := _scores(x, uses, steps - 1):
            return inner.plus(Tensor(term))
    if isinstance(node, Elementwise) and node.op == "where":
        condition, a, b = node.arguments
        for x, fill in ((a, b), (b, a)):
            if (number(fill) or 0) < ABSORBING and (inner := _scores(x, uses, steps - 1)):
                kept, hidden = inner.bias or constant(0, inner.product.dtype), Tensor(fill).cast(inner.product.dtype)
                choices = (kept, hidden) if x is a else (hidden, kept)
                return replace(inner, bias=where(Tensor(condition), *choices))
    return None


def _unrounded(node: Node, uses: Uses) -> Node:
    """A float16 model rounds between its operators. One kernel keeps those values in float32, as it does its sums."""
    while isinstance(node, Cast) and {node.dtype, node.x.dtype} == {dtypes.float16, dtypes.float32} and uses[node] == 1:
        node = node.x
    return node


def _unscaled(node: Node) -> tuple[Node, float]:
    if isinstance(node, Transpose | Slice) and (factor := scaled(node.x)):
        return replace(node, x=factor[0]), factor[1]
    return scaled(node) or (node, 1.0)


def _is_finite(node: Node) -> bool:
    """Whether a bias is sure to leave every row some key."""
    match node.x if isinstance(node, Broadcast) else node:
        case Const(value):
            return bool(np.isfinite(value).all())
        case Elementwise("where", (_, Const(a), Const(b))):
            return bool(np.isfinite(a).all() and np.isfinite(b).all())
    return False
