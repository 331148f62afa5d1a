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
def quick_weight(score: Tile, scale: constexpr) -> Tile:
    """`weight(score * scale)`, but with a cutoff of 1e-38. With float16 values the cutoff makes no difference."""
    power = score * (scale * math.log2(math.e))
    return tl.where(power < -126.0, 0.0, tl.pow(2.0, power))  # this is one instruction on NVIDIA's GPUs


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
    is_float16 = query.dtype == tl.float16
    queries = query.load([head, first, 0], [QUERIES, depth])
    queries = queries if is_float16 else queries * S.scale
    # Where nothing is added to the scores or compared with them, `quick_weight` scales them at no cost.
    is_plain = masks.bias is None and sinks is None and S.masked_score is None and S.soft_cap <= 0
    scales_late = is_float16 and is_plain and 2.0**-64 < S.scale <= 1
    late_scale = S.scale if scales_late else 1.0
    peak, acc = tl.full([QUERIES, 1], -math.inf, dtype), tl.zeros([QUERIES, width], dtype)
    totals = tl.zeros([QUERIES, 1], dtype)
    if sinks is not None:
        peak, totals = totals + sinks.load([head]), totals + 1.0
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

        for start in range(tl.clamp(run, 0, keys), tl.clamp(stop, 0, keys), KEYS):  # the clamps bound the index
            block, columns = own_keys.load([start, 0], [KEYS, depth]), start + tl.arange(0, KEYS)[None, :]
            products = tl.dot(queries, tl.trans(block))
            if is_float16 and not scales_late:
                products = tl.mul_rn(products, S.scale)  # so that the highest score less itself is 0
            scores = scored(products, masks, spans, [head, first, start], columns, S)
            if not isinstance(keys, int) or keys % KEYS != 0:
                scores = tl.where(columns < keys, scores, -math.inf)
            highest = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            shift = tl.where(highest == -math.inf, 0.0, highest)  # a later block may still hold a key that is seen
            if is_float16:
                weights, decay = quick_weight(scores - shift, late_scale), quick_weight(peak - shift, late_scale)
            else:
                weights, decay = weight(scores - shift), weight(peak - shift)
            peak, totals = highest, totals * decay + tl.sum(weights, 1, keep_dims=True)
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
    out.store([head, first, 0], acc * row_scale(totals, has_key, S))
