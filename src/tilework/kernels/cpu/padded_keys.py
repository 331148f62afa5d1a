"""Finds the keys that the CPU's attention kernel may leave out with no change to any result: a batch's padding."""

import math
from typing import Any

import tilework.language as tl
from tilework.kernels.scores import Masks, Spans, any_nonfinite, has_no_weight, scored, sum_of_rows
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
        bound = 2 * tl.sqrt(bound * sum_of_rows(_squared, keys, start, count, LANES)) + 1  # with room for rounding
        bound = tl.where(bound < math.inf, bound, math.nan)  # a product may then be NaN, which a soft cap would hide
        floor = tl.maximum(peak, key_score(-bound, start, *visibility))
        kept = tl.zeros([], count.dtype)
        for row in range(count):
            is_idle = has_no_weight(key_score(bound, start + row, *visibility) - floor) | ~is_query
            kept = tl.where(tl.min(is_idle), kept, row + 1)
        if any_nonfinite(values, start + kept, count - kept, LANES):
            kept = count
    return kept


@jit
def _squared(x: Tile) -> Tile:
    return x * x
