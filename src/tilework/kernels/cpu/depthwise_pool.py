"""Depthwise convolution and pooling on a CPU. They are one kernel: each channel is reduced over a window by itself."""

from collections.abc import Sequence

import tilework.language as tl
from tilework.kernels.geometry import Geometry, taps_to_visit
from tilework.kernels.reduce_ops import combine, identity
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit

_MOST_UNROLLED = 7


@jit
def window_tile(
    x: Array,
    weights: Array | None,
    out: Array,
    window: Geometry,
    at: Sequence[Tile],
    channel: Index,
    OP: constexpr,
    FILL: constexpr,
    SHAPE: constexpr,
) -> None:
    """Compute and store one tile of `SHAPE` [pixels, channels], from the output pixel `at` and `channel` on."""
    pixels = at[3] + tl.arange(0, SHAPE[0])[:, None]
    z, y, w = [place * window.strides[axis] - window.before[axis] for axis, place in enumerate([at[1], at[2], pixels])]
    _, height, width = window.taps
    acc = tl.full(SHAPE, identity(OP, out.dtype), out.dtype)
    spans = taps_to_visit(x, window, at[1:], [1, 1, SHAPE[0]], weights is None)
    for kz in range(*spans[0]):
        for ky in tl.range(*spans[1], loop_unroll_factor=height if height <= 3 else 1):
            # When the loop is unrolled, neighbouring taps share their loads.
            for kw in tl.static_range(width) if width <= _MOST_UNROLLED else range(*spans[2]):
                source = [z + kz * window.dilations[0], y + ky * window.dilations[1], w + kw * window.dilations[2]]
                term = x.load([at[0], *source, channel], SHAPE, fill=FILL).to(out.dtype)
                if weights is not None:
                    term *= weights.load([kz, ky, kw, channel], [1, SHAPE[1]]).to(out.dtype)
                acc = combine(OP, acc, term)
    out.store([*at, channel], acc)


@jit
def slide_window(
    x: Array,
    weights: Array | None,
    out: Array,
    window: Geometry,
    OP: constexpr,
    FILL: constexpr,
    PIXELS: constexpr,
    CHANNELS: constexpr,
) -> None:
    """Reduce each channel over a sliding window: a depthwise convolution with `weights`, and a pool without.

    Channels are the inner loop, so which pixels are padding is worked out once for all of them.

    Arguments:
        x, out: [image, z, y, x, channel].
        weights: [z, y, x, channel], over the window's taps, or None.
        window: the taps, strides, dilations and padding.
        OP: "add", "maximum" or another reduction.
        FILL: what padding reads as.
        PIXELS, CHANNELS: the shape of a register tile. Its pixels are neighbours along x.

    Grid: (tiles of output pixels along x, output y, image * output z).
    """
    at = [
        tl.program_id(2) // out.shape[1],
        tl.program_id(2) % out.shape[1],
        tl.program_id(1),
        tl.program_id(0) * PIXELS,
    ]
    channels = x.shape[4]
    tail = channels % CHANNELS if isinstance(channels, int) else 0
    for channel in range(0, channels - tail, CHANNELS):
        window_tile(x, weights, out, window, at, channel, OP, FILL, [PIXELS, CHANNELS])
    if tail:
        window_tile(x, weights, out, window, at, channels - tail, OP, FILL, [PIXELS, tail])
