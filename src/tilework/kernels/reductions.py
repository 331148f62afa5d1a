"""Reductions, softmax and normalization. Rows of any length are walked `BLOCK` elements at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tilework.language as tl
from tilework.core.scalar import identity
from tilework.language import Array, Tile, constexpr
from tilework.language.arrays import Index
from tilework.language.builtins import reduce_with
from tilework.language.jit import jit
from tilework.language.math import exp_of_negative, scalar_op

Term = Callable[..., Tile]  # takes its operands, and then a position along the reduced axis
_PARTS_PER_SPAN = 256


@jit
def fold_span(
    nothing: Tile, term: Term, operands: Sequence[Any], start: Index, stop: Index, STEPS: constexpr, OP: constexpr
) -> Tile:
    total = nothing
    for at in range(start, stop, STEPS[0]):
        if len(STEPS) == 1:
            part = term(*operands, at)
        else:
            part = fold_span(nothing, term, operands, at, tl.minimum(at + STEPS[0], stop), STEPS[1:], OP)
        total = scalar_op(OP, total, part)
    return total


@jit
def fold(term: Term, operands: Sequence[Any], STEP: constexpr, OP: constexpr, BLOCK: constexpr) -> Tile:
    """Along the second axis of the first operand. A long sum is one of shorter sums, so that rounding stays small."""
    length, dtype = operands[0].shape[1], operands[0].dtype
    spans = [STEP * _PARTS_PER_SPAN**2, STEP * _PARTS_PER_SPAN] if OP == "add" and dtype.kind == "f" else []
    steps = [*[span for span in spans if not isinstance(length, int) or span < length], STEP]
    return fold_span(tl.full([BLOCK], identity(OP, dtype), dtype), term, operands, 0, length, steps, OP)


@jit
def reduce_row(term: Term, x: Array, row: Tile, about: Any, OP: constexpr, BLOCK: constexpr) -> Tile:
    return reduce_with(OP, fold(term, [x, row, about, BLOCK], BLOCK, OP, BLOCK), 0, False)


@jit
def elements(x: Array, row: Tile, fill: Any, BLOCK: constexpr, column: Index) -> Tile:
    return x.load([row, column], [BLOCK], fill=fill)


@jit
def squares(x: Array, row: Tile, mean: Tile, BLOCK: constexpr, column: Index) -> Tile:
    centred = x.load([row, column], [BLOCK], fill=mean) - mean
    return centred * centred


@jit
def exponentials(x: Array, row: Tile, peak: Tile, BLOCK: constexpr, column: Index) -> Tile:
    return exp_of_negative(x.load([row, column], [BLOCK], fill=-math.inf) - peak)


@jit
def reduce_rows(x: Array, out: Array, OP: constexpr, BLOCK: constexpr) -> None:
    """[rows, length] to [rows]."""
    row = tl.program_id(0)
    out.store([row], reduce_row(elements, x, row, identity(OP, x.dtype), OP, BLOCK))


@jit
def columns_of_row(x: Array, outer: Tile, column: Tile, BLOCK: constexpr, row: Index) -> Tile:
    return x.load([outer, row, column], [BLOCK], fill=None)


@jit
def reduce_columns(x: Array, out: Array, OP: constexpr, BLOCK: constexpr) -> None:
    """[outer, length, columns] to [outer, columns]."""
    column, outer = tl.program_id(0) * BLOCK, tl.program_id(1)
    out.store([outer, column], fold(columns_of_row, [x, outer, column, BLOCK], 1, OP, BLOCK))


@jit
def softmax(x: Array, out: Array, BLOCK: constexpr) -> None:
    row = tl.program_id(0)
    peak = reduce_row(elements, x, row, -math.inf, "maximum", BLOCK)
    scale = 1.0 / reduce_row(exponentials, x, row, peak, "add", BLOCK)
    for column in range(0, x.shape[1], BLOCK):
        out.store([row, column], exp_of_negative(x.load([row, column], [BLOCK], fill=None) - peak) * scale)


@jit
def normalize(x: Array, out: Array, EPSILON: constexpr, BLOCK: constexpr) -> None:
    """The variance takes a pass of its own, because a sum of squares cancels badly when the mean is large."""
    row, length = tl.program_id(0), x.shape[1]
    mean = reduce_row(elements, x, row, 0, "add", BLOCK) / length
    scale = 1.0 / tl.sqrt(reduce_row(squares, x, row, mean, "add", BLOCK) / length + EPSILON)
    for column in range(0, length, BLOCK):
        out.store([row, column], (x.load([row, column], [BLOCK], fill=None) - mean) * scale)
