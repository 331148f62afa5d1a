"""The operations of `core.scalar` as C expressions.

Operands are names or literals, so they can be repeated. A float16 is carried as its bits. Signed integers are
computed unsigned, since C leaves their overflow undefined.
"""

import math

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.errors import CompileError
from tilework.tile import ir
from tilework.tile.intervals import interval

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_FUNCTIONS = {"abs": "fabs", "round": "rint", "rem": "fmod"} | {
    name: name for name in ("floor", "ceil", "sqrt", "fma", "exp", "log", "sin", "cos", "tanh", "erf", "pow")
}


def ctype(dtype: DType) -> str:
    """Return the prelude's C type for a value of `dtype`."""
    if dtypes.is_float(dtype):
        return {2: "u16", 4: "float", 8: "double"}[dtype.itemsize]
    return "bool" if dtype == dtypes.bool_ else f"{dtype.kind}{8 * dtype.itemsize}"


def stored_ctype(dtype: DType) -> str:
    """Return the C type of an element in memory, where a bool is a byte."""
    return "u8" if dtype == dtypes.bool_ else ctype(dtype)


def is_narrow(value: ir.Value) -> bool:
    """Whether an index is known to fit in 32 bits, which is a GPU's natural width."""
    low, high = interval(value)
    return -(2**31) < low <= high < 2**31


def value_ctype(value: ir.Value) -> str:
    """Return the C type for a value's elements, which is i32 for an index that is known to fit."""
    return "i32" if is_narrow(value) else ctype(value.dtype)


def literal(number: np.generic) -> str:
    dtype, value = number.dtype, number.item()
    if dtype == dtypes.bool_:
        return "true" if value else "false"
    if dtype == dtypes.float16 or (dtypes.is_float(dtype) and not math.isfinite(value)):
        return from_bits(f"{int.from_bytes(number.tobytes(), 'little')}ul", dtype)
    if dtypes.is_float(dtype):
        return f"({float(value).hex()}{'f' * (dtype == dtypes.float32)})"
    if dtypes.is_signed(dtype) and abs(value) < 2**31:
        return f"({value})" if value < 0 else str(value)
    return f"(({ctype(dtype)}){value % 2**64}ul)"


def to_bits(x: str, dtype: DType) -> str:
    """Return the expression for a value's bits, as an unsigned integer."""
    if dtype in (dtypes.float32, dtypes.float64):
        return f"tw_{ctype(dtype)}_bits({x})"
    return f"(u{8 * dtype.itemsize})({x})"


def from_bits(bits: str, dtype: DType) -> str:
    """Return the expression that reads the low bits of an unsigned integer as a value of `dtype`."""
    if dtype in (dtypes.float32, dtypes.float64):
        return f"tw_bits_{ctype(dtype)}((u{8 * dtype.itemsize})({bits}))"
    return f"((u8)({bits}) != 0)" if dtype == dtypes.bool_ else f"(({ctype(dtype)})({bits}))"


def elementwise(value: ir.Elementwise, operands: list[str]) -> str:
    """Return the expression for an element-wise value, in 32-bit arithmetic for indices that are known to fit."""
    op, dtype = value.op, value.arguments[-1].dtype
    if op in _SYMBOLS and all(map(is_narrow, (value, *value.arguments))):
        a, b = operands
        if op not in ("div", "rem"):
            return f"{a} {_SYMBOLS[op]} {b}"
        if interval(value.arguments[0])[0] >= 0 and interval(value.arguments[1])[0] > 0:
            return f"(i32)((u32){a} {_SYMBOLS[op]} (u32){b})"
    return operation(op, dtype, *operands)


def operation(op: str, dtype: DType, *operands: str) -> str:
    """Return the expression for one of `scalar.OPS` on operands of type `dtype`."""
    if op == "where":
        return "{} ? {} : {}".format(*operands)
    if dtype == dtypes.float16:
        result = operation(op, dtypes.float32, *(f"tw_half_to_float({x})" for x in operands))
        return result if op in _COMPARISONS else f"tw_float_to_half({result})"
    a, b = operands[0], operands[-1]
    if op in _COMPARISONS:
        return f"{a} {_COMPARISONS[op]} {b}"
    if op in ("maximum", "minimum"):
        unordered = f" || {a} != {a}" * dtypes.is_float(dtype)
        return f"({a} {'>' if op == 'maximum' else '<'} {b}{unordered}) ? {a} : {b}"
    if not dtypes.is_float(dtype):
        return f"!{a}" if (op, dtype) == ("not", dtypes.bool_) else f"({ctype(dtype)})({_integer(op, dtype, a, b)})"
    if op == "rounded_mul":
        return f"tw_{ctype(dtype)}_rounded_mul({a}, {b})"
    if op in _FUNCTIONS:
        return f"{_FUNCTIONS[op]}({', '.join(operands)})"
    if op != "neg" and op not in _SYMBOLS:
        raise CompileError(f"a GPU has no instruction for {op}")
    return f"-{a}" if op == "neg" else f"{a} {_SYMBOLS[op]} {b}"


def _integer(op: str, dtype: DType, a: str, b: str) -> str:
    signed, bits, wide = dtypes.is_signed(dtype), 8 * dtype.itemsize, "(u64)" if dtype.itemsize == 8 else "(u32)"
    own, negated = f"({ctype(dtype)})", f"0 - {wide}{a}"
    match op:
        case "neg":
            return negated
        case "abs":
            return f"{a} < 0 ? {negated} : {wide}{a}" if signed else a
        case "not":
            return f"~{wide}{a}"
        case "div" | "rem" if b.isdecimal() and int(b):
            return f"{own}{a} {_SYMBOLS[op]} {own}{b}"
        case "div" | "rem":
            # Dividing by 0 is undefined, and so is the least integer by -1. Both give a * b and no remainder.
            special = f"{b} == 0" + f" || {b} == -1" * signed
            result = f"{wide}{a} * {wide}{b}" if op == "div" else "0"
            return f"{special} ? {own}({result}) : {own}{a} {_SYMBOLS[op]} {own}{b}"
        case "shr" if signed:
            return f"{own}{a} >> ({wide}{b} < {bits} ? (i32){b} : {bits - 1})"
        case "shl" | "shr":
            return f"{wide}{b} < {bits} ? {wide}{a} {'<<' if op == 'shl' else '>>'} (i32){b} : 0"
    return f"{wide}{a} {_SYMBOLS[op]} {wide}{b}"


def cast(x: str, source: DType, to: DType) -> str:
    """Return the expression for `scalar.cast`."""
    if source == dtypes.float16:
        return cast(f"tw_half_to_float({x})", dtypes.float32, to)
    if to == dtypes.float16:
        return f"tw_float_to_half({_rounded_to_odd(x) if source == dtypes.float64 else f'(float){x}'})"
    if to == dtypes.bool_:
        return f"{x} != 0"
    if not (dtypes.is_float(source) and dtypes.is_integer(to)):
        return f"({ctype(to)}){x}"
    low, high = dtypes.lowest(to), dtypes.highest(to)
    above, below = literal(source.type(high)), literal(source.type(low))
    inside = f"{x} == {x} ? ({ctype(to)}){x} : 0"
    return f"{x} >= {above} ? {literal(to.type(high))} : {x} <= {below} ? {literal(to.type(low))} : {inside}"


def _rounded_to_odd(x: str) -> str:
    """Convert a double to a float by rounding to odd, so that rounding again to float16 is correct.

    The last bit of the result records whether any bit was lost.
    """
    bits, lost = f"tw_double_bits({x})", f"(u64){(1 << 29) - 1}"
    return f"(float)tw_bits_double(({bits} | (({bits} & {lost}) + {lost})) & ~{lost})"
