"""Reductions, softmax and normalization. Rows of any length are walked `BLOCK` elements at a time."""

import math
from typing import Any

import tilework.language as tl
from tilework.core.scalar import identity
from tilework.language import Array, Tile, constexpr
from tilework.language.arrays import Index
from tilework.language.builtins import reduce_with
from tilework.language.jit import jit
from tilework.language.math import exp_of_negative, scalar_op

_BLOCKS_PER_SPAN = 256


@jit
def reduce_span(x: Array, row: Tile, start: Index, stop: Index, OP: constexpr, BLOCK: constexpr, mean: Any) -> Tile:
    nothing = identity(OP, x.dtype)
    partial = tl.full([BLOCK], nothing, x.dtype)
    for column in range(start, stop, BLOCK):
        if mean is None:
            partial = scalar_op(OP, partial, x.load([row, column], [BLOCK], fill=nothing))
        else:
            centred = x.load([row, column], [BLOCK], fill=mean) - mean
            partial += centred * centred
    return partial


@jit
def reduce_row(x: Array, row: Tile, OP: constexpr, BLOCK: constexpr, mean: Any = None) -> Tile:
    """With a `mean`, the sum of squares about it. A long row is summed by spans, so that rounding does not pile up."""
    length, span = x.shape[1], _BLOCKS_PER_SPAN * BLOCK
    if OP != "add" or (isinstance(length, int) and length <= span):
        return reduce_with(OP, reduce_span(x, row, 0, length, OP, BLOCK, mean), 0, False)
    total = tl.zeros([BLOCK], x.dtype)
    for start in range(0, length, span):
        total += reduce_span(x, row, start, tl.minimum(start + span, length), OP, BLOCK, mean)
    return reduce_with(OP, total, 0, False)


@jit
def reduce_rows(x: Array, out: Array, OP: constexpr, BLOCK: constexpr) -> None:
    """[rows, length] to [rows]."""
    row = tl.program_id(0)
    out.store([row], reduce_row(x, row, OP, BLOCK))


@jit
def reduce_columns(x: Array, out: Array, OP: constexpr, BLOCK: constexpr) -> None:
    """[outer, length, columns] to [outer, columns]."""
    column, outer = tl.program_id(0) * BLOCK, tl.program_id(1)
    total = tl.full([BLOCK], identity(OP, x.dtype), x.dtype)
    for row in range(x.shape[1]):
        total = scalar_op(OP, total, x.load([outer, row, column], [BLOCK], fill=None))
    out.store([outer, column], total)


@jit
def softmax(x: Array, out: Array, BLOCK: constexpr) -> None:
    row = tl.program_id(0)
    peak = reduce_row(x, row, "maximum", BLOCK)
    partial = tl.zeros([BLOCK], x.dtype)
    for column in range(0, x.shape[1], BLOCK):
        partial += exp_of_negative(x.load([row, column], [BLOCK], fill=-math.inf) - peak)
    scale = 1.0 / tl.sum(partial)
    for column in range(0, x.shape[1], BLOCK):
        out.store([row, column], exp_of_negative(x.load([row, column], [BLOCK], fill=None) - peak) * scale)


@jit
def normalize(x: Array, out: Array, EPSILON: constexpr, BLOCK: constexpr) -> None:
    """The variance takes a pass of its own, because a sum of squares cancels badly when the mean is large."""
    row, length = tl.program_id(0), x.shape[1]
    mean = reduce_row(x, row, "add", BLOCK) / length
    scale = 1.0 / tl.sqrt(reduce_row(x, row, "add", BLOCK, mean) / length + EPSILON)
    for column in range(0, length, BLOCK):
        out.store([row, column], (x.load([row, column], [BLOCK], fill=None) - mean) * scale)
