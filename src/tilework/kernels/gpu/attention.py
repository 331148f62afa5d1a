"""Flash attention on a GPU: the score matrix is never stored."""

import math
from collections.abc import Sequence

import tilework.language as tl
from tilework.kernels.scores import Masks, Spans, guarded, hides_keys, key_spans, row_scale, scored, visible, weight
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit


@jit
def add_values(weights: Tile, values: Tile, acc: Tile) -> Tile:
    """`acc + weights @ values`.

    With float16 values this is for the matrix instruction, which takes only float16. Each weight is then split into a
    high and a low part, so that it keeps nearly all of its precision.
    """
    if values.dtype != tl.float16:
        return tl.dot(weights, values, acc)
    high = weights.to(tl.float16)
    return tl.dot((weights - high.to(weights.dtype)).to(tl.float16), values, tl.dot(high, values, acc))


@jit
def is_finite(x: Tile) -> Tile:
    return abs(x) < math.inf


@jit
def has_nan_or_infinity(value: Array, start: Index, KEYS: constexpr) -> Tile:
    """Whether any value of the block of keys at `start` is not finite."""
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
    """Compute `softmax(scores(query @ key^T)) @ value`, one block of keys at a time, skipping blocks that are hidden.

    This is the online softmax: `peak` is the highest score so far, and `totals` and `acc` are relative to it.

    Arguments:
        query: [head, query, depth].
        key: [key head, key, depth]. `S.group` consecutive heads share one key head.
        value: [key head, key, width].
        masks: what hides keys or changes their scores. Its bias and mask are [head, query, key].
        sinks: [head], one more score in each softmax, whose value is zero, or None.
        out: [head, query, width].
        S: a `Scoring`.
        QUERIES, KEYS: the shape of a tile of scores.

    Grid: (tiles of queries, head).
    """
    first, head = tl.program_id(0) * QUERIES, tl.program_id(1)
    own_keys, own_values = key[head // S.group], value[head // S.group]
    keys, depth, width, dtype = key.shape[1], key.shape[2], value.shape[2], out.dtype
    is_float16 = query.dtype == tl.float16  # float16 queries are read again for each block, which spares registers
    if not is_float16:
        queries = tl.scratch([depth, QUERIES], dtype)
        queries.store([0, 0], tl.trans(query.load([head, first, 0], [QUERIES, depth]) * S.scale))
    peak, acc = tl.full([QUERIES, 1], -math.inf, dtype), tl.zeros([QUERIES, width], dtype)
    totals = tl.zeros([QUERIES, KEYS], dtype)  # summed across threads only at the end
    if sinks is not None:
        peak = tl.zeros([QUERIES, 1], dtype) + sinks.load([head])
        totals += (tl.arange(0, KEYS)[None, :] == 0).to(dtype)
    rows = first + tl.arange(0, QUERIES)[:, None]
    spans, begin, end = key_spans(masks, [head, rows], [QUERIES, 1], keys, KEYS)
    omits_hidden = S.masked_score is None and hides_keys(masks, S)
    has_key = tl.zeros([QUERIES, 1], tl.int1) if omits_hidden else keys > 0
    has_nonfinite = tl.full([], False, tl.int1)  # among the values of the blocks that are needed

    # Runs of blocks that are needed are found first, since a branch in the inner loop costs many registers.
    run = tl.cast(begin, tl.int64)
    while run < end:
        stop = tl.cast(end, tl.int64)
        if hides_keys(masks, S):
            stop, needed = run, tl.full([], True, tl.int1)
            while needed & (stop < end):
                seeing = sees_any(masks, spans, [head, first, stop], keys, S, QUERIES, KEYS) & (rows < query.shape[1])
                needed = tl.max(seeing)
                if omits_hidden:
                    has_key |= seeing
                    if needed:
                        has_nonfinite |= has_nan_or_infinity(own_values, stop, KEYS)
                elif not needed:
                    needed = has_nan_or_infinity(own_values, stop, KEYS)
                stop += tl.where(needed, KEYS, 0)

        for start in range(run, stop, KEYS):
            block, columns = own_keys.load([start, 0], [KEYS, depth]), start + tl.arange(0, KEYS)[None, :]
            if is_float16:
                products = tl.dot(query.load([head, first, 0], [QUERIES, depth]), tl.trans(block))
                products = tl.mul_rn(products, S.scale)  # so that the highest score less itself is 0
            else:
                products = tl.dot(tl.trans(queries.load([0, 0], [depth, QUERIES])), tl.trans(block))
            scores = scored(products, masks, spans, [head, first, start], columns, S)
            scores = tl.where(columns < keys, scores, -math.inf)
            highest = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            shift = tl.where(highest == -math.inf, 0.0, highest)  # a later block may still hold a key that is seen
            weights, decay, peak = weight(scores - shift), weight(peak - shift), highest
            totals = totals * decay + weights
            values = own_values.load([start, 0], [KEYS, width])
            if omits_hidden:  # even a weight of 0 would pass a NaN or infinity on, so those are added afterwards
                values = tl.where(is_finite(values), values, 0.0)
            acc = add_values(guarded(weights, S), values, acc * guarded(decay, S))
        run = stop + KEYS

    if has_nonfinite:
        for row in range(begin, end):
            values = own_values.load([row, 0], [1, width]).to(dtype)
            taken = visible(masks, spans, [head, first, row], [QUERIES, 1], row, S) & ~is_finite(values)
            acc += tl.where(taken, values, 0.0)
    out.store([head, first, 0], acc * row_scale(tl.sum(totals, 1, keep_dims=True), has_key, S))
