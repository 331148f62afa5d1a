"""The sliding window of a convolution or pool, as kernels take it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tilework.language as tl
from tilework.language import Array, Index
from tilework.language.jit import jit

_SHORT_WINDOW = 7


class Geometry(NamedTuple):
    """A sliding window. Each field has an entry for each of the spatial axes z, y and x.

    An image with fewer axes has leading ones of size 1. `before` and `outputs` may be symbolic sizes in the compiler,
    which a kernel sees as scalars.
    """

    taps: Sequence[int]  # the window's size
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Any]  # the padding before the input
    outputs: Sequence[Any]  # the output's size


@jit
def taps_to_visit(
    x: Array, window: Geometry, firsts: Sequence[Index], counts: Sequence[Index], is_pool: bool
) -> list[tuple[Index, Index]]:
    """The start and stop of the taps to loop over along each axis, for `counts` outputs from `firsts` on.

    A pool with a long window skips the taps that read only padding, which cannot change its result. So a window that is
    much larger than the input costs no more than that input. Everything else visits every tap.
    """
    spans: list[tuple[Index, Index]] = []
    for axis, taps in enumerate(window.taps):
        span: tuple[Index, Index] = 0, taps
        if is_pool and taps > _SHORT_WINDOW:
            stride, dilation = window.strides[axis], window.dilations[axis]
            start = tl.zeros([], tl.int64) + firsts[axis] * stride - window.before[axis]
            last_start = start + (counts[axis] - 1) * stride
            first = tl.maximum(0, -last_start // dilation)
            span = first, tl.minimum(taps, tl.cdiv(x.shape[1 + axis] - start, dilation))
        spans = [*spans, span]
    return spans
