"""Recognises attention that an exporter has decomposed and makes it one node, so that its scores are never stored."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tilework.core import dtypes
from tilework.graph.builder import Tensor, constant, where
from tilework.graph.graph import Graph
from tilework.graph.nodes import Attention, Cast, Elementwise, MatMul, Node, Slice, Softmax, Transpose
from tilework.graph.passes.patterns import either_order, number, scaled
from tilework.graph.rewrite import Declined, Outcome, Uses, rewrite, rule

MAX_STEPS = 6  # between the matmul and the softmax: scales, masks and position biases


@dataclass(frozen=True)
class _Scores:
    """Attention scores in the normal form `where(mask, product * scale, masked_score) + bias`."""

    product: MatMul
    scale: float = 1.0
    bias: Tensor | None = None
    mask: Tensor | None = None
    masked_score: float = -math.inf

    def plus(self, term: Tensor) -> "_Scores":
        """The normal form of `self + term`."""
        term = term.cast(self.product.dtype)
        return replace(self, bias=term if self.bias is None else self.bias + term)

    def times(self, factor: float) -> "_Scores":
        """The normal form of `self * factor`."""
        with np.errstate(over="ignore"):
            masked = float(self.product.dtype.type(self.masked_score * factor))
        return replace(self, scale=self.scale * factor, bias=self.bias and self.bias * factor, masked_score=masked)

    def masked(self, kept: Tensor, score: float) -> "_Scores":
        """The normal form of `where(kept, self, score)`."""
        if self.mask is None or self.masked_score == score:
            bias = self.bias and where(kept, self.bias, 0)
            return replace(self, bias=bias, mask=self.mask & kept if self.mask else kept, masked_score=score)
        # There is one masked score, so two that differ both go into the bias.
        earlier = self.plus(where(self.mask, 0, constant(self.masked_score, self.product.dtype))).bias
        return replace(self, bias=earlier and where(kept, earlier, score), mask=self.mask & kept, masked_score=0.0)

    def sliced(self, view: Slice) -> "_Scores":
        """The normal form of a slice of the scores. The builder slices them to rename their sizes to a mask's."""

        def part(x: Tensor, summed: int | None = None) -> Tensor:
            for axis, picked in enumerate(zip(view.starts, view.sizes, view.steps, strict=True)):
                x = x.slice(axis, *picked) if axis != summed and x.shape[axis] == view.x.shape[axis] else x
            return x

        a, b = part(Tensor(self.product.a), view.rank - 1), part(Tensor(self.product.b), view.rank - 2)
        bias, mask = (x and part(x) for x in (self.bias, self.mask))
        return replace(self, product=MatMul(a.node, b.node), bias=bias, mask=mask)


def recognize_attention(graph: Graph) -> Graph:
    in_float16 = {node.origin for node in graph.halves}  # unlike the nodes themselves, origins outlast a rewrite

    @rule(MatMul)
    def attention(node: MatMul, uses: Uses) -> Outcome:
        return _attention(node, uses, node.origin in in_float16)

    return rewrite(graph, [attention])


def _attention(node: MatMul, uses: Uses, in_float16: bool) -> Outcome:
    """softmax(where(mask, q @ k * scale, c) + bias) @ v  ->  attention(q, k^T, v)"""
    weights = _unrounded(node.a, uses) if in_float16 else node.a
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
    scores = _scores(softmax.x, uses, MAX_STEPS, in_float16)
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
    bias, mask = (x.node if x else None for x in (scores.bias, scores.mask))
    return Attention(query, key, value, scale, bias, mask, masked_score=scores.masked_score, nan_guard=guarded)


def _scores(node: Node, uses: Uses, steps: int, in_float16: bool) -> _Scores | None:
    """Match a matmul under at most `steps` scales, biases, masks and slices, none of them used elsewhere."""
    node = _unrounded(node, uses) if in_float16 else node
    if uses[node] > 1 or steps < 0:
        return None
    if isinstance(node, MatMul):
        return _Scores(node)
    if isinstance(node, Slice) and (inner := _scores(node.x, uses, steps - 1, in_float16)):
        return inner.sliced(node) if inner.product.shape == node.x.shape else None
    if (factor := scaled(node)) and (inner := _scores(factor[0], uses, steps - 1, in_float16)):
        return inner.times(factor[1])
    for x, term in either_order(node, "add"):
        if inner := _scores(x, uses, steps - 1, in_float16):
            return inner.plus(Tensor(term))
    if isinstance(node, Elementwise) and node.op == "where":
        condition, a, b = node.arguments
        for x, fill in ((a, b), (b, a)):
            if (score := number(fill) or 0) < 0 and (inner := _scores(x, uses, steps - 1, in_float16)):
                return inner.masked(Tensor(condition) if x is a else ~Tensor(condition), score)
    return None


def _unrounded(node: Node, uses: Uses) -> Node:
    """Skip the casts that exporters put around a float16 model's softmax. One kernel keeps those values in float32."""
    while isinstance(node, Cast) and {node.dtype, node.x.dtype} == {dtypes.float16, dtypes.float32} and uses[node] == 1:
        node = node.x
    return node


def _unscaled(node: Node) -> tuple[Node, float]:
    """Split a node into a tensor and the constant factor on it, which is 1 if there is none."""
    if isinstance(node, Transpose | Slice) and (factor := scaled(node.x)):
        return replace(node, x=factor[0]), factor[1]
    return scaled(node) or (node, 1.0)
