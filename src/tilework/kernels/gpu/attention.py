"""Attention that never stores the score matrix: the softmax is kept up to date, one block of keys at a time."""

import math

import tilework.language as tl
from tilework.language import Array, Tile, constexpr
from tilework.language.jit import jit
from tilework.language.math import exp_of_negative


@jit
def add_values(weights: Tile, values: Tile, acc: Tile) -> Tile:
    """The matrix instruction takes halves. A weight goes in as two, so that it keeps nearly all of its precision."""
    if values.dtype != tl.float16:
        return tl.dot(weights, values, acc)
    high = weights.to(tl.float16)
    return tl.dot((weights - high.to(weights.dtype)).to(tl.float16), values, tl.dot(high, values, acc))


@jit
def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    out: Array,
    SCALE: constexpr,
    ZERO_EMPTY_ROWS: constexpr,
    QUERIES: constexpr,
    KEYS: constexpr,
) -> None:
    """Every array is [head, row, column]. One program takes some queries of one head."""
    first, head = tl.program_id(0) * QUERIES, tl.program_id(1)
    keys, depth, width, dtype = key.shape[1], key.shape[2], value.shape[2], out.dtype
    halves, own = query.dtype == tl.float16, query.load([head, first, 0], [QUERIES, depth])
    if not halves:
        queries = tl.scratch([depth, QUERIES], dtype)
        queries.store([0, 0], tl.trans(own * SCALE))
    peak, acc = tl.full([QUERIES, 1], -math.inf, dtype), tl.zeros([QUERIES, width], dtype)
    # Summed across threads only at the end. The first block scales it by 0; with no keys at all, the result is 0.
    totals = tl.full([QUERIES, KEYS], 1.0, dtype)
    for start in range(0, keys, KEYS):
        block = key.load([head, start, 0], [KEYS, depth])
        if halves:
            scores = tl.dot(own, tl.trans(block)) * SCALE
        else:
            scores = tl.dot(tl.trans(queries.load([0, 0], [depth, QUERIES])), tl.trans(block))
        if bias is not None:
            scores += bias.load([head, first, start], [QUERIES, KEYS], fill=None)
        scores = tl.where(start + tl.arange(0, KEYS)[None, :] < keys, scores, -math.inf)
        highest = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shift = tl.where(highest == -math.inf, 0.0, highest)  # a later block may still hold a key that is not masked
        weights, decay, peak = exp_of_negative(scores - shift), exp_of_negative(peak - shift), highest
        totals = totals * decay + weights
        acc = add_values(weights, value.load([head, start, 0], [KEYS, width]), acc * decay)
    total = tl.sum(totals, 1, keep_dims=True)
    out.store([head, first, 0], tl.where(total > 0.0, acc / total, 0.0) if ZERO_EMPTY_ROWS else acc / total)
