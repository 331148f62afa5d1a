"""Attention on a CPU for a single query in each head, as in a decoder's step.

The vector lanes hold keys for the scores and the softmax, and columns of the values for the result. The rows of a tile
are heads that share their keys. Every sum takes its terms in the same order as in `attention.py`, so a query has the
same bits alone as among many.
"""

import math
from dataclasses import dataclass
from typing import Any

import tilework.language as tl
from tilework.kernels.scores import (
    Masks,
    Spans,
    any_nonfinite,
    guarded,
    hides_keys,
    key_spans,
    row_scale,
    scored,
    visible,
    weight,
)
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit


@dataclass(frozen=True)
class SingleTiling:
    """The tile sizes of attention for a single query."""

    heads: int  # per program
    keys: int  # per block
    columns: int  # of the values, in a register tile of the result
    lanes: int


@jit
def sees_keys(keys: Tile, masks: Masks, spans: Spans, heads: Tile, S: constexpr) -> Tile:
    """Which of a column of heads see which of a row of keys."""
    return visible(masks, spans, [heads, keys, tl.zeros_like(heads)], [heads.shape[0], keys.shape[1]], keys, S)


@jit
def key_products(queries: Array, own_keys: Array, keys: Tile, LANES: constexpr) -> Tile:
    """Multiply `queries` [head, depth] by a column of keys. They are transposed in squares, to lie along the lanes."""
    heads, depth = queries.shape
    products = tl.zeros([heads, LANES], queries.dtype)
    for column in range(0, depth - depth % LANES, LANES):
        square = own_keys.load([keys, column], [LANES, LANES], inside=True)
        products = tl.dot(queries.load([0, column], [heads, LANES]), tl.trans(square), products)
    if depth % LANES:
        tail = depth % LANES
        rest = own_keys.load([keys, depth - tail], [LANES, tail], inside=True)
        products = tl.dot(queries.load([0, depth - tail], [heads, tail]), tl.trans(rest), products)
    return products


@jit
def add_columns(
    result: Array,
    own_values: Array,
    weights: Array,
    start: Index,
    count: Tile,
    decay: Tile,
    visibility: Any,
    S: constexpr,
    column: Index,
    COLUMNS: constexpr,
) -> None:
    """Scale a tile of `result` [head, width] by `decay`, and add the weighted values of `count` keys from `start` on.

    With `visibility`, a value is added only for the heads that see its key, since a weight of 0 would pass a NaN on.
    """
    heads = result.shape[0]
    acc = result.load([0, column], [heads, COLUMNS], inside=True) * decay
    for key in range(count):
        values = own_values.load([start + key, column], [1, COLUMNS], inside=True)
        added = tl.dot(guarded(weights.load([0, key], [heads, 1]), S), values, acc)
        if visibility is None:
            acc = added
        else:
            acc = tl.where(sees_keys(start + key + tl.zeros([1, 1], tl.int32), *visibility), added, acc)
    result.store([0, column], acc, inside=True)


@jit
def add_weighted(
    operands: tuple[Array, Array, Array, Index, Tile, Tile], visibility: Any, S: constexpr, T: constexpr
) -> None:
    """Call `add_columns` on all columns. `operands` are its first arguments."""
    width = operands[0].shape[1]
    tail = width % T.columns
    if width > tail:
        for column in range(0, width - tail, T.columns):
            add_columns(*operands, visibility, S, column, T.columns)
    if tail:
        add_columns(*operands, visibility, S, width - tail, tail)


@jit
def attend_single(
    query: Array,
    own_keys: Array,
    own_values: Array,
    masks: Masks,
    sinks: Array | None,
    out: Array,
    head: Tile,
    S: constexpr,
    T: constexpr,
) -> None:
    """Attend with the one query of each of `T.heads` heads from `head` on. The last head of its group is repeated.

    This is the online softmax: `peak` is the highest score so far, and `total` and `result` are relative to it.
    """
    (keys, depth), width, dtype = own_keys.shape, own_values.shape[1], query.dtype
    heads = tl.minimum(head + tl.arange(0, T.heads)[:, None], (head // S.group + 1) * S.group - 1)
    first, lanes = tl.zeros_like(heads), tl.arange(0, T.lanes)
    queries, result = tl.scratch([T.heads, depth], dtype), tl.scratch([T.heads, width], dtype)
    scores = tl.scratch([T.heads, tl.cdiv(T.keys, T.lanes) * T.lanes], dtype)
    queries.store([0, 0], query.load([heads, first, 0], [T.heads, depth]) * S.scale)
    result.store([0, 0], tl.zeros(result.shape, dtype))
    peak, total = tl.full([T.heads, 1], -math.inf, dtype), tl.zeros([T.heads, 1], dtype)
    if sinks is not None:
        peak, total = total + sinks.load([heads]), total + 1.0
    spans, begin, end = key_spans(masks, [heads, first], [T.heads, 1], keys, T.keys)
    visibility = masks, spans, heads, S  # the last arguments of `sees_keys`
    omits_hidden = S.masked_score is None and hides_keys(masks, S)
    has_key = tl.zeros([T.heads, 1], tl.int1) if omits_hidden else keys > 0

    for start in range(begin, end, T.keys):
        count = tl.minimum(end - start, T.keys)
        last = start + count - 1  # it also fills the lanes beyond the block
        needed: Tile | bool = True
        hides_some: Tile | bool = False
        if hides_keys(masks, S):
            some, every = tl.zeros([T.heads, T.lanes], tl.int1), tl.full([T.heads, T.lanes], True, tl.int1)
            for at in range(start, start + count, T.lanes):
                seen = sees_keys(tl.minimum(at + lanes[None, :], last), *visibility)
                some, every = some | seen, every & seen
            needed = tl.max(some)
            if omits_hidden:
                has_key, hides_some = has_key | tl.max(some, 1, keep_dims=True), not tl.min(every)
            elif not needed:
                needed = any_nonfinite(own_values, start, count, T.lanes)

        if needed:
            highest = peak + tl.zeros([T.heads, T.lanes], dtype)
            for at in range(0, count, T.lanes):
                products = key_products(queries, own_keys, tl.minimum(start + at + lanes[:, None], last), T.lanes)
                row = tl.minimum(start + at + lanes[None, :], last)
                score = scored(products, masks, spans, [heads, row, first], row, S)
                scores.store([0, at], score)
                highest = tl.where(score > highest, score, highest)
            earlier, peak = peak, tl.max(highest, 1, keep_dims=True)
            shift = tl.where(peak > -math.inf, peak, 0.0)  # a later block may still hold a key that is seen
            decay = weight(earlier - shift)
            for at in range(0, count, T.lanes):
                scores.store([0, at], weight(scores.load([0, at], [T.heads, T.lanes]) - shift))
            total *= decay
            for key in range(count):
                total += scores.load([0, key], [T.heads, 1])

            operands = result, own_values, scores, start, count, guarded(decay, S)
            if hides_some:
                add_weighted(operands, visibility, S, T)
            else:
                add_weighted(operands, None, S, T)

    out.store([heads, first, 0], result.load([0, 0], result.shape) * row_scale(total, has_key, S))
