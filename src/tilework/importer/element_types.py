"""ONNX's element types, and the emulation of those that kernels lack.

Kernels lack bfloat16, the floats of 4 to 8 bits, the integers of 2 and 4 bits, and strings. Inside a graph such a
tensor is *carried* in a type that holds each of its values exactly, and every operator that makes one rounds its
result. Only the graph's inputs and outputs hold the bits themselves.

A float16 that an operator computes is carried too, in float32, but *unrounded*, as in ONNX Runtime. Inputs, constants
and the results of `Cast` are true float16, and stay so while operators only move them.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx

from tilework.core import dtypes
from tilework.core.dtypes import DType, float16, float32, int32, uint8, uint16, uint32
from tilework.core.errors import ModelError, require
from tilework.graph.builder import Tensor, constant, where
from tilework.system.stored_types import INTEGER_BITS, carrier


class Minifloat(NamedTuple):
    """The bit layout of a floating-point type of 8 bits or fewer."""

    exponent: int  # bits
    mantissa: int
    bias: int
    largest: float
    nan: int | None  # its code, with no sign unless it takes the place of minus zero
    infinite: bool = False

    @property
    def sign(self) -> int:
        """The mask of the sign bit."""
        return 1 << self.exponent + self.mantissa

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def rebias(self) -> int:
        """The number to add to a code to change its exponent's bias to float32's."""
        return 127 - self.bias << self.mantissa


MINIFLOATS = {
    "float8_e4m3fn": Minifloat(4, 3, 7, 448, 0x7F),
    "float8_e4m3fnuz": Minifloat(4, 3, 8, 240, 0x80),
    "float8_e5m2": Minifloat(5, 2, 15, 57344, 0x7E, infinite=True),
    "float8_e5m2fnuz": Minifloat(5, 2, 16, 57344, 0x80),
    "float6_e2m3fn": Minifloat(2, 3, 1, 7.5, None),
    "float6_e3m2fn": Minifloat(3, 2, 3, 28, None),
    "float4_e2m1fn": Minifloat(2, 1, 1, 6, None),
}
POWER_OF_TWO = "float8_e8m0fnu"
_FRACTION_BITS, _FRACTION, _EXPONENT = 23, 0x7FFFFF, 0x7F800000


class CarriedTensor(Tensor):
    """A tensor that is held in a carrier type, though its type in the model is `declared`."""

    __slots__ = ("declared",)

    def __init__(self, carrier: Tensor, declared: DType) -> None:
        self.node, self.declared = carrier.node, declared


def element_type(code: int) -> DType:
    """The NumPy type for one of ONNX's type codes. Raises `ModelError` for a complex or unknown type."""
    known = code in onnx.helper.get_all_tensor_dtypes()
    if not known or onnx.helper.tensor_dtype_to_np_dtype(code).kind == "c":
        raise ModelError(
            f"the element type {onnx.TensorProto.DataType.Name(code).lower() if known else code} is not supported"
        )
    return onnx.helper.tensor_dtype_to_np_dtype(code)


def type_of(x: Tensor) -> DType:
    """The type that a tensor has in the model, which for a `CarriedTensor` is not its `dtype`."""
    return x.declared if isinstance(x, CarriedTensor) else x.dtype


def is_unrounded(x: object) -> bool:
    """Whether `x` is a float16 tensor that is carried in float32."""
    return isinstance(x, CarriedTensor) and x.declared == float16


def widened(x: Tensor) -> Tensor:
    """Carry a true float16 tensor in float32. Any other tensor is returned as it is."""
    return CarriedTensor(x.cast(float32), float16) if x.dtype == float16 else x


def narrowed(x: Tensor) -> Tensor:
    """Round an unrounded tensor to true float16. Any other tensor is returned as it is."""
    return x.cast(float16) if is_unrounded(x) else x


def as_result(x: Tensor, dtype: DType) -> Tensor:
    """Give an operator's result the model type `dtype`. Unlike `convert`, this leaves a float16 unrounded."""
    return CarriedTensor(x, dtype) if (x.dtype, dtype) == (float32, float16) else convert(x, dtype)


def type_code(x: Tensor) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(type_of(x))


def bit_width(dtype: DType) -> int:
    form = MINIFLOATS.get(dtype.name)
    return form.sign.bit_length() if form else INTEGER_BITS.get(dtype.name, 8 * dtype.itemsize)


def from_array(array: np.ndarray) -> Tensor:
    """Make a constant from an array of any numeric ONNX type."""
    if array.dtype in dtypes.SUPPORTED:
        return constant(array)
    require(array.dtype != dtypes.string, "strings cannot stand where numbers are needed")
    return CarriedTensor(constant(array.astype(carrier(array.dtype))), array.dtype)


def convert(x: Tensor, dtype: DType, saturate: bool = False, round_mode: str = "up") -> Tensor:
    """Cast to any type, as ONNX's `Cast` does. A cast to `string` only relabels numbers that stand for strings."""
    if dtype in dtypes.SUPPORTED:
        return Tensor(x.node).cast(dtype)
    if dtype == dtypes.string or type_of(x) == dtype:
        return CarriedTensor(x, dtype)
    if dtype.name in INTEGER_BITS:
        spare, whole = 8 - INTEGER_BITS[dtype.name], x.cast(int32) if dtypes.is_float(x.dtype) else x
        wrapped = whole.cast(carrier(dtype)) << spare >> spare
        return CarriedTensor(wrapped if whole is x else where(wrapped.cast(int32).equal(whole), wrapped, 0), dtype)
    x = _rounded_to_odd(x) if x.dtype == dtypes.float64 else x.cast(float32)
    if dtypes.is_bfloat16(dtype):
        bits = x.bitcast(uint32)
        return CarriedTensor(
            where(x.is_nan(), math.nan, (bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).bitcast(float32)), dtype
        )
    if dtype.name == POWER_OF_TWO:
        return decode(_exponent_code(abs(x), saturate, round_mode), dtype)
    return CarriedTensor(_rounded(x, MINIFLOATS[dtype.name], saturate), dtype)


def decode(bits: Tensor, dtype: DType) -> Tensor:
    """Turn the stored bits of a `dtype` tensor into its values, in the carrier type."""
    if dtype in dtypes.SUPPORTED or dtype == dtypes.string or dtype.name in INTEGER_BITS:
        return convert(bits, dtype)
    code = bits.cast(int32)
    if dtypes.is_bfloat16(dtype):
        return CarriedTensor((code << 16).bitcast(float32), dtype)
    if dtype.name == POWER_OF_TWO:
        power = (code << _FRACTION_BITS).clip(low=1 << _FRACTION_BITS - 1).bitcast(float32)  # 2**-127 is subnormal
        return CarriedTensor(where(code.equal(0xFF), math.nan, power), dtype)
    form = MINIFLOATS[dtype.name]
    magnitude = code & form.sign - 1
    normal = (magnitude + form.rebias << _FRACTION_BITS - form.mantissa).bitcast(float32)
    size = where(
        normal < form.smallest_normal, magnitude.cast(float32) * (form.smallest_normal / 2**form.mantissa), normal
    )
    if form.infinite:
        size = where(size > form.largest, where((code & 2**form.mantissa - 1).equal(0), math.inf, _nan()), size)
    elif form.nan is not None:
        size = where((code if form.nan == form.sign else magnitude).equal(form.nan), math.nan, size)
    return CarriedTensor(where((code & form.sign).equal(0), size, -size), dtype)


def encode(x: Tensor) -> Tensor:
    """Turn a tensor's values into the bits that its type stores. This is the inverse of `decode`."""
    dtype = type_of(x)
    if dtype in dtypes.SUPPORTED or dtype == dtypes.string:
        return narrowed(x)
    if dtype.name in INTEGER_BITS:
        return x.cast(uint8) & (1 << INTEGER_BITS[dtype.name]) - 1
    if dtypes.is_bfloat16(dtype):
        return (x.bitcast(uint32) >> 16).cast(uint16)
    if dtype.name == POWER_OF_TWO:
        return (x.bitcast(uint32) >> _FRACTION_BITS).cast(uint8)
    form, size = MINIFLOATS[dtype.name], abs(x)
    normal = (size.bitcast(int32) >> _FRACTION_BITS - form.mantissa) - form.rebias
    code = where(size < form.smallest_normal, (size * (2**form.mantissa / form.smallest_normal)).cast(int32), normal)
    if form.infinite:
        code = code.clip(high=form.sign - 2**form.mantissa)
    if form.nan is not None:
        code = where(x.is_nan(), form.nan, code)
    return (code | x.bitcast(int32) >> 31 & form.sign).cast(uint8)


def _nan() -> Tensor:
    return constant(math.nan, float32)


def _rounded_to_odd(x: Tensor) -> Tensor:
    """Narrow float64 to float32 by rounding to odd, so that a second rounding gives the same result as a direct one."""
    near = x.cast(float32)
    back = near.cast(x.dtype)
    toward_zero = near.bitcast(int32) - (abs(back) > abs(x)).cast(int32)
    return (toward_zero | back.apply("ne", x).cast(int32)).bitcast(float32)


def _rounded(x: Tensor, form: Minifloat, saturate: bool) -> Tensor:
    """Round float32 values to the nearest that a minifloat holds."""
    limited = x.clip(-form.largest, form.largest) if saturate or form.nan is None else x.clip(-1e30, 1e30)
    power = (limited.bitcast(int32) & _EXPONENT).bitcast(float32).clip(low=form.smallest_normal)
    quantum = power * 2.0**-form.mantissa
    rounded = (limited / quantum).apply("round") * quantum
    if form.nan is None:
        return where(x.is_nan(), -0.0, rounded)
    if form.nan == form.sign:
        rounded = where(rounded.equal(0), 0, rounded)
    return where(abs(rounded) > form.largest, rounded * math.inf if form.infinite else math.nan, rounded)


def _exponent_code(size: Tensor, saturate: bool, round_mode: str) -> Tensor:
    """Encode magnitudes as float8_e8m0, which is an exponent alone."""
    carries = {"up": _FRACTION, "nearest": 1 << _FRACTION_BITS - 1, "down": 0}
    require(round_mode in carries, f"round_mode={round_mode!r} is not supported")
    # Doubling makes 2**-127, the least code, a normal number.
    small = size < 1
    code = (where(small, size * 2, size).bitcast(int32) + carries[round_mode] >> _FRACTION_BITS) - small.cast(int32)
    if saturate:
        return where(size.is_nan(), 0xFF, code.clip(0, 0xFE))
    return where(size >= 2.0**-127, code, 0xFF)
