"""Splits an address into the part that a loop changes and the part that can be computed before it.

A device's compiler does not do so by itself, since it would have to multiply sums out and regroup them.
"""

import functools
from dataclasses import replace

import numpy as np

from tilework.tile import ir

ZERO = ir.Constant(np.int64(0))
_Parts = tuple[ir.Value, ir.Value]


def split_offset(access: ir.Access, loop: ir.For) -> _Parts:
    """Return two values whose sum is the access's offset: one that the loop leaves alone, and the rest.

    They belong to no block. The first is safe to compute even if the loop never runs.
    """
    changing: set[ir.Op] = {loop.index, *loop.carried}
    for op in loop.body.walk():
        if isinstance(op, ir.If):
            changing.update(op.results)
        elif isinstance(op, ir.Load) or not changing.isdisjoint(op.operands):
            changing.add(op)

    @functools.cache
    def split(value: ir.Value) -> _Parts:
        if value not in changing:
            return value, ZERO
        match value if value.shape else None:
            case ir.Elementwise("add" | "sub" as op, (a, b)):
                return _combined(op, split(a), split(b))
            case ir.Elementwise("mul", (a, b)) if a not in changing or b not in changing:
                (fixed, moving), factor = (split(b), a) if b in changing else (split(a), b)
                return _apply("mul", fixed, factor), _apply("mul", moving, factor)
            case ir.Broadcast(x):
                return split(x)
            case ir.Rearrange(x) as moved:
                fixed, moving = (replace(moved, x=part) if part.shape else part for part in split(x))
                return fixed, moving
        return ZERO, value

    return _combined("add", split(access.row), split(access.column))


def _combined(op: str, a: _Parts, b: _Parts) -> _Parts:
    return _apply(op, a[0], b[0]), _apply(op, a[1], b[1])


def _apply(op: str, a: ir.Value, b: ir.Value) -> ir.Value:
    if b is ZERO or (op == "mul" and a is ZERO):
        return a
    return b if op == "add" and a is ZERO else ir.Elementwise(op, (a, b))
