"""Scatter: write or accumulate rows at indices that come from data."""

import tilework.language as tl
from tilework.kernels.movement import checked_indices
from tilework.kernels.reduce_ops import combine
from tilework.language import Array, constexpr
from tilework.language.jit import jit


@jit
def scatter(indices: Array, updates: Array, old: Array, out: Array, OP: constexpr, BLOCK: constexpr) -> None:
    """Scatter rows in place: out[outer, indices[outer, entry], :] takes updates[outer, entry, :].

    One program makes all the updates to its columns, in order, so repeated indices cannot race.

    Arguments:
        indices: [outer, entry]. A negative one counts from the end, and one out of range fails the run.
        updates: [outer, entry, column].
        old, out: [outer, length, column]. They are the same memory, for reading and for writing.
        OP: "add", "mul", "maximum" or "minimum" to combine an update with the old row, or None to replace the row.
        BLOCK: the columns in one tile.

    Grid: (tiles of columns, outer).
    """
    column, outer = tl.program_id(0) * BLOCK, tl.program_id(1)
    for entry in range(indices.shape[1]):
        at = [outer, checked_indices(indices.load([outer, entry]), out.shape[1]), column]
        update = updates.load([outer, entry, column], [BLOCK], fill=None)
        out.store(at, combine(OP, old.load(at, [BLOCK], fill=None), update) if OP else update)
