"""Cumulative sums and products."""

import tilework.language as tl
from tilework.kernels.reduce_ops import combine, identity
from tilework.language import Array, constexpr
from tilework.language.jit import jit


@jit
def scan(x: Array, out: Array, OP: constexpr, BLOCK: constexpr) -> None:
    """An inclusive scan along the middle axis, such as a cumulative sum. Each program walks that axis in order.

    Arguments:
        x, out: [outer, length, column].
        OP: the name of the operation, such as "add" or "mul".
        BLOCK: the columns in one tile.

    Grid: (tiles of columns, outer).
    """
    column, outer = tl.program_id(0) * BLOCK, tl.program_id(1)
    total = tl.full([BLOCK], identity(OP, x.dtype), x.dtype)
    for row in range(x.shape[1]):
        total = combine(OP, total, x.load([outer, row, column], [BLOCK], fill=None))
        out.store([outer, row, column], total)
