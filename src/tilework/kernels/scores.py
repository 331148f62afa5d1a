"""What the attention kernels of all devices share: which keys a query sees, their scores, and their weights.

The graph's `Attention` node defines all of it. These functions work on tiles of queries by keys or of keys by queries:
`at` is a tile's place in the bias and the mask, and `keys` holds the position of each element's key.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tilework.language as tl
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit

# A weight below exp(-76), or 1e-33, is 0. Its products with the values would be subnormal, which is slow on many CPUs.
_CUTOFF = -76.0
_LOG2_E = math.log2(math.e)
_LEAST_POWER = round(_CUTOFF * _LOG2_E)  # of two
# Adding this rounds a float to an integer n, and leaves n - _LEAST_POWER in the low bits.
_ROUNDER = 1.5 * 2**23 - _LEAST_POWER
_EXP2 = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0)  # 2**x on |x| <= 1/2, highest power first
Spans = tuple[Tile, Tile] | None  # for each query, the first key that it may see, and the one after the last


@dataclass(frozen=True)
class Scoring:
    """How attention turns products into weights: the constant fields of an `Attention` node."""

    scale: float  # multiplies the products of queries and keys
    soft_cap: float  # if positive, a score is soft_cap * tanh(product / soft_cap)
    group: int  # how many query heads share one head of keys and values
    masked_score: float | None  # replaces a masked product; if None, a hidden key takes no part at all
    nan_guard: bool  # whether weights that are NaN become 0


class Masks(NamedTuple):
    """The arrays that hide keys or change their scores. Any may be None."""

    bias: Any  # added to the scores
    mask: Any  # true where a query sees a key
    starts: Any  # [head, query]: the first key that causality, the window and the key lengths let a query see
    stops: Any  # [head, query]: the key after the last such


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
    """Load the spans of a program's queries. Returns them, and the start and stop of a range of keys that holds them.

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
    """Which keys the spans and the mask let each query see. Unlike `visible`, this ignores the bias."""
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
def capped(products: Tile, S: constexpr) -> Tile:
    """Apply the soft cap to scaled products."""
    return tl.tanh(products / S.soft_cap) * S.soft_cap if S.soft_cap > 0 else products


@jit
def scored(products: Tile, masks: Masks, spans: Spans, at: Sequence[Index], keys: Index, S: constexpr) -> Tile:
    """Turn scaled products into scores, by applying the soft cap, the mask, the spans and the bias.

    A masked product is replaced, not added to, so a NaN in it has no effect.
    """
    scores = capped(products, S)
    if S.masked_score is not None and masks.mask is not None:
        scores = tl.where(masks.mask.load(at, scores.shape, fill=None), scores, S.masked_score)
    if masks.bias is not None:
        bias = masks.bias.load(at, scores.shape, fill=None)
        scores = tl.where(bias == -math.inf, bias, scores + bias) if S.masked_score is None else scores + bias
    if S.masked_score is None and (masks.mask is not None or spans is not None):
        scores = tl.where(unmasked(masks, spans, at, scores.shape, keys), scores, -math.inf)
    return scores


@jit
def sum_of_rows(term: Callable[[Tile], Tile], x: Array, start: Index, count: Tile, LANES: constexpr) -> Tile:
    """The sum of `term` over the elements of `count` rows of `x`, from `start` on. The term of 0 must be 0."""
    total = tl.zeros([LANES], x.dtype)
    for row in range(start, start + count):
        part = tl.zeros([LANES], x.dtype)
        for column in range(0, x.shape[1], LANES):
            part += term(x.load([row, column], [LANES]))
        total += part
    return tl.sum(total)


@jit
def _times_zero(x: Tile) -> Tile:
    return x * 0.0


@jit
def any_nonfinite(value: Array, start: Index, count: Tile, LANES: constexpr) -> Tile:
    """Whether any value of `count` keys from `start` on is not finite. Only such a value times 0 is not 0."""
    return sum_of_rows(_times_zero, value, start, count, LANES) != 0.0


@jit
def weight(score: Tile) -> Tile:
    """The softmax's numerator, `exp(score)`, for a score from which the highest has been subtracted.

    In float32 it is computed as 2**n * 2**fraction, with two multiply-adds fewer than `tl.exp_nonpositive`. Its
    error grows with the score's size, but only as that of rounding the score itself does.
    """
    if score.dtype != tl.float32:
        return tl.exp(score)
    score = tl.where(score < _CUTOFF, _CUTOFF, score)  # this keeps a NaN
    rounded = tl.fma(score, _LOG2_E, _ROUNDER)
    fraction = tl.fma(score, _LOG2_E, _ROUNDER - rounded)
    # With those low bits as its exponent field, `power` is exactly 0 at the cutoff. Elsewhere `lift` makes it 2**n.
    power = (rounded.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)
    lift: tl.constexpr = 2.0 ** (127 + _LEAST_POWER)
    factor = tl.full(score.shape, _EXP2[0] * lift, tl.float32)
    for at in tl.static_range(1, len(_EXP2)):
        factor = factor * fraction + _EXP2[at] * lift
    return factor * power


@jit
def has_no_weight(score: Tile) -> Tile:
    """Whether `weight` is sure to give exactly 0 for this score. In float64 it has no cutoff."""
    return score < (_CUTOFF if score.dtype == tl.float32 else -1000.0)


@jit
def guarded(weights: Tile, S: constexpr) -> Tile:
    """Replace NaN weights with 0, if `S.nan_guard` is set, before they multiply the values.

    The row's total is summed without this and keeps the NaN, so that `row_scale` can zero the whole row.
    """
    return tl.where(weights >= 0, weights, 0.0) if S.nan_guard else weights  # only a NaN fails this test


@jit
def row_scale(total: Tile, has_key: Tile, S: constexpr) -> Tile:
    """The factor that normalizes a row's weighted sum: 1 / `total`, or 0 for a query that sees no key."""
    scale = tl.where(has_key, 1.0 / total, 0.0)
    return tl.where(scale < math.inf, scale, 0.0) if S.nan_guard else scale
