"""ConvTranspose, by polyphase decomposition.

The outputs at one phase of the stride are an ordinary convolution with an evenly spaced subset of the taps. The phases
are then interleaved and cropped. Where they all read the same window, they are one convolution.
"""

import itertools
import math
from collections.abc import Sequence

from tilework.core.errors import require, supported
from tilework.core.symbolic import Size, at_most
from tilework.graph.builder import Tensor, concatenate, constant
from tilework.graph.guards import guard_at_most
from tilework.graph.nodes import Window
from tilework.importer.data_dependent_sizes import integers
from tilework.importer.operators.conv import convolve, per_channel
from tilework.importer.registry import operator
from tilework.system.limits import unrolled


@operator("ConvTranspose", widens=True)
def transposed_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    supported("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    channels, width, *taps = integers(weight.shape, "weights' shape")
    rank, problem = len(taps), f"cannot apply weights of {weight.shape} to {x.shape} in {group} group(s)"
    pads, extra = pads if pads and auto_pad != "VALID" else [0] * 2 * rank, output_padding or [0] * rank
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    require(rank == x.rank - 2 and list(kernel_shape or taps) == taps and min(*strides, *dilations) > 0, problem)
    x = x.expect(1, channels, problem)
    by_group = weight.reshape([group, channels // group, width, *taps]).move_axis(2, 1)
    filters = by_group.reshape([group * width, channels // group, *taps])
    axes = zip(x.shape[2:], taps, strides, dilations, strict=True)
    counts = [size + (count - 1) * dilation // stride for size, count, stride, dilation in axes]
    divides = all(count and count % stride == 0 for count, stride in zip(taps, strides, strict=True))
    if divides and group == 1 and set(dilations) == {1}:
        phases = [_all_phases(x, filters, counts, strides)]
    else:
        unrolled(math.prod(strides), "phases of its strides")
        starts = itertools.product(*map(range, strides))
        phases = [_phase(x, filters, group, counts, at, strides, dilations) for at in starts]
    crops = [_crop(x, axis, taps, strides, dilations, pads, extra, auto_pad, output_shape) for axis in range(rank)]
    # Unless the result reaches beyond the phases, each of them can add the bias as it is stored.
    ends = zip(crops, counts, strides, strict=True)
    early = all(at_most(0, start) and at_most(start + size, count * stride) for (start, size), count, stride in ends)
    if bias and early:
        each = per_channel(bias, filters.move_axis(0, 1))
        repeated = each.broadcast_to([math.prod(strides) // len(phases), *each.shape[1:]])
        phases = [phase + per_channel(repeated, phase) for phase in phases]
    joined = concatenate(phases, 1)
    order = [0, rank + 1, *(axis for at in range(rank) for axis in (rank + 2 + at, 1 + at))]
    result = joined.reshape([x.shape[0], *strides, group * width, *counts]).transpose(order)
    result = result.reshape(
        [*result.shape[:2], *(count * stride for count, stride in zip(counts, strides, strict=True))]
    )
    for axis, (start, size) in enumerate(crops):
        guard_at_most(0, size, problem)
        result = result.window(2 + axis, start, size)
    return result + per_channel(bias, result) if bias and not early else result


def _crop(
    x: Tensor,
    axis: int,
    taps: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    extra: Sequence[int],
    auto_pad: str,
    output_shape: Sequence[int],
) -> tuple[Size, Size]:
    """The start and size of the result along one axis, within the full transposed convolution."""
    size, rank = x.shape[2 + axis], len(taps)
    whole = strides[axis] * (size - 1) + extra[axis] + (taps[axis] - 1) * dilations[axis] + 1
    if not output_shape and not auto_pad.startswith("SAME"):
        return pads[axis], whole - pads[axis] - pads[rank + axis]
    wanted = output_shape[axis - rank] if output_shape else size * strides[axis]
    total = max(0, *integers([whole - wanted], "padding"))
    return total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, wanted


def _all_phases(x: Tensor, filters: Tensor, counts: Sequence[Size], strides: Sequence[int]) -> Tensor:
    """Compute every phase by one convolution, as [image, phase * filter, ...]. The strides must divide the taps.

    Each phase then reads the same window.
    """
    width, channels, *whole = integers(filters.shape, "weights' shape")
    taps, rank = [count // stride for count, stride in zip(whole, strides, strict=True)], len(strides)
    split = filters.reshape([width, channels, *(size for pair in zip(taps, strides, strict=True) for size in pair)])
    by_phase = split.transpose([*range(3, split.rank, 2), 0, 1, *range(2, split.rank, 2)])
    for axis in range(rank):
        by_phase = by_phase.flip(rank + 2 + axis)
    window = Window(tuple(taps), (1,) * rank, (1,) * rank, tuple(count - 1 for count in taps), tuple(counts))
    return convolve(x, by_phase.reshape([math.prod(strides) * width, channels, *taps]), window, 1)


def _phase(
    x: Tensor,
    filters: Tensor,
    group: int,
    counts: Sequence[Size],
    phase: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Tensor:
    """Compute the outputs at one phase of the stride, as a convolution.

    Output `q * stride + phase` reads input `q - (tap * dilation - phase) / stride`, wherever that is a whole number.
    """
    geometry = []
    for axis, (at, stride, dilation) in enumerate(zip(phase, strides, dilations, strict=True), 2):
        (length,), common = integers([filters.shape[axis]], "taps"), math.gcd(stride, dilation)
        firsts = [tap for tap in range(min(length, stride)) if tap * dilation % stride == at]
        if not firsts:
            return constant(0, x.dtype).broadcast([x.shape[0], filters.shape[0], *counts])
        used = range(firsts[0], length, stride // common)
        filters = filters.slice(axis, used[-1], len(used), -stride // common)
        geometry.append((len(used), 1, dilation // common, used[-1] * dilation // stride))
    taps, ones, phase_dilations, before = zip(*geometry, strict=True)
    return convolve(x, filters, Window(taps, ones, phase_dilations, before, tuple(counts)), group)
