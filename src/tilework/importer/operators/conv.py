"""Conv, and the sliding-window geometry that it shares with the pools."""

import functools
from collections.abc import Sequence

from tilework.core import symbolic
from tilework.core.errors import require, supported
from tilework.core.symbolic import Shape, Size
from tilework.graph.builder import Tensor, concatenate, constant
from tilework.graph.guards import guard_at_most, speculate_at_most
from tilework.graph.nodes import Conv, Window
from tilework.importer.data_dependent_sizes import integers
from tilework.importer.registry import operator
from tilework.system.limits import unrolled

Ints = Sequence[int]
MAX_SPATIAL_AXES = 3  # that the conv and pool kernels take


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
    """Build the IR's `Conv` node, and add the bias as a separate node, which fuses like any other addition."""
    _, depth, *taps = integers(weight.shape, "weights' shape")
    require(list(kernel_shape or taps) == taps, f"kernel_shape={kernel_shape} does not fit weights of {weight.shape}")
    window, _ = sliding_window(x, taps, auto_pad, pads, strides, dilations)
    x = x.expect(1, depth * group, f"cannot convolve {x.shape} with {weight.shape} in {group} group(s)")
    result = convolve(x, weight, window, group)
    return result + per_channel(bias, result) if bias else result


def convolve(x: Tensor, weight: Tensor, window: Window, groups: int) -> Tensor:
    """Convolve without a bias. With more spatial axes than the kernels take, this is a sum of smaller convolutions."""
    if len(window.taps) <= MAX_SPATIAL_AXES:
        return Tensor(Conv(x.node, weight.node, window, groups, constant(0, x.dtype).node))
    parts, rest = peel_first_axis(x, window, 0)
    sums = [convolve(part, weight.at(2, tap), rest, groups) for tap, part in enumerate(parts)]
    return combine_peeled("add", sums, x, window)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Reshape a vector with one value per channel so that it broadcasts to `x`, which is [N, C, ...]."""
    channels = x.shape[1] if x.rank > 1 else 1
    problem = f"expected one value for each of {channels} channels, not {values.shape}"
    return values.reshape([values.size]).expect(0, channels, problem).along(1, x.rank)


def sliding_window(
    x: Tensor, taps: Ints, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints, ceil_mode: int | None = None
) -> tuple[Window, Shape]:
    """Turn ONNX's padding, stride and dilation attributes into a `Window`, and guard that it fits `x`.

    Also returns the padding that the model asks for after each axis. Only a pool has a `ceil_mode`.
    """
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
        elif ceil_mode is not None and is_too_short(size, span - before - after):
            # ONNX Runtime rounds the negative quotient toward zero, so a window may overhang by less than a stride.
            overhang = span - before - after - size
            guard_at_most(overhang, 2 * stride - 1, problem)
            count = int(speculate_at_most(overhang, stride - 1))
        elif ceil_mode and auto_pad != "VALID":
            count = symbolic.ceil_div(size + before + after - span, stride) + 1
            if pads[rank + axis] + stride > span:  # the last window could start in the padding, and is then dropped
                count = symbolic.minimum(count, symbolic.ceil_div(size + before, stride))
        else:
            count = (size + before + after - span) // stride + 1
        # No windows at all would cover a negative length, if they are further apart than they are long.
        guard_at_most(int(span < stride and count != 0), count, problem)
        geometry.append((before, after, count))
    befores, afters, counts = zip(*geometry, strict=True)
    return Window(tuple(taps), tuple(strides), tuple(dilations), befores, counts), afters


def is_too_short(size: Size, needed: Size) -> bool:
    """Whether an axis is not empty, but shorter than `needed`. For a symbolic size, this adds a shape guard."""
    if symbolic.at_most(needed, 1):
        return False
    return not speculate_at_most(needed, size, usually=True) and speculate_at_most(1, size, usually=True)


def peel_first_axis(x: Tensor, window: Window, fill: float) -> tuple[list[Tensor], Window]:
    """Remove the first spatial axis, for an input with more of them than the kernels take.

    Returns what each tap along that axis reads, with the axis moved into the batch, and the window over the other axes.
    """
    taps, stride, dilation, before, count = (each[0] for each in vars(window).values())
    rest = Window(*(each[1:] for each in vars(window).values()))
    whole = x.window(2, -before, count * stride + (taps - 1) * dilation, fill)
    parts = [whole.slice(2, tap * dilation, count, stride).move_axis(2, 1) for tap in unrolled(taps, "taps")]
    return [part.reshape([x.shape[0] * count, *part.shape[2:]]) for part in parts], rest


def combine_peeled(op: str, parts: Sequence[Tensor], x: Tensor, window: Window) -> Tensor:
    """Combine the taps' results with `op`, and move the axis that `peel_first_axis` removed back out of the batch."""
    total = functools.reduce(lambda a, b: a.apply(op, b), parts)
    return total.reshape([x.shape[0], window.outputs[0], *total.shape[1:]]).move_axis(1, 2)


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
    """A depthwise 1-D convolution over `past` followed by `x`. Also returns the state for the next call."""
    supported("activation", activation, "none", "silu", "swish")
    channels, _, taps = integers(weight.shape, "weights' shape")
    kept = (taps - 1) * dilation
    if past:
        whole = concatenate([past.expect(2, kept, f"the state must hold {kept} steps"), x], 2)
    else:
        whole = x.pad([0, 0, kept], [0, 0, 0])
    result = conv(whole, weight, bias, dilations=[dilation], group=channels)
    return [result if activation == "none" else result * result.apply("sigmoid"), whole.slice(2, x.shape[2], kept)]
