"""Attention that never stores the score matrix.

It works on the transposed problem, with queries along the vector lanes. Keys and values are then read in place, one
element at a time, and the softmax needs no sum across lanes. Only the queries and the result are transposed.
"""

import math
from dataclasses import dataclass

import tilework.language as tl
from tilework.language import Array, Tile, constexpr
from tilework.language.arrays import Index
from tilework.language.jit import jit
from tilework.language.math import exp_of_negative


@dataclass(frozen=True)
class AttentionTiling:
    queries: int  # per program; a multiple of `side`
    keys: int  # per block; a multiple of `key_rows`
    key_rows: int
    value_rows: int
    side: int  # of the squares that are transposed


@jit
def add_values(
    result: Array, value: Array, weights: Array, start: Index, count: Tile, decay: Tile, row: Index, ROWS: constexpr
) -> None:
    queries = result.shape[1]
    acc = result.load([row, 0], [ROWS, queries]) * decay
    for key in tl.range(count, loop_unroll_factor=2):
        values = tl.trans(value.load([start + key, row], [1, ROWS], inside=True))
        acc = tl.dot(values, weights.load([key, 0], [1, queries]), acc)
    result.store([row, 0], acc)


@jit
def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    out: Array,
    SCALE: constexpr,
    ZERO_EMPTY_ROWS: constexpr,
    T: constexpr,
) -> None:
    """The bias is [head, key, query], and the rest [head, row, :]. A program takes some queries of one head."""
    first, head = tl.program_id(0) * T.queries, tl.program_id(1)
    keys, depth, width, dtype = key.shape[1], key.shape[2], value.shape[2], query.dtype
    queries = tl.scratch([tl.cdiv(depth, T.side) * T.side, T.queries], dtype)
    scores = tl.scratch([T.keys, T.queries], dtype)
    result = tl.scratch([tl.cdiv(width, T.side) * T.side, T.queries], dtype)
    for lane in range(0, T.queries, T.side):
        for row in range(0, depth, T.side):
            queries.store([row, lane], tl.trans(query.load([head, first + lane, row], [T.side, T.side])) * SCALE)
    result.store([0, 0], tl.zeros(result.shape, dtype))
    # The first block scales `total` by 0. It starts at 1 so that no keys at all give zeros.
    peak, total = tl.full([1, T.queries], -math.inf, dtype), tl.full([1, T.queries], 1.0, dtype)

    for start in range(0, keys, T.keys):
        count = tl.minimum(keys - start, T.keys)
        for row in range(0, count, T.key_rows):
            rows = tl.minimum(start + row + tl.arange(0, T.key_rows)[:, None], keys - 1)
            block = key.load([head, rows, 0], [T.key_rows, depth], inside=True)
            acc = tl.dot(block, queries.load([0, 0], [depth, T.queries]))
            if bias is not None:
                acc += bias.load([head, rows, first], [T.key_rows, T.queries], fill=None)
            scores.store([row, 0], acc)

        highest = peak
        for row in range(count):
            score = scores.load([row, 0], [1, T.queries])
            highest = tl.where(score > highest, score, highest)
        shift = tl.where(highest > -math.inf, highest, 0.0)  # a later block may still hold a key that is not masked
        decay, peak = exp_of_negative(peak - shift), highest
        total *= decay
        for row in range(count):
            weight = exp_of_negative(scores.load([row, 0], [1, T.queries]) - shift)
            scores.store([row, 0], weight)
            total += weight

        tail = width % T.value_rows
        for row in range(0, width - tail, T.value_rows):
            add_values(result, value[head], scores, start, count, decay, row, T.value_rows)
        if tail:
            add_values(result, value[head], scores, start, count, decay, width - tail, tail)

    scales = tl.scratch([T.queries], dtype)
    scales.store([0], tl.sum(1.0 / total, 0))
    for lane in range(0, T.queries, T.side):
        scale = scales.load([lane], [T.side])
        for row in range(0, width, T.side):
            square = result.load([row, lane], [T.side, T.side]) * scale
            if ZERO_EMPTY_ROWS:
                square = tl.where(scale < math.inf, square, 0.0)
            out.store([head, first + lane, row], tl.trans(square))
