"""Depthwise convolution and pooling, which are one kernel: each channel is reduced over a window by itself."""

import tilework.language as tl
from tilework.core.scalar import identity
from tilework.kernels.geometry import Geometry, taps_to_visit
from tilework.kernels.movement import unravel
from tilework.language import Array, constexpr
from tilework.language.jit import jit
from tilework.language.math import scalar_op


@jit
def slide_window(
    x: Array, weights: Array | None, fill: Array, out: Array, window: Geometry, OP: constexpr, SHAPE: constexpr
) -> None:
    """x is [image, z, y, x, channel], weights [z, y, x, channel] and out [pixel, channel].

    Neighbouring threads take neighbouring channels, so loads coalesce, and the cache serves windows that overlap.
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
                acc = scalar_op(OP, acc, term)
    out.store([pixels, channel], acc)
