"""Flash attention on a GPU: the score matrix is never stored."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tilework.language as tl
from tilework.kernels.scores import (
    Masks,
    Spans,
    capped,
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

_SCANNED_KEYS = 16  # at a time, which keeps the code of a scan small


class Program(NamedTuple):
    """What all of a program's blocks share."""

    queries: Any  # the tile
    key: Any  # [key, depth]
    value: Any  # [key, width]
    masks: Masks
    spans: Spans
    head: Any
    rows: Any  # [query, 1]: the positions of the queries. Past the last query, that one is repeated.
    scales: tuple[float, float]  # of the products, and of the scores once the highest has been subtracted


class Softmax(NamedTuple):
    """The state of an online softmax, for each query."""

    peak: Any  # the highest score so far
    totals: Any  # of the weights, relative to the peak
    acc: Any  # of the weighted values, likewise


@jit
def upper_half(x: Tile) -> Tile:
    """Truncate float32 to bfloat16."""
    return (x.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@jit
def add_values(weights: Tile, values: Tile, acc: Tile) -> Tile:
    """`acc + weights @ values`.

    The matrix instruction takes weights only in the 16-bit type of the values. So that they are not rounded to that,
    each is split into parts: two of float16 hold 22 of its bits, and three of bfloat16 hold all 24.
    """
    if values.dtype.itemsize > 2:
        return tl.dot(weights, values, acc)
    for _ in tl.static_range(2 if values.dtype == tl.float16 else 3):
        part = weights.to(tl.float16) if values.dtype == tl.float16 else upper_half(weights)
        acc, weights = tl.dot(part, values, acc), weights - part.to(weights.dtype)
    return acc


@jit
def quick_weight(score: Tile, scale: constexpr) -> Tile:
    """`weight(score * scale)`, but with a cutoff of 1e-38. That is for 16-bit operands."""
    power = score * (scale * math.log2(math.e))
    return tl.where(power < -126.0, 0.0, tl.pow(2.0, power))  # this is one instruction on NVIDIA's GPUs


@jit
def is_finite(x: Tile) -> Tile:
    return abs(x.to(tl.float32) if x.dtype.itemsize == 2 else x) < math.inf


@jit
def has_nan_or_infinity(value: Array, start: Index, KEYS: constexpr) -> Tile:
    """Whether any value of the block of keys at `start` is not finite."""
    found = tl.zeros([min(KEYS, _SCANNED_KEYS), value.shape[1]], tl.int1)
    for part in range(start, start + KEYS, found.shape[0]):
        found |= ~is_finite(value.load([part, 0], found.shape))
    anywhere: Tile = tl.max(found)
    return anywhere


@jit
def quick_scores(products: Tile, masks: Masks, at: Sequence[Index], S: constexpr) -> Tile:
    """`scored`, for a whole block with no spans. A key that the bias hides may leave a NaN."""
    scores = capped(products, S)
    if masks.mask is not None:
        masked = -math.inf if S.masked_score is None else S.masked_score
        scores = tl.where(masks.mask.load(at, scores.shape, inside=True), scores, masked)
    return scores if masks.bias is None else scores + masks.bias.load(at, scores.shape, inside=True)


@jit
def add_block(state: Softmax, own: Program, start: Index, S: constexpr, KEYS: constexpr, QUICK: constexpr) -> Softmax:
    """Take the block of keys at `start` into the softmax."""
    (keys, depth), (early_scale, late_scale), at = own.key.shape, own.scales, [own.head, own.rows, start]
    products = tl.dot(own.queries, tl.trans(own.key.load([start, 0], [KEYS, depth], inside=QUICK)))
    if early_scale != 1:  # the highest score less itself must be 0, so this may fuse only with the bias
        products = tl.mul_rn(products, early_scale) if own.masks.bias is None else products * early_scale
    if QUICK:
        scores = quick_scores(products, own.masks, at, S)
    else:
        columns = start + tl.arange(0, KEYS)[None, :]
        scores = scored(products, own.masks, own.spans, at, columns, S)
        if not isinstance(keys, int) or keys % KEYS != 0:
            scores = tl.where(columns < keys, scores, -math.inf)
    peak = tl.maximum(state.peak, tl.max(scores, 1, keep_dims=True))
    shift = tl.where(peak == -math.inf, 0.0, peak)  # a later block may still hold a key that is seen
    if own.queries.dtype.itemsize == 2:
        weights, decay = quick_weight(scores - shift, late_scale), quick_weight(state.peak - shift, late_scale)
    else:
        weights, decay = weight(scores - shift), weight(state.peak - shift)
    totals = state.totals * decay + tl.sum(weights, 1, keep_dims=True)
    values = own.value.load([start, 0], [KEYS, own.value.shape[1]], inside=QUICK)
    if S.masked_score is None and hides_keys(own.masks, S) and not QUICK:
        values = tl.where(is_finite(values), values, 0.0)  # even a weight of 0 would pass them on, so they come later
    return Softmax(peak, totals, add_values(guarded(weights, S), values, state.acc * guarded(decay, S)))


@jit
def sees_any(own: Program, start: Index, S: constexpr, KEYS: constexpr) -> Tile:
    """For each query, whether it sees a key of the block at `start`."""
    seen = tl.zeros([own.rows.shape[0], min(KEYS, _SCANNED_KEYS)], tl.int1)
    for part in range(start, start + KEYS, seen.shape[1]):
        at, columns = [own.head, own.rows, part], part + tl.arange(0, seen.shape[1])[None, :]
        seen |= visible(own.masks, own.spans, at, seen.shape, columns, S) & (columns < own.key.shape[0])
    found: Tile = tl.max(seen, 1, keep_dims=True)
    return found


@jit
def is_needed(own: Program, start: Index, last_row: Index, S: constexpr, KEYS: constexpr) -> Tile:
    """Whether the block at `start` cannot be skipped. The last query usually sees its first key, which settles it."""
    needed = visible(own.masks, None, [own.head, last_row, start], [], start, S) & (own.spans is None)
    if not needed:
        needed = tl.max(sees_any(own, start, S, KEYS))
    if S.masked_score is not None and not needed:  # a weight of 0 still multiplies its value
        needed = has_nan_or_infinity(own.value, start, KEYS)
    return needed


@jit
def add_blocks(
    state: Softmax, own: Program, begin: Index, end: Index, S: constexpr, KEYS: constexpr, QUICK: constexpr
) -> Softmax:
    """Take the keys from `begin` to `end` into the softmax, but for the blocks that a mask or a bias hides."""
    (peak, totals, acc), keys, last_row = state, own.key.shape[0], tl.max(own.rows)
    # Runs of blocks that are needed are found first, since a branch in the inner loop costs many registers.
    run = tl.cast(begin, tl.int64)
    while run < end:
        stop = tl.cast(end, tl.int64)
        if hides_keys(Masks(own.masks.bias, own.masks.mask, None, None), S):
            stop, needed = run, tl.full([], True, tl.int1)
            while needed & (stop < end):
                needed = is_needed(own, stop, last_row, S, KEYS)
                stop += tl.where(needed, KEYS, 0)
        # These bounds change nothing, but show the compiler that a block is aligned and that its index is small.
        for start in range(tl.clamp(run, 0, keys) // KEYS * KEYS, tl.clamp(stop, 0, keys), KEYS):
            peak, totals, acc = add_block(Softmax(peak, totals, acc), own, start, S, KEYS, QUICK)
        run = stop + KEYS
    return Softmax(peak, totals, acc)


@jit
def add_quickly(empty: Softmax, own: Program, begin: Index, S: constexpr, KEYS: constexpr) -> tuple[Softmax, Any, Any]:
    """Run the quick loop. Returns the softmax, and the start and stop of the keys that are in it."""
    low, high = 0, own.key.shape[0] // KEYS * KEYS
    if own.spans is not None:
        low, high = tl.cdiv(tl.max(own.spans[0]).to(tl.int64), KEYS) * KEYS, tl.min(own.spans[1]) // KEYS * KEYS
    masks = Masks(own.masks.bias, own.masks.mask, None, None)
    unbounded = Program(own.queries, own.key, own.value, masks, None, own.head, own.rows, own.scales)
    state = add_blocks(empty, unbounded, low, high, S, KEYS, True)
    if S.masked_score is not None or not hides_keys(own.masks, S):
        return state, low, high
    # Without a weight, it is not known whether a query has seen a key.
    holds = tl.min(tl.min(is_finite(state.acc), 1, keep_dims=True) & (state.totals > 0)) & (low < high)
    peak, totals, acc = [tl.where(holds, x, y) for x, y in zip(state, empty, strict=True)]
    return Softmax(peak, totals, acc), tl.where(holds, low, begin), tl.where(holds, high, begin)


@jit
def mend_omissions(
    acc: Tile, has_key: Tile, own: Program, begin: Index, end: Index, S: constexpr, KEYS: constexpr
) -> tuple[Tile, Tile]:
    """Add the NaNs and infinities that the careful loop has left out, and find out which queries see a key."""
    for start in range(begin, end, KEYS):
        seeing = sees_any(own, start, S, KEYS)
        has_key |= seeing
        if tl.max(seeing) and has_nan_or_infinity(own.value, start, KEYS):
            for key in range(start, tl.minimum(start + KEYS, end)):
                values = own.value.load([key, 0], [1, own.value.shape[1]]).to(acc.dtype)
                seen = visible(own.masks, own.spans, [own.head, own.rows, key], own.rows.shape, key, S)
                acc += tl.where(seen & ~is_finite(values), values, 0.0)
    return acc, has_key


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

    With 16-bit operands the products are so cheap that bounds and guards would take most of the time. So the whole
    blocks that lie within every query's span go through a *quick* loop, which has none. The *careful* loop takes the
    rest, and also those if a NaN or an infinity turns up, since it may have come from a hidden key.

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
    keys, dtype, is_narrow = key.shape[1], out.dtype, query.dtype.itemsize == 2
    queries = query.load([head, first, 0], [QUERIES, key.shape[2]])
    queries, scales = (queries, (S.scale, 1.0)) if is_narrow else (queries * S.scale, (1.0, 1.0))
    # Where nothing is added to the scores or compared with them, `quick_weight` scales them at no cost.
    is_plain = masks.bias is None and sinks is None and S.masked_score is None and S.soft_cap <= 0
    scales = scales[::-1] if is_plain and 2.0**-64 < S.scale <= 1 else scales
    rows = tl.minimum(first + tl.arange(0, QUERIES)[:, None], query.shape[1] - 1)
    spans, begin, end = key_spans(masks, [head, rows], [QUERIES, 1], keys, KEYS)
    own = Program(queries, key[head // S.group], value[head // S.group], masks, spans, head, rows, scales)
    peak, totals = tl.full([QUERIES, 1], -math.inf, dtype), tl.zeros([QUERIES, 1], dtype)
    if sinks is not None:
        peak, totals = totals + sinks.load([head]), totals + 1.0
    acc = tl.zeros([QUERIES, value.shape[2]], dtype)

    low, high, careful_keys = begin, begin, KEYS
    if is_narrow and not (isinstance(keys, int) and keys < KEYS):
        (peak, totals, acc), low, high = add_quickly(Softmax(peak, totals, acc), own, begin, S, KEYS)
        careful_keys = min(KEYS, 32 if value.shape[2] <= 64 else 16)  # its values pass through registers
    omits_hidden = S.masked_score is None and hides_keys(masks, S)
    has_key = tl.full([QUERIES, 1], low < high if omits_hidden else keys > 0, tl.int1)
    if omits_hidden or not (isinstance(keys, int) and isinstance(high, int) and high == keys):
        for side in range(int(spans is None or not is_narrow), 2):  # before the quick loop's keys, and after them
            start, stop = tl.where(side == 0, begin, high), tl.where(side == 0, low, end)
            peak, totals, acc = add_blocks(Softmax(peak, totals, acc), own, start, stop, S, careful_keys, False)
            if omits_hidden:
                acc, has_key = mend_omissions(acc, has_key, own, start, stop, S, careful_keys)
    out.store([head, first, 0], acc * row_scale(totals, has_key, S))
