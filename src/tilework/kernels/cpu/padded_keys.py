"""Finds the keys that the CPU's attention kernel may leave out with no change to any result: a batch's padding."""

from typing import Any

import tilework.language as tl
from tilework.kernels.scores import Masks, Spans, any_nonfinite, has_no_weight, scored
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit


@jit
def key_score(product: Tile, key: Index, masks: Masks, spans: Spans, head: Tile, first: Tile, S: constexpr) -> Tile:
    """The score that one key would have for each of a program's queries, given their products."""
    return scored(product, masks, spans, [head, key, first], key, S)


@jit
def without_padding(
    queries: Array, keys: Array, values: Array, start: Index, count: Tile, peak: Tile, is_query: Tile,
    visibility: Any, LANES: constexpr,
) -> Tile:  # fmt: skip
    """How many of a block's keys are left without those at its end that are sure to add nothing.

    A padded batch's mask often only lowers scores, as by 10,000, so whether a weight is 0 depends on the products.
    The norms of the queries and keys bound those, by the Cauchy-Schwarz inequality. With a NaN, no test here holds.

    `queries` is [depth, query] and scaled, `peak` their highest scores so far, and `visibility` the last arguments of
    `key_score`.
    """
    bound, kept = tl.zeros(peak.shape, peak.dtype), count
    floor = tl.maximum(peak, key_score(bound, start, *visibility))
    if tl.min(has_no_weight(key_score(bound, start + count - 1, *visibility) - floor) | ~is_query):
        for row in range(keys.shape[1]):
            bound += queries.load([row, 0], peak.shape) * queries.load([row, 0], peak.shape)
        bound = 2 * tl.sqrt(bound * sum_of_squares(keys, start, count, LANES)) + 1  # with room for rounding
        floor = tl.maximum(peak, key_score(-bound, start, *visibility))
        kept = tl.zeros([], count.dtype)
        for row in range(count):
            is_idle = has_no_weight(key_score(bound, start + row, *visibility) - floor) | ~is_query
            kept = tl.where(tl.min(is_idle), kept, row + 1)
        if any_nonfinite(values, start + kept, count - kept, LANES):
            kept = count
    return kept


@jit
def sum_of_squares(x: Array, start: Index, count: Tile, LANES: constexpr) -> Tile:
    """The sum of the squares of `count` rows of `x`, from `start` on."""
    total = tl.zeros([LANES], x.dtype)
    for row in range(start, start + count):
        part = tl.zeros([LANES], x.dtype)
        for column in range(0, x.shape[1], LANES):
            part += x.load([row, column], [LANES]) * x.load([row, column], [LANES])
        total += part
    return tl.sum(total)
