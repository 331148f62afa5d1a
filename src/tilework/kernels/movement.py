"""Kernels that move elements: copy, transpose, pad and gather."""

from collections.abc import Sequence

import tilework.language as tl
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit


@jit
def unravel(flat: Tile, sizes: Sequence[Index]) -> list[Tile]:
    """Split a row-major position into an index for each axis. Only the first index can be out of range."""
    indices: list[Tile] = []
    for size in reversed(sizes[1:]):
        indices, flat = [flat % size, *indices], flat // size
    return [flat, *indices] if sizes else []


@jit
def copy(x: Array, out: Array, ROWS: constexpr, COLUMNS: constexpr, SPAN: constexpr) -> None:
    """Copy `x` to `out`. With a prologue fused into `x`, this is also every element-wise kernel.

    Arguments:
        x, out: [row, column].
        ROWS, COLUMNS: the shape of one tile.
        SPAN: the columns that one program takes, a multiple of `COLUMNS`.

    Grid: (spans of columns, tiles of rows).
    """
    start, row = tl.program_id(0) * SPAN, tl.program_id(1) * ROWS
    for column in range(start, tl.minimum(start + SPAN, out.shape[1]), COLUMNS):
        out.store([row, column], x.load([row, column], [ROWS, COLUMNS], fill=None))


@jit
def transpose(x: Array, out: Array, SIDE: constexpr, SPAN: constexpr) -> None:
    """Swap the last two axes. It moves square tiles, so that it both reads and writes whole vectors.

    Arguments:
        x: [batch, row, column].
        out: [batch, column, row].
        SIDE: the side of a tile.
        SPAN: the rows that one program takes, a multiple of `SIDE`. They are still in cache for the next columns.

    Grid: (tiles of columns, spans of rows, batch).
    """
    column, start, batch = tl.program_id(0) * SIDE, tl.program_id(1) * SPAN, tl.program_id(2)
    for row in range(start, tl.minimum(start + SPAN, x.shape[1]), SIDE):
        out.store([batch, column, row], tl.trans(x.load([batch, row, column], [SIDE, SIDE], fill=None)))


@jit
def pad(
    x: Array, fill: Array, out: Array, before: Sequence[Index], COLUMNS: constexpr, ROWS: constexpr, PREFETCH: constexpr
) -> None:
    """Pad `x` with a constant, or crop it. A load that is clipped at the edges does all the work.

    Arguments:
        x, out: [..., row, column], of any one rank.
        fill: an array with no axes, which holds the constant.
        before: for each axis, the padding before `x`. A negative amount crops.
        COLUMNS: the length of one tile.
        ROWS: the rows that one program takes.
        PREFETCH: for each cache line of a tile, how many elements ahead to fetch. It may be empty.

    Grid: (spans of rows, all the axes of `out` before its rows).
    """
    start, at = tl.program_id(0) * ROWS, unravel(tl.program_id(1), out.shape[:-2])
    source = [index - amount for index, amount in zip(at, before[:-2], strict=True)]
    value = fill.load([])
    for row in range(start, tl.minimum(start + ROWS, out.shape[-2])):
        for column in range(0, out.shape[-1], COLUMNS):
            for ahead in PREFETCH:
                x.prefetch([*source, row - before[-2], column - before[-1] + ahead])
                out.prefetch([*at, row, column + ahead])
            out.store(
                [*at, row, column], x.load([*source, row - before[-2], column - before[-1]], [COLUMNS], fill=value)
            )


@jit
def checked_indices(indices: Tile, length: Index) -> Tile:
    """Check indices that come from data, and count the negative ones from the end. One out of range fails the run."""
    index = indices.to(tl.int64)
    inside = (index >= -length) & (index < length)
    if index.shape:
        if not tl.min(inside):
            tl.check(False, tl.max(tl.where(inside, -(2**63), index)))
    else:
        tl.check(inside, index)
    return tl.where(index < 0, index + length, index)


@jit
def gather(x: Array, indices: Array, out: Array, COLUMNS: constexpr) -> None:
    """Gather rows: out[outer, entry, :] = x[outer, indices[entry], :].

    Arguments:
        x: [outer, length, column].
        indices: [entry]. A negative one counts from the end, and one out of range fails the run.
        out: [outer, entry, column].
        COLUMNS: the length of one tile.

    Grid: (entry, outer).
    """
    entry, outer = tl.program_id(0), tl.program_id(1)
    row = checked_indices(indices.load([entry]), x.shape[1])
    for column in range(0, out.shape[2], COLUMNS):
        out.store([outer, entry, column], x.load([outer, row, column], [COLUMNS], fill=None))


@jit
def gather_elements(x: Array, indices: Array, out: Array, COLUMNS: constexpr) -> None:
    """Gather single elements: out[outer, entry] = x[outer, indices[entry]].

    Arguments:
        x: [outer, length].
        indices: [entry]. A negative one counts from the end, and one out of range fails the run.
        out: [outer, entry].
        COLUMNS: the entries in one tile.

    Grid: (tiles of entries, outer).
    """
    entry, outer = tl.program_id(0) * COLUMNS, tl.program_id(1)
    places = checked_indices(indices.load([entry], [COLUMNS]), x.shape[1])
    out.store([outer, entry], x.load([outer, places], [COLUMNS], fill=None))
