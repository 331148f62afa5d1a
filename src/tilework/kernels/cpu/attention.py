"""Attention that never stores the score matrix.

It works on the transposed problem, with queries along the vector lanes. Keys and values are then read in place, one
element at a time, and the softmax needs no sum across lanes. Only the queries and the result are transposed.
"""

import math
from dataclasses import dataclass
from typing import Any

import tilework.language as tl
from tilework.kernels.scores import Masks, Spans, guarded, hides_keys, key_spans, row_scale, scored, visible, weight
from tilework.language import Array, Tile, constexpr
from tilework.language.arrays import Index
from tilework.language.jit import jit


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
def add_visible_values(
    result: Array, value: Array, weights: Array, start: Index, count: Tile, decay: Tile, sight: Any
) -> None:
    """`add_values` for a block with a NaN or infinity among its values, which even a weight of 0 would pass on."""
    queries = result.shape[1]
    for row in range(value.shape[1]):
        acc = result.load([row, 0], [1, queries]) * decay
        for key in range(count):
            element = value.load([start + key, row], [1, 1], inside=True)
            added = tl.dot(element, weights.load([key, 0], [1, queries]), acc)
            acc = tl.where(sees(start + key, queries, *sight), added, acc)
        result.store([row, 0], acc)


@jit
def sees(key: Index, QUERIES: constexpr, masks: Masks, spans: Spans, head: Tile, first: Tile, S: constexpr) -> Tile:
    """Which of a program's queries see one key."""
    return visible(masks, spans, [head, key, first], [1, QUERIES], key, S)


@jit
def has_nan_or_infinity(value: Array, start: Index, count: Tile, LANES: constexpr) -> Tile:
    zeros = tl.zeros([LANES], value.dtype)
    for key in range(start, start + count):
        row = tl.zeros([LANES], value.dtype)
        for column in range(0, value.shape[1], LANES):
            row += value.load([key, column], [LANES]) * 0.0
        zeros += row
    return tl.sum(zeros) != 0.0


@jit
def attention(
    query: Array,
    key: Array,
    value: Array,
    masks: Masks,
    sinks: Array | None,
    out: Array,
    S: constexpr,
    T: constexpr,
) -> None:
    """The bias and mask are [head, key, query], and the rest [head, row, :]. A program takes some queries of one head.

    This is the online softmax: `peak` is the highest score so far, and `total` and `result` are relative to it.
    """
    first, head = tl.program_id(0) * T.queries, tl.program_id(1)
    own_keys, own_values = key[head // S.group], value[head // S.group]
    keys, depth, width, dtype = key.shape[1], key.shape[2], value.shape[2], query.dtype
    queries = tl.scratch([tl.cdiv(depth, T.side) * T.side, T.queries], dtype)
    scores = tl.scratch([T.keys, T.queries], dtype)
    result = tl.scratch([tl.cdiv(width, T.side) * T.side, T.queries], dtype)
    for lane in range(0, T.queries, T.side):
        for row in range(0, depth, T.side):
            queries.store([row, lane], tl.trans(query.load([head, first + lane, row], [T.side, T.side])) * S.scale)
    result.store([0, 0], tl.zeros(result.shape, dtype))
    peak, total = tl.full([1, T.queries], -math.inf, dtype), tl.zeros([1, T.queries], dtype)
    if sinks is not None:
        peak, total = total + sinks.load([head]), total + 1.0
    spans, begin, end = key_spans(masks, [head, first], [1, T.queries], keys, T.keys)
    sight, live = (masks, spans, head, first, S), first + tl.arange(0, T.queries)[None, :] < query.shape[1]
    leaves_out = S.masked_score is None and hides_keys(masks, S)
    has_key = tl.zeros([1, T.queries], tl.int1) if leaves_out else keys > 0

    for start in range(begin, end, T.keys):
        count = tl.minimum(end - start, T.keys)
        needed: Tile | bool = True
        if hides_keys(masks, S):
            some, every = tl.zeros([1, T.queries], tl.int1), live
            for row in range(count):
                seen = sees(start + row, T.queries, *sight)
                some, every = some | seen, every & seen
            needed = tl.max(some & live)
            if leaves_out:
                has_key |= some
            elif not needed:
                needed = has_nan_or_infinity(own_values, start, count, T.side)

        if needed:
            for row in range(0, count, T.key_rows):
                rows = tl.minimum(start + row + tl.arange(0, T.key_rows)[:, None], keys - 1)
                block = own_keys.load([rows, 0], [T.key_rows, depth], inside=True)
                products = tl.dot(block, queries.load([0, 0], [depth, T.queries]))
                scores.store([row, 0], scored(products, masks, spans, [head, rows, first], rows, S))

            highest = peak
            for row in range(count):
                score = scores.load([row, 0], [1, T.queries])
                highest = tl.where(score > highest, score, highest)
            shift = tl.where(highest > -math.inf, highest, 0.0)  # a later block may still hold a key that is seen
            decay, peak = weight(peak - shift), highest
            total *= decay
            for row in range(count):
                weights = weight(scores.load([row, 0], [1, T.queries]) - shift)
                scores.store([row, 0], guarded(weights, S))
                total += weights

            operands = result, own_values, scores, start, count, guarded(decay, S)
            spoiled: Tile | bool = False
            if leaves_out and tl.max(every != live):
                spoiled = has_nan_or_infinity(own_values, start, count, T.side)
            if spoiled:
                add_visible_values(*operands, sight)
            else:
                tail = width % T.value_rows
                for row in range(0, width - tail, T.value_rows):
                    add_values(*operands, row, T.value_rows)
                if tail:
                    add_values(*operands, width - tail, tail)

    scales = tl.scratch([1, T.queries], dtype)
    scales.store([0, 0], row_scale(total, has_key, S))
    for lane in range(0, T.queries, T.side):
        scale = scales.load([0, lane], [T.side])
        for row in range(0, width, T.side):
            out.store([head, first + lane, row], tl.trans(result.load([row, lane], [T.side, T.side]) * scale))
