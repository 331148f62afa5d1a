"""Kernels that move elements. With a fused prologue, `copy` is also every element-wise kernel."""

from collections.abc import Sequence

import tilework.language as tl
from tilework.language import Array, Tile, constexpr
from tilework.language.arrays import Index
from tilework.language.jit import jit


@jit
def unravel(flat: Tile, sizes: Sequence[Index]) -> list[Tile]:
    """An index for each axis. Only the first is out of range when `flat` is."""
    indices: list[Tile] = []
    for size in reversed(sizes[1:]):
        indices, flat = [flat % size, *indices], flat // size
    return [flat, *indices] if sizes else []


@jit
def copy(x: Array, out: Array, ROWS: constexpr, COLUMNS: constexpr, SPAN: constexpr) -> None:
    """One program takes `SPAN` columns of `ROWS` rows."""
    start, row = tl.program_id(0) * SPAN, tl.program_id(1) * ROWS
    for column in range(start, tl.minimum(start + SPAN, out.shape[1]), COLUMNS):
        out.store([row, column], x.load([row, column], [ROWS, COLUMNS], fill=None))


@jit
def transpose(x: Array, out: Array, SIDE: constexpr, SPAN: constexpr) -> None:
    """[batch, rows, columns] to [batch, columns, rows], by squares, so that both sides are touched in whole vectors.

    One program takes `SPAN` rows, which are then still in cache for the next columns.
    """
    column, start, batch = tl.program_id(0) * SIDE, tl.program_id(1) * SPAN, tl.program_id(2)
    for row in range(start, tl.minimum(start + SPAN, x.shape[1]), SIDE):
        out.store([batch, column, row], tl.trans(x.load([batch, row, column], [SIDE, SIDE], fill=None)))


@jit
def pad(x: Array, fill: Array, out: Array, before: Sequence[Index], COLUMNS: constexpr) -> None:
    """One program takes one row. A load that is clipped at the edges is all that padding needs."""
    at = unravel(tl.program_id(0), out.shape[:-1])
    source = [index - amount for index, amount in zip(at, before[:-1], strict=True)]
    value = fill.load([])
    for column in range(0, out.shape[-1], COLUMNS):
        out.store([*at, column], x.load([*source, column - before[-1]], [COLUMNS], fill=value))


@jit
def checked(indices: Tile, length: Index) -> Tile:
    """Indices from data, with the negative ones counted from the end. One that is out of range fails the run."""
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
    """out[outer, entry, :] = x[outer, indices[entry], :]."""
    entry, outer = tl.program_id(0), tl.program_id(1)
    row = checked(indices.load([entry]), x.shape[1])
    for column in range(0, out.shape[2], COLUMNS):
        out.store([outer, entry, column], x.load([outer, row, column], [COLUMNS], fill=None))


@jit
def gather_elements(x: Array, indices: Array, out: Array, COLUMNS: constexpr) -> None:
    """out[outer, entry] = x[outer, indices[entry]]."""
    entry, outer = tl.program_id(0) * COLUMNS, tl.program_id(1)
    places = checked(indices.load([entry], [COLUMNS]), x.shape[1])
    out.store([outer, entry], x.load([outer, places], [COLUMNS], fill=None))
