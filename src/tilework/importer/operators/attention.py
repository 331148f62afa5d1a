"""Attention and rotary embeddings, spelled out as exporters do. A pass finds the attention again."""

import functools
import math

from onnx import TensorProto

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.symbolic import Size
from tilework.graph.assumptions import assume_at_most, guess_equal
from tilework.graph.builder import Tensor, concatenate, constant, iota, where
from tilework.graph.nodes import require
from tilework.importer.questions import integers
from tilework.importer.registry import operator, supported


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """[batch, heads, length, depth], from that or from [batch, length, heads * depth]."""
    if x.rank == 4:
        return x
    require(x.rank == 3 and bool(heads), f"an input of {x.shape} needs four axes, or three and a number of heads")
    return x.reshape([*x.shape[:2], heads or 1, x.shape[2] // (heads or 1)]).transpose([0, 2, 1, 3])


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, depth = x.shape
    return x.transpose([0, 2, 1, 3]).reshape([batch, length, heads * depth])


def _share_heads(x: Tensor, heads: int) -> Tensor:
    batch, shared, *rest = x.shape
    copies = x.reshape([batch, shared, 1, *rest]).broadcast([batch, shared, heads // shared, *rest])
    return x if shared == heads else copies.reshape([batch, heads, *rest])


def hiding(visible: Tensor, dtype: DType, amount: float = -math.inf) -> Tensor:
    """A bias for the scores."""
    return where(visible, 0, constant(amount, dtype))


def scaled_scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    heads, depth = integers([q.shape[1], q.shape[3]], "number and size of heads")
    return q @ _share_heads(k, heads).swap_last_axes() * (1 / math.sqrt(depth) if scale is None else scale)


def capped(scores: Tensor, softcap: float) -> Tensor:
    return (scores / softcap).apply("tanh") * softcap if softcap > 0 else scores


def weighted_values(weights: Tensor, v: Tensor) -> Tensor:
    return weights @ _share_heads(v, *integers([weights.shape[1]], "number of heads"))


@operator("Attention", widens=True)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    opset: int,
) -> list[Tensor]:
    supported("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)
    require(bool(past_key) == bool(past_value), "the past keys and values must be given together")
    q, k, v = split_heads(query, q_num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if past_key and past_value:
        k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)
    keys, places = iota(k.shape[2]), iota(q.shape[2]).along(0, 2) + (past_key.shape[2] if past_key else 0)
    conditions = []
    if key_lengths:
        places = places + (key_lengths.along(0, 4) - q.shape[2])
        conditions.append(keys < key_lengths.along(0, 4))
    if is_causal or right_window_size >= 0:
        conditions.append(keys <= places + (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        conditions.append(keys >= places - left_window_size)
    products = scaled_scores(q, k, scale)
    scores = limited = capped(products, softcap)
    if conditions:
        scores = scores + hiding(functools.reduce(Tensor.__and__, conditions), q.dtype)
    if mask:
        bias = (hiding(mask, q.dtype) if mask.dtype == dtypes.bool_ else mask.cast(q.dtype)).with_rank(4)
        scores = scores + _for_every_key(bias, k.shape[2], broadcasts=opset < 24)
    softmax_type = dtypes.float64 if softmax_precision == TensorProto.DOUBLE else q.dtype
    weights = scores.cast(softmax_type).softmax(-1).cast(q.dtype)
    if mask or key_lengths or left_window_size >= 0:
        weights = where(weights.is_nan(), 0, weights)
    result = weighted_values(weights, v.cast(q.dtype))
    shown = [products, limited, scores, weights][qk_matmul_output_mode]
    return [result if query.rank == 4 else merge_heads(result), k, v, shown]


def _for_every_key(bias: Tensor, keys: Size, broadcasts: bool) -> Tensor:
    """A short mask hides the keys that it lacks, unless it has one element for all of them and `broadcasts`."""
    length = bias.shape[-1]
    if guess_equal(length, keys, usually=length != 1 or not broadcasts):
        return bias.slice(-1, 0, keys)
    if broadcasts and guess_equal(length, 1):
        return bias.slice(-1, 0, 1)
    assume_at_most(length, keys, f"the mask {bias.shape} is longer than the keys")
    return bias.pad([0] * 4, [0, 0, 0, keys - length], -math.inf)


@operator("RotaryEmbedding", widens=True)
def rotary_embedding(
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads)
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    for low, high in ((0, half), (2 * half, heads.shape[3])):
        assume_at_most(low, high, f"cannot rotate {2 * half} elements of a head of {heads.shape[3]}")
    tables = (table.take(positions, 0) if positions else table for table in (cosines, sines))
    cosines, sines = (table.reshape([table.shape[0], 1, table.shape[1], half]) for table in tables)
    step = 2 if interleaved else 1
    real, imaginary = heads.slice(3, 0, half, step), heads.slice(3, 1 if interleaved else half, half, step)
    parts = [real * cosines - imaginary * sines, real * sines + imaginary * cosines]
    if interleaved:
        pairs = concatenate([part.reshape([*part.shape, 1]) for part in parts], 4)
        parts = [pairs.reshape([*pairs.shape[:3], 2 * half])]
    result = concatenate([*parts, heads.slice(3, 2 * half, heads.shape[3] - 2 * half)], 3)
    return result if x.rank == 4 else merge_heads(result)
