"""Operators that sample an image between its pixels: GridSample, RoiAlign, MaxRoiPool and DeformConv."""

import math
from collections.abc import Sequence

from tilework.core import dtypes, symbolic
from tilework.core.errors import require, supported
from tilework.core.symbolic import Size
from tilework.graph.builder import Tensor, as_tensor, constant, iota, where
from tilework.importer.data_dependent_sizes import integers, sizes
from tilework.importer.operators.conv import per_channel, sliding_window
from tilework.importer.operators.indexing import checked_range
from tilework.importer.operators.resize import cubic_weight
from tilework.importer.registry import MICROSOFT, operator

Taps = tuple[Tensor, Tensor]  # along one axis: positions as floats and their weights, each [tap, *points]


def _weighted_pixels(x: Tensor, images: Tensor, axes: Sequence[Taps]) -> Tensor:
    """Gather and weight the taps of each point, as [tap, *points, channel], from `x` [image, channel, *space].

    Pixels outside the image are zero.
    """
    offsets, weights = images.cast(dtypes.int64), constant(1, x.dtype)
    for at, ((positions, own), size) in enumerate(zip(axes, x.shape[2:], strict=True)):
        shape = (positions.shape[0], *[1] * (len(axes) - 1 - at), *positions.shape[1:])
        offsets = offsets * size + positions.cast(dtypes.int64).clip(0, size - 1).reshape(shape)
        weights = weights * where((positions < 0) | (positions > size - 1), 0, own).reshape(shape)
    rows = x.move_axis(1, -1).reshape([symbolic.product([x.shape[0], *x.shape[2:]]), x.shape[1]])
    weights = weights.unsqueeze(-1)
    pixels = where(weights.equal(0), 0, rows.take(offsets, 0) * weights)
    return pixels.reshape([symbolic.product(pixels.shape[: len(axes)]), *pixels.shape[len(axes) :]])


def _neighbours(place: Tensor, mode: str = "linear") -> Taps:
    """The pixels around each coordinate along one axis, and their interpolation weights."""
    if mode == "nearest":
        return place.apply("round").unsqueeze(0), constant(1, place.dtype)
    reach = 2 if mode == "cubic" else 1
    positions = place.floor() + (iota(2 * reach) + (1 - reach)).cast(place.dtype).along(0, place.rank + 1)
    return positions, cubic_weight(positions - place, -0.75) if mode == "cubic" else 1 - abs(positions - place)


def _reflected(place: Tensor, size: Tensor, align_corners: int) -> Tensor:
    """Reflect coordinates at the image's borders until they lie inside it."""
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    phase = abs(place - low) - (abs(place - low) / (2 * span)).floor() * (2 * span)
    return where(span > 0, phase.apply("minimum", 2 * span - phase) + low, 0)


@operator("GridSample", widens=True)
@operator("GridSample", domain=MICROSOFT, widens=True)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = mode.removeprefix("bi")
    supported("mode", mode, "linear", "nearest", "cubic")
    supported("padding_mode", padding_mode, "zeros", "border", "reflection")
    image = x if dtypes.is_float(x.dtype) else x.cast(dtypes.float64)
    problem = f"a grid of shape {grid.shape} does not fit an input of shape {x.shape}"
    require(grid.rank == x.rank, problem)
    grid, axes = grid.expect(-1, x.rank - 2, problem).expect(0, x.shape[0], problem).cast(image.dtype), []
    for axis in range(2, x.rank):
        size, unit = as_tensor(x.shape[axis], image.dtype), grid.at(-1, x.rank - 1 - axis) + 1
        place = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if mode == "linear" and padding_mode != "zeros":  # so that an infinite place has finite weights
            place = _reflected(place, size, align_corners) if padding_mode == "reflection" else place
            place = place.clip(0, size - 1)
        positions, weights = _neighbours(place, mode)
        if padding_mode == "reflection":
            positions = _reflected(positions, size, align_corners).apply("round")
        axes.append((positions if padding_mode == "zeros" else positions.clip(0, size - 1), weights))
    pixels = _weighted_pixels(image, iota(x.shape[0]).along(0, x.rank - 1), axes)
    return pixels.sum([0]).squeeze([0]).move_axis(-1, 1).cast(x.dtype)


@operator("RoiAlign", widens=True)
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    """Pool bilinear samples in each bin of each box.

    The sample points are laid out as [sample down, sample across, box, row, column]. Every box has room for as many
    samples as the largest takes.
    """
    transform = coordinate_transformation_mode or ("half_pixel" if opset >= 16 else "output_half_pixel")
    supported("coordinate_transformation_mode", transform, "half_pixel", "output_half_pixel")
    supported("mode", mode, "avg", "max")
    boxes = boxes.expect(1, 4, f"boxes of shape {boxes.shape} do not have four coordinates")
    corners = boxes * spatial_scale - (0.5 if transform == "half_pixel" else 0)
    starts, extents = corners.slice(1, 0, 2), corners.slice(1, 2, 2) - corners.slice(1, 0, 2)
    extents = extents if transform == "half_pixel" else extents.clip(low=1)
    bins = extents / constant([output_width, output_height], x.dtype)
    counts = constant([[sampling_ratio] * 2], x.dtype) if sampling_ratio > 0 else bins.apply("ceil")
    most = sizes(counts.reduce("maximum", [0]).clip(low=1).cast(dtypes.int64), "number of samples")
    axes, taken = [], constant(True)
    for axis, length in enumerate((output_height, output_width)):
        start, step, count = (each.at(1, 1 - axis).along(2, 5) for each in (starts, bins, counts))
        sample, size = iota(most[1 - axis]).cast(x.dtype).along(axis, 5), x.shape[2 + axis]
        place = start + iota(length).cast(x.dtype).along(3 + axis, 5) * step + (sample + 0.5) * step / count
        positions, weights = _neighbours(place.clip(0, size - 1))
        axes.append((positions, where((place < -1) | (place > size) | (sample >= count), 0, weights)))
        taken = taken & (sample < count)
    pixels = _weighted_pixels(x, checked_range(images, x.shape[0] - 1, "batch index").along(2, 5), axes)
    if mode == "avg":
        result = pixels.sum([0, 1, 2]) / counts.reduce("mul", [1]).clip(low=1).along(3, 7)
    else:
        result = where(taken.unsqueeze(-1), pixels, -math.inf).reduce("maximum", [0, 1, 2])
        result = where((counts.reduce("minimum", [1]) > 0).along(3, 7), result, 0)
    return result.squeeze([0, 1, 2]).move_axis(-1, 1)


@operator("MaxRoiPool", widens=True)
def max_roi_pool(x: Tensor, boxes: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Tensor:
    """Take the maximum in each bin of each box. Points are laid out as in `roi_align`, but are whole pixels."""
    scaled = boxes.part(1, 1, 4) * spatial_scale
    corners = where(scaled < 0, -(0.5 - scaled).floor(), (scaled + 0.5).floor())
    axes, inside, any_inside = [], constant(True), constant(True)
    for axis, length in enumerate(pooled_shape):
        start, end = (corners.at(1, at - axis).along(2, 5) for at in (1, 3))
        step, places = (end - start + 1).clip(low=1) / length, iota(length).cast(x.dtype).along(3 + axis, 5)
        edges = (places * step).floor(), ((places + 1) * step).apply("ceil")
        first, last = ((edge + start).clip(0, x.shape[2 + axis]) for edge in edges)
        (most,) = sizes((last - first).reduce("maximum", range(5)).clip(low=1).cast(dtypes.int64), f"bin size {axis}")
        positions = first + iota(most).cast(x.dtype).along(axis, 5)
        axes.append((positions.unsqueeze(0), constant(1, x.dtype)))
        inside, any_inside = inside & (positions < last), any_inside & (first < last)
    images = checked_range(boxes.at(1, 0), x.shape[0] - 1, "batch index").along(2, 5)
    peaks = where(inside.unsqueeze(-1), _weighted_pixels(x, images, axes), -math.inf).reduce("maximum", [1, 2])
    return where(any_inside.unsqueeze(-1), peaks, 0).squeeze([0, 1, 2]).move_axis(-1, 1)


@operator("DeformConv", widens=True)
def deformable_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    """Sample the input at the displaced taps, as in im2col, and multiply by the weights."""
    filters, depth, *taps = integers(weight.shape, "weights' shape")
    window, _ = sliding_window(x, taps, "NOTSET", pads, strides, dilations)
    rank, batch = len(taps), x.shape[0]
    points: list[Size] = [batch * offset_group, *taps, *window.outputs]
    moves, axes = offsets.reshape([*points[: 1 + rank], rank, *window.outputs]), []
    for axis, count in enumerate(window.outputs):
        within = iota(taps[axis]).along(1 + axis, len(points)) * window.dilations[axis] - window.before[axis]
        place = within + iota(count).along(1 + rank + axis, len(points)) * window.strides[axis]
        axes.append(_neighbours(place.cast(x.dtype) + moves.at(1 + rank, axis)))
    images = x.reshape([points[0], depth * group // offset_group, *x.shape[2:]])
    samples = _weighted_pixels(images, iota(points[0]).along(0, len(points)), axes).sum([0]).squeeze([0])
    samples = (samples * mask.reshape([*points, 1]) if mask else samples).move_axis(-1, 1)
    columns = samples.reshape([batch, group, depth * math.prod(taps), symbolic.product(window.outputs)])
    result = weight.reshape([group, filters // group, columns.shape[2]]) @ columns
    result = result.reshape([batch, filters, *window.outputs])
    return result + per_channel(bias, result) if bias else result
