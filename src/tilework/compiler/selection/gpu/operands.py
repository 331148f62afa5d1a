"""Puts the operands of a matmul, convolution or attention in the form that its GPU kernel reads."""

from tilework.compiler.dataflow import Dataflow
from tilework.compiler.expressions import Expr
from tilework.compiler.packing import Int8Words, Weight
from tilework.compiler.selection.operands import as_words, constant_value, laid_out, widened
from tilework.core import dtypes
from tilework.graph.nodes import BYTES


def in_one_type(*factors: Expr) -> list[Expr]:
    """The factors as a kernel multiplies them: as float16 if all of them are, and else with 16-bit floats widened."""
    return list(factors if all(x.dtype == dtypes.float16 for x in factors) else map(widened, factors))


def along_last_axis(flow: Dataflow, x: Expr) -> Expr:
    """Lay out an operand whose last axis is summed.

    Bytes become 32-bit words, and a constant is packed ahead of time.
    """
    value = constant_value(x)
    if x.dtype in BYTES:
        return as_words(flow, x) if value is None else Expr.constant(Weight(value, Int8Words()))
    return x if value is None and x.is_cheap else laid_out(flow, x)  # many programs load each element
