"""Convolution with 3 x 3 taps by Winograd's method, which needs up to four times fewer multiplications.

The image is cut into overlapping patches. Each is transformed to 16 or 36 points, every point is a matrix product with
transformed weights, and the products are transformed back to a square of outputs. Bytes are transformed exactly, as
pairs of int16 in a word.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tilework.language as tl
from tilework.kernels.geometry import Geometry
from tilework.kernels.movement import unravel
from tilework.language import Array, Tile, constexpr
from tilework.language.arrays import Index
from tilework.language.jit import jit

INTEGER_SCALES = {2: 2, 4: 24}  # by side: what makes the transform of integer weights whole, along one axis
INTEGER_LAST_FACTOR = {2: 1, 4: 4}  # the part of that scale that the last point's weights have no room for
_LINE_WORDS = 16


@dataclass(frozen=True)
class Patches:
    roots: tuple[Any, ...]  # polynomials are evaluated at 0, at plus and minus each of these, and at infinity
    packed: bool
    block: int  # the patches that one program multiplies
    rows: int
    columns: int
    depth: int
    lanes: int
    weight_bytes: int  # as in a product's `Tiling`
    gaps: tuple[int, ...]  # the dilations; a patch takes pixels so far apart, and other patches take those between

    @property
    def side(self) -> int:
        """Of a square of outputs."""
        return 2 * len(self.roots)

    @property
    def span(self) -> int:
        """Of a patch."""
        return self.side + 2


def patch_counts(outputs: Sequence[Any], side: int, gaps: Sequence[int]) -> list[Any]:
    """Down and across an image."""
    return [tl.cdiv(size, side * gap) * gap for size, gap in zip(outputs, gaps, strict=True)]


@jit
def forward(d: Sequence[Tile], P: constexpr) -> list[Tile]:
    if P.side == 2:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    a, b = P.roots
    even_a, odd_a = d[4] - b * b * d[2], d[3] - b * b * d[1]
    even_b, odd_b = d[4] - a * a * d[2], d[3] - a * a * d[1]
    first, last = even_a - a * a * (d[2] - b * b * d[0]), d[5] - b * b * d[3] - a * a * odd_a
    return [first, even_a + a * odd_a, even_a - a * odd_a, even_b + b * odd_b, even_b - b * odd_b, last]


@jit
def backward(m: Sequence[Tile], P: constexpr) -> list[Tile]:
    if P.side == 2:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    a, b = P.roots
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    last = m[5] * INTEGER_LAST_FACTOR[4] if P.packed else m[5]
    evens = m[0] + even_a + even_b, a**2 * even_a + b**2 * even_b
    return [evens[0], a * odd_a + b * odd_b, evens[1], last + a**3 * odd_a + b**3 * odd_b]


@jit
def corner(patch: Tile, images: Index, outputs: Sequence[Index], P: constexpr) -> list[Tile]:
    """The image, row and column of a patch's first output."""
    image, *places = unravel(patch, [images, *patch_counts(outputs, P.side, P.gaps)])
    return [image, *[at // gap * gap * P.side + at % gap for at, gap in zip(places, P.gaps, strict=True)]]


@jit
def transform_patch(
    x: Array, points: Array, block: Tile, slot: Index, window: Geometry, FILL: constexpr, P: constexpr
) -> None:
    """Down the columns, then along the rows. A vector of words becomes two: of its even and its odd bytes."""
    image, top, left = corner(block * P.block + slot, x.shape[0], window.outputs[1:], P)
    channels, depth, span = x.shape[3], points.shape[0] * points.shape[3], tl.static_range(P.span)
    halfway = tl.scratch([P.span, P.span, depth], points.dtype)
    for column in range(P.span):
        for k in range(0, channels, P.lanes):
            across = left + column * P.gaps[1] - window.before[2]
            places = [[image, top + row * P.gaps[0] - window.before[1], across, k] for row in span]
            loaded = [x.load(place, [P.lanes], fill=FILL) for place in places]
            for half in tl.static_range(depth // channels):
                part = [(word >> 8 * half & 0x00FF00FF).to(tl.int32) for word in loaded] if P.packed else loaded
                for row, value in enumerate(forward(part, P)):
                    halfway.store([row, column, (depth // channels) * k + half * P.lanes], value)
    for row in range(P.span):
        for k in range(0, depth, P.lanes):
            loaded = [halfway.load([row, column, k], [P.lanes]) for column in span]
            group, own = (0, k) if points.shape[0] == 1 else (k // points.shape[3], k % points.shape[3])
            for column, value in enumerate(forward(loaded, P)):
                # A negative low half has borrowed one from the high half.
                halves = (value + 0x8000) ^ 0x8000 if P.packed else value
                points.store([group, row * P.span + column, slot, own], halves)


@jit
def transform_patches(x: Array, out: Array, window: Geometry, FILL: constexpr, P: constexpr) -> None:
    """x [image, y, x, channel] to out [block, group, point, patch, depth]."""
    transform_patch(x, out[tl.program_id(1)], tl.program_id(1), tl.program_id(0), window, FILL, P)


@jit
def multiply_rows(
    points: Array, panel: Array, products: Array, point: Index, row: Index, ROWS: constexpr, P: constexpr
) -> None:
    """Meanwhile it fetches the next rows, and its share of the next point's weights."""
    depth, pace = points.shape[2], tl.cdiv(P.columns, tl.cdiv(P.block, P.rows))
    acc = tl.zeros([ROWS, P.columns], points.dtype)
    for k in range(0, depth, P.depth):
        for ahead in tl.static_range(0, pace * P.depth, 4 * _LINE_WORDS // P.weight_bytes):
            panel.prefetch([point + 1, 0, (row // P.rows * depth + k) * pace + ahead])
        for ahead in tl.static_range(0, P.rows * P.depth, _LINE_WORDS):
            points.prefetch([point, row + ROWS, k * P.rows + ahead])
        a = points.load([point, row, k], [ROWS, P.depth], inside=True)
        acc = tl.dot(a, panel.load([point, k, 0], [P.depth, P.columns], inside=True), acc, packed=2 * P.packed)
    products.store([point, row, 0], acc)


@jit
def unscaled(value: Tile, P: constexpr) -> Tile:
    """Divide by the square of the scale, exactly: by its odd part modulo 2**32, and by the rest with a shift."""
    scale = INTEGER_SCALES[P.side] ** 2
    shift = (scale & -scale).bit_length() - 1
    return (value.to(tl.uint32) * pow(scale >> shift, -1, 2**32)).to(tl.int32) >> shift


@jit
def finish_block(points: Array, panels: Array, out: Array, block: Tile, number: Any, P: constexpr) -> None:
    """Multiply a block of patches by the panel of this number, and transform the products back."""
    group, panel = unravel(number, panels.shape[:2])
    products = tl.scratch([P.span**2, P.block, P.columns], points.dtype)
    tail, span = P.block % P.rows, tl.static_range(P.span)
    for point in range(P.span**2):
        for row in range(0, P.block - tail, P.rows):
            multiply_rows(points[group], panels[group][panel], products, point, row, P.rows, P)
        if tail:
            multiply_rows(points[group], panels[group][panel], products, point, P.block - tail, tail, P)
    halfway = tl.scratch([P.side, P.span, P.columns], points.dtype)
    line = tl.scratch([P.side, P.columns], points.dtype)
    for slot in range(P.block):
        image, top, left = corner(block * P.block + slot, out.shape[0], out.shape[1:3], P)
        pixels = left + tl.arange(0, P.side)[:, None] * P.gaps[1]
        for column in range(P.span):
            for k in range(0, P.columns, P.lanes):
                loaded = [products.load([row * P.span + column, slot, k], [P.lanes]) for row in span]
                for row, value in enumerate(backward(loaded, P)):
                    halfway.store([row, column, k], value)
        for row in range(tl.minimum(P.side, tl.cdiv(out.shape[1] - top, P.gaps[0]))):
            for k in range(0, P.columns, P.lanes):
                loaded = [halfway.load([row, column, k], [P.lanes]) for column in span]
                for column, value in enumerate(backward(loaded, P)):
                    line.store([column, k], unscaled(value, P) if P.packed else value)
            at = [image, top + row * P.gaps[0], pixels, group, panel * P.columns]
            out.store(at, line.load([0, 0], line.shape))


@jit
def winograd_products(points: Array, panels: Array, out: Array, P: constexpr) -> None:
    """What `transform_patches` made, by panels [group, panel, point, depth, columns], to [image, y, x, group, :]."""
    finish_block(points[tl.program_id(0)], panels, out, tl.program_id(0), tl.program_id(1), P)


@jit
def winograd(x: Array, panels: Array, out: Array, window: Geometry, FILL: constexpr, P: constexpr) -> None:
    """Both steps for one block, whose points then never leave the cache. It takes many blocks to share this well."""
    points = tl.scratch([panels.shape[0], P.span**2, P.block, panels.shape[3]], panels.dtype)
    for slot in range(P.block):
        transform_patch(x, points, tl.program_id(0), slot, window, FILL, P)
    for panel in range(panels.shape[0] * panels.shape[1]):
        finish_block(points, panels, out, tl.program_id(0), panel, P)
