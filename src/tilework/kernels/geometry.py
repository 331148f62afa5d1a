"""The window of a convolution or pool, as kernels take it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tilework.language as tl
from tilework.language import Array
from tilework.language.arrays import Index
from tilework.language.jit import jit

_SHORT_WINDOW = 7


class Geometry(NamedTuple):
    """A window over three spatial axes, with an entry for each in every field.

    The last two hold sizes: symbolic ones in the engine, which a kernel sees as scalars.
    """

    taps: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Any]
    outputs: Sequence[Any]


@jit
def taps_to_visit(
    x: Array, window: Geometry, firsts: Sequence[Index], counts: Sequence[Index], is_pool: bool
) -> list[tuple[Index, Index]]:
    """A range along each axis, for so many outputs from the first on. Padding leaves a pool unchanged, so a window
    that dwarfs its input costs no more than that input.
    """
    spans: list[tuple[Index, Index]] = []
    for axis, taps in enumerate(window.taps):
        span: tuple[Index, Index] = 0, taps
        if is_pool and taps > _SHORT_WINDOW:
            stride, gap = window.strides[axis], window.dilations[axis]
            start = tl.zeros([], tl.int64) + firsts[axis] * stride - window.before[axis]
            last_start = start + (counts[axis] - 1) * stride
            span = tl.maximum(0, -last_start // gap), tl.minimum(taps, tl.cdiv(x.shape[1 + axis] - start, gap))
        spans = [*spans, span]
    return spans
