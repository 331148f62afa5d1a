"""The walk through decision trees, which has no branch: a step is four loads, a comparison and an addition.

The trees are one table of unsigned integers, in which a *place* is an index. The two children of a split are adjacent
places, and each has four fields that are two apart, so both share half a cache line:

    column column' bound bound' next next' leaf leaf'

From a place, a row goes to `next + (key[column] < bound)`. A leaf has a bound of 0 and is its own `next`, so a walk
that has ended stays where it is. The root of tree `t` is at `t * PAIR`.
"""

import tilework.language as tl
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
