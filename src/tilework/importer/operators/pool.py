"""Max, average and Lp pooling, over sliding windows or whole images."""

import numpy as np

from tilework.core import dtypes, scalar, symbolic
from tilework.graph.builder import Tensor, constant, iota, where
from tilework.graph.nodes import Pool, Window
from tilework.importer.operators.conv import (
    MAX_SPATIAL_AXES,
    Ints,
    combine_peeled,
    is_too_short,
    peel_first_axis,
    sliding_window,
)
from tilework.importer.registry import operator


def _pool(op: str, x: Tensor, window: Window) -> Tensor:
    """Reduce each window with `op`, first peeling off any spatial axes beyond those that the kernels take."""
    if len(window.taps) <= MAX_SPATIAL_AXES:
        return Tensor(Pool(op, x.node, window))
    parts, rest = peel_first_axis(x, window, scalar.identity(op, x.dtype))
    return combine_peeled(op, [_pool(op, part, rest) for part in parts], x, window)


def _may_miss_input(x: Tensor, window: Window) -> bool:
    """Whether a dilated window can miss the input altogether, because a short axis lies between two taps.

    ONNX Runtime's maximum is then the lowest float, and its mean is zero.
    """
    axes = zip(x.shape[2:], window.before, window.dilations, strict=True)
    return any(before != 0 and is_too_short(size, dilation) for size, before, dilation in axes)


@operator("MaxPool", widens=True)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    outputs: int = 1,
) -> list[Tensor]:
    window, _ = sliding_window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    peaks = _pool("maximum", x, window)
    if _may_miss_input(x, window):
        peaks = peaks.clip(low=np.finfo(x.dtype).min.item() if dtypes.is_float(x.dtype) else None)
    return [peaks, _peak_positions(x, peaks, window, storage_order)] if outputs > 1 else [peaks]


def _peak_positions(x: Tensor, peaks: Tensor, window: Window, column_major: int) -> Tensor:
    """MaxPool's indices: the position in the flattened `x` of the first largest element of each window."""
    rank, space = len(window.taps), x.shape[2:]
    pixels, inside, offsets = x, constant(True), constant(0, dtypes.int64)
    for axis, size in enumerate(space):
        starts = iota(window.outputs[axis]).along(0, 2) * window.strides[axis] - window.before[axis]
        places = starts + iota(window.taps[axis]) * window.dilations[axis]
        pixels = pixels.take(places.clip(0, size - 1), 2 + 2 * axis)
        places = places.reshape([*places.shape, *[1] * 2 * (rank - 1 - axis)])
        inside, offsets = inside & (places >= 0) & (places < size), offsets * size + places
    taps, area = range(3, pixels.rank, 2), symbolic.product(space)
    hits = pixels.equal(peaks.reshape(1 if axis in taps else size for axis, size in enumerate(pixels.shape)))
    first = where((hits | pixels.is_nan()) & inside, offsets, area - 1).reduce("minimum", taps).squeeze(taps)
    if column_major:
        digits = [(first / symbolic.product(space[at + 1 :])).apply("rem", size) for at, size in enumerate(space)]
        first = sum((digit * symbolic.product(space[:at]) for at, digit in enumerate(digits[1:], 1)), digits[0])
    return first + iota(x.shape[0] * x.shape[1]).reshape([*x.shape[:2], *[1] * rank]) * area


@operator("AveragePool", widens=True)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    opset: int | None = None,
) -> Tensor:
    """Sum each window, and divide by the number of elements that count.

    ONNX Runtime counts a window's overhang as padding before opset 19, unless `ceil_mode` is set. It always does for
    QLinearAveragePool, which passes no `opset`.
    """
    counts_overhang = count_include_pad and (opset is None or (opset < 19 and not ceil_mode))
    window, after = sliding_window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    counts = constant(1, x.dtype)
    for axis, size in enumerate(x.shape[2:]):
        before, taps = window.before[axis], window.taps[axis]
        span = (taps - 1) * window.dilations[axis] + 1
        overhangs = ceil_mode or (not auto_pad.startswith("SAME") and is_too_short(size, span - before - after[axis]))
        if counts_overhang or (not overhangs and (count_include_pad or (before, after[axis]) == (0, 0))):
            counts = counts * taps
            continue
        starts = iota(window.outputs[axis]).along(0, 2) * window.strides[axis] - before
        positions = starts + iota(taps) * window.dilations[axis]
        counted = positions < size + after[axis] if count_include_pad else (positions >= 0) & (positions < size)
        counts = counts * counted.cast(x.dtype).sum([1]).along(2 + axis, x.rank)
    return _pool("add", x, window) * (1 / (counts.clip(low=1) if _may_miss_input(x, window) else counts))


@operator("LpPool", widens=True)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: float = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window, _ = sliding_window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return _pool("add", abs(x).apply("pow", p), window).apply("pow", 1 / p)


@operator("GlobalAveragePool", widens=True)
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank))


@operator("GlobalMaxPool", widens=True)
def global_max_pool(x: Tensor) -> Tensor:
    return x.reduce("maximum", range(2, x.rank))


@operator("GlobalLpPool", widens=True)
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return abs(x).apply("pow", p).sum(range(2, x.rank)).apply("pow", 1 / p)
