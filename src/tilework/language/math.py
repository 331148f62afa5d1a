"""Mathematical functions. The float32 forms are written in the language, so they vectorize on every device.

The polynomials are minimax fits, highest power first. A 16-bit type is computed in float32. float64, and `sin`, `cos`
and `pow` of any type, go to the device's mathematics library.
"""

import math
from collections.abc import Callable, Sequence

from tilework.core.dtypes import float32, float64, int32, is_float
from tilework.language.builtins import maximum, minimum, where
from tilework.language.jit import jit
from tilework.language.tiles import Operand, Tile, apply, as_floats, as_tile, emit, value_of
from tilework.language.types import is_narrow_float
from tilework.tile import ir

_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 355 / 512  # so short that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds a float to an integer n, and leaves n + 127, the exponent field of 2**n, in the low bits.
_ROUNDER = 1.5 * 2**23 + 127

_EXP = (0.0013814467, 0.008368781, 0.041668393, 0.1666652, 0.49999994, 1.0, 1.0)  # on |x| <= log(2) / 2
_EXP_OF_NEGATIVE = tuple(each * (-1) ** at for at, each in enumerate(_EXP))
_EXP2 = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0)  # on |x| <= 1 / 2
_ATANH = (0.29872152, 0.39977527, 0.66666776)  # (2 * atanh(s) / s - 2) / s**2, in s**2
_TANH = (-0.0057170447, 0.020650586, -0.053743497, 0.13331491, -0.33333284)  # (tanh(x) / x - 1) / x**2, in x**2
_ERF = (7.889123e-05, -0.0008020842, 0.0051895357, -0.026854444, 0.112836, -0.37612626, 1.1283791)  # erf(x) / x
_LOG_ERFC = (0.00015423461, -0.0026390336, 0.020630995, -0.10064288, -0.6409159, -1.1254593, -0.0007336008)  # 1 to 4
_LOG2_NORMAL_TAIL = (
    *(-9.100885e-07, 1.581828e-05, -7.322373e-05, -0.00040840203, 0.007410473),
    *(-0.052726764, -0.45913643, -1.1511134, -0.9999998),
)  # on 0 to 6.5


def polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    """Evaluate a polynomial by Horner's rule, the highest power first."""
    total = as_tile(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def _from_exponent_field(field: Tile) -> Tile:
    """The float32 power of two whose exponent field is the low bits of `field`."""
    return (field << 23).to(float32, bitcast=True)


@jit
def _split_exp(x: Tile, sign: int = 1) -> tuple[Tile, Tile]:
    """Range reduction: exp(sign * x) as a factor near 1, and an integer whose low bits are a power of two's exponent.

    The sign goes into the constants, since LLVM makes three instructions of negating a clamped `x`.
    """
    rounded = x * (sign * _LOG2_E) + _ROUNDER
    n = rounded - _ROUNDER
    rest = x - n * (sign * _LN2_HIGH) - n * (sign * _LN2_LOW)
    return polynomial(rest, _EXP if sign > 0 else _EXP_OF_NEGATIVE), rounded.to(int32, bitcast=True)


@jit
def _scaled(factor: Tile, field: Tile) -> Tile:
    """Multiply `factor` by the power of two that `field` stands for, as `_split_exp` gives them."""
    n = field - as_tile(_ROUNDER).to(int32, bitcast=True)
    # Two steps, because 2**n itself may be out of range where the result is not.
    return factor * _from_exponent_field((n >> 1) + 127) * _from_exponent_field(n - (n >> 1) + 127)


@jit
def _exp(x: Tile) -> Tile:
    # At the lower limit both powers of two are exactly 0. So a masked -inf meets no slow, subnormal product.
    return _scaled(*_split_exp(minimum(maximum(x, -176.0), 89.0)))


@jit
def _exp2(x: Tile) -> Tile:
    x = minimum(maximum(x, -254.0), 129.0)
    rounded = x + _ROUNDER
    factor = polynomial((x - (rounded - _ROUNDER)) * math.log(2), _EXP)
    return _scaled(factor, rounded.to(int32, bitcast=True))


@jit
def _exp_nonpositive(x: Tile) -> Tile:
    factor, field = _split_exp(maximum(x, -88.0))
    return factor * _from_exponent_field(field)


@jit
def _log(x: Tile, base_two: bool = False) -> Tile:
    subnormal = x < 2.0**-126
    # Split into a mantissa in [sqrt(1/2), sqrt(2)) and an exponent.
    start = as_tile(math.sqrt(0.5)).to(int32, bitcast=True)
    bits = where(subnormal, x * 2.0**23, x).to(int32, bitcast=True) - start
    exponent = (bits >> 23).to(float32) - where(subnormal, 23.0, 0.0)
    f = ((bits & 0x7FFFFF) + start).to(float32, bitcast=True) - 1.0
    s = f / (f + 2.0)
    near_one = f - s * (f - s * s * polynomial(s * s, _ATANH))
    result = near_one * _LOG2_E + exponent if base_two else near_one + exponent * _LN2_LOW + exponent * _LN2_HIGH
    return where(x > 0.0, where(x < math.inf, result, x), where(x == 0.0, -math.inf, math.nan))


@jit
def _with_sign_of(x: Tile, magnitude: Tile) -> Tile:
    sign = x.to(int32, bitcast=True) & -(2**31)
    return (magnitude.to(int32, bitcast=True) | sign).to(float32, bitcast=True)


@jit
def _tanh(x: Tile) -> Tile:
    size = abs(x)
    decay = _exp_nonpositive(-2.0 * size)
    near_zero = size + size * (x * x) * polynomial(x * x, _TANH)
    return _with_sign_of(x, where(size < 0.625, near_zero, (1.0 - decay) / (1.0 + decay)))


@jit
def _erf(x: Tile) -> Tile:
    size = minimum(abs(x), 4.0)
    far = 1.0 - _exp_nonpositive(polynomial(size, _LOG_ERFC))
    return _with_sign_of(x, where(size < 1.0, size * polynomial(x * x, _ERF), far))


@jit
def _sigmoid(x: Tile) -> Tile:
    # At the lower limit the power of two is infinite, and at the upper one it is 0.
    factor, field = _split_exp(minimum(maximum(x, -89.0), 88.0), -1)
    return 1.0 / (factor * _from_exponent_field(field) + 1.0)


@jit
def _float64_sigmoid(x: Tile) -> Tile:
    decay = exp(-abs(x))
    return where(x < 0.0, decay, 1.0) / (1.0 + decay)


@jit
def _gelu(x: Tile) -> Tile:
    """GELU, as relu(x) - |x| * P(X > |x|). That equals x * P(X < x), and needs one polynomial and no division."""
    size = minimum(abs(x), 6.5)
    power = polynomial(size, _LOG2_NORMAL_TAIL)
    rounded = power + _ROUNDER
    tail = polynomial(power - (rounded - _ROUNDER), _EXP2) * _from_exponent_field(rounded.to(int32, bitcast=True))
    return maximum(x, 0.0) - size * tail


def _by_type(single: Callable[..., Tile], double: Callable[..., Tile], *operands: Operand) -> Tile:
    """Apply `double` to float64 operands, and `single` to all others. Narrow floats are widened, and rounded back."""
    tiles = as_floats(*operands)
    if is_narrow_float(tiles[0].dtype):
        return single(*(x.to(float32) for x in tiles)).to(tiles[0].dtype)
    return double(*tiles) if tiles[0].dtype == float64 else single(*tiles)


def _library(op: str) -> Callable[..., Tile]:
    """A function that emits the IR's own `op`, which a back end turns into a call of its mathematics library."""
    return lambda *tiles: apply(op, *tiles)


def exp(x: Operand) -> Tile:
    return _by_type(_exp, _library("exp"), x)


def exp_nonpositive(x: Operand) -> Tile:
    """A quicker `exp` for x <= 0, as in a softmax. float32 results below about 1e-38 become 0."""
    return _by_type(_exp_nonpositive, _library("exp"), x)


def log(x: Operand) -> Tile:
    return _by_type(_log, _library("log"), x)


def exp2(x: Operand) -> Tile:
    return _by_type(_exp2, lambda wide: apply("pow", 2.0, wide), x)


def log2(x: Operand) -> Tile:
    return _by_type(lambda single: _log(single, True), lambda wide: apply("log", wide) / math.log(2), x)


def tanh(x: Operand) -> Tile:
    return _by_type(_tanh, _library("tanh"), x)


def erf(x: Operand) -> Tile:
    return _by_type(_erf, _library("erf"), x)


def sigmoid(x: Operand) -> Tile:
    return _by_type(_sigmoid, _float64_sigmoid, x)


def gelu(x: Operand) -> Tile:
    return _by_type(_gelu, lambda wide: 0.5 * wide * (1.0 + erf(wide * math.sqrt(0.5))), x)


def sin(x: Operand) -> Tile:
    return _by_type(_library("sin"), _library("sin"), x)


def cos(x: Operand) -> Tile:
    return _by_type(_library("cos"), _library("cos"), x)


def pow(x: Operand, y: Operand) -> Tile:
    return _by_type(_library("pow"), _library("pow"), x, y)


def sqrt(x: Operand) -> Tile:
    return apply("sqrt", *as_floats(x))


def rsqrt(x: Operand) -> Tile:
    return apply("div", 1.0, sqrt(x))


def fdiv(x: Operand, y: Operand, ieee_rounding: bool = False) -> Tile:
    return apply("div", *as_floats(x, y))


sqrt_rn, div_rn = sqrt, fdiv


def fma(x: Operand, y: Operand, z: Operand) -> Tile:
    """`x * y + z`, rounded once on a device that has the instruction. Narrow floats are computed in float32."""
    return _by_type(_library("fma"), _library("fma"), x, y, z)


def unfused(x: Tile) -> Tile:
    """Return `x`, marked so that if it is a float product, it is rounded and never fused into a multiply-add."""
    match value_of(x):
        case ir.Elementwise("mul", factors) if is_float(x.dtype):
            return emit(ir.Elementwise("rounded_mul", factors))
    return x


def mul_rn(x: Operand, y: Operand) -> Tile:
    """`x * y`, rounded to its type and never fused into a multiply-add, like CUDA's `__fmul_rn`."""
    return unfused(apply("mul", *as_floats(x, y)))


def abs(x: Operand) -> Tile:
    return apply("abs", x)


def floor(x: Operand) -> Tile:
    return apply("floor", *as_floats(x))


def ceil(x: Operand) -> Tile:
    return apply("ceil", *as_floats(x))


def round(x: Operand) -> Tile:
    """The nearest integer, with ties to even."""
    return apply("round", *as_floats(x))


_WRITTEN_HERE: dict[str, Callable[..., Tile]] = {
    function.__name__: function for function in (exp, log, tanh, erf, sigmoid, gelu, sin, cos, pow)
}


def scalar_op(op: str, *operands: Operand) -> Tile:
    """Apply one of `scalar.OPS` by name, using this module's approximation where it has one."""
    return _WRITTEN_HERE[op](*operands) if op in _WRITTEN_HERE else apply(op, *operands)
