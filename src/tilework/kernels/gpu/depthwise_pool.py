"""Depthwise convolution and pooling on a GPU. They are one kernel: each channel is reduced over a window by itself."""

import tilework.language as tl
from tilework.kernels.geometry import Geometry, taps_to_visit
from tilework.kernels.movement import unravel
from tilework.kernels.reduce_ops import combine, identity
from tilework.language import Array, constexpr
from tilework.language.jit import jit


@jit
def slide_window(
    x: Array, weights: Array | None, fill: Array, out: Array, window: Geometry, OP: constexpr, SHAPE: constexpr
) -> None:
    """Reduce each channel over a sliding window: a depthwise convolution with `weights`, and a pool without.

    Neighbouring threads take neighbouring channels, so loads coalesce, and the cache serves windows that overlap.

    Arguments:
        x: [image, z, y, x, channel].
        weights: [z, y, x, channel], over the window's taps, or None.
        fill: an array with no axes, which holds what padding reads as.
        out: [pixel, channel], where the pixels run over image, z, y and x.
        window: the taps, strides, dilations, padding and output size.
        OP: "add", "maximum" or another reduction.
        SHAPE: the pixels and channels of one tile.

    Grid: (tiles of channels, tiles of pixels).
    """
    channel, pixels = tl.program_id(0) * SHAPE[1], tl.program_id(1) * SHAPE[0] + tl.arange(0, SHAPE[0])[:, None]
    image, *places = unravel(pixels, [x.shape[0], *window.outputs])
    z, y, w = [place * window.strides[axis] - window.before[axis] for axis, place in enumerate(places)]
    width, spans = window.taps[2], taps_to_visit(x, window, [0, 0, 0], window.outputs, weights is None)
    acc, padding = tl.full(SHAPE, identity(OP, out.dtype), out.dtype), fill.load([])
    for kz in range(*spans[0]):
        for ky in range(*spans[1]):
            for kw in tl.range(*spans[2], loop_unroll_factor=width if width <= 3 else 1):
                source = [z + kz * window.dilations[0], y + ky * window.dilations[1], w + kw * window.dilations[2]]
                term = x.load([image, *source, channel], SHAPE, fill=padding).to(out.dtype)
                if weights is not None:
                    term *= weights.load([kz, ky, kw, channel], [1, SHAPE[1]]).to(out.dtype)
                acc = combine(OP, acc, term)
    out.store([pixels, channel], acc)
