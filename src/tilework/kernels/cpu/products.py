"""Matrix product and direct convolution, for floats and for packed bytes.

The weights come as panels, [panel, depth, columns], and one program makes one register tile of the result. Programs
run down the rows of a block first, so a panel stays in cache, then across the panels, so the block of `x` does.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tilework.language as tl
from tilework.core.dtypes import DType
from tilework.kernels.geometry import Geometry
from tilework.kernels.movement import unravel
from tilework.language import Array, Tile, constexpr
from tilework.language.arrays import Index
from tilework.language.builtins import reduce_with
from tilework.language.jit import jit


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int  # how much of the summed axis one turn of the inner loop takes; it divides that axis
    prefetches: int  # the most cache lines of the next panel that one turn asks for
    packed: bool
    weight_bytes: int  # of an element of the panels in memory; 16-bit weights are widened as they are loaded
    fits: tuple[int, ...] = (0,)  # `pairs_fit` for each way to multiply bytes, the fastest first


class Guards(NamedTuple):
    """Decide, turn by turn, whether sums of bytes fit in 16 bits, which holds if the weights or the data are small.

    `masks` is [way, batch, panel, turn], with the bits of the data that rule a way out. `x` is the data again, with one
    element for each turn.
    """

    x: Array
    masks: Array


class Run(NamedTuple):
    """Which of the equal runs of the data and of a panel an inner loop takes."""

    length: Index
    batch: Index
    panel: Tile
    group: Index = 0
    tap: Index = 0
    fill: Any = None  # what padding reads as, if there is any


def repeated(byte: int, dtype: DType) -> int:
    """The integer of this type whose every byte is the low byte of `byte`."""
    return int.from_bytes(bytes([byte % 256] * dtype.itemsize), "little", signed=dtype.kind == "i")


@jit
def prefetch_next(panels: Array, panel: Tile, k: Index, T: constexpr) -> None:
    """Each tile of a block fetches its share of the next panel, so that memory works while the multipliers do."""
    if T.prefetches:
        line = 64 // T.weight_bytes
        pace = tl.minimum(tl.cdiv(T.columns, tl.num_programs(0)), line * T.prefetches // T.depth)
        for each in tl.static_range(T.prefetches):
            ahead = (tl.program_id(0) * panels.shape[1] + k) * pace + each * line
            panels.prefetch([panel + 1, 0, ahead])


@jit
def prefetch_results(out: Array, at: Sequence[Index], row_axis: int, T: constexpr) -> None:
    """What the store will write, and whatever its epilogue reads, arrives while the products are summed."""
    for row in tl.static_range(T.rows):
        for column in tl.static_range(0, T.columns, 64 if T.packed else 16):  # sums of bytes are mostly stored as bytes
            out.prefetch([index + row * (axis == row_axis) + column * (axis == 2) for axis, index in enumerate(at)])


@jit
def first_fitting(acc: Tile, operands: Sequence[Any], bits: Any, masks: Sequence[Tile], T: constexpr) -> Tile:
    """Each way loads its own operands, so that it reads them in place."""
    x, at, fill, panel, depth = operands
    if masks and bits & masks[0] != 0:
        return first_fitting(acc, operands, bits, masks[1:], T)
    a = x.load(at, [T.rows, T.depth], fill=fill, inside=fill is None)
    b = panel.load([depth, 0], [T.depth, T.columns], inside=True)
    return tl.dot(a, b, acc, packed=T.packed, pairs_fit=T.fits[-1 - len(masks)])


@jit
def add_run(
    acc: Tile, x: Array, at: Sequence[Index], run: Run, panels: Array, guards: Guards | None, T: constexpr
) -> Tile:
    """Add the products of a run of the last axis of `x`."""
    turns = run.length // T.depth
    for turn in range(turns):
        own, step = run.group * turns + turn, run.tap * turns + turn
        prefetch_next(panels[run.batch], run.panel, step * T.depth, T)
        operands = [x, [*at, own * T.depth], run.fill, panels[run.batch][run.panel], step * T.depth]
        if guards is None:
            acc = first_fitting(acc, operands, None, [], T)
        else:
            fill = None if run.fill is None else repeated(run.fill, guards.x.dtype)
            data = guards.x.load([*at, own], [T.rows, 1], fill=fill, inside=fill is None)
            ways = tl.static_range(len(T.fits) - 1)
            masks = [guards.masks.load([way, run.batch, run.panel, step], inside=True) for way in ways]
            acc = first_fitting(acc, operands, reduce_with("or", data, None, False), masks, T)
    return acc


@jit
def one_row(x: Array, panels: Array, out: Array, first: Tile, PANELS: constexpr, T: constexpr) -> None:
    """A single row by several panels at once, so that there are sums enough to keep the multipliers busy.

    Each sum takes its terms in order, as in a register tile, and so has the same bits.
    """
    places = tl.arange(0, PANELS * T.columns)[None, :]
    panel, column = tl.minimum(first + places // T.columns, panels.shape[0] - 1), places % T.columns
    acc = tl.zeros(places.shape, x.dtype)
    for k in range(x.shape[1]):
        acc = tl.dot(x.load([0, k], [1, 1], inside=True), panels.load([panel, k, column], inside=True), acc)
    sums = tl.scratch(places.shape, x.dtype)  # so that a loop can store them, with one copy of the epilogue
    sums.store([0, 0], acc)
    for start in range(0, PANELS * T.columns, T.columns):
        out.store([0, first * T.columns + start], sums.load([0, start], [1, T.columns], inside=True))


@jit
def matmul(
    x: Array, panels: Array, guards: Guards | None, out: Array, blocks: Index, ONE_ROW_PANELS: constexpr, T: constexpr
) -> None:
    """x [batch, rows, depth] by panels [batch, panel, depth, columns], to out [batch, rows, all columns].

    If `x` turns out to have one row, a program takes `ONE_ROW_PANELS` panels, unless that is 0.
    """
    batch, block, panel = tl.program_id(2) // blocks, tl.program_id(2) % blocks, tl.program_id(1)
    row = (block * tl.num_programs(0) + tl.program_id(0)) * T.rows
    if row >= x.shape[1]:
        return
    if ONE_ROW_PANELS and x.shape[1] == 1:
        if panel % ONE_ROW_PANELS == 0:
            one_row(x[batch], panels[batch], out[batch], panel, ONE_ROW_PANELS, T)
        return
    # Rows past the end repeat the last one, so that the loop needs no mask. The store leaves them out.
    rows = tl.minimum(row + tl.arange(0, T.rows)[:, None], x.shape[1] - 1)
    acc = tl.zeros([T.rows, T.columns], tl.int32 if T.packed else x.dtype)
    prefetch_results(out, [batch, row, panel * T.columns], 1, T)
    acc = add_run(acc, x, [batch, rows], Run(x.shape[2], batch, panel), panels, guards, T)
    out.store([batch, row, panel * T.columns], acc)


@jit
def any_inside(places: Sequence[Tile], sizes: Sequence[Index]) -> Tile:
    z, y, x = [(place >= 0) & (place < size) for place, size in zip(places, sizes, strict=True)]
    return reduce_with("or", z & y & x, None, False)


@jit
def conv(
    x: Array, panels: Array, guards: Guards | None, out: Array, window: Geometry,
    FILL: constexpr, SKIPS: constexpr, T: constexpr,
) -> None:  # fmt: skip
    """x [image, z, y, x, channels] by panels [group, panel, taps * its channels, columns], to out [pixel, group, :].

    The rows of a tile are consecutive output pixels. `FILL` is what padding reads as, or None if there is none.
    `SKIPS` leaves out a tap at which all of the tile's rows read padding.
    """
    row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * T.rows
    if row >= out.shape[0]:
        return
    channels = x.shape[4] // out.shape[1]
    group, panel = unravel(tl.program_id(1), panels.shape[:2])
    pixels = tl.minimum(row + tl.arange(0, T.rows)[:, None], out.shape[0] - 1)
    image, *places = unravel(pixels, [x.shape[0], *window.outputs])
    z, y, w = [place * window.strides[axis] - window.before[axis] for axis, place in enumerate(places)]
    depth_taps, height_taps, width_taps = window.taps
    acc = tl.zeros([T.rows, T.columns], tl.int32 if T.packed else x.dtype)
    prefetch_results(out, [row, group, panel * T.columns], 0, T)
    for kz in range(depth_taps):
        for ky in range(height_taps):
            for kw in range(width_taps):
                tap = (kz * height_taps + ky) * width_taps + kw
                at = [image, z + kz * window.dilations[0], y + ky * window.dilations[1], w + kw * window.dilations[2]]
                if not SKIPS or any_inside(at[1:], x.shape[1:4]):
                    acc = add_run(acc, x, at, Run(channels, group, panel, group, tap, FILL), panels, guards, T)
    out.store([row + tl.arange(0, T.rows)[:, None], group, panel * T.columns], acc)
