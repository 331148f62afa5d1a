"""Defines each element-wise operation, by its NumPy function and its result type.

Both IRs use this table, and every back end must agree with it.

Operands share one type, except for the condition of `where`. Integers wrap. Nothing traps: an integer divided
by zero gives 0, and so does its remainder. `maximum` and `minimum` pass a NaN on.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType

FLOATS, INTEGERS, NUMBERS, BITS, ANY = "f", "iu", "fiu", "biu", "bfiu"


@dataclass(frozen=True, slots=True)
class ScalarOp:
    """An element-wise operation: the operands that it takes, and the NumPy function that defines it."""

    arity: int
    kinds: str  # the NumPy kind letters of the operand types that it takes
    compute: Callable[..., Any]
    compares: bool = False


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Divide, truncating integers toward zero as C, ONNX and Triton do."""
    return np.asarray(a / b if dtypes.is_float(a.dtype) else (a - np.fmod(a, b)) // b)


def _fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`a * b + c`, rounded once."""
    if a.dtype == np.float64:
        return np.asarray(np.vectorize(_float64_fma, otypes=[np.float64])(a, b, c))
    product = a.astype(np.float64) * b  # this is exact
    total = product + c
    error = (product - (total - (total - product))) + (c - (total - product))  # Knuth's TwoSum
    # Rounding to odd, so that the second rounding, to the operands' type, gives what a single one would.
    is_even = total.view(np.int64) % 2 == 0
    return np.asarray(np.where(is_even & (abs(error) > 0), np.nextafter(total, error * math.inf), total))


def _float64_fma(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b) and a and b):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _erf(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.vectorize(math.erf, otypes=[np.float64])(x))


def _gelu(x: np.ndarray) -> np.ndarray:
    wide = x.astype(np.float64)
    return np.asarray(0.5 * wide * np.vectorize(math.erfc, otypes=[np.float64])(-wide / math.sqrt(2)))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.asarray(1 / (1 + np.exp(-x.astype(np.float64))))


OPS: dict[str, ScalarOp] = {
    "add": ScalarOp(2, NUMBERS, np.add),
    "sub": ScalarOp(2, NUMBERS, np.subtract),
    "mul": ScalarOp(2, NUMBERS, np.multiply),
    "rounded_mul": ScalarOp(2, FLOATS, np.multiply),  # never becomes part of a fused multiply-add
    "fma": ScalarOp(3, FLOATS, _fma),  # a CPU without the instruction rounds the product too
    "div": ScalarOp(2, NUMBERS, _divide),
    "rem": ScalarOp(2, NUMBERS, np.fmod),  # takes the dividend's sign
    "maximum": ScalarOp(2, ANY, np.maximum),
    "minimum": ScalarOp(2, ANY, np.minimum),
    "neg": ScalarOp(1, NUMBERS, np.negative),
    "abs": ScalarOp(1, NUMBERS, np.abs),
    "and": ScalarOp(2, BITS, np.bitwise_and),
    "or": ScalarOp(2, BITS, np.bitwise_or),
    "xor": ScalarOp(2, BITS, np.bitwise_xor),
    "not": ScalarOp(1, BITS, np.invert),
    "shl": ScalarOp(2, INTEGERS, np.left_shift),  # a count outside the width shifts every bit out
    "shr": ScalarOp(2, INTEGERS, np.right_shift),
    "eq": ScalarOp(2, ANY, np.equal, compares=True),
    "ne": ScalarOp(2, ANY, np.not_equal, compares=True),
    "lt": ScalarOp(2, ANY, np.less, compares=True),
    "le": ScalarOp(2, ANY, np.less_equal, compares=True),
    "where": ScalarOp(3, ANY, np.where),
    "floor": ScalarOp(1, FLOATS, np.floor),
    "ceil": ScalarOp(1, FLOATS, np.ceil),
    "round": ScalarOp(1, FLOATS, np.rint),  # ties to even
    "sqrt": ScalarOp(1, FLOATS, np.sqrt),
    "exp": ScalarOp(1, FLOATS, np.exp),
    "log": ScalarOp(1, FLOATS, np.log),
    "sin": ScalarOp(1, FLOATS, np.sin),
    "cos": ScalarOp(1, FLOATS, np.cos),
    "tanh": ScalarOp(1, FLOATS, np.tanh),
    "erf": ScalarOp(1, FLOATS, _erf),
    "sigmoid": ScalarOp(1, FLOATS, _sigmoid),
    "gelu": ScalarOp(1, FLOATS, _gelu),  # the exact form, with erf
    "pow": ScalarOp(2, FLOATS, np.power),
}

REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "or": np.bitwise_or,
}


def result_type(op: str, operands: list[DType]) -> DType:
    """Return the type of `op`'s result. Raises TypeError, with a message for users, if the operands do not fit."""
    rule = OPS[op]
    if len(operands) != rule.arity:
        raise TypeError(f"{op} takes {rule.arity} operands, not {len(operands)}")
    if op == "where" and operands[0] != dtypes.bool_:
        raise TypeError(f"the condition of where must be bool, not {operands[0]}")
    values = operands[1:] if op == "where" else operands
    if len(set(values)) > 1 or values[0].kind not in rule.kinds:
        raise TypeError(f"{op} does not take {' and '.join(map(str, values))}")
    return dtypes.bool_ if rule.compares else values[0]


def compute(op: str, *operands: np.ndarray) -> np.ndarray:
    """Evaluate one of `OPS` in NumPy. This is the reference that compiled code must match."""
    with np.errstate(all="ignore"):
        return np.asarray(OPS[op].compute(*operands), result_type(op, [x.dtype for x in operands]))


def identity(op: str, dtype: DType) -> int | float:
    """Return a reduction's identity element, which is the result of reducing nothing."""
    return {"add": 0, "or": 0, "mul": 1, "maximum": dtypes.lowest(dtype), "minimum": dtypes.highest(dtype)}[op]


def reduce(op: str, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Reduce over `axes`, which stay with size 1."""
    with np.errstate(all="ignore"):
        return np.asarray(REDUCTIONS[op].reduce(x, axes, x.dtype, keepdims=True, initial=identity(op, x.dtype)))


def cast(x: np.ndarray, dtype: DType) -> np.ndarray:
    """Convert as C does, except that a float saturates to an integer type's range, and NaN becomes 0."""
    with np.errstate(all="ignore"):
        if not (dtypes.is_float(x.dtype) and dtypes.is_integer(dtype)):
            return np.asarray(x.astype(dtype))
        wide, low, high = x.astype(np.float64), dtypes.lowest(dtype), dtypes.highest(dtype)
        inside = np.where((wide > low) & (wide < high), wide, 0).astype(dtype)
        return np.where(wide >= high, dtype.type(high), np.where(wide <= low, dtype.type(low), inside))
