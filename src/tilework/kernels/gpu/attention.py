"""Attention that never stores the score matrix: the softmax is kept up to date, one block of keys at a time."""

import math
from collections.abc import Sequence

import tilework.language as tl
from tilework.kernels.scores import Masks, Spans, guarded, hides_keys, key_spans, row_scale, scored, visible, weight
from tilework.language import Array, Tile, constexpr
from tilework.language.arrays import Index
from tilework.language.jit import jit
from tilework.language.math import unfused


@jit
def add_values(weights: Tile, values: Tile, acc: Tile) -> Tile:
    """The matrix instruction takes halves. A weight goes in as two, so that it keeps nearly all of its precision."""
    if values.dtype != tl.float16:
        return tl.dot(weights, values, acc)
    high = weights.to(tl.float16)
    return tl.dot((weights - high.to(weights.dtype)).to(tl.float16), values, tl.dot(high, values, acc))


@jit
def is_finite(x: Tile) -> Tile:
    return abs(x) < math.inf


@jit
def has_nan_or_infinity(value: Array, start: Index, KEYS: constexpr) -> Tile:
    found: Tile = tl.max(~is_finite(value.load([start, 0], [KEYS, value.shape[1]])))
    return found


@jit
def sees_any(
    masks: Masks, spans: Spans, at: Sequence[Index], keys: Index, S: constexpr, QUERIES: constexpr, KEYS: constexpr
) -> Tile:
    """For each query, whether it sees a key of the block at `at`."""
    columns = at[2] + tl.arange(0, KEYS)[None, :]
    found: Tile = tl.max(visible(masks, spans, at, [QUERIES, KEYS], columns, S) & (columns < keys), 1, keep_dims=True)
    return found


@jit
def attention(
    query: Array,
    key: Array,
    value: Array,
    masks: Masks,
    sinks: Array | None,
    out: Array,
    S: constexpr,
    QUERIES: constexpr,
    KEYS: constexpr,
) -> None:
    """Every array is [head, row, column]. One program takes some queries of one head."""
    first, head = tl.program_id(0) * QUERIES, tl.program_id(1)
    own_keys, own_values = key[head // S.group], value[head // S.group]
    keys, depth, width, dtype = key.shape[1], key.shape[2], value.shape[2], out.dtype
    halves = query.dtype == tl.float16  # such queries are read again for each block, which spares registers
    if not halves:
        queries = tl.scratch([depth, QUERIES], dtype)
        queries.store([0, 0], tl.trans(query.load([head, first, 0], [QUERIES, depth]) * S.scale))
    peak, acc = tl.full([QUERIES, 1], -math.inf, dtype), tl.zeros([QUERIES, width], dtype)
    totals = tl.zeros([QUERIES, KEYS], dtype)  # summed across threads only at the end
    if sinks is not None:
        peak = tl.zeros([QUERIES, 1], dtype) + sinks.load([head])
        totals += (tl.arange(0, KEYS)[None, :] == 0).to(dtype)
    rows = first + tl.arange(0, QUERIES)[:, None]
    spans, begin, end = key_spans(masks, [head, rows], [QUERIES, 1], keys, KEYS)
    leaves_out = S.masked_score is None and hides_keys(masks, S)
    has_key = tl.zeros([QUERIES, 1], tl.int1) if leaves_out else keys > 0
    spoiled = tl.full([], False, tl.int1)  # whether a block that was taken holds a value that is not finite

    # Runs of blocks that are needed are found first, since a branch in the inner loop costs many registers.
    run = tl.cast(begin, tl.int64)
    while run < end:
        stop = tl.cast(end, tl.int64)
        if hides_keys(masks, S):
            stop, needed = run, tl.full([], True, tl.int1)
            while needed & (stop < end):
                seeing = sees_any(masks, spans, [head, first, stop], keys, S, QUERIES, KEYS) & (rows < query.shape[1])
                needed = tl.max(seeing)
                if leaves_out:
                    has_key |= seeing
                    if needed:
                        spoiled |= has_nan_or_infinity(own_values, stop, KEYS)
                elif not needed:
                    needed = has_nan_or_infinity(own_values, stop, KEYS)
                stop += tl.where(needed, KEYS, 0)

        for start in range(run, stop, KEYS):
            block, columns = own_keys.load([start, 0], [KEYS, depth]), start + tl.arange(0, KEYS)[None, :]
            if halves:
                products = tl.dot(query.load([head, first, 0], [QUERIES, depth]), tl.trans(block))
                products = unfused(products * S.scale)  # so that the highest score less itself is 0
            else:
                products = tl.dot(tl.trans(queries.load([0, 0], [depth, QUERIES])), tl.trans(block))
            scores = scored(products, masks, spans, [head, first, start], columns, S)
            scores = tl.where(columns < keys, scores, -math.inf)
            highest = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            shift = tl.where(highest == -math.inf, 0.0, highest)  # a later block may still hold a key that is seen
            weights, decay, peak = weight(scores - shift), weight(peak - shift), highest
            totals = totals * decay + weights
            values = own_values.load([start, 0], [KEYS, width])
            if leaves_out:  # even a weight of 0 would pass a NaN or infinity on, so those are added afterwards
                values = tl.where(is_finite(values), values, 0.0)
            acc = add_values(guarded(weights, S), values, acc * guarded(decay, S))
        run = stop + KEYS

    if spoiled:
        for row in range(begin, end):
            values = own_values.load([row, 0], [1, width]).to(dtype)
            taken = visible(masks, spans, [head, first, row], [QUERIES, 1], row, S) & ~is_finite(values)
            acc += tl.where(taken, values, 0.0)
    out.store([head, first, 0], acc * row_scale(tl.sum(totals, 1, keep_dims=True), has_key, S))
