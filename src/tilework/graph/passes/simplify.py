"""Algebraic simplification and canonicalization: fewer views, no idle arithmetic, and one form for passes to match.

No rule here changes a result.
"""

from dataclasses import replace

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import ModelError
from tilework.graph.builder import Tensor, constant
from tilework.graph.graph import Graph
from tilework.graph.nodes import (
    Attention,
    Bitcast,
    Broadcast,
    Cast,
    Concat,
    Const,
    Dequantize,
    Elementwise,
    Gather,
    Node,
    Quantize,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    View,
    needed_step,
)
from tilework.graph.passes.constants import fold_known
from tilework.graph.passes.patterns import number, reshape_groups, shrink, view_of_operand
from tilework.graph.rewrite import Outcome, Uses, rewrite, rule

COMMUTATIVE = ("add", "mul", "maximum", "minimum", "and", "or", "xor", "eq", "ne")


def simplify(graph: Graph) -> Graph:
    views = [drop_idle, merge_views, rejoin_slices, transpose_before_merging_axes, slice_for_one_index]
    broadcasts = [broadcast_after_view, broadcast_after_arithmetic, shrink_attention_bias]
    arithmetic = [constant_last, drop_neutral_operand, prefer_add_and_multiply, merge_integer_offsets, merge_casts]
    return rewrite(graph, [fold_known, *views, *broadcasts, *arithmetic])


@rule(Reshape, Broadcast, Transpose, Slice, Cast, Reduce)
def drop_idle(node: View | Cast | Reduce, uses: Uses) -> Outcome:
    """Remove a view, cast or reduction that changes nothing."""
    if (node.dtype, node.shape) != (node.x.dtype, node.x.shape):
        return None
    match node:
        case Transpose(_, order) if order != tuple(range(node.rank)):
            return None
        case Slice(_, starts, steps) if set(starts) - {0} or set(steps) - {1}:
            return None
    return node.x


@rule(Reshape, Broadcast, Transpose, Slice)
def merge_views(node: View, uses: Uses) -> Outcome:
    """Merge two views of the same kind into one."""
    match node:
        case Reshape(Reshape(x)) | Broadcast(Broadcast(x)):
            return type(node)(x, node.shape)
        case Transpose(Transpose(x, inner), outer):
            return Transpose(x, tuple(inner[axis] for axis in outer))
        case Slice(Slice(x) as inner):
            starts = tuple(a + b * step for a, b, step in zip(inner.starts, node.starts, inner.steps, strict=True))
            axes = zip(inner.steps, node.steps, node.sizes, strict=True)
            try:
                return Slice(x, starts, tuple(needed_step(a * b, size) for a, b, size in axes), node.sizes)
            except ModelError:  # speculative guards may contradict each other, in a graph that then never runs
                return None
    return None


@rule(Concat)
def rejoin_slices(node: Concat, uses: Uses) -> Outcome:
    """concat(x[a:b], x[b:c], ...)  ->  concat(x[a:c], ...), so that `x` can be stored in the result."""
    parts = list(node.parts[:1])
    for part in node.parts[1:]:
        match parts[-1], part:
            case Slice(x, starts, steps, sizes) as first, Slice() if part.x is x and {*steps, *part.steps} == {1}:
                ends = tuple(at + sizes[axis] if axis == node.axis else at for axis, at in enumerate(starts))
                if part.starts == ends:
                    whole = replace(first, sizes=Concat((first, part), node.axis).shape)
                    parts[-1] = x if whole.shape == x.shape and set(starts) == {0} else whole
                    continue
        parts.append(part)
    if len(parts) == len(node.parts):
        return None
    return parts[0] if len(parts) == 1 else replace(node, parts=tuple(parts))


@rule(Reshape)
def transpose_before_merging_axes(node: Reshape, uses: Uses) -> Outcome:
    """reshape(transpose(merge axes of x))  ->  reshape(transpose(x)), which is how torch transposes keys."""
    match node.x:
        case Transpose(Reshape(x, sizes), order):
            groups = reshape_groups(x.shape, sizes)
            if all(len(new) <= 1 for _, new in groups):
                sources = {new[0]: old for old, new in groups if new}
                dropped = [axis for old, new in groups if not new for axis in old]
                moved = (*dropped, *(axis for merged in order for axis in sources[merged]))
                return Reshape(Transpose(x, moved), node.sizes)
    return None


@rule(Gather)
def slice_for_one_index(node: Gather, uses: Uses) -> Outcome:
    """gather(x, one constant index)  ->  slice(x)"""
    index, size = number(node.indices), node.x.shape[node.axis]
    if index is None or not isinstance(size, int) or not -size <= index < size:
        return None
    return Tensor(node.x).slice(node.axis, int(index) % size, 1).reshape(node.shape)


@rule(Reshape, Transpose, Slice)
def broadcast_after_view(node: View, uses: Uses) -> Outcome:
    """view(broadcast(x))  ->  broadcast(view(x))"""
    if isinstance(node.x, Broadcast) and (small := view_of_operand(node, node.x.x)) is not None:
        return Broadcast(small, node.shape)
    return None


@rule(Elementwise, Cast, Bitcast, Quantize, Dequantize)
def broadcast_after_arithmetic(node: Node, uses: Uses) -> Outcome:
    """f(broadcast(x), y)  ->  broadcast(f(x, y)), so that masks stay small."""
    if not any(isinstance(operand, Broadcast) for operand in node.operands):
        return None
    small = node.map_operands(lambda operand: operand.x if isinstance(operand, Broadcast) else operand)
    return small if small.shape == node.shape else Broadcast(small, node.shape)


@rule(Attention)
def shrink_attention_bias(node: Attention, uses: Uses) -> Outcome:
    """Leave the broadcasting of a bias or mask to the kernel, and drop one that changes nothing."""

    def shrunk(x: Node | None, neutral: int) -> Node | None:
        match x:
            case Broadcast(small):
                return small
            case Const(value) if (value == neutral).all():
                return None
            case Const(value) if (least := shrink(value)).shape != value.shape:
                return Const(least)
        return x

    bias, mask = shrunk(node.bias, 0), shrunk(node.mask, 1)
    return None if bias is node.bias and mask is node.mask else replace(node, bias=bias, mask=mask)


@rule(Elementwise)
def constant_last(node: Elementwise, uses: Uses) -> Outcome:
    """c op x  ->  x op c, for a commutative op."""
    match node.arguments:
        case (Const() as a, b) if node.op in COMMUTATIVE and not isinstance(b, Const):
            return replace(node, arguments=(b, a))
    return None


@rule(Elementwise)
def drop_neutral_operand(node: Elementwise, uses: Uses) -> Outcome:
    """x * 1  ->  x, and likewise for other identities and for `where` with a constant condition.

    Adding a float zero stays, since it changes the sign of -0.
    """
    match node:
        case Elementwise("mul" | "div", (x, Const(value))) if (value == 1).all():
            pass
        case Elementwise("add" | "sub", (x, Const(value))) if dtypes.is_integer(node.dtype) and not value.any():
            pass
        case Elementwise("and", (x, Const(value))) if node.dtype == dtypes.bool_ and value.all():
            pass
        case Elementwise("or", (x, Const(value))) if not value.any():
            pass
        case Elementwise("where", (Const(value), a, b)) if value.all() or not value.any():
            x = a if value.all() else b
        case _:
            return None
    return x if x.shape == node.shape else Broadcast(x, node.shape)


@rule(Elementwise)
def prefer_add_and_multiply(node: Elementwise, uses: Uses) -> Outcome:
    """x - c  ->  x + -c, and x / c  ->  x * (1 / c) where c is a power of two, which makes that exact."""
    match node:
        case Elementwise("sub", (x, Const() as c)):
            return Tensor(x) + -Tensor(c)
        case Elementwise("div", (x, Const(value))) if dtypes.is_float(node.dtype):
            with np.errstate(all="ignore"):
                inverse = 1 / value
            if (abs(np.frexp(value)[0]) == 0.5).all() and np.isfinite(inverse).all():
                return Tensor(x) * constant(inverse)
    return None


@rule(Elementwise)
def merge_integer_offsets(node: Elementwise, uses: Uses) -> Outcome:
    """(x + a) + b  ->  x + (a + b), for integers."""
    match node:
        case Elementwise("add", (Elementwise("add", (x, Const() as a)), Const() as b)) if dtypes.is_integer(node.dtype):
            if isinstance((offset := Tensor(a) + Tensor(b)).node, Const):
                return Tensor(x) + offset
    return None


@rule(Cast)
def merge_casts(node: Cast, uses: Uses) -> Outcome:
    """cast(cast(x))  ->  cast(x), if the type in the middle is of x's kind and holds all of its values."""
    match node.x:
        case Cast(x, middle) if x.dtype == dtypes.bool_ or (
            x.dtype.kind == middle.kind and x.dtype.itemsize <= middle.itemsize
        ):
            return Cast(x, node.to)
    return None
