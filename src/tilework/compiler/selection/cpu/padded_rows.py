"""Lets the matmuls that make an attention's keys and values skip a batch's padded rows.

A padded key's weight is exactly 0, whatever it holds, as long as the products stay far below what its mask subtracts.
After a layer norm, the weights alone prove that. A row with a NaN is still computed, since that would reach the result.
"""

import math
from collections.abc import Mapping

from tilework.compiler.dataflow import Dataflow
from tilework.compiler.expressions import Expr, combine
from tilework.compiler.layouts import Mode
from tilework.compiler.selection.reductions import reduced
from tilework.core import dtypes
from tilework.core.symbolic import Size, product, typical
from tilework.graph import nodes
from tilework.graph.nodes import Node
from tilework.kernels.cpu.matmul import matmul

_PADDING_GAP = 1e29  # a key is padding if its mask lowers its score by over this much more than the first key's
_LARGEST = 1e25  # of a product or a value
_LEAST_EPSILON = 1e-30  # with less, a norm's squares may underflow, and its result be infinite
_MOST_STEPS = 12  # from a norm to the attention


def skip_padded_rows(flow: Dataflow, node: nodes.Attention, given: Mapping[str, Expr]) -> None:
    """Tell the matmuls that are pending for the keys and values which rows are wanted. Nothing else reads those."""
    masks = [x for x in (node.bias, node.mask) if x is not None]
    if node.rank != 4 or node.dtype != dtypes.float32 or node.limits_positions or len(masks) != 1:
        return
    (mask,), keys = masks, node.key.shape[2]
    if isinstance(mask, nodes.Const) or mask.shape[1] != 1 or mask.shape[3] != keys or 0 in node.key.shape:
        return
    products = abs(node.scale) * typical(node.key.shape[3]) * _largest(node.query) * _largest(node.key)
    if not (products < _LARGEST and _largest(node.value) < _LARGEST):
        return
    for x in given["key"], given["value"]:
        if _has_a_row_for_each_key(x):
            x.pending[0].arguments["wanted"] = _wanted_rows(flow, node, given)


def _largest(node: Node, steps: int = _MOST_STEPS) -> float:
    """A bound on the size of a float tensor's elements, other than NaNs. It is infinite if none is known."""

    def of(x: Node) -> float:
        return _largest(x, steps - 1) if steps else math.inf

    match node:
        case nodes.Const(value):
            bound = max(float(value.max(initial=0)), -float(value.min(initial=0)))
        case nodes.Normalize(x, axes, epsilon) if epsilon >= _LEAST_EPSILON:
            count = product(x.shape[axis] for axis in axes)
            bound = math.sqrt(count) if isinstance(count, int) else math.inf
        case nodes.Elementwise("add" | "sub", (a, b)):
            bound = of(a) + of(b)
        case nodes.Elementwise("mul", (a, b)):
            bound = of(a) * of(b)
        case nodes.MatMul(a, nodes.Const() as b):
            bound = typical(a.shape[-1]) * of(a) * of(b)
        case nodes.Reshape(x) | nodes.Transpose(x) | nodes.Slice(x) | nodes.Broadcast(x):
            bound = of(x)
        case _:
            bound = math.inf
    is_wide = node.dtype == dtypes.float32 or isinstance(node, nodes.Const)
    return bound if bound < _LARGEST and is_wide else math.inf  # so that no step overflows


def _has_a_row_for_each_key(x: Expr) -> bool:
    """Whether keys or values, [batch, head, key, depth], are a pending matmul's result, whose rows are [batch, key]."""
    if len(x.pending) != 1 or x.pending[0].kernel is not matmul:
        return False
    (batch, _, keys, _), (_, rows, width) = x.shape, x.pending[0].shape

    def modes(size: Size, stride: Size) -> tuple[Mode, ...]:
        return () if size == 1 else (Mode(size, stride),)

    splits = [leaf.layout.split(x.shape) for leaf in x.leaves if leaf.source is x.pending[0]]
    expected = modes(batch, keys * width), modes(keys, width)
    return rows == batch * keys and all(axes and (axes[0], axes[2]) == expected for axes in splits)


def _wanted_rows(flow: Dataflow, node: nodes.Attention, given: Mapping[str, Expr]) -> Expr:
    """For each [batch, key], as one vector, whether any query may give that key a weight."""
    if "bias" in given:
        levels = flow.materialize(given["bias"])
    else:
        mask, hidden = flow.materialize(given["mask"]), -math.inf if node.masked_score is None else node.masked_score
        levels = combine("where", mask, *(Expr.number(each, node.dtype, mask.shape) for each in (0, hidden)))

    def find() -> Expr:
        shape, (batch, _, keys, _) = levels.shape, node.key.shape
        first = flow.broadcast(flow.slice(levels, (0,) * 4, (1,) * 4, (*shape[:3], 1)), shape)
        is_padding = combine("lt", levels, combine("sub", first, Expr.number(_PADDING_GAP, node.dtype, shape)))
        wanted = reduced(flow, "maximum", combine("not", is_padding).cast(dtypes.uint8), [2])
        return flow.row_major(flow.broadcast(wanted, (batch, 1, 1, keys))).reshape((batch * keys,))

    return flow.once(("wanted rows", levels, node.key.shape[0]), find)
