"""Convolutions and pools."""

import functools
from collections.abc import Sequence

import numpy as np

from tilework.core import dtypes, scalar, symbolic
from tilework.core.limits import unrolled
from tilework.core.symbolic import Shape, Size
from tilework.graph.assumptions import assume_at_most, guess_at_most
from tilework.graph.builder import Tensor, concatenate, constant, iota, where
from tilework.graph.nodes import Conv, Pool, Window, require
from tilework.importer.operators.normalization import per_channel
from tilework.importer.questions import integers
from tilework.importer.registry import operator, supported

Ints = Sequence[int]
KERNEL_AXES = 3


def sliding_window(
    x: Tensor, taps: Ints, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints, ceil_mode: int | None = None
) -> tuple[Window, Shape]:
    """The window, and the padding that the model asks for after each axis. Only a pool has a `ceil_mode`."""
    supported("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    rank = len(taps)
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    problem = f"a window of {tuple(taps)} with strides {strides}, dilations {dilations} and pads {pads}"
    problem += f" does not fit an input of {x.shape}"
    require(0 < rank == x.rank - 2 == len(strides) == len(dilations) and len(pads) == 2 * rank, problem)
    require(min(*taps, *strides, *dilations) > 0 and min(pads) >= 0, problem)
    geometry = []
    for axis, (size, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        span = (taps[axis] - 1) * dilations[axis] + 1
        before: Size = pads[axis]
        after: Size = pads[rank + axis]
        if auto_pad.startswith("SAME"):
            count = symbolic.ceil_div(size, stride)
            total = (count - 1) * stride + span - size
            total = total if span >= stride else symbolic.maximum(total, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        elif ceil_mode is not None and _is_too_short(size, span - before - after):
            # ONNX Runtime rounds the negative quotient toward zero, so a window may overhang by less than a stride.
            overhang = span - before - after - size
            assume_at_most(overhang, 2 * stride - 1, problem)
            count = int(guess_at_most(overhang, stride - 1))
        elif ceil_mode and auto_pad != "VALID":
            count = symbolic.ceil_div(size + before + after - span, stride) + 1
            if pads[rank + axis] + stride > span:  # the last window could start in the padding, and is then dropped
                count = symbolic.minimum(count, symbolic.ceil_div(size + before, stride))
        else:
            count = (size + before + after - span) // stride + 1
        # No windows at all would cover a negative length, if they are further apart than they are long.
        assume_at_most(int(span < stride and count != 0), count, problem)
        geometry.append((before, after, count))
    befores, afters, counts = zip(*geometry, strict=True)
    return Window(tuple(taps), tuple(strides), tuple(dilations), befores, counts), afters


def _is_too_short(size: Size, needed: Size) -> bool:
    """Whether an axis has elements, but too few for one window."""
    if symbolic.at_most(needed, 1):
        return False
    return not guess_at_most(needed, size, usually=True) and guess_at_most(1, size, usually=True)


def _may_miss_input(x: Tensor, window: Window) -> bool:
    """Whether an axis can lie between two taps. ONNX Runtime's maximum is then the lowest float, and its mean zero."""
    axes = zip(x.shape[2:], window.before, window.dilations, strict=True)
    return any(before != 0 and _is_too_short(size, dilation) for size, before, dilation in axes)


def _peel(x: Tensor, window: Window, fill: float) -> tuple[list[Tensor], Window]:
    """For more axes than the kernels take: what each tap of the first reads, moved into the batch, and the rest."""
    taps, stride, dilation, before, count = (each[0] for each in vars(window).values())
    rest = Window(*(each[1:] for each in vars(window).values()))
    whole = x.window(2, -before, count * stride + (taps - 1) * dilation, fill)
    parts = [whole.slice(2, tap * dilation, count, stride).move_axis(2, 1) for tap in unrolled(taps, "taps")]
    return [part.reshape([x.shape[0] * count, *part.shape[2:]]) for part in parts], rest


def _unpeel(op: str, parts: Sequence[Tensor], x: Tensor, window: Window) -> Tensor:
    total = functools.reduce(lambda a, b: a.apply(op, b), parts)
    return total.reshape([x.shape[0], window.outputs[0], *total.shape[1:]]).move_axis(1, 2)


def convolve(x: Tensor, weight: Tensor, window: Window, groups: int) -> Tensor:
    if len(window.taps) <= KERNEL_AXES:
        return Tensor(Conv(x.node, weight.node, window, groups, constant(0, x.dtype).node))
    parts, rest = _peel(x, window, 0)
    sums = [convolve(part, weight.at(2, tap), rest, groups) for tap, part in enumerate(parts)]
    return _unpeel("add", sums, x, window)


def _pool(op: str, x: Tensor, window: Window) -> Tensor:
    if len(window.taps) <= KERNEL_AXES:
        return Tensor(Pool(op, x.node, window))
    parts, rest = _peel(x, window, scalar.identity(op, x.dtype))
    return _unpeel(op, [_pool(op, part, rest) for part in parts], x, window)


@operator("Conv", widens=True)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    _, depth, *taps = integers(weight.shape, "weights' shape")
    require(list(kernel_shape or taps) == taps, f"kernel_shape={kernel_shape} does not fit weights of {weight.shape}")
    window, _ = sliding_window(x, taps, auto_pad, pads, strides, dilations)
    x = x.expect(1, depth * group, f"cannot convolve {x.shape} with {weight.shape} in {group} group(s)")
    result = convolve(x, weight, window, group)
    return result + per_channel(bias, result) if bias else result


@operator("CausalConvWithState", widens=True)
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Tensor]:
    supported("activation", activation, "none", "silu", "swish")
    channels, _, taps = integers(weight.shape, "weights' shape")
    kept = (taps - 1) * dilation
    if past:
        whole = concatenate([past.expect(2, kept, f"the state must hold {kept} steps"), x], 2)
    else:
        whole = x.pad([0, 0, kept], [0, 0, 0])
    result = conv(whole, weight, bias, dilations=[dilation], group=channels)
    return [result if activation == "none" else result * result.apply("sigmoid"), whole.slice(2, x.shape[2], kept)]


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
    """Where in `x`, flattened, the first largest element of each window is."""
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
    """ONNX Runtime counts a window's overhang as padding before opset 19, unless `ceil_mode` is set.

    It always does for QLinearAveragePool, which passes no `opset`.
    """
    counts_overhang = count_include_pad and (opset is None or (opset < 19 and not ceil_mode))
    window, after = sliding_window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    counts = constant(1, x.dtype)
    for axis, size in enumerate(x.shape[2:]):
        before, taps = window.before[axis], window.taps[axis]
        span = (taps - 1) * window.dilations[axis] + 1
        overhangs = ceil_mode or (not auto_pad.startswith("SAME") and _is_too_short(size, span - before - after[axis]))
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
