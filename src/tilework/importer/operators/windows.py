"""Convolutions and pools."""

from collections.abc import Sequence

from tilework.core import symbolic
from tilework.core.symbolic import Shape, Size
from tilework.graph.assumptions import assume_at_most
from tilework.graph.builder import Tensor, constant, iota
from tilework.graph.nodes import Conv, Pool, Window, require
from tilework.importer.operators.normalization import per_channel
from tilework.importer.registry import integers, operator, supported

Ints = Sequence[int]


def _window(
    x: Tensor, taps: Ints, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints, ceil_mode: int = 0
) -> tuple[Window, Shape]:
    """The window, and the padding that the model asks for after each axis."""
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
        elif ceil_mode and auto_pad != "VALID":
            count = symbolic.ceil_div(size + before + after - span, stride) + 1
            if pads[rank + axis] + stride > span:  # the last window could start in the padding, and is then dropped
                count = symbolic.minimum(count, symbolic.ceil_div(size + before, stride))
        else:
            count = (size + before + after - span) // stride + 1
        assume_at_most(0, count, problem)
        geometry.append((before, after, count))
    befores, afters, counts = zip(*geometry, strict=True)
    return Window(tuple(taps), tuple(strides), tuple(dilations), befores, counts), afters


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
    window, _ = _window(x, taps, auto_pad, pads, strides, dilations)
    x = x.expect(1, depth * group, f"cannot convolve {x.shape} with {weight.shape} in {group} group(s)")
    result = Tensor(Conv(x.node, weight.node, window, group, constant(0, x.dtype).node))
    return result + per_channel(bias, result) if bias else result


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
) -> Tensor:
    """`storage_order` concerns only the output of indices, which is refused."""
    window, _ = _window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return Tensor(Pool("maximum", x.node, window))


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
) -> Tensor:
    window, after = _window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    counts = constant(1, x.dtype)
    for axis, size in enumerate(x.shape[2:]):
        before, taps = window.before[axis], window.taps[axis]
        if not ceil_mode and (count_include_pad or (before, after[axis]) == (0, 0)):
            counts = counts * taps
            continue
        starts = iota(window.outputs[axis]).along(0, 2) * window.strides[axis] - before
        positions = starts + iota(taps) * window.dilations[axis]
        counted = positions < size + after[axis] if count_include_pad else (positions >= 0) & (positions < size)
        counts = counts * counted.cast(x.dtype).sum([1]).along(2 + axis, x.rank)
    return Tensor(Pool("add", x.node, window)) * (1 / counts)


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
    window, _ = _window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return Tensor(Pool("add", abs(x).apply("pow", p).node, window)).apply("pow", 1 / p)


@operator("GlobalAveragePool", widens=True)
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank))


@operator("GlobalMaxPool", widens=True)
def global_max_pool(x: Tensor) -> Tensor:
    return x.reduce("maximum", range(2, x.rank))


@operator("GlobalLpPool", widens=True)
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return abs(x).apply("pow", p).sum(range(2, x.rank)).apply("pow", 1 / p)
