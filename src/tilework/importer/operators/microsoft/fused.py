"""ONNX Runtime's fused activations, matmuls, convolutions and norms, taken apart for the compiler to fuse again."""

from collections.abc import Sequence
from typing import Any

from tilework.core import dtypes
from tilework.core.errors import require
from tilework.graph.builder import Tensor, constant, iota
from tilework.importer.element_types import as_result, type_of
from tilework.importer.operators import activations, normalization, pool
from tilework.importer.operators.conv import conv
from tilework.importer.operators.indexing import take_rows
from tilework.importer.operators.matmul import gemm
from tilework.importer.operators.quantization import dequantize
from tilework.importer.registry import MICROSOFT, OPERATORS, operator

_EPSILON = 1e-12


@operator("BiasGelu", domain=MICROSOFT, widens=True)
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return activations.gelu(x + bias)


@operator("FastGelu", domain=MICROSOFT, widens=True)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(x + bias if bias else x, approximate="tanh")


@operator("GemmFastGelu", domain=MICROSOFT, widens=True)
def gemm_fast_gelu(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(x @ weight, bias)


@operator("QuickGelu", domain=MICROSOFT, widens=True)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(x, alpha=alpha)


@operator("BiasSplitGelu", domain=MICROSOFT, widens=True)
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return (x + bias).slice(-1, 0, half) * activations.gelu((x + bias).slice(-1, half, half))


@operator("BiasAdd", domain=MICROSOFT, widens=True)
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT, widens=True)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = a.move_axis(0, -2) if transBatchA else a, b.move_axis(0, -2) if transBatchB else b
    a, b = (x.swap_last_axes() if swap and x.rank > 1 else x for x, swap in ((a, transA), (b, transB)))
    return a @ b * alpha


def _activated(x: Tensor, name: str, *in_order: float, **by_name: float) -> Tensor:
    """Apply the ONNX operator `name`, if one is named, with its parameters in order or by name."""
    if not name:
        return x
    require(("", name) in OPERATORS, f"activation={name!r} is not supported")
    definition = OPERATORS["", name]
    parameters = list(definition.signature.parameters)[1:]
    result: Tensor = definition.define(x, **dict(zip(parameters, in_order, strict=False)), **by_name)
    return result


@operator("FusedGemm", domain=MICROSOFT, widens=True, forwards_to=gemm)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **options: Any,
) -> Tensor:
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    given = {name: value for name, value in parameters.items() if value is not None}
    return _activated(gemm(a, b, c, **options), activation, **given)


@operator("FusedConv", domain=MICROSOFT, widens=True, forwards_to=conv)
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Tensor:
    result = conv(x, weight, bias, **geometry)
    return _activated(result + skip if skip else result, activation, *activation_params)


@operator("NhwcConv", domain=MICROSOFT, widens=True, forwards_to=conv)
def channels_last_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **geometry: Any) -> Tensor:
    return conv(x.move_axis(-1, 1), weight.move_axis(-1, 1), bias, **geometry).move_axis(1, -1)


@operator("NhwcMaxPool", domain=MICROSOFT, forwards_to=pool.max_pool)
def channels_last_max_pool(x: Tensor, **geometry: Any) -> Tensor:
    return pool.max_pool(x.move_axis(-1, 1), **geometry)[0].move_axis(1, -1)


@operator("GroupNorm", domain=MICROSOFT, widens=True, typed_by=0)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
    groups: int,
) -> Tensor:
    planes = x.move_axis(-1, 1) if channels_last else x
    result = normalization.group_norm(planes, scale, bias, num_groups=groups, epsilon=epsilon, opset=21)
    result = activations.swish(result) if activation else result
    return result.move_axis(1, -1) if channels_last else result


@operator("SkipLayerNormalization", domain=MICROSOFT, widens=True, typed_by=0)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
) -> list[Tensor]:
    """Layer-normalize `x + bias + skip`.

    Returns the result, each row's mean and inverse deviation in float32, and the sum that was normalized.
    """
    total = (x + bias if bias else x) + skip
    return [*normalization.layer_norm(total, scale, shift, epsilon=epsilon), as_result(total, type_of(x))]


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT, widens=True, typed_by=0)
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = _EPSILON
) -> list[Tensor]:
    """RMS-normalize `x + bias + skip`. The results are those of `skip_layer_norm`, with a mean of 0."""
    total = (x + bias if bias else x) + skip
    result, inverse = normalization.simplified_layer_norm(total, scale, epsilon=epsilon)
    return [result, constant(0, inverse.dtype).broadcast(inverse.shape), inverse, as_result(total, type_of(x))]


@operator("EmbedLayerNormalization", domain=MICROSOFT, widens=True)
def embed(
    ids: Tensor,
    segment_ids: Tensor | None,
    tokens: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Tensor]:
    total = take_rows(tokens, ids, "token") + take_rows(positions, position_ids or iota(ids.shape[1]), "position")
    if segments and segment_ids:
        total = total + take_rows(segments, segment_ids, "segment")
    lengths = mask.equal(1).cast(dtypes.int32).sum([1]).squeeze([1]) if mask else constant(0, dtypes.int32)
    return [normalization.layer_norm(total, scale, shift, epsilon=epsilon)[0], lengths.broadcast(ids.shape[:1]), total]


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed(ids: Tensor, segment_ids: Tensor | None, *rest: Any, epsilon: float = _EPSILON) -> list[Tensor]:
    triples = zip(rest[:5], rest[6:11], rest[11:], strict=True)
    tables: list[Any] = [codes and dequantize(codes, scale, zero) for codes, scale, zero in triples]
    tokens, positions, segments, scale, shift = tables
    return embed(ids, segment_ids, tokens, positions, segments, scale, shift, rest[5], epsilon=epsilon)[:2]
