"""Convolution and pooling. Their kernels take three spatial axes, and the channels last."""

import functools
import math
from typing import Any

import numpy as np

from tilework.core import dtypes, scalar
from tilework.core.symbolic import at_most, ceil_div, product
from tilework.engine.formulas import Formula, Job, Number, combine
from tilework.engine.layouts import typical
from tilework.engine.selection.cpu.packing import pack_weights
from tilework.engine.selection.cpu.products import matmul
from tilework.engine.selection.cpu.tiling import row_blocks
from tilework.engine.selection.cpu.winograd import select_winograd
from tilework.engine.selection.geometry import (
    LEAST_SYMBOLIC_SIDE,
    SPACE,
    channels_first,
    channels_last,
    geometry,
    is_pointwise,
)
from tilework.engine.selection.movement import padded
from tilework.engine.selection.operands import as_words, constant_value, laid_out, weight_values, word_type
from tilework.engine.steps import Steps
from tilework.graph import nodes
from tilework.kernels.cpu import products, windows
from tilework.kernels.geometry import Geometry

_FEW_CHANNELS = 4  # up to here, as in an image, each channel stays a plane of its own
_MOST_WORTH_SKIPPING = 0.85  # the share of taps that a tile needs, above which testing them costs more than it saves
_MOST_SKIPPED_TAPS, _SAMPLED_WINDOWS = 256, 32  # they bound the work of estimating that share
_TYPICAL_TILE_ROWS = 6


def select_pool(steps: Steps, node: nodes.Pool, x: Formula) -> Formula:
    window = geometry(node)
    return _slide(steps, node, channels_last(steps, x), None, window, node.op, scalar.identity(node.op, x.dtype))


def select_conv(steps: Steps, node: nodes.Conv, x: Formula, weight: Formula, fill: Formula) -> Formula:
    if weight.size == 0:
        return Formula.number(0, node.dtype, node.shape)
    window, x, weight = geometry(node), channels_last(steps, x), channels_last(steps, weight)
    filters, channels = node.weight.shape[:2]
    depthwise, planar = channels == 1 and filters == node.groups > 1, typical(x.shape[-1]) <= _FEW_CHANNELS
    padding = _known_number(fill) if _reads_padding(x, window) else None
    if _reads_padding(x, window) and (padding is None or (planar and not depthwise)):
        x, window, padding = *_pad_first(steps, node, x, window, fill), None
    if depthwise:
        weight = laid_out(steps, steps.transpose(weight, (4, 1, 2, 3, 0)))
        return _slide(steps, node, x, weight.reshape(weight.shape[1:]), window, "add", padding)
    if node.groups == 1 and is_pointwise(x, window):
        matrix = steps.transpose(weight.reshape((1, 1, 1, filters, channels)), (0, 1, 2, 4, 3))
        return channels_first(steps, node, matmul(steps, x, matrix, node.dtype, node.origin))
    share = _direct_share(x, weight, window, padding)
    if result := select_winograd(steps, node, x, weight, window, padding, share):
        return channels_first(steps, node, result)
    return _direct(steps, node, x, weight, window, padding, planar, skips=share < 1)


def _direct_share(x: Formula, weight: Formula, window: Geometry, fill: Any) -> float:
    """The part of its products that the direct method makes, since it can leave out those with a padding of zeros."""
    if fill != 0 or math.prod(window.taps) > _MOST_SKIPPED_TAPS:
        return 1
    inside = np.ones((1, 1), bool)  # by output pixel and tap
    for axis, size in enumerate(x.shape[1:-1]):
        outputs, length = (typical(each, LEAST_SYMBOLIC_SIDE) for each in (window.outputs[axis], size))
        starts = np.linspace(0, outputs - 1, min(outputs, _SAMPLED_WINDOWS)).round() * window.strides[axis]
        taps = np.arange(window.taps[axis], dtype=float) * window.dilations[axis] - typical(window.before[axis])
        places = starts[:, None] + taps
        inside = np.kron(inside, (places >= 0) & (places < length))
    share = float(np.logical_or.reduceat(inside, range(0, len(inside), _TYPICAL_TILE_ROWS)).mean())
    values = weight_values(weight) if share < _MOST_WORTH_SKIPPING else None
    return share if values is not None and np.isfinite(values).all() else 1


def _direct(
    steps: Steps, node: nodes.Conv, x: Formula, weight: Formula, window: Geometry, fill: Any, planar: bool, skips: bool
) -> Formula:
    groups, taps, channels = node.groups, math.prod(window.taps), weight.shape[-1]
    width, pixels = weight.shape[0] // groups, x.shape[0] * product(window.outputs)
    by_group = steps.transpose(weight.reshape((groups, width, taps, channels)), (0, 2, 3, 1))
    weights = pack_weights(steps, by_group, pixels, x.dtype)
    tiling, (_, count, depth, _) = weights.tiling, weights.panels.shape
    if tiling.packed and planar and groups == 1:
        x = steps.row_major(_planes_as_words(steps, x))
    elif tiling.packed:
        x = as_words(steps, x.reshape((*x.shape[:-1], groups, channels)))
        x = x.reshape((*x.shape[:-2], groups * x.shape[-1]))
    elif planar and fill is None and (x := steps.stored(x)).leaves[0].layout.memory_order(x.shape):
        pass  # the kernel reads `x` one element at a time, so any strides will do
    else:
        x = steps.in_memory(x, x.shape)
    if tiling.packed and fill is not None:
        fill = products.repeated(fill, x.dtype)
    tiles, blocks = row_blocks(steps.target, tiling, pixels, x.shape[-1] * x.dtype.itemsize * math.prod(window.strides))
    arguments, options = weights.arguments(steps, x), {"window": window, "FILL": fill, "SKIPS": skips}
    cost, shape = pixels * depth * groups * width // (2 * steps.target.lanes), (pixels, groups, width)
    job = Job(products.conv, arguments | options, (tiles, groups * count, blocks), node.dtype, shape, cost, node.origin)
    return channels_first(steps, node, Formula.of(job, node.dtype, (x.shape[0], *window.outputs, groups * width)))


def _slide(
    steps: Steps, node: nodes.Node, x: Formula, weights: Formula | None, window: Geometry, op: str, fill: Any
) -> Formula:
    shape, lanes = (x.shape[0], *window.outputs, x.shape[-1]), steps.target.lanes
    most = min(8, steps.target.registers // 2 - 1)
    pixels = -(-shape[3] // -(-shape[3] // most)) if isinstance(shape[3], int) else most
    arguments = {"x": steps.in_memory(x, x.shape), "weights": weights, "window": window, "OP": op, "FILL": fill}
    options = {"PIXELS": pixels, "CHANNELS": min(lanes, steps.block(shape[-1]))}
    grid, cost = (
        (ceil_div(shape[3], pixels), shape[2], shape[0] * shape[1]),
        product(shape) * math.prod(window.taps) // lanes,
    )
    job = Job(windows.slide_window, arguments | options, grid, node.dtype, shape, cost, node.origin)
    return channels_first(steps, node, Formula.of(job, node.dtype, shape))


def _reach(window: Geometry) -> list[Any]:
    """The length of padded input that the windows cover, along each axis."""
    axes = zip(window.outputs, window.strides, window.taps, window.dilations, strict=True)
    return [(outputs - 1) * stride + (taps - 1) * dilation + 1 for outputs, stride, taps, dilation in axes]


def _reads_padding(x: Formula, window: Geometry) -> bool:
    axes = zip(window.before, _reach(window), x.shape[1:-1], strict=True)
    return not all(before == 0 and at_most(reach, size) for before, reach, size in axes)


def _pad_first(steps: Steps, node: nodes.Node, x: Formula, window: Geometry, fill: Formula) -> tuple[Formula, Geometry]:
    """For a fill that only the run knows, or channels so few that checking each tap would cost more than it sums."""
    shape = (x.shape[0], *_reach(window), x.shape[-1])
    x = padded(steps, x, (0, *window.before, 0), shape, fill, node.origin)
    return x, window._replace(before=(0,) * SPACE)


def _known_number(x: Formula) -> Any:
    if isinstance(x.terms[-1], Number):
        return x.terms[-1].value.item()
    value = constant_value(x)
    return None if value is None else value.item()


def _planes_as_words(steps: Steps, x: Formula) -> Formula:
    """`as_words` for up to four channels, by shifts, so that the vectors can run along each plane."""
    x, shape, word = steps.stored(x), (*x.shape[:-1], 1), word_type(x.dtype)
    parts = []
    for channel in range(typical(x.shape[-1])):
        plane = steps.slice(x, (0, 0, 0, 0, channel), [1] * len(shape), shape).cast(dtypes.uint8).cast(word)
        parts.append(combine("shl", plane, Formula.number(8 * channel, word, shape)))
    return functools.reduce(functools.partial(combine, "or"), parts)
