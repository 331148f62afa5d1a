"""Quantized operators.

An integer matmul or convolution is written in int32, on operands minus their zero points. A pass later turns that into
an 8-bit one.
"""

from typing import Any

from tilework.core import dtypes, symbolic
from tilework.core.errors import require
from tilework.graph.builder import Tensor, as_matrices, constant, iota, where
from tilework.graph.nodes import BYTES
from tilework.graph.scaling import times_scales
from tilework.importer.element_types import CarriedTensor, as_result, bit_width, convert, element_type, type_of
from tilework.importer.operators.conv import conv, per_channel
from tilework.importer.registry import MICROSOFT, operator
from tilework.system.stored_types import carrier


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Shape a scale or zero point to broadcast to `x`. It may be per tensor, per position along `axis` or per block."""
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
    dtype = element_type(output_dtype) if output_dtype else type_of(zero) if zero else dtypes.uint8
    require(not zero or type_of(zero) == dtype, f"the zero point is {zero and type_of(zero)}, but the output {dtype}")
    divided_in = element_type(precision) if precision else type_of(scale)
    zero = zero or constant(0, carrier(dtype))
    scale, zero = (_spread(each, x, axis, block_size) for each in (scale.cast(dtypes.float32), zero))
    if divided_in.itemsize == 2 and (precision or type_of(x) == divided_in):
        x, scale = (convert(each, divided_in).cast(dtypes.float32) for each in (x, scale))
        x, scale = convert(x / scale, divided_in), constant(1, dtypes.float32)
    x = x.cast(dtypes.float32)
    if dtypes.is_float(zero.dtype):
        return convert(where(zero.equal(0), x / scale, x / scale + zero), dtype, bool(saturate))
    if dtype in dtypes.SUPPORTED:
        return x.quantize(scale, zero)
    levels = 2 ** bit_width(dtype)
    lowest = -levels // 2 if dtypes.is_signed(zero.dtype) else 0
    return CarriedTensor(x.quantize(scale, zero).clip(lowest, lowest + levels - 1), dtype)


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    data, parameters = x, [scale.cast(dtypes.float32), zero or constant(0, x.dtype)]
    if block_size > 0 and scale.rank == x.rank and scale.shape[axis] * block_size == x.shape[axis]:
        at = x.axis(axis)  # whole blocks only broadcast, which lets constant weights be folded
        data = x.reshape([*x.shape[:at], scale.shape[at], block_size, *x.shape[at + 1 :]])
        factor, point = (each.unsqueeze(at + 1) if each.rank == x.rank else each for each in parameters)
    else:
        factor, point = (_spread(each, x, axis, block_size) for each in parameters)
    result = (data - point) * factor if dtypes.is_float(x.dtype) else data.dequantize(factor, point)
    return as_result(result.reshape(x.shape), element_type(output_dtype) if output_dtype else type_of(scale))


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> list[Tensor]:
    low = x.reduce("minimum", range(x.rank)).clip(high=0)
    high = x.reduce("maximum", range(x.rank)).clip(low=0)
    scale = where(high.equal(low), 1, (high - low) / 255)
    zero = (-low).quantize(scale, constant(0, dtypes.uint8))
    return [x.quantize(scale, zero), scale.reshape(()), zero.reshape(())]


def centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """Subtract the zero point from 8-bit data, in int32."""
    require(x.dtype in BYTES and (not zero or zero.dtype == x.dtype), f"expected 8-bit data, not {x} less {zero}")
    wide = x.cast(dtypes.int32)
    return wide - per_row(zero, x, axis).cast(dtypes.int32) if zero else wide


def per_row(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """Shape a quantization parameter to broadcast to `x`. A vector lies along `axis`, and higher ranks already fit."""
    return parameter.with_rank(x.rank) if parameter.rank > 1 and parameter.size != 1 else _spread(parameter, x, axis)


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    a, b, added = as_matrices(a, b)
    return (centred(a, a_zero, -2) @ centred(b, b_zero, -1)).squeeze(added)


@operator("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    a, b, added = as_matrices(a, b)
    scales = per_row(a_scale.cast(dtypes.float32), a, -2), per_row(b_scale.cast(dtypes.float32), b, -1)
    if a.dtype in BYTES and b.dtype in BYTES:
        sums = matmul_integer(a, b, a_zero, b_zero).cast(dtypes.float32)
    else:
        left, right = (
            x.cast(dtypes.float32) - per_row(point, x, axis).cast(dtypes.float32)
            for x, point, axis in ((a, a_zero, -2), (b, b_zero, -1))
        )
        sums = left @ right
    return quantize(times_scales(sums, *scales), scale, zero, axis=-2).squeeze(added)


@operator("ConvInteger", forwards_to=conv)
def conv_integer(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **geometry: Any
) -> Tensor:
    return conv(centred(x, x_zero and x_zero.reshape(()), 1), centred(weight, weight_zero, 0), **geometry)


@operator("QLinearConv", forwards_to=conv)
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
        sums = sums + per_channel(bias, sums)
    real = times_scales(sums.cast(dtypes.float32), x_scale.reshape(()), _spread(weight_scale, sums, 1))
    return quantize(real, scale, zero)
