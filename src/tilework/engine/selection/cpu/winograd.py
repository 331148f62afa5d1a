"""Chooses whether a 3 x 3 convolution goes by Winograd's method, and transforms its weights."""

import math
from typing import Any, NamedTuple

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.symbolic import ceil_div, product
from tilework.core.target import Target
from tilework.engine.formulas import Formula, Job, combine
from tilework.engine.layouts import typical
from tilework.engine.selection.cpu.packing import as_panels
from tilework.engine.selection.cpu.tiling import HALVES, ONE_INSTRUCTION, register_tiles, unrolling
from tilework.engine.selection.cpu.winograd_weights import reason_for_direct_sums
from tilework.engine.selection.geometry import LEAST_SYMBOLIC_SIDE
from tilework.engine.selection.operands import WORD, as_words, weight_values
from tilework.engine.steps import Steps
from tilework.engine.tuning.choices import choose
from tilework.graph import nodes
from tilework.graph.graph import Refusal
from tilework.kernels.cpu import winograd as kernels
from tilework.kernels.cpu.products import repeated
from tilework.kernels.cpu.winograd import INTEGER_LAST_FACTOR, INTEGER_SCALES, Patches, patch_counts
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


class _Layer(NamedTuple):
    """What the cost of a form depends on. Symbolic sizes have stand-ins."""

    packed: bool
    weight_bytes: int
    images: int
    outputs: list[int]
    gaps: tuple[int, ...]
    channels: int  # of a group
    width: int  # the filters of a group

    def patches(self, side: int) -> int:
        return self.images * int(math.prod(patch_counts(self.outputs, side, self.gaps)))


def select_winograd(
    steps: Steps, node: nodes.Conv, x: Formula, weight: Formula, window: Geometry, fill: Any, direct_share: float
) -> Formula | None:
    """`x` and `weight` have their channels last. None if the method does not apply, is unsafe or would not pay.

    `direct_share` is the part of its products that the direct method would make.
    """
    target, narrow, groups = steps.target, weight.view is None, node.groups
    by_frames = window.before[0] == 0 and x.shape[1] == window.outputs[0]
    plain = window.taps == (1, 3, 3) and set(window.strides) == {1} and by_frames
    value = weight_values(weight) if target.winograd and plain else None
    if value is None or not _is_usable(target, x.dtype, value, groups, narrow):
        return None
    if x.dtype not in nodes.BYTES and (reason := node.direct_because or reason_for_direct_sums(value)):
        steps.refusals.append(Refusal("winograd", node.origin[:1], reason))
        return None
    layer = _Layer(
        packed=x.dtype in nodes.BYTES,
        weight_bytes=2 if narrow else WORD,
        images=math.prod(size for size in x.shape[:2] if isinstance(size, int)),  # an unknown batch is most often 1
        outputs=[typical(size, LEAST_SYMBOLIC_SIDE) for size in window.outputs[1:]],
        gaps=tuple(window.dilations[1:]),
        channels=value.shape[-1],
        width=len(value) // groups,
    )
    if (patches := _choose_patches(target, layer, value, groups, direct_share)) is None:
        return None
    scales = _half_scales(value) if narrow else None
    transformed = _transformed(value if scales is None else value / scales, groups, patches)
    panels = steps.constant(transformed.astype(np.float16)).cast(x.dtype) if narrow else steps.constant(transformed)
    in_one_step = layer.patches(patches.side) >= _FUSED_BLOCKS * patches.block
    result = _convolved(steps, node, x, panels, window, fill, patches, in_one_step)
    if scales is None:
        return result
    return combine("mul", result, steps.broadcast(steps.constant(scales.reshape(1, 1, 1, 1, -1)), result.shape))


def _is_usable(target: Target, data: DType, weights: np.ndarray, groups: int, narrow: bool) -> bool:
    channels = weights.shape[-1]
    if data in nodes.BYTES:  # a four-way dot instruction is as fast without the method
        by_pairs = (data, weights.dtype, target.byte_dot) == (dtypes.uint8, dtypes.int8, "pairs")
        return by_pairs and channels % (WORD * target.lanes) == 0
    fills_vectors = channels % target.lanes == 0 or (groups == 1 and channels > target.lanes)
    reads_halves = not narrow or target.has("f16c") or target.architecture == "aarch64"
    return data == dtypes.float32 and fills_vectors and reads_halves and bool(np.isfinite(weights).all())


def _choose_patches(
    target: Target, layer: _Layer, weights: np.ndarray, groups: int, direct_share: float
) -> Patches | None:
    roots = [each for each in _ROOTS[layer.packed] if not layer.packed or _fits_scaled(weights, 2 * len(each))]
    forms = {f"Winograd F({2 * len(each)}, 3)": _best_patches(target, each, layer) for each in roots}
    # A direct product of one vector across is held up by its loads.
    per_cycle = min(layer.width, 2 * target.lanes) * (2 if layer.packed else 1)
    estimates = {"direct": direct_share * layer.images * math.prod(layer.outputs) * weights.size / per_cycle}
    estimates |= {name: groups * cycles * _LEAST_GAIN for name, (cycles, _) in forms.items()}
    if (method := choose("method", sorted(estimates, key=estimates.__getitem__))) not in forms:
        return None
    tiles = {(each.block, each.rows, each.columns): each for each in forms[method][1]}
    return tiles[choose("patches and register tile", list(tiles))]


def _convolved(
    steps: Steps,
    node: nodes.Conv,
    x: Formula,
    panels: Formula,
    window: Geometry,
    fill: Any,
    patches: Patches,
    in_one_step: bool,
) -> Formula:
    """Each frame of a video counts as an image."""
    images, lanes, width = x.shape[0] * x.shape[1], steps.target.lanes, node.shape[1] // node.groups
    x = as_words(steps, x) if patches.packed else x
    fill = repeated(fill or 0, x.dtype) if patches.packed else fill or 0
    image = {"x": steps.in_memory(x, (images, *x.shape[2:])), "window": window, "FILL": fill, "P": patches}
    groups, count, points, depth, _ = panels.shape
    blocks = ceil_div(images * product(patch_counts(window.outputs[1:], patches.side, patches.gaps)), patches.block)
    shape, rows = (images, *window.outputs[1:], groups, width), blocks * groups * patches.block * points
    cost = rows * depth * width // (2 * lanes)
    if in_one_step:
        job = Job(kernels.winograd, image | {"panels": panels}, (blocks,), node.dtype, shape, cost, node.origin)
    else:
        spread, work = (blocks, groups, points, patches.block, depth), _TRANSFORM_CYCLES * rows * depth // lanes
        first = Job(kernels.transform_patches, image, (patches.block, blocks), node.dtype, spread, work, node.origin)
        arguments = {"points": steps.row_major(Formula.of(first, node.dtype, spread)), "panels": panels, "P": patches}
        job = Job(kernels.winograd_products, arguments, (blocks, groups * count), node.dtype, shape, cost, node.origin)
    return Formula.of(job, node.dtype, (x.shape[0], *window.outputs, groups * width))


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


def _best_patches(target: Target, roots: tuple[Any, ...], layer: _Layer) -> tuple[float, list[Patches]]:
    """The cycles that these roots take at best, and the likeliest tiles, each with its best block."""
    side, lanes, packed, width = 2 * len(roots), target.lanes, layer.packed, layer.width
    count, points, depth = layer.patches(side), (side + 2) ** 2, layer.channels // 2 if packed else layer.channels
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
        return Patches(roots, packed, block, rows, columns, unroll, lanes, layer.weight_bytes, layer.gaps)

    best = [patches(*tile) for tile in tiles[:_OFFERED_TILES]]
    streaming = points * depth * width * layer.weight_bytes / _STREAMED_BYTES_PER_CYCLE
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
