"""Arithmetic, comparisons, logic, casts and the elementary functions."""

import functools
import math

from tilework.core import dtypes, symbolic
from tilework.core.errors import require, supported
from tilework.graph.builder import Tensor, constant, from_sizes, where
from tilework.graph.nodes import Sizes
from tilework.importer.data_dependent_sizes import NeedsHost
from tilework.importer.element_types import (
    bit_width,
    convert,
    decode,
    element_type,
    encode,
    narrowed,
    type_code,
    type_of,
)
from tilework.importer.registry import operator

UNARY = {
    "Abs": "abs",
    "BitwiseNot": "not",
    "Cos": "cos",
    "Exp": "exp",
    "Log": "log",
    "Neg": "neg",
    "Not": "not",
    "Sigmoid": "sigmoid",
    "Sin": "sin",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
}
BINARY = {
    "Add": "add",
    "And": "and",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Div": "div",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Mul": "mul",
    "Or": "or",
    "Sub": "sub",
    "Xor": "xor",
}
VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add"}
ROUNDING = {"Ceil": "ceil", "Floor": "floor", "Round": "round"}
MAX_FLOAT_POWER = 8  # each multiplication adds rounding error


def _register_primitive(name: str, op: str) -> None:
    if name in UNARY:
        operator(name, widens=True)(lambda x: x.apply(op))
    elif name in BINARY:
        operator(name, widens=True)(lambda a, b: a.apply(op, b))
    elif name in ROUNDING:
        operator(name)(lambda x: x.apply(op) if dtypes.is_float(x.dtype) else x)
    else:
        operator(name, widens=True)(lambda first, *rest: functools.reduce(lambda a, b: a.apply(op, b), rest, first))


for _name, _op in (UNARY | BINARY | VARIADIC | ROUNDING).items():
    _register_primitive(_name, _op)


@operator("Greater")
def greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator("GreaterOrEqual")
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@operator("Where")
def choose(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(condition, a, b)


@operator("Mean", widens=True)
def mean(first: Tensor, *rest: Tensor) -> Tensor:
    return sum(rest, first) / (1 + len(rest))


@operator("Reciprocal", widens=True)
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@operator("Sign")
def sign(x: Tensor) -> Tensor:
    positive = where(x > 0, 1, x)
    return positive if x.dtype.kind == "u" else where(x < 0, -1, positive)


@operator("Mod", widens=True)
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    divisor = b.value.item() if b.value is not None and b.value.size == 1 and b.rank <= a.rank else 0
    if not fmod and isinstance(a.node, Sizes) and a.dtype == b.dtype == dtypes.int64 and divisor > 0:
        return from_sizes(a.node.value % divisor)  # a size's own remainder is floored, so it needs no guard
    rest = a.apply("rem", b)
    if fmod or a.dtype.kind == "u" or (_is_natural(a) and _is_natural(b)):
        return rest
    floored = where(rest.apply("ne", 0) & (rest < 0).apply("xor", b < 0), rest + b, rest)
    if dtypes.is_float(a.dtype):  # a zero takes the divisor's sign too
        return where(rest.equal(0), where(b < 0, constant(-0.0, a.dtype), 0), floored)
    return floored


def _is_natural(x: Tensor) -> bool:
    """Whether `x` is known at compile time to hold only integers of at least 0."""
    if isinstance(x.node, Sizes):
        return all(symbolic.at_most(0, size) for size in x.node.value.flat)
    return x.value is not None and dtypes.is_integer(x.dtype) and bool((x.value >= 0).all())


@operator("Pow", widens=True)
def power(x: Tensor, exponent: Tensor) -> Tensor:
    is_float = dtypes.is_float(x.dtype)
    if exponent.value is not None and exponent.value.size == 1:
        number = exponent.value.item()
        x = x.with_rank(max(x.rank, exponent.rank))
        if is_float and abs(number) == 0.5:
            return x.sqrt() if number > 0 else 1 / x.sqrt()
        if number in range(1, MAX_FLOAT_POWER + 1 if is_float else 64):
            return _repeated_product(x, int(number))
        if is_float and number in (-1, -2):
            return _repeated_product(1 / x, int(-number))
    if not is_float and dtypes.is_integer(exponent.dtype):
        return _integer_power(x, exponent.cast(dtypes.int64))
    # Only float64 keeps the parity of a large integer exponent, and the digits of an integer result.
    wide = x.dtype if is_float and exponent.dtype == x.dtype else dtypes.float64
    return x.cast(wide).apply("pow", exponent.cast(wide)).cast(x.dtype)


def _integer_power(x: Tensor, exponent: Tensor) -> Tensor:
    """Raise integers to a power exactly, by repeated squaring.

    Where the result wraps around, only the exponent's low bits count.
    """
    result, square = constant(1, x.dtype), x
    for bit in range(7):
        result, square = where((exponent >> bit & 1).equal(0), result, result * square), square * square
    return where((exponent < 0) & ~abs(x).equal(1) | (exponent > 127) & (x & 1).equal(0), 0, result)


def _repeated_product(x: Tensor, count: int) -> Tensor:
    """Raise `x` to a constant positive power by repeated squaring."""
    if count == 1:
        return x
    root = _repeated_product(x, count // 2)
    return root * root * x if count % 2 else root * root


@operator("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    supported("direction", direction, "LEFT", "RIGHT")
    return x.apply("shl" if direction == "LEFT" else "shr", count)


@operator("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return x.is_nan()


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = narrowed(x)  # models ask this to find out whether float16 has overflowed
    if detect_negative and detect_positive:
        return abs(x).equal(math.inf)
    return x.equal(math.inf if detect_positive else -math.inf if detect_negative else math.nan)


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if (type_of(x) == dtypes.string) != (element_type(to) == dtypes.string):
        raise NeedsHost
    return convert(x, element_type(to), bool(saturate), round_mode)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, to=type_code(like), saturate=saturate, round_mode=round_mode)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    bits, dtype = encode(x), element_type(to)
    require(bit_width(type_of(x)) == bit_width(dtype), f"{type_of(x)} and {dtype} differ in width")
    stored = dtypes.storage(dtype)
    return decode(bits.cast(stored) if dtypes.bool_ in (bits.dtype, stored) else bits.bitcast(stored), dtype)


@operator("Erf", widens=True)
def erf(x: Tensor) -> Tensor:
    return x.apply("erf") if dtypes.is_float(x.dtype) else x.cast(dtypes.float64).apply("erf").cast(x.dtype)


@operator("Tan", widens=True)
def tan(x: Tensor) -> Tensor:
    return x.apply("sin") / x.apply("cos")


def log1p(x: Tensor) -> Tensor:
    """log(1 + x) for finite x, with the rounding of the sum undone to first order."""
    total = 1 + x
    return total.log() + (x - (total - 1)) / total.clip(low=0.5)


@operator("Log1p", widens=True)
def log1p_of_any(x: Tensor) -> Tensor:
    return where(x.equal(math.inf) | x.equal(0), x, log1p(x))


@operator("Expm1", widens=True)
def expm1(x: Tensor) -> Tensor:
    half = (x * 0.5).apply("tanh")
    return where(abs(x) < 1, where(abs(x) < 1e-18, x, 2 * half / (1 - half)), x.exp() - 1)


@operator("Cosh", widens=True)
def cosh(x: Tensor) -> Tensor:
    root = (abs(x) * 0.5).exp()  # squaring it after the halving overflows only where the result does
    return root * 0.5 * root + 0.5 / root / root


@operator("Sinh", widens=True)
def sinh(x: Tensor) -> Tensor:
    return cosh(x) * x.apply("tanh")


@operator("Asinh", widens=True)
def asinh(x: Tensor) -> Tensor:
    size = abs(x)
    result = where(size > 1e8, size.log() + math.log(2), log1p(size + x * x / (1 + (1 + x * x).sqrt())))
    return where(x < 0, -result, result)


@operator("Acosh", widens=True)
def acosh(x: Tensor) -> Tensor:
    return where(x > 1e8, x.log() + math.log(2), log1p(x - 1 + (x - 1).sqrt() * (x + 1).sqrt()))


@operator("Atanh", widens=True)
def atanh(x: Tensor) -> Tensor:
    return 0.5 * (log1p(x) - log1p(-x))


@operator("Atan", widens=True)
def atan(x: Tensor) -> Tensor:
    return _angle(x.clip(-1e18, 1e18), constant(1, x.dtype))


@operator("Asin", widens=True)
def asin(x: Tensor) -> Tensor:
    return _angle(x, ((1 - x) * (1 + x)).sqrt())


@operator("Acos", widens=True)
def acos(x: Tensor) -> Tensor:
    return 2 * _angle((1 - x).sqrt(), (1 + x).sqrt())


def _angle(y: Tensor, x: Tensor) -> Tensor:
    """atan2(y, x) for x >= 0: an estimate within 0.072, plus the series for the arctangent of what is left."""
    estimate = y / (abs(y) + x) * (math.pi / 2)
    sine, cosine = estimate.apply("sin"), estimate.apply("cos")
    rest = (y * cosine - x * sine) / (x * cosine + y * sine)
    series = constant(0, y.dtype)
    for term in reversed(range(7 if y.dtype == dtypes.float64 else 3)):
        series = 1 / (2 * term + 1) - rest * rest * series
    return estimate + rest * series
