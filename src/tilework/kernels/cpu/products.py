"""Matrix product and direct convolution, for floats and for packed bytes.

The weights come as panels, [panel, depth, columns], and one program makes one register tile of the result. Programs
run down the rows of a block first, so a panel stays in cache, then across the panels, so the block of `x` does.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tilework.language as tl
from tilework.kernels.geometry import Geometry
from tilework.kernels.movement import unravel
from tilework.language import Array, Tile, constexpr
from tilework.language.arrays import Index
from tilework.language.jit import jit


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int  # how much of the summed axis one turn of the inner loop takes; it divides that axis
    prefetches: int  # the most cache lines of the next panel that one turn asks for
    packed: bool
    pairs_fit: bool


class Residual(NamedTuple):
    """The parts of int8 weights that were taken out of the panels so that no pair of products can saturate.

    For each panel and tap, the entries from `starts[n]` to `starts[n + 1]` each give a row of weights and its depth.
    """

    starts: Array
    depths: Array
    weights: Array


@jit
def prefetch_next(panels: Array, panel: Tile, k: Index, T: constexpr) -> None:
    """Each tile of a block fetches its share of the next panel, so that memory works while the multipliers do."""
    if T.prefetches:
        line = 64 // panels.dtype.itemsize
        pace = tl.minimum(tl.cdiv(T.columns, tl.num_programs(0)), line * T.prefetches // T.depth)
        for each in tl.static_range(T.prefetches):
            ahead = (tl.program_id(0) * panels.shape[1] + k) * pace + each * line
            panels.prefetch([panel + 1, 0, ahead])


@jit
def add_residual(
    acc: Tile,
    x: Array,
    at: Sequence[Index],
    start: Index,
    length: Index,
    residual: Residual,
    run: Tile,
    fill: constexpr,
) -> Tile:
    rows, columns = acc.shape
    for entry in range(residual.starts.load([run], inside=True), residual.starts.load([run + 1], inside=True)):
        k = tl.minimum(residual.depths.load([entry], inside=True).to(tl.int64), length - 1)
        a = x.load([*at, start + k], [rows, 1], fill=fill, inside=fill is None)
        acc = tl.dot(a, residual.weights.load([entry, 0], [1, columns], inside=True), acc, packed=True, pairs_fit=True)
    return acc


@jit
def matmul(x: Array, panels: Array, residual: Residual | None, out: Array, T: constexpr, blocks: Index) -> None:
    """x [batch, rows, depth] by panels [batch, panel, depth, columns], to out [batch, rows, all columns]."""
    batch, block, panel = tl.program_id(2) // blocks, tl.program_id(2) % blocks, tl.program_id(1)
    row = (block * tl.num_programs(0) + tl.program_id(0)) * T.rows
    if row >= x.shape[1]:
        return
    # Rows past the end repeat the last one, so that the loop needs no mask. The store leaves them out.
    rows = tl.minimum(row + tl.arange(0, T.rows)[:, None], x.shape[1] - 1)
    acc = tl.zeros([T.rows, T.columns], tl.int32 if T.packed else x.dtype)
    for k in range(0, x.shape[2], T.depth):
        prefetch_next(panels[batch], panel, k, T)
        a = x.load([batch, rows, k], [T.rows, T.depth], inside=True)
        b = panels.load([batch, panel, k, 0], [T.depth, T.columns], inside=True)
        acc = tl.dot(a, b, acc, packed=T.packed, pairs_fit=T.pairs_fit)
    if residual is not None:
        acc = add_residual(acc, x, [batch, rows], 0, x.shape[2], residual, panel, None)
    out.store([batch, row, panel * T.columns], acc)


@jit
def conv(
    x: Array, panels: Array, residual: Residual | None, out: Array, window: Geometry, FILL: constexpr, T: constexpr
) -> None:
    """x [image, z, y, x, channels] by panels [panel, taps * channels per group, columns], to out [pixel, group, :].

    The rows of a tile are consecutive output pixels. `FILL` is what padding reads as, or None if there is none.
    """
    panel, row = tl.program_id(1), (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * T.rows
    if row >= out.shape[0]:
        return
    channels, group_panels = x.shape[4] // out.shape[1], tl.cdiv(out.shape[2], T.columns)
    group = panel // group_panels
    pixels = tl.minimum(row + tl.arange(0, T.rows)[:, None], out.shape[0] - 1)
    image, *places = unravel(pixels, [x.shape[0], *window.outputs])
    z, y, w = [place * window.strides[axis] - window.before[axis] for axis, place in enumerate(places)]
    depth_taps, height_taps, width_taps = window.taps
    acc = tl.zeros([T.rows, T.columns], tl.int32 if T.packed else x.dtype)
    for kz in range(depth_taps):
        for ky in range(height_taps):
            for kw in range(width_taps):
                tap = (kz * height_taps + ky) * width_taps + kw
                at = [image, z + kz * window.dilations[0], y + ky * window.dilations[1], w + kw * window.dilations[2]]
                for k in range(0, channels, T.depth):
                    prefetch_next(panels, panel, tap * channels + k, T)
                    a = x.load([*at, group * channels + k], [T.rows, T.depth], fill=FILL, inside=FILL is None)
                    b = panels.load([panel, tap * channels + k, 0], [T.depth, T.columns], inside=True)
                    acc = tl.dot(a, b, acc, packed=T.packed, pairs_fit=T.pairs_fit)
                if residual is not None:
                    run = panel * depth_taps * height_taps * width_taps + tap
                    acc = add_residual(acc, x, at, group * channels, channels, residual, run, FILL)
    out.store([row + tl.arange(0, T.rows)[:, None], group, panel % group_panels * T.columns], acc)
