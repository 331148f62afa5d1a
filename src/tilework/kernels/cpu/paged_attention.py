"""Causal attention over a paged key-value cache on a CPU, for prompts and for single tokens.

The keys are cut into *splits* at fixed positions, as in flash-decoding. Each split has a softmax of its own, and those
are merged in order by the online softmax. One program may merge them all as it goes, or each may get a program of its
own: the arithmetic is the same. Every sum takes its terms in one order whatever the tile, so a query's result has the
same bits in a prompt, in a batch and alone.

A *row* is one query of one head. The rows that share a key head are computed together, token after token.
A *partial* is a row's softmax over some splits: its weighted sum of values, then a vector of sums of its weights, then
a vector of its highest score, to which both are relative.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import tilework.language as tl
from tilework.kernels.paged_cache import first_seen, has_pages, is_within
from tilework.kernels.scores import capped, weight
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit

_LINE_BYTES = 64
_NO_KEY = 2**31 - 1


@dataclass(frozen=True)
class PagedTile:
    """A register tile: of scores, and of weighted values."""

    rows: int
    columns: int  # keys, or elements of a value. It divides the slots of a page
    prefetches: bool  # whether keys and values are fetched ahead, as suits those that are read only once


@dataclass(frozen=True)
class PagedTiling:
    """The tile sizes of the CPU's paged attention."""

    prompt: PagedTile
    token: PagedTile  # where each sequence has one token
    program_rows: int  # a multiple of `prompt.rows`
    unroll: int  # it divides the depth
    split: int  # keys; a whole number of pages
    lanes: int


class Head(NamedTuple):
    """One key head of one sequence."""

    keys: Array
    values: Array
    table: Array
    number: Tile


class Rows(NamedTuple):
    """A program's rows, in scratch memory."""

    queries: Array  # [row, depth], scaled
    starts: Array  # [row, 1]: the first key that the row sees
    stops: Array  # [row, 1]: the key after the last
    partials: Array  # [row, depth + 2 * lanes]
    scores: Array  # [row of a register tile, key of a split], and then their weights


class Span(NamedTuple):
    """The keys of one split that a register tile's rows see."""

    row: Index  # the tile's first
    split: Index  # the split's first key
    begin: Tile  # some row sees each key from here to `end`
    end: Tile
    common_begin: Tile  # every row sees each key from here to `common_end`
    common_end: Tile


@jit
def sees(rows: Rows, row: Index, keys: Index, ROWS: constexpr) -> Tile:
    """Which of `ROWS` rows see which of these keys."""
    starts, stops = rows.starts.load([row, 0], [ROWS, 1]), rows.stops.load([row, 0], [ROWS, 1])
    position: Tile = tl.cast(keys, tl.int32)
    return (starts <= position) & (stops > position)


@jit
def prefetch_piece(pages: Array, head: Head, split: Index, piece: Index, SIZE: constexpr, T: constexpr) -> None:
    """Fetch one piece, of `SIZE` elements, of a split's keys or values.

    The pieces take turns among the split's pages, since memory serves several streams faster than one.
    """
    slots, number = head.values.shape[2], tl.cast(piece, tl.uint32)
    streams = T.split // slots
    page = head.table.load([tl.minimum(split // slots + number % streams, head.table.shape[0] - 1)], inside=True)
    for each in tl.static_range(0, SIZE, _LINE_BYTES // pages.dtype.itemsize):
        pages.prefetch([page, head.number, 0, number // streams * SIZE + each])


@jit
def score_keys(head: Head, rows: Rows, span: Span, R: constexpr, S: constexpr, T: constexpr) -> None:
    """Write a register tile's scores for one split, with minus infinity for hidden keys.

    A tile that prefetches asks for the split's values while it multiplies the keys.
    """
    depth, slots = head.keys.shape[2:]
    for key in range(span.begin // R.columns * R.columns, span.end, R.columns):
        page, slot = head.table.load([key // slots], inside=True), key % slots
        acc = tl.zeros([R.rows, R.columns], tl.float32)
        for k in range(0, depth, T.unroll):
            if R.prefetches:
                piece = (key - span.split) // R.columns * (depth // T.unroll) + k // T.unroll
                prefetch_piece(head.values, head, span.split, piece, T.unroll * R.columns, T)
            keys = head.keys.load([page, head.number, k, slot], [T.unroll, R.columns], inside=True)
            acc = tl.dot(rows.queries.load([span.row, k], [R.rows, T.unroll], inside=True), keys.to(tl.float32), acc)
        rows.scores.store([0, key - span.split], capped(acc, S), inside=True)
        if (key < span.common_begin) | (key + R.columns > span.common_end):
            for start in range(key, key + R.columns, T.lanes):
                at, seen = [0, start - span.split], sees(rows, span.row, start + tl.arange(0, T.lanes)[None, :], R.rows)
                scores = rows.scores.load(at, [R.rows, T.lanes], inside=True)
                rows.scores.store(at, tl.where(seen, scores, -math.inf), inside=True)


@jit
def weigh_scores(scores: Array, span: Span, ROWS: constexpr, LANES: constexpr) -> tuple[Tile, Tile]:
    """Turn scores into weights. Returns each row's highest score, and the sums of its weights, lane by lane."""
    begin, end = span.begin // LANES * LANES - span.split, span.end - span.split
    highest = tl.full([ROWS, LANES], -math.inf, tl.float32)
    for key in range(begin, end, LANES):
        score = scores.load([0, key], [ROWS, LANES], inside=True)
        highest = tl.where(score > highest, score, highest)
    peak, total = tl.max(highest, 1, keep_dims=True), tl.zeros([ROWS, LANES], tl.float32)
    shift = tl.where(peak > -math.inf, peak, 0.0)
    for key in range(begin, end, LANES):
        weights = weight(scores.load([0, key], [ROWS, LANES], inside=True) - shift)
        scores.store([0, key], weights, inside=True)
        total += weights
    return peak, total


@jit
def merge_factors(old_peak: Tile, new_peak: Tile) -> tuple[Tile, Tile, Tile]:
    """The highest score of two partials, and the factor that makes each of them relative to it."""
    peak = tl.where(new_peak > old_peak, new_peak, old_peak)
    shift = tl.where(peak > -math.inf, peak, 0.0)
    return peak, weight(old_peak - shift), weight(new_peak - shift)


@jit
def merged(old: Tile, old_factor: Tile, new: Tile, new_factor: Tile) -> Tile:
    """Add two partials' sums. No product is fused, so that it rounds alike wherever it is inlined."""
    return tl.mul_rn(old, old_factor) + tl.mul_rn(new, new_factor)


@jit
def add_partly_seen(acc: Tile, head: Head, rows: Rows, span: Span, begin: Tile, end: Tile, column: Index) -> Tile:
    """Add the weighted values of keys that only some rows see. Even a weight of 0 would pass a NaN on to the others."""
    slots = head.values.shape[2]
    for key in range(begin, end):
        page = head.table.load([key // slots], inside=True)
        value = head.values.load([page, head.number, key % slots, column], [1, acc.shape[1]], inside=True)
        weights = rows.scores.load([0, key - span.split], [acc.shape[0], 1], inside=True)
        acc = tl.where(sees(rows, span.row, key, acc.shape[0]), tl.dot(weights, value.to(tl.float32), acc), acc)
    return acc


@jit
def add_seen(acc: Tile, head: Head, rows: Rows, span: Span, column: Index, R: constexpr, T: constexpr) -> Tile:
    """Add the weighted values of the keys that every row sees, and perhaps prefetch the next split's keys."""
    slots, (height, width) = head.values.shape[2], acc.shape
    for entry in range(span.common_begin // slots, tl.cdiv(span.common_end, slots)):
        page, first = head.table.load([entry], inside=True), entry * slots
        begin, end = tl.maximum(span.common_begin - first, 0), tl.minimum(span.common_end - first, slots)
        for slot in tl.range(begin, end, loop_unroll_factor=2):
            if R.prefetches:
                piece = column * T.split // width + first - span.split + slot
                prefetch_piece(head.keys, head, span.split + T.split, piece, width, T)
            value = head.values.load([page, head.number, slot, column], [1, width], inside=True)
            weights = rows.scores.load([0, first - span.split + slot], [height, 1], inside=True)
            acc = tl.dot(weights, value.to(tl.float32), acc)
    return acc


@jit
def add_values(
    head: Head, rows: Rows, span: Span, factors: Any, column: Index, SHAPE: constexpr, R: constexpr, T: constexpr
) -> None:
    """Sum one register tile of a split's weighted values, and merge it into the rows' partials."""
    acc = add_partly_seen(tl.zeros(SHAPE, tl.float32), head, rows, span, span.begin, span.common_begin, column)
    acc = add_seen(acc, head, rows, span, column, R, T)
    acc = add_partly_seen(acc, head, rows, span, span.common_end, span.end, column)
    old = rows.partials.load([span.row, column], SHAPE, inside=True)
    rows.partials.store([span.row, column], merged(old, factors[0], acc, factors[1]), inside=True)


@jit
def attend_split(head: Head, rows: Rows, row: Index, split: Index, R: constexpr, S: constexpr, T: constexpr) -> None:
    """Merge one split's softmax into the partials of `R.rows` rows, unless it is hidden from all of them."""
    depth = head.values.shape[3]
    starts, stops = rows.starts.load([row, 0], [R.rows, 1]), rows.stops.load([row, 0], [R.rows, 1])
    begin, end = tl.maximum(tl.min(starts), split), tl.minimum(tl.max(stops), split + T.split)
    if begin < end:
        common_begin = tl.minimum(tl.maximum(tl.max(starts), begin), end)
        common_end = tl.maximum(tl.minimum(tl.min(stops), end), common_begin)
        span = Span(row, split, begin, end, common_begin, common_end)
        score_keys(head, rows, span, R, S, T)
        peak, total = weigh_scores(rows.scores, span, R.rows, T.lanes)

        totals_at, peaks_at, vectors = [row, depth], [row, depth + T.lanes], [R.rows, T.lanes]
        peaks, old_factor, factor = merge_factors(rows.partials.load(peaks_at, vectors, inside=True), peak)
        totals = merged(rows.partials.load(totals_at, vectors, inside=True), old_factor, total, factor)
        rows.partials.store(peaks_at, peaks, inside=True)
        rows.partials.store(totals_at, totals, inside=True)

        operands = head, rows, span, (old_factor[:, :1], factor[:, :1])
        tail = depth % R.columns
        if depth > tail:
            for column in range(0, depth - tail, R.columns):
                add_values(*operands, column, (R.rows, R.columns), R, T)
        if tail:
            add_values(*operands, depth - tail, (R.rows, tail), R, T)


@jit
def paged_attention(
    query: Array, keys: Array, values: Array, tables: Array, positions: Array, out: Array, S: constexpr, T: constexpr
) -> None:
    """Compute the partials of each query over the keys that it sees. `merge_partials` finishes them.

    Arguments:
        query: [sequence, token, head, depth].
        keys, values, tables, positions: the paged cache, and the place of each query in it.
        out: [sequence, token, head, part, depth + 2 * T.lanes]. There is a part for each split, or one for all.
        S: a `PagedScoring`.
        T: a `PagedTiling`.

    Grid: (part, tiles of `T.program_rows` rows, sequence * key head).
    """
    part, first = tl.program_id(0), tl.program_id(1) * T.program_rows
    sequence, key_head = tl.program_id(2) // keys.shape[1], tl.program_id(2) % keys.shape[1]
    head, (slots, depth), width = Head(keys, values, tables[sequence], key_head), values.shape[2:], out.shape[4]
    count = tl.minimum(query.shape[1] * S.group - first, T.program_rows)
    most = T.program_rows + T.token.rows
    rows = Rows(
        tl.scratch([most, depth], tl.float32),
        tl.scratch([most, 1], tl.int32),
        tl.scratch([most, 1], tl.int32),
        tl.scratch([most, width], tl.float32),
        tl.scratch([max(T.prompt.rows, T.token.rows), T.split + T.lanes], tl.float32),
    )

    is_one_token = query.shape[1] == 1
    height = tl.where(is_one_token, T.token.rows, T.prompt.rows)
    is_valid, begin, end = tl.full([], True, tl.int1), tl.full([], _NO_KEY, tl.int32), tl.zeros([], tl.int32)
    for row in range(tl.cdiv(count, height) * height):
        own = first + tl.minimum(row, count - 1)  # rows past the end repeat the last one, so that no tile needs a mask
        token, query_head = own // S.group, key_head * S.group + own % S.group
        position = positions.load([sequence, token], inside=True)
        is_valid &= is_within(position, tables.shape[1] * slots)
        begin, end = tl.minimum(begin, first_seen(position, S)), tl.maximum(end, position + 1)
        rows.starts.store([row, 0], first_seen(position, S))
        rows.stops.store([row, 0], position + 1)
        rows.queries.store([row, 0], query.load([sequence, token, query_head, 0], [depth], inside=True) * S.scale)
        rows.partials.store([row, 0], tl.zeros([depth + T.lanes], tl.float32))
        rows.partials.store([row, depth + T.lanes], tl.full([T.lanes], -math.inf, tl.float32))
    is_split = out.shape[3] > 1
    start = tl.where(is_split, tl.maximum(begin, part * T.split), begin)
    stop = tl.where(is_split, tl.minimum(end, (part + 1) * T.split), end)
    if not is_valid:
        return
    if not has_pages(head.table, start, stop, values):
        return

    # Splits are the outer loop, so that their keys and values stay in cache for all the rows.
    for split in range(start // T.split * T.split, stop, T.split):
        for row in range(0, count, height):
            if is_one_token:
                attend_split(head, rows, row, split, T.token, S, T)
            else:
                attend_split(head, rows, row, split, T.prompt, S, T)
    for row in range(count):
        at = [sequence, (first + row) // S.group, key_head * S.group + (first + row) % S.group, part, 0]
        out.store(at, rows.partials.load([row, 0], [width], inside=True), inside=True)


@jit
def merge_partials(partials: Array, out: Array, LANES: constexpr) -> None:
    """Merge each query's partials in order, and divide by the sum of its weights.

    Arguments:
        partials: [token, head, part, depth + 2 * LANES], from `paged_attention`.
        out: [token, head, depth].

    Grid: (head, token).
    """
    head, token, depth = tl.program_id(0), tl.program_id(1), out.shape[2]
    own = partials[token][head]
    acc, total = own.load([0, 0], [depth], inside=True), own.load([0, depth], [LANES], inside=True)
    peak = own.load([0, depth + LANES], [LANES], inside=True)
    for part in range(1, own.shape[0]):
        peak, old_factor, factor = merge_factors(peak, own.load([part, depth + LANES], [LANES], inside=True))
        acc = merged(acc, old_factor[0], own.load([part, 0], [depth], inside=True), factor[0])
        total = merged(total, old_factor, own.load([part, depth], [LANES], inside=True), factor)
    out.store([token, head, 0], acc * (1.0 / tl.sum(total)), inside=True)
