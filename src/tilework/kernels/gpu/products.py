"""Matrix product and convolution, for floats, halves and packed bytes. One program makes one tile of the result.

A convolution is the same product, whose left operand is gathered from the image as it is needed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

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
    depth: int
    packed: bool
    transposed: bool  # the weights are [columns, depth], and not [depth, columns]


@jit
def weights_tile(weights: Array, column: Tile, k: Index, T: constexpr) -> Tile:
    if T.transposed:
        return weights.load([column, k], [T.columns, T.depth])
    return weights.load([k, column], [T.depth, T.columns])


@jit
def sum_products(
    rows_tile: Callable[..., Tile], source: Sequence[Any], weights: Array, column: Tile, out: Array, T: constexpr
) -> Tile:
    """The next tiles are loaded before the current ones are multiplied, which hides the latency of memory."""
    acc = tl.zeros([T.rows, T.columns], out.dtype)
    a, b = rows_tile(*source, 0, T), weights_tile(weights, column, 0, T)
    for k in range(0, weights.shape[T.transposed], T.depth):
        next_a, next_b = rows_tile(*source, k + T.depth, T), weights_tile(weights, column, k + T.depth, T)
        acc = tl.dot(a, tl.trans(b) if T.transposed else b, acc, packed=T.packed)
        a, b = next_a, next_b
    return acc


@jit
def matrix_tile(x: Array, row: Tile, k: Index, T: constexpr) -> Tile:
    return x.load([row, k], [T.rows, T.depth])


@jit
def matmul(x: Array, weights: Array, out: Array, T: constexpr) -> None:
    """Every array has a batch axis first."""
    column, row, batch = tl.program_id(0) * T.columns, tl.program_id(1) * T.rows, tl.program_id(2)
    out.store([batch, row, column], sum_products(matrix_tile, [x[batch], row], weights[batch], column, out, T))


@jit
def window_tile(
    x: Array, corner: Sequence[Tile], window: Geometry, channels: int, group: Tile, fill: Tile, k: Index, T: constexpr
) -> Tile:
    if channels % T.depth == 0:  # the tile lies within one tap, which is then worked out once
        *tap, channel = unravel(k + tl.zeros([], tl.int64), [*window.taps, channels])
        channel += tl.arange(0, T.depth)[None, :]
    else:
        *tap, channel = unravel(k + tl.arange(0, T.depth)[None, :], [*window.taps, channels])
    # Past the last tap the weights are zero, but an infinity in the image would still make a NaN of them.
    channel = tl.where(tap[0] < window.taps[0], 0, -x.shape[4]) + group * channels + channel
    place = [corner[axis + 1] + tap[axis] * window.dilations[axis] for axis in tl.static_range(3)]
    return x.load([corner[0], *place, channel], [T.rows, T.depth], fill=fill)


@jit
def conv(x: Array, weights: Array, fill: Array, out: Array, window: Geometry, T: constexpr) -> None:
    """x [image, z, y, x, channels] by weights [group, filter, taps * channels per group], to out [pixel, group, :]."""
    column, group = tl.program_id(0) * T.columns, tl.program_id(2)
    pixels = tl.program_id(1) * T.rows + tl.arange(0, T.rows)[:, None]
    image, *places = unravel(pixels, [x.shape[0], *window.outputs])
    corner = [image, *[place * window.strides[axis] - window.before[axis] for axis, place in enumerate(places)]]
    source = [x, corner, window, x.shape[4] // out.shape[1], group, fill.load([])]
    out.store([pixels, group, column], sum_products(window_tile, source, weights[group], column, out, T))
