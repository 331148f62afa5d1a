"""ONNX for the operators whose translation by PyTorch's exporter differs from what PyTorch computes.

Each function takes the arguments of its ATen operator, after the exporter has promoted their types. A tensor is a value
of the graph under construction, though an operand may still be a Python number.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import onnxscript
import torch
from onnxscript import ir
from onnxscript.function_libs.torch_lib.ops import core as stock

Translation = TypeVar("Translation", bound=Callable[..., Any])
TRANSLATIONS: dict[Any, Callable[..., Any]] = {}  # the exporter's `custom_translation_table`

aten, prims = torch.ops.aten, torch.ops.prims
op: Any = onnxscript.opset18


def _translates(*operators: Any) -> Callable[[Translation], Translation]:
    def register(translate: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(operators, translate))
        return translate

    return register


def _number(value: float, like: Any) -> Any:
    """A constant of the type of `like`, which does not pass through float32."""
    return op.Constant(value=ir.tensor(value, dtype=like.dtype))


def _tensors(a: Any, b: Any) -> tuple[Any, Any]:
    return a if isinstance(a, ir.Value) else _number(a, b), b if isinstance(b, ir.Value) else _number(b, a)


def _is_negative(x: Any) -> Any:
    return op.Less(x, op.CastLike(0, x))


def _is_zero(x: Any) -> Any:
    return op.Equal(x, op.CastLike(0, x))


# Division. The exporter rounds the quotient to a float first, even for integers.


def _truncated_remainder(a: Any, b: Any) -> tuple[Any, Any]:
    """C's `fmod`, and whether the floor of the quotient lies below its truncation."""
    rest = op.Mod(a, b, fmod=1)
    return rest, op.And(op.Not(_is_zero(rest)), op.Xor(_is_negative(rest), _is_negative(b)))


@_translates(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, prims.remainder.default)
def _remainder(a: Any, b: Any) -> Any:
    a, b = _tensors(a, b)
    if a.dtype.is_integer():
        return op.Mod(a, b)
    rest, is_below = _truncated_remainder(a, b)
    return op.Where(is_below, op.Add(rest, b), rest)


@_translates(aten.floor_divide.default)
def _floor_divide(a: Any, b: Any) -> Any:
    a, b = _tensors(a, b)
    if a.dtype.is_integer():
        return stock.aten_floor_divide(a, b)
    rest, is_below = _truncated_remainder(a, b)
    whole = op.Sub(op.Round(op.Div(op.Sub(a, rest), b)), op.CastLike(is_below, a))
    return op.Where(_is_zero(b), op.Div(a, b), whole)


@_translates(operator.floordiv)
def _floor_divide_sizes(a: Any, b: Any) -> Any:
    """Python's `//` on dynamic integers. The exporter truncates, which breaks the ceiling `-(-a // b)`."""
    return op.Div(op.Sub(a, op.Mod(a, b)), b)


@_translates(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    a, b = _tensors(a, b)
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    return op.Div(a, b) if rounding_mode and a.dtype.is_integer() else stock.aten_div_mode(a, b, rounding_mode)


# Logarithms and exponentials. The exporter's plain formulas overflow, or lose every digit near zero.


@_translates(aten.log1p.default)
def _log1p(x: Any) -> Any:
    """Near zero, the error of rounding 1 + x cancels in log(u) / (u - 1), by Kahan's method."""
    one = op.CastLike(1, x)
    u = op.Add(one, x)
    near = op.Where(op.Equal(u, one), x, op.Mul(x, op.Div(op.Log(u), op.Sub(u, one))))
    return op.Where(op.Less(op.Abs(x), one), near, op.Log(u))


@_translates(aten.expm1.default, aten.special_expm1.default)
def _expm1(x: Any) -> Any:
    one, u = op.CastLike(1, x), op.Exp(x)
    near = op.Where(op.Equal(u, one), x, op.Mul(x, op.Div(op.Sub(u, one), op.Log(u))))
    return op.Where(op.Less(op.Abs(x), one), near, op.Sub(u, one))


@_translates(aten.log_sigmoid.default)
def _log_sigmoid(x: Any) -> Any:
    return op.Sub(op.Min(x, op.CastLike(0, x)), _log1p(op.Exp(op.Neg(op.Abs(x)))))


def _log_of_sum(a: Any, b: Any, log_of_base: Any) -> Any:
    gap = op.Where(op.Equal(a, b), op.CastLike(0, a), op.Abs(op.Sub(a, b)))  # two equal infinities have none
    return op.Add(op.Max(a, b), op.Div(_log1p(op.Exp(op.Neg(op.Mul(gap, log_of_base)))), log_of_base))


@_translates(aten.logaddexp.default)
def _logaddexp(a: Any, b: Any) -> Any:
    return _log_of_sum(a, b, _number(1, a))


@_translates(aten.logaddexp2.default)
def _logaddexp2(a: Any, b: Any) -> Any:
    return _log_of_sum(a, b, _number(math.log(2), a))


@_translates(aten.logcumsumexp.default)
def _logcumsumexp(x: Any, dim: int) -> Any:
    """A scan by doubling. The exporter subtracts the whole axis's maximum, so earlier sums underflow."""
    length = x.shape[dim] if len(x.shape) else 1
    if not isinstance(length, int):
        raise NotImplementedError("logcumsumexp needs an axis of a fixed size")
    sums, one = op.Identity(x), _number(1, x)
    for step in (1 << bit for bit in range(max(length - 1, 0).bit_length())):
        done, earlier, later = (op.Slice(sums, [a], [b], [dim]) for a, b in ((0, step), (0, -step), (step, length)))
        sums = op.Concat(done, _log_of_sum(earlier, later, one), axis=dim)
    return sums


@_translates(aten.xlogy.Tensor, aten.xlogy.Scalar_Self, aten.xlogy.Scalar_Other)
def _xlogy(x: Any, y: Any) -> Any:
    x, y = _tensors(x, y)
    return op.Where(op.And(_is_zero(x), op.Not(op.IsNaN(y))), x, op.Mul(x, op.Log(y)))


# Signs, of zeros and NaN too.


@_translates(aten.signbit.default, prims.signbit.default)
def _signbit(x: Any) -> Any:
    if not x.dtype.is_floating_point():
        return stock.aten_signbit(x)
    return op.Or(_is_negative(x), _is_negative(op.Reciprocal(x)))


@_translates(aten.sign.default)
def _sign(x: Any) -> Any:
    if not x.dtype.is_floating_point():
        return op.Identity(x) if x.dtype == ir.DataType.BOOL else op.Sign(x)
    return op.Where(op.IsNaN(x), _number(0, x), op.Sign(x))


@_translates(aten.atan2.default)
def _atan2(y: Any, x: Any) -> Any:
    rise, run = op.Abs(y), op.Abs(x)
    slope = op.Where(op.Equal(rise, run), op.Sign(run), op.Div(rise, run))  # also of two zeros, or two infinities
    angle = op.Where(_signbit(x), op.Sub(_number(math.pi, x), op.Atan(slope)), op.Atan(slope))
    return op.Where(_signbit(y), op.Neg(angle), angle)


# Arguments that the exporter ignores.


@_translates(aten.scatter_reduce.two)
def _scatter_reduce(x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True) -> Any:
    """The exporter takes a mean for a plain scatter. PyTorch also allows a source that is larger than the index."""
    if rank := len(x.shape):
        source = op.Slice(source, [0] * rank, op.Shape(index))
    if reduce != "mean":
        return stock.aten_scatter_reduce(x, dim, index, source, reduce, include_self)
    total = stock.aten_scatter_reduce(x, dim, index, source, "sum", include_self)
    one = op.Constant(value_int=1)
    counts, ones = (op.Expand(one, op.Shape(each)) for each in (x, index))
    counts.shape, counts.dtype = x.shape, ir.DataType.INT64
    counts = op.CastLike(stock.aten_scatter_reduce(counts, dim, index, ones, "sum", include_self), x)
    if x.dtype.is_integer():
        total = op.Sub(total, op.Mod(total, counts))  # PyTorch rounds down
    return op.Div(total, counts)


@_translates(aten.multinomial.default)
def _multinomial(weights: Any, num_samples: int, replacement: bool = False) -> Any:
    """Without replacement, the draws are the first arrivals of a race between exponential clocks."""
    if replacement or num_samples == 1:
        rows = op.Reshape(weights, op.Concat(op.Constant(value_ints=[-1]), op.Shape(weights, start=-1), axis=0))
        drawn = op.Multinomial(op.Log(rows), dtype=ir.DataType.INT64, sample_size=num_samples)
        return drawn if len(weights.shape) == 2 else op.Squeeze(drawn, [0])
    rates = op.Cast(weights, to=ir.DataType.DOUBLE)
    speeds = op.Div(rates, op.Neg(op.Log(op.RandomUniformLike(rates))))
    return op.TopK(speeds, op.Reshape(num_samples, [1]))[1]


@_translates(aten.addmm.default)
def _addmm(x: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Any:
    """With a `beta` of 0, PyTorch does not read `x`, which may hold NaN."""
    return op.Gemm(a, b, alpha=float(alpha)) if beta == 0 else stock.aten_addmm(x, a, b, beta, alpha)


@_translates(aten.baddbmm.default)
def _baddbmm(x: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    return stock.aten_baddbmm(_number(0, x) if beta == 0 else x, a, b, beta, alpha)
