"""Quantized operators, ONNX Runtime's own among them.

Integer products are written in int32, of operands less their zero points. A pass turns that into an 8-bit product.
"""

from collections.abc import Callable
from typing import Any

from tilework.core import dtypes, symbolic
from tilework.graph.builder import Tensor, as_matrices, concatenate, constant, iota, where
from tilework.graph.nodes import BYTES, require
from tilework.importer.loading import element_type
from tilework.importer.operators import activations, normalization, products, windows
from tilework.importer.registry import MICROSOFT, operator, supported


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point, given per tensor, per position along `axis` or per block, shaped to broadcast to `x`."""
    if parameter.size == 1:
        return parameter.reshape([1] * x.rank)
    axis = x.axis(axis)
    problem = f"quantization parameters of shape {parameter.shape} do not fit axis {axis} of {x.shape}"
    if block_size:
        require(parameter.rank == x.rank and block_size > 0, problem)
        blocks = parameter.expect(axis, symbolic.ceil_div(x.shape[axis], block_size), problem)
        return blocks.take(iota(x.shape[axis]) / block_size, axis)
    require(parameter.rank == 1, problem)
    return parameter.expect(0, x.shape[axis], problem).along(axis, x.rank)


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain=MICROSOFT)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """`saturate` concerns only 8-bit floats, which are refused."""
    supported("precision", precision, 0, 1)
    dtype = element_type(output_dtype) if output_dtype else zero.dtype if zero else dtypes.uint8
    zero = zero or constant(0, dtype)
    require(zero.dtype == dtype, f"the zero point is {zero.dtype}, but the output {dtype}")
    scale, zero = (_spread(each, x, axis, block_size) for each in (scale.cast(dtypes.float32), zero))
    return x.cast(dtypes.float32).quantize(scale, zero)


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    parameters = scale.cast(dtypes.float32), zero or constant(0, x.dtype)
    result = x.dequantize(*(_spread(each, x, axis, block_size) for each in parameters))
    return result.cast(element_type(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> list[Tensor]:
    low = x.reduce("minimum", range(x.rank)).clip(high=0)
    high = x.reduce("maximum", range(x.rank)).clip(low=0)
    scale = where(high.equal(low), 1, (high - low) / 255)
    zero = (-low).quantize(scale, constant(0, dtypes.uint8))
    return [x.quantize(scale, zero), scale.reshape(()), zero.reshape(())]


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    require(x.dtype in BYTES and (not zero or zero.dtype == x.dtype), f"expected 8-bit data, not {x} less {zero}")
    wide = x.cast(dtypes.int32)
    return wide - _per_row(zero, x, axis).cast(dtypes.int32) if zero else wide


def _per_row(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A vector lies along `axis`. A parameter of higher rank is already shaped to broadcast."""
    return parameter.with_rank(x.rank) if parameter.rank > 1 and parameter.size != 1 else _spread(parameter, x, axis)


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    a, b, added = as_matrices(a, b)
    return (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).squeeze(added)


@operator("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    a, b, added = as_matrices(a, b)
    factor = _per_row(a_scale.cast(dtypes.float32), a, -2) * _per_row(b_scale.cast(dtypes.float32), b, -1)
    real = matmul_integer(a, b, a_zero, b_zero).cast(dtypes.float32) * factor
    return quantize(real, scale, zero, axis=-2).squeeze(added)


@operator("ConvInteger", forwards_to=windows.conv)
def conv_integer(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **geometry: Any
) -> Tensor:
    return windows.conv(_centred(x, x_zero and x_zero.reshape(()), 1), _centred(weight, weight_zero, 0), **geometry)


@operator("QLinearConv", forwards_to=windows.conv)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    sums = conv_integer(x, weight, x_zero, weight_zero, **geometry)
    if bias:
        sums = sums + normalization.per_channel(bias, sums)
    return quantize(sums.cast(dtypes.float32) * (x_scale.reshape(()) * _spread(weight_scale, sums, 1)), scale, zero)


# ONNX Runtime's quantizer writes the rest in its QOperator format.


def _requantize(real: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return quantize(real, scale, zero or constant(0, like.dtype))


@operator("QGemm", domain=MICROSOFT)
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.swap_last_axes() if transA else a, b.swap_last_axes() if transB else b
    sums = products.gemm(_centred(a, a_zero, 0), _centred(b, b_zero, 1), bias)
    real = sums.cast(dtypes.float32) * (a_scale * b_scale * alpha)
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
        a_zero: Tensor,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        return _requantize(dequantize(a, a_scale, a_zero).apply(op, dequantize(b, b_scale, b_zero)), scale, zero, a)


def _register_unary(name: str, function: Callable[..., Tensor]) -> None:
    @operator(name, domain=MICROSOFT, forwards_to=function)
    def unary(
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor,
        scale: Tensor,
        zero: Tensor | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Tensor:
        supported("channels_last", channels_last, 0)
        return _requantize(function(dequantize(x, x_scale, x_zero), **attributes), scale, zero, x)


_register_binary("QLinearAdd", "add")
_register_binary("QLinearMul", "mul")
_register_unary("QLinearAveragePool", windows.average_pool)
_register_unary("QLinearGlobalAveragePool", windows.global_average_pool)
_register_unary("QLinearLeakyRelu", activations.leaky_relu)
_register_unary("QLinearSigmoid", lambda x: x.apply("sigmoid"))
_register_unary("QLinearSoftmax", lambda x, *, opset, axis=-1: normalization.softmax(x, axis=axis, opset=opset))
