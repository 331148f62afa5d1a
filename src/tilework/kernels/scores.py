"""What the attention kernels of all devices share: which keys a query sees, their scores, and their weights.

The `Attention` node defines all of it. These functions work on tiles of either orientation: `at` is a tile's place in
the bias and the mask, and `keys` holds the position of each element's key.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tilework.language as tl
from tilework.language import Tile, constexpr
from tilework.language.arrays import Index
from tilework.language.jit import jit
from tilework.language.math import exp_with_cutoff

# A weight below exp(-76), or 1e-33, is 0. Its products with the values would be subnormal, which is slow on many CPUs.
_CUTOFF = -76.0
Spans = tuple[Tile, Tile] | None  # for each query, the first key that it may see, and the one after the last


@dataclass(frozen=True)
class Scoring:
    """The constant fields of an `Attention` node."""

    scale: float
    soft_cap: float
    group: int
    masked_score: float | None
    nan_guard: bool


class Masks(NamedTuple):
    """Arrays, of which any may be None. `starts` and `stops` are [head, query], and hold `Spans`."""

    bias: Any
    mask: Any
    starts: Any
    stops: Any


@jit
def hides_keys(masks: Masks, S: constexpr) -> bool:
    """Whether a key may have a weight of 0 whatever its product is, so that a block of such keys can be skipped."""
    if S.masked_score is None:
        return masks.bias is not None or masks.mask is not None or masks.stops is not None
    return masks.mask is not None and masks.bias is None and S.masked_score == -math.inf


@jit
def key_spans(
    masks: Masks, at: Sequence[Index], shape: constexpr, keys: Index, BLOCK: constexpr
) -> tuple[Spans, Index, Index]:
    """The spans of a program's queries, and the range of keys that holds them all.

    That range starts on a whole block, so that a row is summed in the same blocks whatever its neighbours see.
    """
    if masks.stops is None:
        return None, 0, keys
    starts = tl.maximum(masks.starts.load(at, shape, fill=2**62), 0)
    starts, stops = tl.minimum(starts, keys), tl.minimum(tl.maximum(masks.stops.load(at, shape), 0), keys)
    starts, stops = starts.to(tl.int32), stops.to(tl.int32)
    return (starts, stops), tl.min(starts) // BLOCK * BLOCK, tl.max(stops)


@jit
def unmasked(masks: Masks, spans: Spans, at: Sequence[Index], shape: constexpr, keys: Index) -> Tile:
    """`visible`, leaving the bias aside."""
    seen = tl.full(shape, True, tl.int1)
    if spans is not None:
        position = tl.cast(keys, tl.int32)
        seen &= (spans[0] <= position) & (position < spans[1])
    if masks.mask is not None:
        seen &= masks.mask.load(at, shape, fill=None)
    return seen


@jit
def visible(masks: Masks, spans: Spans, at: Sequence[Index], shape: constexpr, keys: Index, S: constexpr) -> Tile:
    """Which queries see which keys. Beyond the last query or key, the answer is arbitrary."""
    seen = unmasked(masks, spans, at, shape, keys)
    if masks.bias is not None and S.masked_score is None:
        seen &= masks.bias.load(at, shape, fill=None) != -math.inf
    return seen


@jit
def scored(products: Tile, masks: Masks, spans: Spans, at: Sequence[Index], keys: Tile, S: constexpr) -> Tile:
    """The scores of scaled products. A masked product is replaced, not added to, so a NaN in it has no effect."""
    scores = tl.tanh(products / S.soft_cap) * S.soft_cap if S.soft_cap > 0 else products
    if S.masked_score is not None and masks.mask is not None:
        scores = tl.where(masks.mask.load(at, scores.shape, fill=None), scores, S.masked_score)
    if masks.bias is not None:
        bias = masks.bias.load(at, scores.shape, fill=None)
        scores = tl.where(bias == -math.inf, bias, scores + bias) if S.masked_score is None else scores + bias
    if S.masked_score is None and (masks.mask is not None or spans is not None):
        scores = tl.where(unmasked(masks, spans, at, scores.shape, keys), scores, -math.inf)
    return scores


@jit
def weight(score: Tile) -> Tile:
    """The softmax's numerator, for a score from which the highest has been subtracted."""
    return exp_with_cutoff(score, _CUTOFF)


@jit
def guarded(weights: Tile, S: constexpr) -> Tile:
    """What the values are multiplied by. The row's total keeps a NaN, so that `row_scale` can zero the whole row."""
    return tl.where(weights == weights, weights, 0.0) if S.nan_guard else weights


@jit
def row_scale(total: Tile, has_key: Tile, S: constexpr) -> Tile:
    """What a row's weighted sum is multiplied by, given the total of its weights."""
    scale = tl.where(has_key, 1.0 / total, 0.0)
    return tl.where(scale < math.inf, scale, 0.0) if S.nan_guard else scale
