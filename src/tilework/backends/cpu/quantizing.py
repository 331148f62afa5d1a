"""Recognises the rounding of float32 to uint8, as in requantization, and emits x86's short sequence for it.

Rounding, clamping, converting and narrowing one after another take eleven instructions on AVX2. But the conversion
itself rounds, and the instructions that narrow also saturate, which leaves six.
"""

from collections.abc import Container
from typing import NamedTuple

from tilework.backends.cpu.arithmetic import binary, convert, select
from tilework.backends.cpu.chunks import Register, constant, mangled
from tilework.backends.cpu.emitter import Emitter
from tilework.core import dtypes
from tilework.core.target import CpuTarget
from tilework.tile import ir

# By lanes. They round to the nearest even integer, and give the least int32 for a NaN or what is out of range.
_CONVERSIONS = {4: "llvm.x86.sse2.cvtps2dq", 8: "llvm.x86.avx.cvt.ps2dq.256"}


class Quantization(NamedTuple):
    """The operands of `uint8(round(x) + zero)`, where `zero` is a whole number from 0 to 255, or None."""

    x: ir.Value
    zero: ir.Value | None


def as_quantization(value: ir.Value, target: CpuTarget, lanes: int, held: Container[ir.Value]) -> Quantization | None:
    """Match a cast that `quantize` can emit for a chunk of so many lanes.

    The steps before the cast must not be `held`, since their own operands may be gone by now.
    """
    if target.architecture != "x86_64" or lanes != target.lanes or lanes not in _CONVERSIONS:
        return None
    match value:
        case ir.Cast(source, dtypes.uint8, False) if source.dtype == dtypes.float32 and source not in held:
            match source:
                case ir.Elementwise("round", (x,)):
                    return Quantization(x, None)
                case ir.Elementwise("add", (ir.Elementwise("round", (x,)) as rounded, zero)) if rounded not in held:
                    return Quantization(x, zero) if _holds_a_byte(zero) else None
    return None


def quantize(emit: Emitter, x: Register, zero: Register | None) -> Register:
    """Emit a `Quantization`. As in any cast, a NaN becomes 0."""
    lanes = x.lanes
    most = constant(255, x.dtype, lanes)
    bounded = select(emit, binary(emit, "fcmp olt", most, x), most, x)
    whole = emit.call(_CONVERSIONS[lanes], [bounded], dtypes.int32, lanes)
    if zero is not None:
        whole = binary(emit, "add", whole, convert(emit, "fptosi", zero, dtypes.int32))
    for name, limit in (("smax", 0), ("smin", 255)):
        operands = [whole, constant(limit, dtypes.int32, lanes)]
        whole = emit.call(f"llvm.{name}.{mangled(dtypes.int32, lanes)}", operands, dtypes.int32, lanes)
    return convert(emit, "trunc", whole, dtypes.uint8)


def _holds_a_byte(value: ir.Value) -> bool:
    match value:
        case ir.Broadcast(x):
            return _holds_a_byte(x)
        case ir.Cast(x, _, False):
            return x.dtype == dtypes.uint8
        case ir.Constant():
            return value.value.item() in range(256)
    return False
