"""Tree ensembles, walked without a branch: a step is four loads, a comparison and an addition.

The trees are one table of unsigned integers, in which a *place* is an index. The two children of a split are adjacent
places, and each has four fields that are two apart, so both share half a cache line:

    column column' bound bound' next next' leaf leaf'

From a place, a row goes to `next + (key[column] < bound)`. A leaf has a bound of 0 and is its own `next`, so a walk
that has ended stays where it is. The root of tree `t` is at `t * PAIR`.
"""

import tilework.language as tl
from tilework.kernels.reduce_ops import combine, identity
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit

COLUMN, BOUND, NEXT, LEAF, PAIR = 0, 2, 4, 6, 8


@jit
def find_leaves(keys: Array, table: Array, rows: Index, places: Tile, STEPS: constexpr, IS_DEEPER: constexpr) -> Tile:
    """Walk from each of `places` to a leaf, and return the leaves' numbers.

    It takes `STEPS` steps. If a tree `IS_DEEPER`, it repeats that until every walk has ended.
    """
    walking = True
    while walking:
        for _ in range(STEPS):
            key = keys.load([rows, table.load([places + COLUMN], inside=True)], inside=True)
            is_below = key < table.load([places + BOUND], inside=True)
            places = (table.load([places + NEXT], inside=True) + is_below.to(table.dtype)).to(tl.int64)
        walking = tl.max(table.load([places + NEXT], inside=True).to(tl.int64) != places) if IS_DEEPER else False
    return table.load([places + LEAF], inside=True)


@jit
def trees_by_row(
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
    """A tree ensemble on a CPU. One row walks several trees at once, in scalar registers, to hide the loads' latency.

    Those trees stay in the first-level cache while the program's other rows walk them.

    Arguments:
        keys: [row, column], unsigned.
        table: the trees, as this module describes them.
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


@jit
def trees_by_tile(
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
    """A tree ensemble on a GPU. A tile of `ROWS` rows walks one tree after another, with a row to a thread.

    The other arguments are as for `trees_by_row`.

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
