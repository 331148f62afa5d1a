"""Emits LLVM IR for the element-wise operations and casts of `core.scalar`, one chunk at a time."""

import math
from collections.abc import Sequence

import numpy as np

from tilework.backends.cpu.chunks import Chunk, Index, Register, constant, is_uniform, llvm_type, mangled, wrap
from tilework.backends.cpu.emitter import Emitter, as_chunk
from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.errors import CompileError

_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "rounded_mul": "fmul", "div": "fdiv", "rem": "frem"}
_FLOAT_COMPARISONS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}
_INTRINSICS = {"abs": "fabs", "round": "roundeven", "floor": "floor", "ceil": "ceil", "sqrt": "sqrt"}
_INTRINSICS["fma"] = "fmuladd"
_LIBRARY = ("exp", "log", "sin", "cos", "tanh", "erf", "pow")
_AFFINE_LIMIT = 2**56  # a run of indices is checked at its two ends, which is sound only if it cannot wrap between them


def elementwise(emit: Emitter, op: str, chunks: Sequence[Chunk], lanes: int, non_negative: bool = False) -> Chunk:
    """Emit one of `scalar.OPS` on chunks. `non_negative` says that no operand is negative."""
    match chunks:
        case [Index() as a, Index() as b]:
            index = _affine(emit, op, a, b, lanes, non_negative)
            if index is not None and max(abs(index.offset), abs(index.stride)) < _AFFINE_LIMIT:
                return index
    width = 1 if all(map(is_uniform, chunks)) else lanes
    operands = [emit.register(chunk, width) for chunk in chunks]
    if op == "where":
        return as_chunk(select(emit, *operands))
    if dtypes.is_float(operands[0].dtype):
        return _float(emit, op, *operands)
    return as_chunk(_integer(emit, op, *operands))


def add_indices(emit: Emitter, a: Index, b: Index) -> Index:
    base = emit.pure(f"add i64 {a.base}, {b.base}") if a.base and b.base else a.base or b.base
    return Index(wrap(a.offset + b.offset), base, math.gcd(a.multiple, b.multiple), wrap(a.stride + b.stride))


def scale_index(emit: Emitter, a: Index, factor: int) -> Index:
    if factor in (0, 1):
        return a if factor else Index()
    base = a.base and emit.pure(f"mul i64 {a.base}, {factor}")
    return Index(wrap(a.offset * factor), base, abs(a.multiple * factor), wrap(a.stride * factor))


def _affine(emit: Emitter, op: str, a: Index, b: Index, lanes: int, non_negative: bool) -> Index | None:
    """Apply an operation to two affine indices. Returns None if the result is not known to be affine."""
    if op in ("add", "sub"):
        return add_indices(emit, a, b if op == "add" else scale_index(emit, b, -1))
    if op == "mul" and a == Index(a.offset):
        return scale_index(emit, b, a.offset)
    if b != Index(b.offset):
        return None
    if op == "mul":
        return scale_index(emit, a, b.offset)
    if op not in ("div", "rem") or not non_negative or b.offset <= 0:
        return None
    # The lanes share a quotient if they lie in one aligned run whose length divides the divisor.
    run = math.gcd(a.multiple, b.offset)
    if a.stride < 0 or a.offset % run + a.stride * (lanes - 1) >= run:
        return None
    if a.base is None:
        return Index(a.offset // b.offset) if op == "div" else a._replace(offset=a.offset % b.offset)
    start = emit.register(a.lane(0).plus(-(a.offset % run)))
    if op == "div":
        return Index(0, emit.pure(f"udiv {start}, {b.offset}"), 1)
    return Index(a.offset % run, emit.pure(f"urem {start}, {b.offset}"), run, a.stride)


def binary(emit: Emitter, instruction: str, a: Register, b: Register) -> Register:
    """Emit an LLVM instruction of two operands, such as "add" or "icmp slt"."""
    dtype = dtypes.bool_ if instruction[1:4] == "cmp" else a.dtype
    return Register(emit.pure(f"{instruction} {a}, {b.text}"), dtype, a.lanes)


def select(emit: Emitter, condition: Register, a: Register, b: Register) -> Register:
    return Register(emit.pure(f"select {condition}, {a}, {b}"), a.dtype, a.lanes)


def both(emit: Emitter, a: Register, b: Register) -> Register:
    """Emit the logical and of two masks, folding constants."""
    if a.known is not None:
        return b if a.known else a
    return both(emit, b, a) if b.known is not None else binary(emit, "and", a, b)


def _like(x: Register, number: int | float) -> Register:
    """Return a constant with the type and lanes of `x`."""
    return constant(number, x.dtype, x.lanes)


def _intrinsic(emit: Emitter, name: str, *operands: Register) -> Register:
    x = operands[0]
    return emit.call(f"llvm.{name}.{mangled(x.dtype, x.lanes)}", operands, x.dtype, x.lanes)


def _float(emit: Emitter, op: str, *operands: Register) -> Register:
    x = operands[0]
    require_half_support(emit, x.dtype)
    if op in _FLOAT:
        return binary(emit, _FLOAT[op], *operands)
    if op in _FLOAT_COMPARISONS:
        return binary(emit, f"fcmp {_FLOAT_COMPARISONS[op]}", *operands)
    if op in _INTRINSICS:
        return _intrinsic(emit, _INTRINSICS[op], *operands)
    if op in _LIBRARY:
        name = op + "f" * (x.dtype == dtypes.float32)
        lanes = [[emit.register(emit.lane(operand, lane)) for operand in operands] for lane in range(x.lanes)]
        return emit.register(emit.from_lanes([emit.call(name, scalars, x.dtype, 1) for scalars in lanes]), x.lanes)
    if op == "neg":
        return Register(emit.pure(f"fneg {x}"), x.dtype, x.lanes)
    if op in ("maximum", "minimum"):
        return _extreme(emit, op, *operands)
    raise CompileError(f"the CPU has no instruction for {op}", emit.location)


def _extreme(emit: Emitter, op: str, a: Register, b: Register) -> Register:
    """Emit a float `maximum` or `minimum` that propagates NaN."""
    if emit.target.architecture == "aarch64":
        return _intrinsic(emit, op, a, b)
    # x86 has `a > b ? a : b` as one instruction, which passes on a NaN in `b` alone.
    if b.known is not None:
        a, b = b, a
    result = select(emit, binary(emit, "fcmp ogt" if op == "maximum" else "fcmp olt", a, b), a, b)
    if a.known is not None and not math.isnan(a.known):
        return result
    return select(emit, binary(emit, "fcmp uno", a, a), a, result)


def _integer(emit: Emitter, op: str, *operands: Register) -> Register:
    x = operands[0]
    sign = "s" if dtypes.is_signed(x.dtype) else "u"
    match op:
        case "add" | "sub" | "mul" | "and" | "or" | "xor":
            return binary(emit, op, *operands)
        case "eq" | "ne":
            return binary(emit, f"icmp {op}", *operands)
        case "lt" | "le":
            return binary(emit, f"icmp {sign}{op}", *operands)
        case "maximum" | "minimum":
            return _intrinsic(emit, sign + op[:3], *operands)
        case "neg":
            return binary(emit, "sub", _like(x, 0), x)
        case "abs":
            return _intrinsic(emit, "abs", x, constant(False, dtypes.bool_)) if sign == "s" else x
        case "not":
            return binary(emit, "xor", x, _like(x, -1))
        case "div" | "rem":
            return _divide(emit, sign + op, *operands)
    return _shift(emit, op, *operands)


def _divide(emit: Emitter, instruction: str, a: Register, b: Register) -> Register:
    """Emit an integer division or remainder that never traps."""
    if b.known is not None and b.known > 0:
        return binary(emit, instruction, a, b)
    # Dividing by 0 traps, and so does the least integer by -1. For both, the quotient is a * b and nothing remains.
    special = binary(emit, "icmp eq", b, _like(b, 0))
    if instruction[0] == "s":
        special = binary(emit, "or", special, binary(emit, "icmp eq", b, _like(b, -1)))
    result = binary(emit, instruction, a, select(emit, special, _like(b, 1), b))
    return select(emit, special, binary(emit, "mul", a, b), result) if instruction[1:] == "div" else result


def _shift(emit: Emitter, op: str, a: Register, count: Register) -> Register:
    """Emit a shift in which a count beyond the width shifts every bit out. LLVM's own would be poison."""
    last = _like(a, 8 * a.dtype.itemsize - 1)
    if op == "shr" and dtypes.is_signed(a.dtype):
        return binary(emit, "ashr", a, _intrinsic(emit, "umin", count, last))
    shifted = binary(emit, "shl" if op == "shl" else "lshr", a, count)
    return select(emit, binary(emit, "icmp ule", count, last), shifted, _like(a, 0))


def convert(emit: Emitter, instruction: str, x: Register, dtype: DType) -> Register:
    """Emit one of LLVM's conversion instructions, such as "sext"."""
    return Register(emit.pure(f"{instruction} {x} to {llvm_type(dtype, x.lanes)}"), dtype, x.lanes)


def cast(emit: Emitter, x: Register, to: DType) -> Register:
    """Emit `scalar.cast`."""
    if x.dtype == to:
        return x
    require_half_support(emit, x.dtype, to)
    if to == dtypes.bool_:
        return binary(emit, "fcmp une" if dtypes.is_float(x.dtype) else "icmp ne", x, _like(x, 0))
    if dtypes.float16 in (x.dtype, to) and dtypes.float32 not in (x.dtype, to):
        single = _round_to_odd(emit, x) if x.dtype == dtypes.float64 else cast(emit, x, dtypes.float32)
        return cast(emit, single, to)
    if dtypes.is_float(x.dtype):
        if dtypes.is_integer(to):
            return _saturate(emit, x, to)
        return convert(emit, "fpext" if to.itemsize > x.dtype.itemsize else "fptrunc", x, to)
    signed = dtypes.is_signed(x.dtype)
    if dtypes.is_float(to):
        return convert(emit, "sitofp" if signed else "uitofp", x, to)
    if x.dtype == dtypes.bool_ or to.itemsize > x.dtype.itemsize:
        return convert(emit, "sext" if signed else "zext", x, to)
    return emit.bitcast(x, to) if to.itemsize == x.dtype.itemsize else convert(emit, "trunc", x, to)


def _saturate(emit: Emitter, x: Register, to: DType) -> Register:
    """Convert a float to an integer, clamping it to the integer's range. NaN becomes 0."""
    signed, low, high = dtypes.is_signed(to), dtypes.lowest(to), dtypes.highest(to)
    ceiling = x.dtype.type(high)
    if int(ceiling) > high:
        ceiling = np.nextafter(ceiling, x.dtype.type(0))
    bounded = select(emit, binary(emit, "fcmp ord", x, x), x, _like(x, 0)) if signed else x
    for comparison, limit in (("fcmp ogt", _like(x, low)), ("fcmp olt", _like(x, float(ceiling)))):
        bounded = select(emit, binary(emit, comparison, bounded, limit), bounded, limit)
    if to.itemsize < 4:
        return convert(emit, "trunc", convert(emit, "fptosi", bounded, dtypes.int32), to)
    result = convert(emit, "fptosi" if signed else "fptoui", bounded, to)
    if int(ceiling) == high:
        return result
    return select(emit, binary(emit, "fcmp ogt", x, _like(x, float(ceiling))), _like(result, high), result)


def _round_to_odd(emit: Emitter, x: Register) -> Register:
    """Convert float64 to float32 by rounding to odd, so that rounding again to float16 is correct.

    The last bit of the result records whether any bit was lost.
    """
    lost = (1 << 29) - 1
    bits = emit.bitcast(x, dtypes.uint64)
    sticky = binary(emit, "add", binary(emit, "and", bits, _like(bits, lost)), _like(bits, lost))
    kept = binary(emit, "and", binary(emit, "or", bits, sticky), _like(bits, ~lost))
    return convert(emit, "fptrunc", emit.bitcast(kept, dtypes.float64), dtypes.float32)


def require_half_support(emit: Emitter, *types: DType) -> None:
    """Raise `CompileError` if one of the types is float16 and the target cannot convert it."""
    if dtypes.float16 in types and not emit.target.reads_float16:
        raise CompileError("float16 needs a processor with the F16C instructions", emit.location)
