"""Floating-point contraction: decides which products and sums become fused multiply-adds.

LLVM would decide this anew in each copy of the code, such as those for a whole tile and for one at an edge. A row's
bits would then depend on the tile that it falls in.
"""

from collections import Counter
from typing import NamedTuple

from tilework.core import dtypes
from tilework.tile import ir


class MultiplyAdd(NamedTuple):
    """The operands of `a * b + c`. The one at position `negated`, if any, is negated first."""

    operands: tuple[ir.Value, ...]
    negated: int | None


def multiply_adds(function: ir.Function, deferred: set[ir.Value]) -> dict[ir.Value, MultiplyAdd]:
    """Find what to emit as fused multiply-adds: each `fma`, and some sums and differences.

    A sum's product must have no other use, and must be deferred or scalar, so that its factors are still available.
    """
    ops = list(function.body.walk())
    uses = Counter(operand for op in ops for operand in op.operands)
    uses.update(value for op in ops for block in op.blocks for value in block.yields)
    found: dict[ir.Value, MultiplyAdd] = {}
    for op in ops:
        if isinstance(op, ir.Elementwise) and op.op == "fma":
            found[op] = MultiplyAdd(op.arguments, None)
        if not (isinstance(op, ir.Elementwise) and op.op in ("add", "sub") and dtypes.is_float(op.dtype)):
            continue
        for side, term in enumerate(op.arguments):
            while isinstance(term, ir.Broadcast) and uses[term] == 1:
                term = term.x
            if _may_fuse(term) and uses[term] == 1 and (term in deferred or not op.shape):
                negated = None if op.op == "add" else 0 if side else 2
                found[op] = MultiplyAdd((*term.operands, op.arguments[1 - side]), negated)
                break
    return found


def _may_fuse(term: ir.Value) -> bool:
    """Whether a term is a product that may be fused into a sum.

    A dequantized value may not: it is rounded by itself, so that requantization gives the same bits on every CPU.
    """
    return isinstance(term, ir.Elementwise) and term.op == "mul" and not any(map(_is_converted_integer, term.arguments))


def _is_converted_integer(value: ir.Value) -> bool:
    match value:
        case ir.Broadcast(x) | ir.Rearrange(x):
            return _is_converted_integer(x)
        case ir.Cast(x, to, False):
            return dtypes.is_integer(x.dtype) and dtypes.is_float(to)
    return False
