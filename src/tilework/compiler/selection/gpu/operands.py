"""Puts the operands of a matmul, convolution or attention in the form that its GPU kernel reads."""

from tilework.compiler.dataflow import Dataflow
from tilework.compiler.expressions import Expr
from tilework.compiler.packing import Int8Words, Weight
from tilework.compiler.selection.operands import as_words, bfloat16_bits, constant_value, laid_out, widened
from tilework.core import dtypes
from tilework.graph.nodes import BYTES
from tilework.system.stored_types import dtype_named


def in_one_type(*factors: Expr) -> list[Expr]:
    """The factors as a kernel multiplies them: 16-bit floats are widened, unless all factors have that type."""
    return list(factors if len({x.dtype for x in factors}) == 1 else map(widened, factors))


def as_bits(*factors: Expr) -> list[Expr]:
    """The factors in a type that can be laid out: as uint16 if all are bfloat16. `retyped` undoes this."""
    return list(map(bfloat16_bits, factors) if all(dtypes.is_bfloat16(x.dtype) for x in factors) else factors)


def retyped(x: Expr) -> Expr:
    """An operand that has been laid out, in the type that its kernel reads."""
    return x.bitcast(dtype_named("bfloat16")) if x.dtype == dtypes.uint16 else x


def along_last_axis(flow: Dataflow, x: Expr) -> Expr:
    """Lay out an operand whose last axis is summed.

    Bytes become 32-bit words, and a constant is packed ahead of time.
    """
    value = constant_value(x)
    if x.dtype in BYTES:
        return as_words(flow, x) if value is None else Expr.constant(Weight(value, Int8Words()))
    return x if value is None and x.is_cheap else laid_out(flow, x)  # many programs load each element
