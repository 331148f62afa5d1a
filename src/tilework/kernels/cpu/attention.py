"""Flash attention on a CPU: the score matrix is never stored.

It works on the transposed problem, with queries along the vector lanes. Keys and values are then read in place, one
element at a time, and the softmax needs no sum across lanes. Only the queries and the result are transposed.

A decoder's single query would leave all lanes but one idle, so `single_query.py` takes that case.
"""

import math
from dataclasses import dataclass
from typing import Any

import tilework.language as tl
from tilework.kernels.cpu.padded_keys import without_padding
from tilework.kernels.cpu.single_query import attend_single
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
class AttentionTiling:
    """The tile sizes of the CPU's attention kernel."""

    queries: int  # per program; a multiple of `side`
    keys: int  # per block
    key_rows: int  # the keys in a register tile of the scores
    value_rows: int  # the most columns of `value` in a register tile of the result
    side: int  # of the squares that are transposed; the lanes of a vector
    line: int  # the elements in a cache line
    widens: bool = False  # whether keys and values are widened as they are loaded, which is best done by whole vectors
    exponentials: int = 4  # the vectors of them that are computed side by side


@jit
def query_products(
    near_keys: Array, rows: Tile, queries: Array, own_keys: Array, own_values: Array, first: Index, T: constexpr
) -> Tile:
    """Multiply these `rows` of `near_keys`, which are the keys from `first` on, by the transposed `queries`.

    Meanwhile it prefetches the first `depth` columns of their values, and of the same rows in the next block of keys.
    """
    depth = own_keys.shape[1]
    products = tl.zeros([T.key_rows, T.queries], queries.dtype)
    for column in range(0, depth, T.line):
        for row in tl.static_range(T.key_rows):
            own_values.prefetch([first + row, column])
            own_keys.prefetch([first + T.keys + row, column])
        for k in range(column, tl.minimum(column + T.line, depth) if depth % T.line else column + T.line):
            column_of_keys = near_keys.load([rows, k], [T.key_rows, 1], inside=True)
            products = tl.dot(column_of_keys, queries.load([k, 0], [1, T.queries], inside=True), products)
    return products


@jit
def add_values(
    result: Array, value: Array, weights: Array, start: Index, count: Tile, decay: Tile, row: Index, ROWS: constexpr
) -> None:
    """Scale `ROWS` rows of the transposed `result` by `decay`, and add the weighted values of a block of keys.

    The block is `count` keys from `start` on, and `weights` is [key in the block, query].
    """
    queries = result.shape[1]
    acc = result.load([row, 0], [ROWS, queries]) * decay
    for key in tl.range(count, loop_unroll_factor=4):
        values = tl.trans(value.load([start + key, row], [1, ROWS], inside=True))
        acc = tl.dot(values, weights.load([key, 0], [1, queries]), acc)
    result.store([row, 0], acc)


@jit
def add_visible_values(
    result: Array, value: Array, weights: Array, start: Index, count: Tile, decay: Tile, visibility: Any
) -> None:
    """A slow `add_values` for all rows, which adds a value only for the queries that see its key.

    It is for a block with a NaN or infinity among its values, which even a weight of 0 would pass on.
    """
    queries = result.shape[1]
    for row in range(value.shape[1]):
        acc = result.load([row, 0], [1, queries]) * decay
        for key in range(count):
            element = value.load([start + key, row], [1, 1], inside=True)
            added = tl.dot(element, weights.load([key, 0], [1, queries]), acc)
            acc = tl.where(sees(start + key, queries, *visibility), added, acc)
        result.store([row, 0], acc)


@jit
def sees(key: Index, QUERIES: constexpr, masks: Masks, spans: Spans, head: Tile, first: Tile, S: constexpr) -> Tile:
    """Which of a program's queries see one key."""
    return visible(masks, spans, [head, key, first], [1, QUERIES], key, S)


@jit
def block_of(x: Array, start: Index, count: Tile, T: constexpr) -> tuple[Array, Index]:
    """An array of `count` keys or values from `start` on, fit to be read by elements, and their start in it."""
    if not T.widens:
        return x, start
    copy = tl.scratch([T.keys, x.shape[1]], x.dtype)
    for key in range(count):
        copy.store([key, 0], x.load([start + key, 0], [1, x.shape[1]], inside=True))
    return copy, 0


@jit
def to_weights(scores: Array, count: Tile, peak: Tile, total: Tile, S: constexpr, ROWS: constexpr) -> list[Tile]:
    """Replace a block's `count` rows of scores with their weights. Returns the new peak and total, and their decay.

    It takes `ROWS` keys at a time, since the exponentials of one would each wait for their own last result.
    """
    line = [1, scores.shape[1]]
    for row in range(count, tl.cdiv(count, ROWS) * ROWS):
        scores.store([row, 0], tl.full(line, -math.inf, scores.dtype), inside=True)
    highest = peak
    for row in range(0, count, ROWS):
        best = tl.full(line, -math.inf, scores.dtype)
        for each in tl.static_range(ROWS):
            score = scores.load([row + each, 0], line, inside=True)
            best = tl.where(score > best, score, best)
        highest = tl.where(best > highest, best, highest)
    shift = tl.where(highest > -math.inf, highest, 0.0)  # a later block may still hold a key that is seen
    decay = weight(peak - shift)
    total *= decay
    for row in range(0, count, ROWS):
        scores.store([row, 0], weight(scores.load([row, 0], [ROWS, line[1]], inside=True) - shift), inside=True)
        for each in tl.static_range(ROWS):
            weights = scores.load([row + each, 0], line, inside=True)
            total += weights
            if S.nan_guard:
                scores.store([row + each, 0], guarded(weights, S), inside=True)
    return [highest, total, decay]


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
    SINGLE: constexpr,
) -> None:
    """Compute `softmax(scores(query @ key^T)) @ value`, one block of keys at a time, skipping blocks that are hidden.

    Arguments:
        query: [head, query, depth].
        key: [key head, key, depth]. `S.group` consecutive heads share one key head.
        value: [key head, key, width].
        masks: what hides keys or changes their scores. Its bias and mask are [head, key, query].
        sinks: [head], one more score in each softmax, whose value is zero, or None.
        out: [head, query, width].
        S: a `Scoring`.
        T: an `AttentionTiling`.
        SINGLE: a `SingleTiling` for a single query, with the same blocks of keys, or None.

    Grid: (tiles of `T.queries` queries, head).
    """
    first, head = tl.program_id(0) * T.queries, tl.program_id(1)
    operands = query, key[head // S.group], value[head // S.group], masks, sinks, out
    if SINGLE is not None and query.shape[1] == 1:
        if head % S.group % SINGLE.heads == 0:  # the programs of the other heads have nothing to do
            attend_single(*operands, head, S, SINGLE)
    else:
        attend(*operands, head, first, S, T)


@jit
def attend(
    query: Array,
    own_keys: Array,
    own_values: Array,
    masks: Masks,
    sinks: Array | None,
    out: Array,
    head: Tile,
    first: Tile,
    S: constexpr,
    T: constexpr,
) -> None:
    """Attend with the queries of `head` from `first` on.

    This is the online softmax: `peak` is the highest score so far, and `total` and `result` are relative to it.
    """
    (keys, depth), width, dtype = own_keys.shape, own_values.shape[1], query.dtype
    queries = tl.scratch([tl.cdiv(depth, T.side) * T.side, T.queries], dtype)
    together: tl.constexpr = max(1, T.exponentials * T.side // T.queries)  # keys
    scores = tl.scratch([T.keys + max(T.key_rows, together), T.queries], dtype)
    result = tl.scratch([tl.cdiv(width, T.side) * T.side, T.queries], dtype)
    for lane in range(0, T.queries, T.side):
        for row in range(0, depth, T.side):
            queries.store([row, lane], tl.trans(query.load([head, first + lane, row], [T.side, T.side])) * S.scale)
    result.store([0, 0], tl.zeros(result.shape, dtype))
    peak, total = tl.full([1, T.queries], -math.inf, dtype), tl.zeros([1, T.queries], dtype)
    if sinks is not None:
        peak, total = total + sinks.load([head]), total + 1.0
    spans, begin, end = key_spans(masks, [head, first], [1, T.queries], keys, T.keys)
    visibility = masks, spans, head, first, S  # the last arguments of `sees`
    is_query = first + tl.arange(0, T.queries)[None, :] < query.shape[1]
    omits_hidden = S.masked_score is None and hides_keys(masks, S)
    has_key = tl.zeros([1, T.queries], tl.int1) if omits_hidden else keys > 0

    for start in range(begin, end, T.keys):
        count = tl.minimum(end - start, T.keys)
        needed: Tile | bool = True
        if hides_keys(masks, S):
            some, every = tl.zeros([1, T.queries], tl.int1), is_query
            for row in range(count):
                seen = sees(start + row, T.queries, *visibility)
                some, every = some | seen, every & seen
            needed = tl.max(some & is_query)
            if omits_hidden:
                has_key |= some
            elif not needed:
                needed = any_nonfinite(own_values, start, count, T.side)

        if needed:
            if masks.bias is not None or masks.mask is not None:
                count = without_padding(queries, own_keys, own_values, start, count, peak, is_query, visibility, T.side)
            near_keys, _ = block_of(own_keys, start, count, T)
            for row in range(0, count, T.key_rows):
                rows = tl.minimum(start + row + tl.arange(0, T.key_rows)[:, None], keys - 1)
                near_rows = tl.minimum(rows - start, count - 1) if T.widens else rows
                products = query_products(near_keys, near_rows, queries, own_keys, own_values, start + row, T)
                scores.store([row, 0], scored(products, masks, spans, [head, rows, first], rows, S))

            peak, total, decay = to_weights(scores, count, peak, total, S, together)

            has_nonfinite: Tile | bool = False
            if omits_hidden and tl.max(every != is_query):
                has_nonfinite = any_nonfinite(own_values, start, count, T.side)
            if has_nonfinite:
                add_visible_values(result, own_values, scores, start, count, guarded(decay, S), visibility)
            else:
                near_values, near_start = block_of(own_values, start, count, T)
                operands = result, near_values, scores, near_start, count, guarded(decay, S)
                # Tiles differ by one row at most, since a short tail would have too few sums for the multipliers.
                short, longer = divmod(width, tl.cdiv(width, T.value_rows))
                for row in range(longer * (short + 1), width, short):
                    add_values(*operands, row, short)
                if longer:
                    for row in range(0, longer * (short + 1), short + 1):
                        add_values(*operands, row, short + 1)

    scales = tl.scratch([1, T.queries], dtype)
    scales.store([0, 0], row_scale(total, has_key, S))
    for lane in range(0, T.queries, T.side):
        scale = scales.load([0, lane], [T.side])
        for row in range(0, width, T.side):
            out.store([head, first + lane, row], tl.trans(result.load([row, lane], [T.side, T.side]) * scale))
