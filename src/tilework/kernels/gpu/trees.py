"""Tree ensembles on a GPU."""

import tilework.language as tl
from tilework.kernels.reduce_ops import combine, identity
from tilework.kernels.trees import PAIR, find_leaves
from tilework.language import Array, constexpr
from tilework.language.jit import jit


@jit
def trees(
    keys: Array,
    table: Array,
    weights: Array,
    out: Array,
    OP: constexpr,
    TREES: constexpr,
    STEPS: constexpr,
    IS_DEEPER: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    """A tile of `ROWS` rows walks one tree after another, with a row to a thread.

    The other arguments are as in `kernels/cpu/trees.py`.

    Grid: (tiles of rows, group, tiles of the width).
    """
    first, group, column = tl.program_id(0) * ROWS, tl.program_id(1), tl.program_id(2) * COLUMNS
    rows = tl.minimum(first + tl.arange(0, ROWS), out.shape[0] - 1)[:, None]
    totals = tl.full((ROWS, COLUMNS), identity(OP, weights.dtype), weights.dtype)
    for tree in range(TREES):
        roots = tl.zeros((ROWS, 1), tl.int64) + (group * TREES + tree) * PAIR
        leaves = find_leaves(keys, table, rows, roots, STEPS, IS_DEEPER)
        totals = combine(OP, totals, weights.load([leaves, column], [ROWS, COLUMNS], inside=True))
    out.store([first, group, column], totals[:, None, :])
