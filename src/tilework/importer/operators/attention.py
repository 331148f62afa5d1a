"""Attention and rotary embeddings."""

import math
from typing import Any

from onnx import TensorProto

from tilework.core import dtypes
from tilework.core.errors import require, supported
from tilework.core.symbolic import Size
from tilework.graph.builder import Tensor, common_shape, concatenate, from_sizes, iota, where
from tilework.graph.guards import guard_at_most, speculate_equal
from tilework.graph.nodes import Attention
from tilework.importer.data_dependent_sizes import integers
from tilework.importer.operators.indexing import take_rows
from tilework.importer.registry import operator


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """Reshape [batch, length, heads * depth] to [batch, heads, length, depth]. Four axes are left as they are."""
    if x.rank == 4:
        return x
    require(x.rank == 3 and bool(heads), f"an input of {x.shape} needs four axes, or three and a number of heads")
    return x.reshape([*x.shape[:2], heads or 1, x.shape[2] // (heads or 1)]).transpose([0, 2, 1, 3])


def merge_heads(x: Tensor) -> Tensor:
    """Reshape [batch, heads, length, depth] to [batch, length, heads * depth]."""
    batch, heads, length, depth = x.shape
    return x.transpose([0, 2, 1, 3]).reshape([batch, length, heads * depth])


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None, **fields: Any) -> Tensor:
    """Build an `Attention` node on [batch, heads, length, depth]. Tensors among its `fields` need only broadcast."""
    heads, shared, depth, width = integers([q.shape[1], k.shape[1], q.shape[3], v.shape[3]], "number and size of heads")
    problem = f"cannot attend with queries {q.shape}, keys {k.shape} and values {v.shape}"
    scale = 1 / math.sqrt(depth) if scale is None else scale
    (batch,), keys = common_shape(q.shape[:1], k.shape[:1], v.shape[:1]), k.shape[2]
    k, v = k.expect(3, depth, problem), v.cast(q.dtype).expect(2, keys, problem)
    if depth == 0:  # the kernels sum at least one product
        q, k = (x.window(3, 0, 1) for x in (q, k))
    q, k = q.broadcast_to([batch, heads, *q.shape[2:]]), k.broadcast_to([batch, shared, *k.shape[2:]])
    v = v.broadcast_to([batch, shared, keys, width])
    for name, x in fields.items():
        if isinstance(x, Tensor):
            x = x.with_rank(4)
            for axis, size in enumerate([*q.shape[:3], keys]):
                if x.shape[axis] != 1:
                    x = x.expect(axis, size, f"the {name} {x.shape} does not fit queries {q.shape} and keys {k.shape}")
            fields[name] = x.node
    return Tensor(Attention(q.node, k.node, v.node, scale, **fields))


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
    outputs: int,
) -> list[Tensor]:
    supported("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)
    require(bool(past_key) == bool(past_value), "the past keys and values must be given together")
    q, k, v = split_heads(query, q_num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if past_key and past_value:
        k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)
    lengths = key_lengths and key_lengths.cast(dtypes.int64).along(0, 4)
    earlier = past_key and from_sizes(past_key.shape[2])
    fields: dict[str, Any] = {
        "offset": lengths - q.shape[2] + (earlier or 0) if lengths else earlier,
        "causal": bool(is_causal),
        "window": tuple(size if size >= 0 else None for size in (left_window_size, right_window_size)),
        "key_lengths": lengths,
        "soft_cap": softcap,
    }
    wide = dtypes.float64 if softmax_precision == TensorProto.DOUBLE else q.dtype
    if mask:
        mask = _for_every_key(mask.with_rank(4), k.shape[2], broadcasts=opset < 24)
        fields |= {"mask": mask} if mask.dtype == dtypes.bool_ else {"bias": mask.cast(wide)}
    result = attend(q.cast(wide), k.cast(wide), v, scale, **fields)
    results = [(result if query.rank == 4 else merge_heads(result)).cast(q.dtype), k, v]
    if outputs < 4:
        return results
    stages = _score_stages(q.cast(wide), k.cast(wide), scale, **fields)
    return [*results, stages[qk_matmul_output_mode].cast(q.dtype)]


def _score_stages(
    q: Tensor,
    k: Tensor,
    scale: float | None,
    offset: Tensor | None,
    causal: bool,
    window: tuple[int | None, int | None],
    key_lengths: Tensor | None,
    soft_cap: float,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
) -> list[Tensor]:
    """Compute the scores that an `Attention` node never stores, for ONNX's fourth output.

    Returns four stages: the scaled `q @ k`, then after the soft cap, after the masks, and after the softmax.
    """
    (batch, shared, *rest), (heads, depth) = k.shape, integers([q.shape[1], q.shape[3]], "number and size of heads")
    k = k.unsqueeze(2).broadcast([batch, shared, heads // shared, *rest]).reshape([batch, heads, *rest])
    raw = q @ k.swap_last_axes() * (1 / math.sqrt(depth) if scale is None else scale)
    capped = (raw / soft_cap).apply("tanh") * soft_cap if soft_cap > 0 else raw
    keys, (before, after) = iota(k.shape[2]), window
    ahead = keys - (iota(q.shape[2]).along(0, 2) + (offset or 0))
    visible = keys < (key_lengths or k.shape[2])
    for condition in (
        mask,
        bias and bias.apply("ne", -math.inf),
        causal and ahead <= 0,
        before is not None and ahead >= -before,
        after is not None and ahead <= after,
    ):
        visible = visible & condition if condition else visible
    scores = where(visible, capped + bias if bias else capped, -math.inf)
    return [raw, capped, scores, where(visible, scores.softmax(-1), 0)]


def _for_every_key(mask: Tensor, keys: Size, broadcasts: bool) -> Tensor:
    """Extend a mask to cover every key.

    A short mask hides the keys that it lacks, unless it `broadcasts` and has one element for all of them.
    """
    length = mask.shape[-1]
    if speculate_equal(length, keys, usually=length != 1 or not broadcasts):
        return mask.slice(-1, 0, keys)
    if broadcasts and speculate_equal(length, 1):
        return mask.slice(-1, 0, 1)
    guard_at_most(length, keys, f"the mask {mask.shape} is longer than the keys")
    return mask.pad([0] * 4, [0, 0, 0, keys - length], 0 if mask.dtype == dtypes.bool_ else -math.inf)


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
        guard_at_most(low, high, f"cannot rotate {2 * half} elements of a head of {heads.shape[3]}")
    tables = (take_rows(table, positions, "position") if positions else table for table in (cosines, sines))
    cosines, sines = (table.reshape([table.shape[0], 1, table.shape[1], half]) for table in tables)
    step = 2 if interleaved else 1
    real, imaginary = heads.slice(3, 0, half, step), heads.slice(3, 1 if interleaved else half, half, step)
    parts = [real * cosines - imaginary * sines, real * sines + imaginary * cosines]
    if interleaved:
        pairs = concatenate([part.reshape([*part.shape, 1]) for part in parts], 4)
        parts = [pairs.reshape([*pairs.shape[:3], 2 * half])]
    result = concatenate([*parts, heads.slice(3, 2 * half, heads.shape[3] - 2 * half)], 3)
    return result if x.rank == 4 else merge_heads(result)
