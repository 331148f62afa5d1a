"""Specifications of convolution and pooling on a CPU. Their kernels take three spatial axes, and the channels last."""

import functools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from tilework.compiler.dataflow import SPACE, Dataflow, row_block, spatial_sizes
from tilework.compiler.expressions import Expr, Number, combine
from tilework.compiler.layouts import Layout, Mode
from tilework.compiler.packing import word_type
from tilework.compiler.selection.cpu.gemm import ALLOWED_TILES, Gemm, holds_pairs
from tilework.compiler.selection.cpu.matmul import call_matmul
from tilework.compiler.selection.movement import padded
from tilework.compiler.selection.operands import (
    as_words,
    constant_value,
    geometry,
    is_pointwise,
    laid_out,
    pointwise_matrix,
    widened,
)
from tilework.compiler.selection.spec import Candidate, KernelSpec, fixed_spec
from tilework.core import dtypes, scalar
from tilework.core.options import CompileOptions, Configuration
from tilework.core.symbolic import TYPICAL_BATCH, TYPICAL_SIDE, Shape, at_most, ceil_div, product, typical
from tilework.core.target import CpuTarget
from tilework.graph import nodes
from tilework.kernels.cpu.conv import conv
from tilework.kernels.cpu.depthwise_pool import slide_window
from tilework.kernels.cpu.int8 import conv_int8
from tilework.kernels.geometry import Geometry
from tilework.system.forks import cached_property

_FEW_CHANNELS = 4  # up to here, as in an image, each channel stays a plane of its own
_MOST_WORTH_SKIPPING = 0.85  # the share of taps that a tile needs, above which testing them costs more than it saves
_MOST_SKIPPED_TAPS, _SAMPLED_WINDOWS = 256, 32  # they bound the work of estimating that share
_TYPICAL_TILE_ROWS = 6
_SHORT_TAP_BYTES = 128  # up to here, a tap's bounds checks take a good part of its time
_MOST_PADDED_SIZE = 1.5  # as a multiple of the image's; with more padding, taps are better skipped


class ConvSpec(KernelSpec[nodes.Conv, CpuTarget]):
    """The base of the CPU's convolution methods. `sizes`, `window` and `fill` describe the input that `image` gives."""

    def __init__(self, node: nodes.Conv, operands: Sequence[Expr], target: CpuTarget, options: CompileOptions) -> None:
        super().__init__(node, operands, target, options)
        x, self.weight, fill = operands
        self.sizes, self.window = spatial_sizes(x.shape), geometry(node)
        self.is_planar = typical(x.shape[1]) <= _FEW_CHANNELS
        has_padding = _reads_padding(self.sizes, self.window)
        self.fill = known_number(widened(fill)) if has_padding else None  # None if the kernel meets no padding
        self._pads_first = has_padding and (self.fill is None or self._checks_cost_more_than_a_copy)
        if self._pads_first:
            self.sizes, self.window, self.fill = _reach(self.window), self.window._replace(before=(0,) * SPACE), None

    @property
    def _checks_cost_more_than_a_copy(self) -> bool:
        """Whether a tap has so little to sum that it is quicker to pad the image than to check the tap's bounds."""
        return self.is_planar and not self.node.is_depthwise

    def image(self, flow: Dataflow) -> Expr:
        """The input with its channels last, and with its padding if the kernel is not to handle that."""
        x = flow.channels_last(widened(self.operands[0]))
        if not self._pads_first:
            return x
        before, shape = (0, *geometry(self.node).before, 0), (x.shape[0], *self.sizes, x.shape[-1])
        return padded(flow, x, before, shape, widened(self.operands[2]))

    @property
    def takes_pairs(self) -> bool:
        return holds_pairs(self.node, self.operands[0])

    @property
    def is_pointwise(self) -> bool:
        return self.node.groups == 1 and is_pointwise(self.sizes, self.window)

    @cached_property
    def gemm(self) -> Gemm:
        """The convolution as an implicit GEMM, whose rows are the output pixels."""
        (filters, channels, *_), groups = self.weight.shape, self.node.groups
        shape = groups, math.prod(self.window.taps), channels, filters // groups
        pixels = self.node.shape[0] * product(self.window.outputs)
        return Gemm(self.target, pixels, self.operands[0].dtype, self.weight, shape, takes_pairs=self.takes_pairs)

    @property
    def typical_outputs(self) -> tuple[int, list[int]]:
        """How many two-dimensional images it typically makes, and their sides."""
        images = math.prod(n if isinstance(n, int) else TYPICAL_BATCH for n in (self.node.shape[0], self.sizes[0]))
        return images, [typical(size, TYPICAL_SIDE) for size in self.window.outputs[1:]]

    @property
    def typical_products(self) -> int:
        """How many multiplications the convolution typically takes."""
        images, sides = self.typical_outputs
        return images * math.prod(sides) * typical(self.weight.size)

    def gemm_candidates(self, share: float = 1) -> list[Candidate]:
        """The register tiles of `gemm`, with their cycles for this share of the multiplications."""
        # A product of one vector across is held up by its loads.
        per_cycle = min(typical(self.weight.shape[0]) // self.node.groups, self.target.multipliers * self.target.lanes)
        cycles = share * self.typical_products / (per_cycle * (2 if self.gemm.is_int8 else 1))
        tiles = self.gemm.configurations()
        return [Candidate(self.method, config, cycles * (each / tiles[0][1])) for config, each in tiles]


class DepthwiseConv(ConvSpec):
    """A depthwise convolution: each channel by its own filter, with vectors along the channels."""

    method = "cpu.depthwise_conv"

    def applies(self) -> bool:
        return self.node.is_depthwise

    def candidates(self) -> list[Candidate]:
        return [Candidate(self.method, {}, self.typical_products / self.target.lanes)]

    def call(self, flow: Dataflow, config: Configuration) -> Expr:
        x, by_tap = self.image(flow), laid_out(flow, flow.transpose(flow.channels_last(self.weight), (4, 1, 2, 3, 0)))
        return _slide(flow, self.node, x, widened(by_tap).reshape(by_tap.shape[1:]), self.window, "add", self.fill)


class PointwiseConv(ConvSpec):
    """A 1 x 1 convolution, which is a matmul of the pixels by the filters."""

    method = "cpu.pointwise_conv"

    def applies(self) -> bool:
        return self.is_pointwise

    def candidates(self) -> list[Candidate]:
        return self.gemm_candidates()

    def allowed(self) -> Mapping[str, Container[int]]:
        return ALLOWED_TILES

    def call(self, flow: Dataflow, config: Configuration) -> Expr:
        x, matrix = self.image(flow), pointwise_matrix(flow, self.weight)
        result = call_matmul(flow, self.target, x, matrix, self.node.dtype, config, self.takes_pairs)
        return flow.channels_first(self.node, result)


class DirectConv(ConvSpec):
    """An implicit GEMM: the microkernel gathers each tap's pixels from the image, so no patches are copied."""

    method = "cpu.direct_conv"

    def applies(self) -> bool:
        return not self.node.is_depthwise and not self.is_pointwise

    def candidates(self) -> list[Candidate]:
        return self.gemm_candidates(self._share_of_taps)

    @property
    def _checks_cost_more_than_a_copy(self) -> bool:
        has_short_taps = self.weight.dtype in nodes.BYTES and typical(self.weight.shape[1]) <= _SHORT_TAP_BYTES
        is_mostly_inside = typical(product(_reach(self.window))) < _MOST_PADDED_SIZE * typical(product(self.sizes))
        # One tap checks a pixel only once. Padded, it would also be pointwise here, and yet not to `PointwiseConv`.
        has_several_taps = math.prod(self.window.taps) > 1
        return self.is_planar or (has_several_taps and has_short_taps and is_mostly_inside)

    def allowed(self) -> Mapping[str, Container[int]]:
        return ALLOWED_TILES

    def call(self, flow: Dataflow, config: Configuration) -> Expr:
        node, window, x, weight = self.node, self.window, self.image(flow), flow.channels_last(self.weight)
        groups, width, pixels = node.groups, weight.shape[0] // node.groups, x.shape[0] * product(window.outputs)
        by_group = flow.transpose(
            weight.reshape((groups, width, math.prod(window.taps), weight.shape[-1])), (0, 2, 3, 1)
        )
        microkernel = self.gemm.microkernel(flow, by_group, config)
        x, (_, panels, depth, _) = self._as_kernel_reads(flow, x), microkernel.panels.shape
        tiles, blocks = microkernel.row_blocks(pixels, x.shape[-1] * x.dtype.itemsize * math.prod(window.strides))
        if self.fill is None and groups == 1 and window.dilations[2] == 1 and not self.is_planar:
            x, window = _with_rows_of_taps(x, window)
        constants = {"window": window, "FILL": self.fill, "SKIP_PADDING": self._share_of_taps < 1}
        result = flow.call(
            conv_int8 if self.gemm.is_int8 else conv,
            microkernel.arguments(x) | constants,
            grid=(tiles, groups * panels, blocks),
            dtype=node.dtype,
            shape=(pixels, groups, width),
            cycles=pixels * depth * groups * width // (self.target.multipliers * self.target.lanes),
        )
        return flow.channels_first(node, result)

    def _as_kernel_reads(self, flow: Dataflow, x: Expr) -> Expr:
        """Lay the image out for the kernel: bytes as 32-bit words, and floats in memory."""
        groups = self.node.groups
        if self.gemm.is_int8 and self.is_planar and groups == 1:
            return flow.row_major(_planes_as_words(flow, x))
        if self.gemm.is_int8:
            words = as_words(flow, x.reshape((*x.shape[:-1], groups, self.weight.shape[1])))
            return words.reshape((*x.shape[:-1], groups * words.shape[-1]))
        if self.is_planar and self.fill is None and (x := flow.materialize(x)).leaves[0].layout.memory_order(x.shape):
            return x  # the kernel reads one element at a time, so any strides will do
        return flow.in_memory(x, x.shape)

    @cached_property
    def _share_of_taps(self) -> float:
        """The share of the taps that the kernel multiplies, since it can skip those that lie in a padding of zeros."""
        window = self.window
        if self.fill != 0 or math.prod(window.taps) > _MOST_SKIPPED_TAPS:
            return 1
        inside = np.ones((1, 1), bool)  # by output pixel and tap
        for axis, size in enumerate(self.sizes):
            outputs, length = (typical(each, TYPICAL_SIDE) for each in (window.outputs[axis], size))
            starts = np.linspace(0, outputs - 1, min(outputs, _SAMPLED_WINDOWS)).round() * window.strides[axis]
            taps = np.arange(window.taps[axis], dtype=float) * window.dilations[axis] - typical(window.before[axis])
            places = starts[:, None] + taps
            inside = np.kron(inside, (places >= 0) & (places < length))
        share = float(np.logical_or.reduceat(inside, range(0, len(inside), _TYPICAL_TILE_ROWS)).mean())
        values = constant_value(self.weight) if share < _MOST_WORTH_SKIPPING else None
        return share if values is not None and np.isfinite(values).all() else 1


@fixed_spec("cpu.pool")
def pool(flow: Dataflow, node: nodes.Pool, x: Expr) -> Expr:
    window = geometry(node)
    return _slide(flow, node, flow.channels_last(x), None, window, node.op, scalar.identity(node.op, x.dtype))


def _slide(
    flow: Dataflow, node: nodes.Conv | nodes.Pool, x: Expr, weights: Expr | None, window: Geometry, op: str, fill: Any
) -> Expr:
    """Call the kernel that depthwise convolution and pooling share."""
    shape, target = (x.shape[0], *window.outputs, x.shape[-1]), flow.target
    assert isinstance(target, CpuTarget)
    most = min(8, target.registers // 2 - 1)
    pixels = -(-shape[3] // -(-shape[3] // most)) if isinstance(shape[3], int) else most
    arguments = {"x": flow.in_memory(x, x.shape), "weights": weights, "window": window, "OP": op, "FILL": fill}
    arguments |= {"PIXELS": pixels, "CHANNELS": min(target.lanes, row_block(shape[-1], target))}
    grid = ceil_div(shape[3], pixels), shape[2], shape[0] * shape[1]
    cycles = product(shape) * math.prod(window.taps) // target.lanes
    return flow.channels_first(node, flow.call(slide_window, arguments, grid, node.dtype, shape, cycles))


def _reach(window: Geometry) -> Shape:
    """The length of padded input that the windows cover, along each axis."""
    axes = zip(window.outputs, window.strides, window.taps, window.dilations, strict=True)
    return tuple((outputs - 1) * stride + (taps - 1) * dilation + 1 for outputs, stride, taps, dilation in axes)


def _with_rows_of_taps(x: Expr, window: Geometry) -> tuple[Expr, Geometry]:
    """Make each row of the window one tap, by viewing the pixels under it as one pixel with all of their channels.

    The kernel's inner loop is then that much longer. An image whose pixels do not lie side by side is left as it is.
    """
    (*_, width, channels), taps = x.shape, window.taps[2]
    if taps == 1 or not (x.view and x.view.layout.is_row_major(x.shape)):
        return x, window
    shape = (*x.shape[:3], width - taps + 1, taps * channels)
    modes = [[Mode(size, product(x.shape[axis + 1 :]))] for axis, size in enumerate(shape)]
    rows = Expr.of(x.view.source, x.dtype, shape, Layout.of(modes, x.view.layout.offset))
    return rows, window._replace(taps=(*window.taps[:2], 1))


def _reads_padding(sizes: Shape, window: Geometry) -> bool:
    axes = zip(window.before, _reach(window), sizes, strict=True)
    return not all(before == 0 and at_most(reach, size) for before, reach, size in axes)


def known_number(x: Expr) -> Any:
    """The value of a scalar, or None if only the run knows it."""
    if isinstance(x.terms[-1], Number):
        return x.terms[-1].value.item()
    value = constant_value(x)
    return None if value is None else value.item()


def _planes_as_words(flow: Dataflow, x: Expr) -> Expr:
    """Pack up to four channels of bytes into one 32-bit word, as `as_words` does.

    It goes by shifts, so that the vectors can run along each plane.
    """
    x, shape, word = flow.materialize(x), (*x.shape[:-1], 1), word_type(x.dtype)
    parts = []
    for channel in range(typical(x.shape[-1])):
        plane = flow.slice(x, (0, 0, 0, 0, channel), [1] * len(shape), shape).cast(dtypes.uint8).cast(word)
        parts.append(combine("shl", plane, Expr.number(8 * channel, word, shape)))
    return functools.reduce(functools.partial(combine, "or"), parts)
