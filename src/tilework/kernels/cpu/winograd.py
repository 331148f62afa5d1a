"""Convolution with 3 x 3 taps by Winograd's F(2, 3) or F(4, 3), which need up to four times fewer multiplications.

The image is cut into overlapping patches. Each is transformed to 16 or 36 points, each point takes one matmul with the
transformed weights, and the products are transformed back to a square of outputs. int8 is transformed exactly, as pairs
of int16 in a 32-bit word.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tilework.language as tl
from tilework.kernels.geometry import Geometry
from tilework.kernels.movement import unravel
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit

INTEGER_SCALES = {2: 2, 4: 24}  # by `side`: the factor, for each axis, that keeps transformed int8 weights integers
INTEGER_LAST_FACTOR = {2: 1, 4: 4}  # left out of the last point's weights to fit int16; the output transform applies it
_LINE_ELEMENTS = 16  # of 32 bits, in a cache line


@dataclass(frozen=True)
class Patches:
    """The variant of Winograd's method, and its tile sizes."""

    roots: tuple[Any, ...]  # the interpolation points are 0, plus and minus each of these, and infinity
    int8: bool  # the image is uint8, four channels to a 32-bit word, and a point is two int16 in an int32
    block: int  # the patches that one program multiplies
    rows: int  # of the register tile, in patches
    columns: int  # of the register tile and of a panel, in filters
    depth: int  # how much of the summed axis one iteration of the inner loop takes
    lanes: int  # the 32-bit elements in a vector register
    weight_bytes: int  # of an element of the panels in memory; 16-bit weights are widened as they are loaded
    dilations: tuple[int, ...]  # a patch takes pixels so far apart, and other patches take those between

    @property
    def side(self) -> int:
        """The side of the square of outputs that one patch gives."""
        return 2 * len(self.roots)

    @property
    def span(self) -> int:
        """The side of a patch, in input pixels and in points."""
        return self.side + 2


def patch_counts(outputs: Sequence[Any], side: int, dilations: Sequence[int]) -> list[Any]:
    """How many patches cover an image, down and across."""
    return [tl.cdiv(size, side * dilation) * dilation for size, dilation in zip(outputs, dilations, strict=True)]


@jit
def input_transform(d: Sequence[Tile], P: constexpr) -> list[Tile]:
    """Winograd's input transform along one axis: `P.span` pixels to as many points."""
    if P.side == 2:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    a, b = P.roots
    even_a, odd_a = d[4] - b * b * d[2], d[3] - b * b * d[1]
    even_b, odd_b = d[4] - a * a * d[2], d[3] - a * a * d[1]
    first, last = even_a - a * a * (d[2] - b * b * d[0]), d[5] - b * b * d[3] - a * a * odd_a
    return [first, even_a + a * odd_a, even_a - a * odd_a, even_b + b * odd_b, even_b - b * odd_b, last]


@jit
def output_transform(m: Sequence[Tile], P: constexpr) -> list[Tile]:
    """Winograd's output transform along one axis: `P.span` products to `P.side` outputs."""
    if P.side == 2:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    a, b = P.roots
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    last = m[5] * INTEGER_LAST_FACTOR[4] if P.int8 else m[5]
    evens = m[0] + even_a + even_b, a**2 * even_a + b**2 * even_b
    return [evens[0], a * odd_a + b * odd_b, evens[1], last + a**3 * odd_a + b**3 * odd_b]


@jit
def first_output(patch: Tile, images: Index, outputs: Sequence[Index], P: constexpr) -> list[Tile]:
    """The image, row and column of a patch's first output."""
    image, *places = unravel(patch, [images, *patch_counts(outputs, P.side, P.dilations)])
    pairs = zip(places, P.dilations, strict=True)
    return [image, *[at // dilation * dilation * P.side + at % dilation for at, dilation in pairs]]


@jit
def transform_patch(
    x: Array, points: Array, block: Tile, slot: Index, window: Geometry, FILL: constexpr, P: constexpr
) -> None:
    """Transform the patch at `slot` of a block into `points` [group, point, patch, depth].

    It goes down the columns, then along the rows. In int8, a vector of words becomes two vectors of int16 pairs: one of
    its even bytes and one of its odd bytes.
    """
    image, top, left = first_output(block * P.block + slot, x.shape[0], window.outputs[1:], P)
    channels, depth, span = x.shape[3], points.shape[0] * points.shape[3], tl.static_range(P.span)
    halfway = tl.scratch([P.span, P.span, depth], points.dtype)
    for column in range(P.span):
        for k in range(0, channels, P.lanes):
            across = left + column * P.dilations[1] - window.before[2]
            places = [[image, top + row * P.dilations[0] - window.before[1], across, k] for row in span]
            loaded = [x.load(place, [P.lanes], fill=FILL) for place in places]
            for half in tl.static_range(1 + P.int8):
                part = [(word >> 8 * half & 0x00FF00FF).to(tl.int32) for word in loaded] if P.int8 else loaded
                for row, value in enumerate(input_transform(part, P)):
                    halfway.store([row, column, (1 + P.int8) * k + half * P.lanes], value)
    for row in range(P.span):
        for k in range(0, depth, P.lanes):
            loaded = [halfway.load([row, column, k], [P.lanes]) for column in span]
            group, own = (0, k) if points.shape[0] == 1 else (k // points.shape[3], k % points.shape[3])
            for column, value in enumerate(input_transform(loaded, P)):
                # A negative low half has borrowed one from the high half.
                halves = (value + 0x8000) ^ 0x8000 if P.int8 else value
                points.store([group, row * P.span + column, slot, own], halves)


@jit
def transform_patches(x: Array, out: Array, window: Geometry, FILL: constexpr, P: constexpr) -> None:
    """The first of two launches of a Winograd convolution: transform the image's patches to points.

    Arguments:
        x: [image, y, x, channel].
        out: [block, group, point, patch, depth]. The depth is a group's channels, or in int8 its pairs of channels.
        window: the padding and the output size.
        FILL: what padding reads as.
        P: a `Patches`.

    Grid: (patch in a block, block).
    """
    transform_patch(x, out[tl.program_id(1)], tl.program_id(1), tl.program_id(0), window, FILL, P)


@jit
def multiply_rows(
    points: Array, panel: Array, products: Array, point: Index, row: Index, ROWS: constexpr, P: constexpr
) -> None:
    """Multiply `ROWS` patches of one point by a panel of weights, as one register tile, into `products`.

    Meanwhile it prefetches the next patches, and its share of the next point's weights.
    """
    depth, pace = points.shape[2], tl.cdiv(P.columns, tl.cdiv(P.block, P.rows))
    acc = tl.zeros([ROWS, P.columns], points.dtype)
    for k in range(0, depth, P.depth):
        for ahead in tl.static_range(0, pace * P.depth, 4 * _LINE_ELEMENTS // P.weight_bytes):
            panel.prefetch([point + 1, 0, (row // P.rows * depth + k) * pace + ahead])
        for ahead in tl.static_range(0, P.rows * P.depth, _LINE_ELEMENTS):
            points.prefetch([point, row + ROWS, k * P.rows + ahead])
        a = points.load([point, row, k], [ROWS, P.depth], inside=True)
        acc = tl.dot(a, panel.load([point, k, 0], [P.depth, P.columns], inside=True), acc, packed=2 * P.int8)
    products.store([point, row, 0], acc)


@jit
def unscaled(value: Tile, P: constexpr) -> Tile:
    """Remove the factor by which int8 weights were scaled, which is the square of `INTEGER_SCALES[P.side]`.

    The division is exact: a multiplication by the inverse of the factor's odd part modulo 2**32, and then a shift.
    """
    scale = INTEGER_SCALES[P.side] ** 2
    shift = (scale & -scale).bit_length() - 1
    return (value.to(tl.uint32) * pow(scale >> shift, -1, 2**32)).to(tl.int32) >> shift


@jit
def finish_block(points: Array, panels: Array, out: Array, block: Tile, number: Any, P: constexpr) -> None:
    """Multiply a block's points by one panel, transform the products back, and store the outputs.

    `number` counts the panels of all groups.
    """
    group, panel = unravel(number, panels.shape[:2])
    products = tl.scratch([P.span**2, P.block, P.columns], points.dtype)
    tail, span = P.block % P.rows, tl.static_range(P.span)
    for point in range(P.span**2):
        for row in range(0, P.block - tail, P.rows):
            multiply_rows(points[group], panels[group][panel], products, point, row, P.rows, P)
        if tail:
            multiply_rows(points[group], panels[group][panel], products, point, P.block - tail, tail, P)
    halfway = tl.scratch([P.side, P.span, P.columns], points.dtype)
    output_row = tl.scratch([P.side, P.columns], points.dtype)
    for slot in range(P.block):
        image, top, left = first_output(block * P.block + slot, out.shape[0], out.shape[1:3], P)
        pixels = left + tl.arange(0, P.side)[:, None] * P.dilations[1]
        for column in range(P.span):
            for k in range(0, P.columns, P.lanes):
                loaded = [products.load([row * P.span + column, slot, k], [P.lanes]) for row in span]
                for row, value in enumerate(output_transform(loaded, P)):
                    halfway.store([row, column, k], value)
        for row in range(tl.minimum(P.side, tl.cdiv(out.shape[1] - top, P.dilations[0]))):
            for k in range(0, P.columns, P.lanes):
                loaded = [halfway.load([row, column, k], [P.lanes]) for column in span]
                for column, value in enumerate(output_transform(loaded, P)):
                    output_row.store([column, k], unscaled(value, P) if P.int8 else value)
            at = [image, top + row * P.dilations[0], pixels, group, panel * P.columns]
            out.store(at, output_row.load([0, 0], output_row.shape))


@jit
def winograd_products(points: Array, panels: Array, out: Array, P: constexpr) -> None:
    """The second of two launches of a Winograd convolution: multiply the points, and transform them to outputs.

    Arguments:
        points: [block, group, point, patch, depth], from `transform_patches`.
        panels: [group, panel, point, depth, columns], the transformed weights.
        out: [image, y, x, group, filter].
        P: a `Patches`.

    Grid: (block, group * panel).
    """
    # Consecutive programs take the panels of one block, so a thread mostly multiplies the blocks that it transformed.
    number = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    block, panel = unravel(number, [tl.num_programs(0), tl.num_programs(1)])
    finish_block(points[block], panels, out, block, panel, P)


@jit
def winograd(x: Array, panels: Array, out: Array, window: Geometry, FILL: constexpr, P: constexpr) -> None:
    """A whole Winograd convolution in one launch. Each program takes a block of patches, whose points stay in cache.

    That needs many blocks to keep all threads busy. With few, `transform_patches` and `winograd_products` are launched
    instead.

    Arguments:
        x: [image, y, x, channel].
        panels: [group, panel, point, depth, columns], the transformed weights. The depth is a group's channels, or in
            int8 its pairs of channels, which are padded to whole vectors.
        out: [image, y, x, group, filter].
        window: the padding and the output size.
        FILL: what padding reads as.
        P: a `Patches`.

    Grid: (block of `P.block` patches).
    """
    points = tl.scratch([panels.shape[0], P.span**2, P.block, panels.shape[3]], panels.dtype)
    for slot in range(P.block):
        transform_patch(x, points, tl.program_id(0), slot, window, FILL, P)
    for panel in range(panels.shape[0] * panels.shape[1]):
        finish_block(points, panels, out, tl.program_id(0), panel, P)
