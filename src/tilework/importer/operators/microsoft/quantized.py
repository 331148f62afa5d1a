"""The operators of ONNX Runtime's QOperator format, and its dynamically quantized matmuls."""

from collections.abc import Callable, Sequence
from typing import Any

from tilework.core import dtypes
from tilework.graph.builder import Tensor, concatenate, constant, where
from tilework.graph.scaling import times_scales
from tilework.importer.operators import activations, normalization, pool
from tilework.importer.operators.conv import conv
from tilework.importer.operators.matmul import gemm
from tilework.importer.operators.quantization import (
    centred,
    dequantize,
    dynamic_quantize,
    matmul_integer,
    quantize,
    quantized_conv,
)
from tilework.importer.registry import MICROSOFT, operator


def _requantize(real: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return quantize(real, scale, zero or constant(0, like.dtype))


@operator("QGemm", domain=MICROSOFT)
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.swap_last_axes() if transA else a, b.swap_last_axes() if transB else b
    sums = gemm(centred(a, a_zero, 0), centred(b, b_zero, 1), bias)
    real = times_scales(sums.cast(dtypes.float32), a_scale, b_scale, constant(alpha, dtypes.float32))
    return _requantize(real, scale, zero, a) if scale else real


@operator("QLinearConcat", domain=MICROSOFT)
def quantized_concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    parts = [dequantize(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return quantize(concatenate(parts, axis), scale, zero)


def _register_binary(name: str, op: str) -> None:
    @operator(name, domain=MICROSOFT)
    def binary(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        return _requantize(dequantize(a, a_scale, a_zero).apply(op, dequantize(b, b_scale, b_zero)), scale, zero, a)


def _register_unary(name: str, function: Callable[..., Tensor]) -> None:
    @operator(name, domain=MICROSOFT, forwards_to=function)
    def unary(
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Tensor:
        real = function(dequantize(x.move_axis(-1, 1) if channels_last else x, x_scale, x_zero), **attributes)
        return _requantize(real.move_axis(1, -1) if channels_last else real, scale, zero, x)


_register_binary("QLinearAdd", "add")
_register_binary("QLinearMul", "mul")
_register_unary("QLinearAveragePool", pool.average_pool)
_register_unary("QLinearGlobalAveragePool", pool.global_average_pool)
_register_unary("QLinearLeakyRelu", activations.leaky_relu)
_register_unary("QLinearSigmoid", lambda x: x.apply("sigmoid"))
_register_unary("QLinearSoftmax", lambda x, *, opset, axis=-1: normalization.softmax(x, axis=axis, opset=opset))


def _mean(x: Tensor, *, axes: Sequence[int] = (), keepdims: int = 1) -> Tensor:
    chosen = axes or range(x.rank)
    return x.mean(chosen) if keepdims else x.mean(chosen).squeeze(chosen)


_register_unary("QLinearReduceMean", _mean)


@operator("QLinearWhere", domain=MICROSOFT)
def quantized_where(condition: Tensor, *rest: Tensor) -> Tensor:
    return quantize(where(condition, dequantize(*rest[:3]), dequantize(*rest[3:6])), *rest[6:])


@operator("QLinearConv", domain=MICROSOFT, forwards_to=conv)
def quantized_conv_in_any_order(x: Tensor, *rest: Tensor, channels_last: int = 0, **geometry: Any) -> Tensor:
    result = quantized_conv(x.move_axis(-1, 1) if channels_last else x, *rest, **geometry)
    return result.move_axis(1, -1) if channels_last else result


@operator("MatMulIntegerToFloat", domain=MICROSOFT, widens=True)
def scaled_integer_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    scales = [(each.reshape(()) if each.size == 1 else each).cast(dtypes.float32) for each in (a_scale, b_scale)]
    sums = matmul_integer(a, b, a_zero, b_zero).cast(dtypes.float32)
    real = times_scales(sums, *scales)
    return (real + bias.cast(dtypes.float32) if bias else real).cast(a_scale.dtype)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = dynamic_quantize(a)
    return scaled_integer_matmul(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("MatMulInteger16", domain=MICROSOFT)
def matmul_of_shorts(a: Tensor, b: Tensor) -> Tensor:
    wide = dtypes.uint32 if a.dtype == b.dtype == dtypes.uint16 else dtypes.int32
    return a.cast(wide) @ b.cast(wide)
