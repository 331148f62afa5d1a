"""The specification of 3 x 3 convolution by Winograd's method, F(2 x 2, 3 x 3) or F(4 x 4, 3 x 3), on a CPU."""

import math
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from tilework.compiler.dataflow import Dataflow
from tilework.compiler.expressions import Expr, combine
from tilework.compiler.packing import WORD, Weight, WinogradPanels
from tilework.compiler.selection.cpu.conv import ConvSpec
from tilework.compiler.selection.cpu.gemm import ALLOWED_TILES, register_tiles, unrolling
from tilework.compiler.selection.cpu.saturation import may_saturate
from tilework.compiler.selection.cpu.winograd_weights import reason_for_direct_sums
from tilework.compiler.selection.operands import as_words, constant_value
from tilework.compiler.selection.spec import Candidate
from tilework.core import dtypes
from tilework.core.instructions import MULTIPLY_ADD, MULTIPLY_THEN_ADD
from tilework.core.options import Configuration
from tilework.core.symbolic import ceil_div, product, typical
from tilework.graph import nodes
from tilework.graph.rewrite import Declined
from tilework.kernels.cpu import winograd as kernels
from tilework.kernels.cpu.int8 import repeated
from tilework.kernels.cpu.winograd import INTEGER_SCALES, Patches, patch_counts
from tilework.system.forks import cached_property

# By the side of a square of outputs. For floats, these roots give about a third of the rounding error that 1 and 2 do.
_FLOAT_ROOTS: dict[int, tuple[Any, ...]] = {2: (1.0,), 4: (0.625, 1.5)}
_INT8_ROOTS: dict[int, tuple[Any, ...]] = {2: (1,), 4: (1, 2)}
_BLOCKS = range(8, 25)  # how many patches one program may take
_TRANSFORM_CYCLES = 3  # for each vector of each point
_LEAST_GAIN = 1.15  # below this, the larger weights and rounding errors are not worth it
_HALF_EXPONENT = 10  # a transform is at most 16 times the largest weight
_CANDIDATE_TILES = 3
_FUSED_BLOCKS = 24  # so many programs are enough to share out, even if each also transforms its own patches


class WinogradConv(ConvSpec):
    """A 3 x 3 convolution by Winograd's method.

    Its configuration has the `SIDE` of a square of outputs, the patches in a `BLOCK`, and the register tile.

    If `FUSED`, one kernel transforms a block and multiplies it. Otherwise a kernel of its own transforms all patches.
    """

    method = "cpu.winograd"

    def applies(self) -> bool | Declined:
        window, target, data = self.window, self.target, self.operands[0].dtype
        by_frames = window.before[0] == 0 and self.sizes[0] == window.outputs[0]
        is_plain = self.node.window.suits_winograd and by_frames
        if not self.options.winograd or not is_plain or self.node.is_depthwise or constant_value(self.weight) is None:
            return False
        channels = typical(self.weight.shape[1])
        if self._is_int8:  # a four-way dot instruction is as fast without the method
            in_pairs = may_saturate(target, data, self.weight.dtype)
            fills_vectors = channels % (WORD * target.lanes) == 0 or (
                self.node.groups == 1 and channels > 2 * target.lanes
            )
            return in_pairs and fills_vectors and bool(self._roots)
        fills_vectors = channels % target.lanes == 0 or (self.node.groups == 1 and channels > target.lanes)
        reads_halves = not self._is_narrow or target.reads_float16
        is_float32 = self.node.dtype == dtypes.float32
        if not (is_float32 and fills_vectors and reads_halves and np.isfinite(self._values).all()):
            return False
        reason = self.node.direct_because or reason_for_direct_sums(self._values)
        return Declined(reason) if reason else True

    def candidates(self) -> list[Candidate]:
        return sorted((each for side in self._roots for each in self._candidates_of(side)), key=lambda x: x.cost)

    def allowed(self) -> Mapping[str, Container[int]]:
        lanes = self.target.lanes
        tile = {"ROWS": ALLOWED_TILES["ROWS"], "COLUMNS": range(lanes, ALLOWED_TILES["COLUMNS"].stop, lanes)}
        return {"SIDE": list(self._roots), "BLOCK": range(1, 65), **tile, "FUSED": (False, True)}

    def call(self, flow: Dataflow, config: Configuration) -> Expr:
        patches, groups = self._patches(config), self.node.groups
        scales = _half_scales(self._values) if self._is_narrow else None
        values = self._values if scales is None else self._values / scales
        by_tap = values.reshape(groups, len(values) // groups, -1, 9).transpose(0, 3, 2, 1)
        stored = dtypes.int32 if self._is_int8 else dtypes.float16 if self._is_narrow else dtypes.float32
        panels = Expr.constant(Weight(by_tap, WinogradPanels(patches.roots, patches.columns, patches.lanes, stored)))
        result = self._convolve(flow, panels.cast(self.node.dtype), patches, bool(config["FUSED"]))
        if scales is not None:
            by_filter = Expr.constant(Weight(scales.reshape(1, 1, 1, groups, -1)))
            result = combine("mul", result, flow.broadcast(by_filter, result.shape))
        return flow.channels_first(self.node, result)

    def _convolve(self, flow: Dataflow, panels: Expr, patches: Patches, fused: bool) -> Expr:
        """Call the kernels, which give [image, y, x, group, filter]. Each frame of a video counts as an image."""
        x, window, dtype, lanes = self.image(flow), self.window, self.node.dtype, self.target.lanes
        images, width = x.shape[0] * x.shape[1], self.node.shape[1] // self.node.groups
        x = as_words(flow, x) if self._is_int8 else x
        fill = repeated(self.fill or 0, x.dtype) if self._is_int8 else self.fill or 0
        image = {"x": flow.in_memory(x, (images, *x.shape[2:])), "window": window, "FILL": fill, "P": patches}
        groups, count, points, depth, _ = panels.shape
        per_image = product(patch_counts(window.outputs[1:], patches.side, patches.dilations))
        blocks = ceil_div(images * per_image, patches.block)
        shape, rows = (images, *window.outputs[1:], groups, width), blocks * groups * patches.block * points
        cycles = rows * depth * width // (self.target.multipliers * lanes)
        if fused:
            return flow.call(kernels.winograd, image | {"panels": panels}, (blocks,), dtype, shape, cycles)
        by_point, transform = (blocks, groups, points, patches.block, depth), _TRANSFORM_CYCLES * rows * depth // lanes
        transformed = flow.call(kernels.transform_patches, image, (patches.block, blocks), dtype, by_point, transform)
        arguments = {"points": flow.row_major(transformed), "panels": panels, "P": patches}
        return flow.call(kernels.winograd_products, arguments, (blocks, groups * count), dtype, shape, cycles)

    @cached_property
    def _values(self) -> np.ndarray:
        """The weights, with 16-bit floats widened to float32, and the channels of bytes padded to whole vectors."""
        values = constant_value(self.weight)
        assert values is not None
        if self._is_int8 and (missing := -values.shape[1] % (WORD * self.target.lanes)):
            return np.pad(values, [(0, 0), (0, missing), *[(0, 0)] * (values.ndim - 2)])
        return values.astype(dtypes.float32) if self._is_narrow else values

    @property
    def _is_int8(self) -> bool:
        return self.operands[0].dtype in nodes.BYTES

    @property
    def _is_narrow(self) -> bool:
        """Whether the weights are stored as 16-bit floats."""
        return nodes.is_16_bit_float(self.node.weight.dtype)

    @property
    def _depth(self) -> int:
        """How many 32-bit words each point sums over."""
        return int(self._values.shape[1]) // (2 if self._is_int8 else 1)

    @cached_property
    def _roots(self) -> dict[int, tuple[Any, ...]]:
        """The transform's roots, for each side of a square of outputs that gives a right result."""
        if not self._is_int8:
            return _FLOAT_ROOTS
        return {side: roots for side, roots in _INT8_ROOTS.items() if _fits_scaled(self._values, side)}

    def _patches(self, config: Configuration) -> Patches:
        rows, columns, lanes = config["ROWS"], config["COLUMNS"], self.target.lanes
        # Where a sum takes separate additions, LLVM would reorder the unrolled ones, and run out of registers.
        unroll = 1 if self._is_int8 else unrolling(self.target, rows, columns * WORD, self._depth)
        roots, weight_bytes = self._roots[config["SIDE"]], 2 if self._is_narrow else WORD
        dilations = tuple(self.window.dilations[1:])
        return Patches(roots, self._is_int8, config["BLOCK"], rows, columns, unroll, lanes, weight_bytes, dilations)

    def _candidates_of(self, side: int) -> list[Candidate]:
        """The likeliest register tiles for this side, each with its best block. Their cost is in cycles."""
        target, groups, depth, (images, sides) = self.target, self.node.groups, self._depth, self.typical_outputs
        count = images * int(math.prod(patch_counts(sides, side, self.window.dilations[1:])))
        points, width, lanes = (side + 2) ** 2, len(self._values) // groups, target.lanes
        loop = MULTIPLY_THEN_ADD if self._is_int8 else MULTIPLY_ADD
        tiles = register_tiles(target, max(count, _BLOCKS[-1]), width, depth, WORD, loop=loop, whole_vectors=True)

        def cycles(block: int, rows: int, columns: int) -> float:
            vectors = -(-width // columns) * columns // lanes
            # Half a register tile takes nearly as long as a whole one, and each block reads all the weights.
            busy = block - block % rows + (block % rows and max(block % rows, 0.75 * rows)) + 1
            products = busy * depth * vectors * (0.8 if self._is_int8 or columns == lanes else 0.5)
            return -(-count // block) * points * (products + block * (depth / lanes + vectors) * _TRANSFORM_CYCLES)

        configs: list[Configuration] = []
        for rows, columns, _ in tiles[:_CANDIDATE_TILES]:
            block = min(_BLOCKS, key=lambda block: cycles(block, rows, columns))
            fused = count >= _FUSED_BLOCKS * block
            configs.append({"SIDE": side, "BLOCK": block, "ROWS": rows, "COLUMNS": columns, "FUSED": fused})
        streaming = points * depth * width * (2 if self._is_narrow else WORD) / target.memory_bytes_per_cycle
        best = groups * max(cycles(configs[0]["BLOCK"], *tiles[0][:2]), streaming) * _LEAST_GAIN
        ratios = [tile.cycles / tiles[0].cycles for tile in tiles]
        return [Candidate(self.method, config, best * ratio) for config, ratio in zip(configs, ratios, strict=False)]


def _half_scales(weights: np.ndarray) -> np.ndarray:
    """For each filter, the power of two that moves its transform to the upper middle of float16's range.

    The transform of 16-bit weights is rounded to 16 bits again. It is float16 even for bfloat16 weights, since the
    method magnifies rounding errors several times.
    """
    _, exponents = np.frexp(abs(weights).max(axis=tuple(range(1, weights.ndim)), keepdims=True))
    scales: np.ndarray = np.ldexp(np.float32(1), np.maximum(exponents - _HALF_EXPONENT, -126))
    return scales


def _fits_scaled(weights: np.ndarray, side: int) -> bool:
    """Whether every sum, times the power of two in the method's scale, fits in int32."""
    scale, filters = INTEGER_SCALES[side] ** 2, weights.reshape(len(weights), -1)
    reach = max(np.maximum(filters, 0).sum(1, np.int64).max(), -np.minimum(filters, 0).sum(1, np.int64).min())
    return bool(255 * reach * (scale & -scale) < 2**31)
