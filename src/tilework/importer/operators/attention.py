"""Attention and rotary embeddings, spelled out as exporters do. A pass finds the attention again."""

import math

from tilework.core import dtypes
from tilework.graph.assumptions import assume_at_most
from tilework.graph.builder import Tensor, concatenate, constant, iota, where
from tilework.graph.nodes import require
from tilework.importer.registry import integers, operator, supported


def _split_heads(x: Tensor, heads: int | None) -> Tensor:
    """[batch, heads, length, depth], from that or from [batch, length, heads * depth]."""
    if x.rank == 4:
        return x
    require(x.rank == 3 and bool(heads), f"an input of {x.shape} needs four axes, or three and a number of heads")
    return x.reshape([*x.shape[:2], heads or 1, x.shape[2] // (heads or 1)]).transpose([0, 2, 1, 3])


def _merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, depth = x.shape
    return x.transpose([0, 2, 1, 3]).reshape([batch, length, heads * depth])


def _share_heads(x: Tensor, heads: int) -> Tensor:
    batch, shared, *rest = x.shape
    copies = x.reshape([batch, shared, 1, *rest]).broadcast([batch, shared, heads // shared, *rest])
    return x if shared == heads else copies.reshape([batch, heads, *rest])


@operator("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> list[Tensor]:
    """`qk_matmul_output_mode` concerns only the output of scores, which is refused."""
    supported("softmax_precision", softmax_precision, 1)
    q, k, v = _split_heads(query, q_num_heads), _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    if past_key and past_value:
        k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)
    heads, depth = integers([q.shape[1], q.shape[3]], "number and size of heads")
    wide = dtypes.float32 if q.dtype == dtypes.float16 else q.dtype
    scores = q.cast(wide) @ _share_heads(k, heads).cast(wide).swap_last_axes()
    scores = scores * (1 / math.sqrt(depth) if scale is None else scale)
    if softcap > 0:
        scores = (scores / softcap).apply("tanh") * softcap
    hidden = constant(-math.inf, wide)
    if is_causal:
        newest = iota(q.shape[2]).along(0, 2) + (past_key.shape[2] if past_key else 0)
        scores = scores + where(iota(k.shape[2]) <= newest, 0, hidden)
    if mask:
        bias = where(mask, 0, hidden) if mask.dtype == dtypes.bool_ else mask.cast(wide)
        if isinstance(missing := k.shape[2] - bias.shape[-1], int):  # a short mask hides the keys that it lacks
            assume_at_most(0, missing, f"the mask {mask.shape} is longer than the keys")
            bias = bias.pad([0] * bias.rank, [*[0] * (bias.rank - 1), missing], hidden)
        scores = scores + bias.expect(-1, k.shape[2], f"the mask {mask.shape} does not fit the keys")
    weights = scores.softmax(-1)
    if mask:
        weights = where(weights.is_nan(), 0, weights)
    result = (weights @ _share_heads(v, heads).cast(wide)).cast(query.dtype)
    return [result if query.rank == 4 else _merge_heads(result), k, v]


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
    heads = _split_heads(x, num_heads)
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    assume_at_most(2 * half, heads.shape[3], f"cannot rotate {2 * half} elements of a head of {heads.shape[3]}")
    tables = (table.take(positions, 0) if positions else table for table in (cosines, sines))
    cosines, sines = (table.reshape([table.shape[0], 1, table.shape[1], half]) for table in tables)
    step = 2 if interleaved else 1
    real, imaginary = heads.slice(3, 0, half, step), heads.slice(3, 1 if interleaved else half, half, step)
    parts = [real * cosines - imaginary * sines, real * sines + imaginary * cosines]
    if interleaved:
        pairs = concatenate([part.reshape([*part.shape, 1]) for part in parts], 4)
        parts = [pairs.reshape([*pairs.shape[:3], 2 * half])]
    result = concatenate([*parts, heads.slice(3, 2 * half, heads.shape[3] - 2 * half)], 3)
    return result if x.rank == 4 else _merge_heads(result)
