"""Chooses whether a 3 x 3 convolution goes by Winograd's method, and transforms its weights."""

import math
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.symbolic import ceil_div
from tilework.core.target import Target
from tilework.engine.formulas import Formula, Job, combine
from tilework.engine.layouts import typical
from tilework.engine.selection.cpu.packing import as_panels
from tilework.engine.selection.cpu.tiling import HALVES, ONE_INSTRUCTION, register_tiles, unrolling
from tilework.engine.selection.operands import WORD, as_words, weight_values
from tilework.engine.steps import Steps
from tilework.engine.tuning.choices import choose
from tilework.graph import nodes
from tilework.kernels.cpu import winograd as kernels
from tilework.kernels.cpu.products import repeated
from tilework.kernels.cpu.winograd import INTEGER_LAST_FACTOR, INTEGER_SCALES, Patches
from tilework.kernels.geometry import Geometry

# For floats, these roots give about a third of the rounding error that 1 and 2 do.
_ROOTS: dict[bool, list[tuple[float, ...]]] = {False: [(1.0,), (0.625, 1.5)], True: [(1,), (1, 2)]}
_BLOCKS = range(8, 25)
_STREAMED_BYTES_PER_CYCLE = 3.5  # from memory, for each of several cores
_TRANSFORM_CYCLES = 3  # for each vector of each point
_LEAST_GAIN = 1.15  # below this, the larger weights and rounding errors are not worth it
_HALF_EXPONENT = 10  # a transform is at most 16 times the largest weight
_OFFERED_TILES = 3
_FUSED_BLOCKS = 32
_LEAST_SYMBOLIC_SIDE = 12


def select_winograd(
    steps: Steps, node: nodes.Conv, x: Formula, weight: Formula, window: Geometry, fill: Any
) -> Formula | None:
    """`x` and `weight` have their channels last. None if the method does not apply, or would not pay."""
    target, packed = steps.target, x.dtype in nodes.BYTES
    plain = window.taps == (1, 3, 3) and {*window.strides, *window.dilations} == {1}
    value = weight_values(weight) if target.winograd and plain and x.shape[1] == window.outputs[0] == 1 else None
    if value is None:
        return None
    narrow = weight.view is None
    groups, width, channels = node.groups, len(value) // node.groups, value.shape[-1]
    if packed:
        # A four-way dot instruction is as fast without it.
        usable = (x.dtype, value.dtype, target.byte_dot) == (dtypes.uint8, dtypes.int8, "pairs")
        usable &= channels % (WORD * target.lanes) == 0
    else:
        usable = x.dtype == dtypes.float32 and bool(np.isfinite(value).all())
        usable &= channels % target.lanes == 0 or (groups == 1 and channels > target.lanes)
        usable &= not narrow or target.has("f16c") or target.architecture == "aarch64"
    # A batch of unknown size is most often 1.
    images = x.shape[0] if isinstance(x.shape[0], int) else 1
    outputs = [typical(size, _LEAST_SYMBOLIC_SIDE) for size in window.outputs[1:]]
    roots = [each for each in _ROOTS[packed] if usable and (not packed or _fits_scaled(value, 2 * len(each)))]
    stored = 2 if narrow else WORD
    options = [_best_patches(target, each, packed, stored, images, outputs, channels, width) for each in roots]
    # A direct product of one vector across is held up by its loads.
    per_cycle = min(width, 2 * target.lanes) * (2 if packed else 1)
    estimates = {"direct": images * math.prod(outputs) * value.size / per_cycle}
    forms = {f"Winograd F({best[0].side}, 3)": (cycles, best) for cycles, best in options}
    estimates |= {name: groups * cycles * _LEAST_GAIN for name, (cycles, _) in forms.items()}
    if (method := choose("method", sorted(estimates, key=estimates.__getitem__))) not in forms:
        return None
    tiles = {(each.block, each.rows, each.columns): each for each in forms[method][1]}
    patches = tiles[choose("patches and register tile", list(tiles))]

    x = as_words(steps, x) if packed else steps.in_memory(x, x.shape)
    fill = repeated(fill or 0, x.dtype) if packed else fill or 0
    image = {"x": x.reshape((x.shape[0], *x.shape[2:])), "window": window, "FILL": fill, "P": patches}
    scales = _half_scales(value) if narrow else None
    transformed = _transformed(value if scales is None else value / scales, groups, patches)
    panels = steps.constant(transformed.astype(np.float16)).cast(x.dtype) if narrow else steps.constant(transformed)
    _, count, points, depth, _ = panels.shape
    across = [ceil_div(size, patches.side) for size in window.outputs[1:]]
    blocks = ceil_div(x.shape[0] * across[0] * across[1], patches.block)
    shape, rows = (x.shape[0], *window.outputs[1:], groups, width), blocks * groups * patches.block * points
    cost = rows * depth * width // (2 * target.lanes)
    if images * math.prod(outputs) >= _FUSED_BLOCKS * patches.block * patches.side**2:
        job = Job(kernels.winograd, image | {"panels": panels}, (blocks,), node.dtype, shape, cost, node.origin)
    else:
        spread, work = (blocks, groups, points, patches.block, depth), _TRANSFORM_CYCLES * rows * depth // target.lanes
        first = Job(kernels.transform_patches, image, (patches.block, blocks), node.dtype, spread, work, node.origin)
        arguments = {"points": steps.row_major(Formula.of(first, node.dtype, spread)), "panels": panels, "P": patches}
        job = Job(kernels.winograd_products, arguments, (blocks, groups * count), node.dtype, shape, cost, node.origin)
    result = Formula.of(job, node.dtype, (x.shape[0], *window.outputs, groups * width))
    if scales is None:
        return result
    return combine("mul", result, steps.broadcast(steps.constant(scales.reshape(1, 1, 1, 1, -1)), result.shape))


def _half_scales(weights: np.ndarray) -> np.ndarray:
    """For each filter, the power of two that moves its transform to the upper middle of float16's range.

    The transform of 16-bit weights is rounded to 16 bits again. It is float16 even for bfloat16 weights, since the
    method magnifies rounding errors several times.
    """
    _, exponents = np.frexp(abs(weights).max(axis=(1, 2, 3, 4), keepdims=True))
    scales: np.ndarray = np.ldexp(np.float32(1), np.maximum(exponents - _HALF_EXPONENT, -126))
    return scales


def _fits_scaled(weights: np.ndarray, side: int) -> bool:
    """Whether every sum, times the power of two in the method's scale, fits in int32."""
    scale, filters = INTEGER_SCALES[side] ** 2, weights.reshape(len(weights), -1)
    reach = max(np.maximum(filters, 0).sum(1, np.int64).max(), -np.minimum(filters, 0).sum(1, np.int64).min())
    return bool(255 * reach * (scale & -scale) < 2**31)


def _best_patches(
    target: Target,
    roots: tuple[Any, ...],
    packed: bool,
    stored: int,
    images: int,
    outputs: list[int],
    channels: int,
    width: int,
) -> tuple[float, list[Patches]]:
    """The cycles that these roots take at best, and the likeliest tiles, each with its best block."""
    side, depth, lanes = 2 * len(roots), channels // 2 if packed else channels, target.lanes
    count, points = images * math.prod(-(-size // side) for size in outputs), (side + 2) ** 2
    loop = HALVES if packed else ONE_INSTRUCTION
    tiles = register_tiles(target, max(count, _BLOCKS[-1]), width, depth, WORD, loop=loop, whole_vectors=True)

    def cycles(block: int, rows: int, columns: int) -> float:
        vectors = -(-width // columns) * columns // lanes
        # Half a register tile takes nearly as long as a whole one, and each block reads all the weights.
        busy = block - block % rows + (block % rows and max(block % rows, 0.75 * rows)) + 1
        products = busy * depth * vectors * (0.8 if packed or columns == lanes else 0.5)
        return -(-count // block) * points * (products + block * (depth / lanes + vectors) * _TRANSFORM_CYCLES)

    def patches(rows: int, columns: int) -> Patches:
        # Where a sum takes separate additions, LLVM would reorder the unrolled ones, and run out of registers.
        unroll = 1 if packed else unrolling(target, rows, columns * WORD, depth)
        block = min(_BLOCKS, key=lambda block: cycles(block, rows, columns))
        return Patches(roots, packed, block, rows, columns, unroll, lanes, stored)

    best = [patches(*tile) for tile in tiles[:_OFFERED_TILES]]
    streaming = points * depth * width * stored / _STREAMED_BYTES_PER_CYCLE
    return max(cycles(best[0].block, *tiles[0]), streaming), best


def _transformed(weights: np.ndarray, groups: int, patches: Patches) -> np.ndarray:
    """[filter, 1, 3, 3, channel] as [group, panel, point, depth, columns]."""
    places = [0, *(sign * root for root in patches.roots for sign in (1, -1))]
    rows = [np.array([1, at, at * at]) / math.prod(at - other for other in places if other != at) for at in places]
    matrix = np.array([*rows, [0, 0, 1]])
    if patches.packed:
        matrix[-1] /= INTEGER_LAST_FACTOR[patches.side]
        matrix = np.rint(matrix * INTEGER_SCALES[patches.side])
    by_tap = weights.reshape(groups, len(weights) // groups, 9, -1).transpose(0, 2, 3, 1)
    panels = as_panels(by_tap, patches.columns)
    outer = panels.shape[:3]
    if patches.packed:  # each vector of words becomes a vector of their even bytes, and one of their odd bytes
        panels = panels.reshape(*outer, -1, patches.lanes, patches.columns, 2, 2).transpose(0, 1, 2, 3, 7, 4, 5, 6)
    points = np.kron(matrix, matrix).astype(np.float32) @ panels.reshape(*outer, -1).astype(np.float32)
    elements: np.ndarray = points.astype(np.int16).view(np.int32) if patches.packed else points
    return elements.reshape(*points.shape[:3], -1, patches.columns)
