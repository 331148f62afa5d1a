"""Tree ensembles on a CPU."""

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
    WALKS: constexpr,
    STEPS: constexpr,
    IS_DEEPER: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    """One row walks several trees at once, in scalar registers, to hide the loads' latency.

    Those trees stay in the first-level cache while the program's other rows walk them.

    Arguments:
        keys: [row, column], unsigned.
        table: the trees, as `kernels/trees.py` describes them.
        weights: [leaf, width], with a width that is a multiple of `COLUMNS`.
        out: [row, group, width].
        OP: reduces the weights of a group's trees.
        TREES: the trees in each group, a multiple of `WALKS`.
        WALKS: the trees that are walked at once.
        STEPS, IS_DEEPER: as for `find_leaves`.
        ROWS: the most rows that a program may get. They are shared out evenly.
        COLUMNS: the length of one tile of the width.

    Grid: (spans of rows, group, tiles of the width).
    """
    span, group, column = tl.cdiv(out.shape[0], tl.num_programs(0)), tl.program_id(1), tl.program_id(2) * COLUMNS
    first = tl.program_id(0) * span
    count = tl.minimum(span, out.shape[0] - first)
    totals = tl.scratch((ROWS, COLUMNS), weights.dtype)
    for row in range(count):
        totals.store([row, 0], tl.full((COLUMNS,), identity(OP, weights.dtype), weights.dtype), inside=True)
    for tree in range(0, TREES, WALKS):
        # A column of places, since the rows of a tile are apart: a vector of them would need gathers.
        roots = (group * TREES + tree + tl.arange(0, WALKS).to(tl.int64))[:, None] * PAIR
        for row in range(count):
            leaves = find_leaves(keys, table, first + row, roots, STEPS, IS_DEEPER)
            found = weights.load([leaves, column], [WALKS, COLUMNS], inside=True)
            reduced = tl.sum(found, 0) if OP == "add" else (tl.min if OP == "minimum" else tl.max)(found, 0)
            totals.store([row, 0], combine(OP, totals.load([row, 0], [COLUMNS], inside=True), reduced), inside=True)
    for row in range(count):
        out.store([first + row, group, column], totals.load([row, 0], [COLUMNS], inside=True))
