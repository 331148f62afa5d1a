"""Reductions, softmax and normalization. Rows of any length are walked `BLOCK` elements at a time."""

import math

import tilework.language as tl
from tilework.core.scalar import identity
from tilework.language import Array, Tile, constexpr
from tilework.language.builtins import reduce_with
from tilework.language.jit import jit
from tilework.language.math import exp_of_negative, scalar_op


@jit
def reduce_row(x: Array, row: Tile, OP: constexpr, BLOCK: constexpr) -> Tile:
    nothing = identity(OP, x.dtype)
    partial = tl.full([BLOCK], nothing, x.dtype)
    for column in range(0, x.shape[1], BLOCK):
        partial = scalar_op(OP, partial, x.load([row, column], [BLOCK], fill=nothing))
    return reduce_with(OP, partial, 0, False)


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
    squares = tl.zeros([BLOCK], x.dtype)
    for column in range(0, length, BLOCK):
        centred = x.load([row, column], [BLOCK], fill=mean) - mean
        squares += centred * centred
    scale = 1.0 / tl.sqrt(tl.sum(squares) / length + EPSILON)
    for column in range(0, length, BLOCK):
        out.store([row, column], (x.load([row, column], [BLOCK], fill=None) - mean) * scale)
