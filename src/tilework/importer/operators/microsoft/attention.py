"""ONNX Runtime's attention operators, and its rotary embedding."""

from collections.abc import Sequence
from typing import Any

from tilework.core import dtypes
from tilework.core.errors import require, supported
from tilework.core.symbolic import Size, maximum
from tilework.graph.builder import Tensor, concatenate, constant, from_sizes, iota, stack, where
from tilework.graph.guards import guard_at_most, speculate_at_most, speculate_equal
from tilework.graph.nodes import Cast
from tilework.importer.data_dependent_sizes import integers, sizes
from tilework.importer.operators import attention as standard
from tilework.importer.operators.attention import attend, merge_heads, split_heads
from tilework.importer.operators.indexing import checked_lengths, checked_range
from tilework.importer.operators.microsoft.quantized import scaled_integer_matmul
from tilework.importer.operators.normalization import rms_norm
from tilework.importer.operators.scatter import scatter, update_cache
from tilework.importer.registry import MICROSOFT, operator
from tilework.system.limits import unrolled

_MASKED = -10000.0


def _unmasked_keys(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Turn any form of key mask into booleans that broadcast to the scores.

    A mask of one axis gives the end of each row's keys, optionally followed by their starts.
    """
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    if mask.rank > 1:
        require(mask.rank < 4, f"a mask of shape {mask.shape} is not supported")
        return (mask > 0).reshape([mask.shape[0], 1, queries if mask.rank == 3 else 1, keys])
    places = iota(keys).cast(mask.dtype)
    if speculate_at_most(mask.size, batch, usually=True):
        return places < mask.expect(0, batch, f"the mask {mask.shape} does not fit the batch").along(0, 4)
    bounds = mask.expect(0, 2 * batch, f"a mask of shape {mask.shape} is not supported").reshape([2, batch])
    return (places < bounds.at(0, 0).along(0, 4)) & (places >= bounds.at(0, 1).along(0, 4))


def _attend(
    operands: Sequence[Tensor], mask: Tensor | None, bias: Tensor | None, past: Size | None, scale: float, masked: float
) -> Tensor:
    """Attend as ONNX Runtime does, adding `masked` to the scores of masked keys, and merge the heads.

    If `past` is given, attention is causal: the first query sees `past + 1` keys, and each later query one more.
    """
    q, k, v = operands
    kept = None
    if mask and not (mask.rank == 2 and mask.shape[1] == 1):  # one element for all of a row's keys masks none of them
        unmasked = _unmasked_keys(mask, q, k)
        # The mask is added to the scores, so a query that has no better key still attends to the masked ones.
        if masked <= _MASKED:
            better = unmasked & (bias > _MASKED / 2) if bias else unmasked
            first = where(better, iota(k.shape[2]), k.shape[2]).reduce("minimum", [-1])
            has_none = first.equal(k.shape[2])
            kept = unmasked | (has_none if past is None else has_none | (first > iota(q.shape[2]).along(0, 2) + past))
        added = where(unmasked, 0, constant(masked, q.dtype))
        bias = bias + added if bias else added
    offset = None if past is None else from_sizes(past)
    return merge_heads(attend(q, k, v, scale or None, bias=bias, mask=kept, causal=past is not None, offset=offset))


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    do_rotary: int = 0,
    mask_filter_value: float = _MASKED,
    num_heads: int,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor | None]:
    """Attend over a joint projection of queries, keys and values. Also returns the new key-value cache."""
    supported("do_rotary", do_rotary, 0)
    supported("past_present_share_buffer", past_present_share_buffer, 0)
    widths = qkv_hidden_sizes or integers([projected.shape[-1] // 3], "width") * 3
    q, k, v = (split_heads(projected.part(-1, sum(widths[:at]), widths[at]), num_heads) for at in range(3))
    if past:
        k, v = concatenate([past.at(0, 0), k], 2), concatenate([past.at(0, 1), v], 2)
    earlier = k.shape[2] - q.shape[2] if unidirectional else None
    result = _attend((q, k, v), mask, bias, earlier, scale, mask_filter_value)
    return [result, stack([k, v], 0) if k.shape == v.shape else None]


@operator("Attention", domain=MICROSOFT, widens=True, forwards_to=_self_attention)
def attention(
    x: Tensor,
    weights: Tensor,
    shift: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    bias: Tensor | None = None,
    **options: Any,
) -> list[Tensor | None]:
    return _self_attention(x @ weights + shift if shift else x @ weights, mask, past, bias, **options)


@operator("QAttention", domain=MICROSOFT, widens=True, forwards_to=_self_attention)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    shift: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **options: Any,
) -> list[Tensor | None]:
    projected = scaled_integer_matmul(x, weights, x_scale, weight_scale, x_zero, weight_zero, shift)
    return _self_attention(projected, mask, past, None, **options)


@operator("MultiHeadAttention", domain=MICROSOFT, widens=True)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    shift: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    mask_filter_value: float = _MASKED,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    require(bool(past_key) == bool(past_value), "the past keys and values must be given together")
    parts = [part for x in (query, key, value) if x for part in _split_qkv(x)]
    require(len(parts) == 3, "it needs a query, a key and a value")
    if shift:  # keys and values that are already split into heads have had theirs
        width = parts[0].shape[-1]
        parts = [x + shift.part(0, at * width, x.shape[-1]) if x.rank == 3 else x for at, x in enumerate(parts)]
    q, k, v = (split_heads(x, num_heads) for x in parts)
    queries, new_keys, earlier = q.shape[2], k.shape[2], None
    if past_key and past_value:
        k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)
    if unidirectional and (speculate_equal(queries, new_keys, usually=True) or not speculate_equal(queries, 1)):
        earlier = k.shape[2] - new_keys  # a lone query sees every key, however many are new
    return [_attend((q, k, v), mask, bias, earlier, scale, mask_filter_value), k, v]


def _split_qkv(x: Tensor) -> list[Tensor]:
    """Split a tensor of five axes into the two or three of query, key and value that it holds."""
    if x.rank != 5:
        return [x]
    (count,) = integers(x.shape[3:4], "packing")
    return [x.at(3, at).reshape([*x.shape[:2], x.shape[2] * x.shape[4]]) for at in unrolled(count, "packed tensors")]


@operator("RotaryEmbedding", domain=MICROSOFT, widens=True)
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """ONNX Runtime's rotary embedding, in terms of the standard one.

    `is_packed_batching` is ignored: it only lets a row be longer than the tables, which is always allowed here.
    """
    supported("scale", scale, 1)
    if positions.rank < 2:
        positions = (positions.reshape(()) + iota(x.shape[-2])).unsqueeze(0)
    width, half = integers([x.shape[-1], cosines.shape[-1]], "size of heads")
    heads, rotated = num_heads or width // (2 * half), rotary_embedding_dim or 2 * half
    options = {"interleaved": interleaved, "num_heads": heads, "rotary_embedding_dim": rotated}
    return standard.rotary_embedding(
        x, cosines.part(1, 0, rotated // 2), sines.part(1, 0, rotated // 2), positions, **options
    )


@operator("GroupQueryAttention", domain=MICROSOFT, widens=True)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_keys: Tensor,
    total_length: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    *,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    past_present_share_buffer: int = 0,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Tensor]:
    """Grouped-query attention with a key-value cache.

    Each row of the batch has a past of its own length, which the new keys follow directly. A layer that shares
    another's cache brings no new keys. Its queries' own keys are then the last of the past.

    `past_present_share_buffer` is no attribute of ONNX Runtime's: `importer/caches.py` sets it.
    """
    supported("k_quant_type", k_quant_type.upper(), "NONE")
    supported("v_quant_type", v_quant_type.upper(), "NONE")
    supported("kv_cache_bit_width", kv_cache_bit_width, 0)
    supported("sliding_window_cache", sliding_window_cache, 0)
    require(not key_scale and not value_scale, "a quantized cache is not supported")
    require(bool(query_gain) == bool(key_gain), "the gains of the queries and keys must be given together")
    require(not do_rotary or bool(cosines and sines), "do_rotary needs the tables of cosines and sines")
    if key and value:
        q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    else:
        heads = split_heads(query, num_heads + 2 * kv_num_heads)
        q = heads.part(1, 0, num_heads)
        k, v = (heads.part(1, num_heads + at, kv_num_heads) for at in (0, kv_num_heads))
    if query_gain and key_gain:
        q = rms_norm(q, query_gain, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = rms_norm(k, key_gain, epsilon=k_norm_epsilon or qk_norm_epsilon)
    batch, _, count, _ = q.shape
    shares_cache = not speculate_equal(k.shape[2], count, usually=k.shape[2] != 0)
    problem = f"queries of {query.shape} need as many new keys and values, or none and a past"
    require(bool(past_key and past_value) or not shares_cache, problem)
    k, v = (x.expect(2, 0 if shares_cache else count, problem) for x in (k, v))
    (total,), held = sizes(total_length, "total length"), past_key.shape[2] if past_key else 0
    if past_present_share_buffer:
        guard_at_most(total, held, f"a total length of {total} does not fit the {held} keys of the shared cache")
    keys = iota(total if not past_present_share_buffer and speculate_at_most(held, total, usually=True) else held)
    room = held if shares_cache or past_present_share_buffer else maximum(held, total)
    ends = checked_lengths(last_keys.cast(dtypes.int64) + 1, room).reshape([batch, 1, 1, 1])
    is_prompt = total_length.reshape(()).equal(count)  # which has no past, whatever its lengths say
    starts = checked_range(where(is_prompt, 0, ends - count), held, "length of the past")
    if do_rotary and cosines and sines:
        at = _given_positions(positions, is_prompt, count) if positions else starts.reshape([batch, 1]) + iota(count)
        q = rotary_embedding(q, at, cosines, sines, interleaved=rotary_interleaved)
        k = k if shares_cache else rotary_embedding(k, at, cosines, sines, interleaved=rotary_interleaved)
    k, v = (
        _written_in(past, new, starts)
        if past and past_present_share_buffer
        else _appended(past, new, ends if shares_cache else starts, keys)
        for past, new in ((past_key, k), (past_value, v))
    )
    if bias:  # it must cover the keys that are seen, and no causal query sees a key beyond the last query's own
        seen = where(ends > starts + count, starts + count, ends) if causal else ends
        ends = checked_range(seen, bias.shape[-1], "number of keys under the bias")
    result = attend(
        q,
        k,
        v,
        scale or None,
        bias=bias and bias.window(-1, 0, keys.size),
        offset=starts,
        causal=bool(causal),
        window=(local_window_size - 1 if local_window_size >= 0 else None, None),
        key_lengths=ends,
        soft_cap=softcap,
        sinks=sinks.along(1, 4) if sinks else constant(0, q.dtype) if smooth_softmax == 1 else None,
    )
    return [merge_heads(result), k, v]


def _given_positions(positions: Tensor, is_prompt: Tensor, count: Size) -> Tensor:
    """The rotary positions, from the `positions` input. In the first prompt, all rows count on from its first value."""
    first = positions.reshape([positions.size]).at(0, 0)
    return where(is_prompt, first + iota(count), positions.with_rank(2))


def _written_in(past: Tensor, new: Tensor, starts: Tensor) -> Tensor:
    """Write new keys or values into the cache at each row's start position, and touch nothing else."""
    # A float16 cache arrives widened, and only the narrow one can be updated where it lies.
    stored = Tensor(past.node.operands[0]) if isinstance(past.node, Cast) else past
    stored = stored if stored.dtype == dtypes.float16 else past
    problem = f"a past of {past.shape} does not fit new keys of {new.shape}"
    for axis in (0, 1, 3):
        new = new.expect(axis, past.shape[axis], problem)
    return update_cache(stored, new.cast(stored.dtype), starts.reshape(past.shape[:1])).cast(past.dtype)


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, keys: Tensor) -> Tensor:
    """Write new keys or values into the cache at each row's start position, and zero everything after them."""
    batch, heads, count, depth = new.shape
    kept = constant(0, new.dtype).broadcast([batch, heads, keys.size, depth])
    if past:  # it is never longer than `keys`, and with no slice after the padding all is one pass over the cache
        past = past.expect(3, depth, f"a past of {past.shape} does not fit heads of {depth}")
        kept = past.pad([0] * 4, [0, 0, keys.size - past.shape[2], 0])
    places = (starts.reshape([batch, 1, 1]) + iota(count)).broadcast([batch, heads, count])
    cleared = where(keys.along(2, 4) < starts, kept, 0).broadcast_to([batch, heads, keys.size, depth])
    rows = batch * heads
    operands = (
        cleared.reshape([rows, keys.size, depth]),
        places.reshape([rows, count]),
        new.reshape([rows, count, depth]),
    )
    return scatter(*operands).reshape(cleared.shape)
