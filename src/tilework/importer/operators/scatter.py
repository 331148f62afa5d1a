"""Operators that put elements at computed positions."""

import math
from collections.abc import Sequence

from tilework.core import dtypes, symbolic
from tilework.core.errors import require, supported
from tilework.core.symbolic import Size
from tilework.graph.builder import Tensor, constant, iota, stack, where
from tilework.graph.guards import guard_at_most
from tilework.graph.scans import Scatter
from tilework.importer.data_dependent_sizes import integers, sizes
from tilework.importer.operators.indexing import element_offsets, tuple_offsets
from tilework.importer.registry import operator

REDUCTIONS = {"none": None, "add": "add", "mul": "mul", "max": "maximum", "min": "minimum", "mean": "add"}


def scatter(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """Build a `Scatter` node with an ONNX reduction. The operands must already have the shapes that the node takes."""
    supported("reduction", reduction, *REDUCTIONS)
    op = REDUCTIONS[reduction]
    if x.dtype == dtypes.bool_:
        op = {"add": "maximum", "mul": "minimum"}.get(reduction, op)
    if reduction != "mean":
        return Tensor(Scatter(x.node, indices.node, updates.node, op))
    wide = dtypes.int64 if x.dtype.itemsize < 8 and dtypes.is_integer(x.dtype) else x.dtype
    one = constant(1, wide)
    counts = scatter(one.broadcast([*x.shape[:2], 1]), indices, one.broadcast([*indices.shape, 1]), "add")
    totals = scatter(x.cast(wide), indices, updates.cast(wide), "add")
    means = totals / counts
    return (means if dtypes.is_float(wide) else means - (means * counts > totals).cast(wide)).cast(x.dtype)


def _expect_shape(x: Tensor, shape: Sequence[Size], what: str) -> Tensor:
    problem = f"its {what} should have shape {tuple(shape)}, not {x.shape}"
    require(x.rank == len(shape), problem)
    for axis, size in enumerate(shape):
        x = x.expect(axis, size, problem)
    return x


@operator("Scatter", "ScatterElements", widens=True)
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    updates = _expect_shape(updates, indices.shape, "updates")
    rows, picks, news = (each.move_axis(axis, -1) for each in (x, indices, updates))
    if rows.shape[:-1] != picks.shape[:-1]:
        offsets = element_offsets(x, indices, axis).reshape([1, indices.size])
        flat = scatter(x.reshape([1, x.size, 1]), offsets, updates.reshape([1, indices.size, 1]), reduction)
        return flat.reshape(x.shape)
    outer, count = symbolic.product(rows.shape[:-1]), picks.shape[-1]
    operands = rows.reshape([outer, rows.shape[-1], 1]), picks.reshape([outer, count]), news.reshape([outer, count, 1])
    return scatter(*operands, reduction).reshape(rows.shape).move_axis(-1, axis)


@operator("ScatterND", widens=True)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    offsets, depth = tuple_offsets(x, indices)
    updates = _expect_shape(updates, (*offsets.shape, *x.shape[depth:]), "updates")
    length, inner, count = symbolic.product(x.shape[:depth]), symbolic.product(x.shape[depth:]), offsets.size
    operands = x.reshape([1, length, inner]), offsets.reshape([1, count]), updates.reshape([1, count, inner])
    return scatter(*operands, reduction).reshape(x.shape)


@operator("TensorScatter")
def update_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    supported("mode", mode, "linear", "circular")
    axis = cache.axis(axis)
    require(axis > 0, "its axis cannot be the batch's")
    leading, length, count = cache.shape[:axis], cache.shape[axis], update.shape[axis]
    update = _expect_shape(update, (*leading, count, *cache.shape[axis + 1 :]), "update")
    places = iota(count) + starts.along(0, axis + 1) if starts else iota(count)
    places = (places.apply("rem", length) if mode == "circular" else places).broadcast_to([*leading, count])
    outer, inner = symbolic.product(leading), symbolic.product(cache.shape[axis + 1 :])
    operands = cache.reshape([outer, length, inner]), places.reshape([outer, count])
    return scatter(*operands, update.reshape([outer, count, inner])).reshape(cache.shape)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    rank = len(kernel_shape)
    pads, strides = pads or [0] * 2 * rank, strides or [1] * rank
    axes = zip(x.shape[2:], kernel_shape, strides, pads[:rank], pads[rank:], strict=True)
    inferred = [*x.shape[:2], *((size - 1) * stride + taps - a - b for size, taps, stride, a, b in axes)]
    shape = sizes(output_shape, "shape") if output_shape else inferred
    for size in shape:
        guard_at_most(0, size, f"the shape {shape} has a negative size")
    zeros = constant(0, x.dtype).broadcast([1, symbolic.product(shape), 1])
    places = _expect_shape(indices, x.shape, "indices").reshape([1, x.size])
    return scatter(zeros, places, x.reshape([1, x.size, 1])).reshape(shape)


@operator("Col2Im", widens=True)
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    space, taps = sizes(image_shape, "image shape"), integers(block_shape, "block shape")
    rank = len(space)
    pads, strides, dilations = pads or [0] * 2 * rank, strides or [1] * rank, dilations or [1] * rank
    padded = [size + a + b for size, a, b in zip(space, pads[:rank], pads[rank:], strict=True)]
    offsets = constant(0, dtypes.int64)
    for axis, size in enumerate(padded):
        count = (size - (taps[axis] - 1) * dilations[axis] - 1) // strides[axis] + 1
        guard_at_most(1, count, f"a block of {taps} does not fit an image of {space}")
        within = iota(taps[axis]).along(axis, 2 * rank) * dilations[axis]
        offsets = offsets * size + within + iota(count).along(rank + axis, 2 * rank) * strides[axis]
    batch, channels, count = x.shape[0], x.shape[1] // math.prod(taps), offsets.size
    updates = x.reshape([batch, channels, count]).swap_last_axes()
    zeros = constant(0, x.dtype).broadcast([batch, symbolic.product(padded), channels])
    sums = scatter(zeros, offsets.reshape([1, count]).broadcast([batch, count]), updates, "add")
    image = sums.swap_last_axes().reshape([batch, channels, *padded])
    for axis, size in enumerate(space):
        image = image.part(2 + axis, pads[axis], size)
    return image


def _true_positions(mask: Tensor) -> Tensor:
    """The flat positions of a mask's true elements, by stream compaction. Their number is a data-dependent size.

    A prefix sum gives each true element its place, and the others are scattered to a spare place at the end.
    """
    length = mask.size
    earlier = mask.reshape([length]).cast(dtypes.int64).pad([1], [0]).scan("add", 0)
    (count,) = sizes(earlier.at(0, length), "number of results")
    places = where(mask.reshape([length]), earlier.slice(0, 0, length), count).reshape([1, length])
    zeros = constant(0, dtypes.int64).broadcast([1, count + 1, 1])
    return scatter(zeros, places, iota(length).along(1, 3)).reshape([count + 1]).slice(0, 0, count)


@operator("NonZero")
def nonzero(x: Tensor) -> Tensor:
    flat = _true_positions(x.cast(dtypes.bool_))
    rows = [(flat / symbolic.product(x.shape[at + 1 :])).apply("rem", size) for at, size in enumerate(x.shape)]
    return stack(rows, 0) if rows else constant(0, dtypes.int64).broadcast([0, flat.size])


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    positions = _true_positions(condition)
    return x.reshape([x.size]).take(positions, 0) if axis is None else x.take(positions, axis)
