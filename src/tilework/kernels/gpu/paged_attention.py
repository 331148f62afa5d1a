"""Causal attention over a paged key-value cache on a GPU. It is a plain online softmax, with no sharing of keys."""

import math

import tilework.language as tl
from tilework.kernels.paged_cache import first_seen, has_pages, is_within
from tilework.kernels.scores import capped, weight
from tilework.language import Array, constexpr
from tilework.language.jit import jit


@jit
def paged_attention(
    query: Array, keys: Array, values: Array, tables: Array, positions: Array, out: Array, S: constexpr
) -> None:
    """Attend with one query of one head, a page at a time.

    Arguments:
        query, out: [sequence, token, head, depth].
        keys, values, tables, positions: the paged cache, and the place of each query in it.
        S: a `PagedScoring`.

    Grid: (head, token, sequence).
    """
    head, token, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    (slots, depth), key_head, position = values.shape[2:], head // S.group, positions.load([sequence, token])
    if not is_within(position, tables.shape[1] * slots):
        return
    begin, end = first_seen(position, S), position + 1
    if not has_pages(tables[sequence], begin, end, values):
        return
    own, weights = tl.scratch([depth], tl.float32), tl.scratch([slots], tl.float32)
    own.store([0], query.load([sequence, token, head, 0], [depth]) * S.scale)
    acc, total, peak = tl.zeros([depth], tl.float32), tl.zeros([], tl.float32), tl.full([], -math.inf, tl.float32)
    for entry in range(begin // slots, tl.cdiv(end, slots)):
        page, first, products = tables.load([sequence, entry]), entry * slots, tl.zeros([slots], tl.float32)
        for k in range(depth):
            products += own.load([k]) * keys.load([page, key_head, k, 0], [slots]).to(tl.float32)
        places = first + tl.arange(0, slots)
        scores = tl.where((places >= begin) & (places < end), capped(products, S), -math.inf)
        highest = tl.maximum(peak, tl.max(scores))
        shift = tl.where(highest == -math.inf, 0.0, highest)
        decay, peak, powers = weight(peak - shift), highest, weight(scores - shift)
        weights.store([0], powers)
        acc, total = acc * decay, total * decay + tl.sum(powers)
        for slot in range(tl.maximum(begin - first, 0), tl.minimum(end - first, slots)):
            acc += weights.load([slot]) * values.load([page, key_head, slot, 0], [depth]).to(tl.float32)
    out.store([sequence, token, head, 0], acc / total)
