"""Operators that pick elements by position."""

from tilework.core import dtypes, symbolic
from tilework.core.errors import require, supported
from tilework.core.symbolic import Size
from tilework.graph.builder import Tensor, constant, iota, where
from tilework.graph.guards import guard_at_most, speculate_at_most, speculate_equal
from tilework.graph.nodes import Gather
from tilework.importer.data_dependent_sizes import Integers, integers, sizes
from tilework.importer.registry import MICROSOFT, operator

# A bound this near an end is guarded to lie inside the axis, which keeps x[:1] and x[-1:] of size 1. One further
# away is clamped, so that x[:512] serves every length.
NEAR = 16
_INT32_MAX, _INT64_MAX = 2**31 - 1, 2**63 - 1


@operator("Slice")
def slice_(
    x: Tensor, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Tensor:
    firsts, lasts = sizes(starts, "starts"), sizes(ends, "ends")
    chosen = range(len(firsts)) if axes is None else integers(axes, "axes")
    strides = [1] * len(firsts) if steps is None else integers(steps, "steps")
    require(len(x.axes(chosen)) == len(chosen), f"the axes {chosen} repeat")
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        require(step != 0, "a step is zero")
        size, step = x.shape[axis], max(-symbolic.MAX_DIMENSION, min(step, symbolic.MAX_DIMENSION))  # no axis is longer
        if step > 0:
            first, last = _position(start, size, 0, size), _position(end, size, 0, size)
            count = symbolic.ceil_div(last - first, step)
        else:
            guard_at_most(0 if size == 0 else 1, size, "the axis is empty")
            first = _position(start, size, 0, size - 1)
            last = -1 if _is_open_end(end) else _position(end, size, -1, size - 1)
            count = symbolic.ceil_div(first - last, -step)
        if size == 0 or symbolic.at_most(count, 0) or not speculate_at_most(0, count, usually=True):
            count = 0
        x = x.slice(axis, first, count, step)
    return x


def _is_open_end(end: Size) -> bool:
    """Whether a slice's end is INT_MAX, which ONNX Runtime takes to mean "all the way" in either direction."""
    return speculate_at_most(_INT32_MAX, end, usually=False) and (speculate_equal(end, _INT32_MAX) or end == _INT64_MAX)


def _position(index: Size, size: Size, low: Size, high: Size) -> Size:
    """Resolve a slice bound: count it from the end if it is negative, and clamp it to [low, high]."""
    if isinstance(index, int) and not isinstance(size, int) and abs(index) >= symbolic.MAX_DIMENSION:
        return high if index > 0 else low
    from_end = not speculate_at_most(0, index, usually=not symbolic.at_most(index, 0))
    position = index + size if from_end else index
    if symbolic.at_most(position, low) if from_end else symbolic.at_most(high, position):
        return low if from_end else high
    if isinstance(index, int) and abs(index) > NEAR:
        return symbolic.maximum(position, low) if from_end else symbolic.minimum(position, high)
    inside = speculate_at_most(0, position - low if from_end else high - position, usually=True)
    return position if inside else low if from_end else high


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.take(indices, axis)


def _checked(indices: Tensor, size: Size) -> Tensor:
    """Map indices into [0, size). Negative ones count from the end, and one out of range fails the run."""
    return iota(size).take(indices, 0)


def checked_range(values: Tensor, highest: Size, name: str) -> Tensor:
    """Cast `values` to int64. One outside [0, highest] fails the run, with an error that calls it `name`."""
    values = values.cast(dtypes.int64)
    if values.value is not None:
        for value in (values.value.min().item(), values.value.max().item()) if values.value.size else ():
            for low, high in ((0, value), (value, highest)):
                guard_at_most(low, high, f"the {name} {value} is not between 0 and {highest}")
        return values
    # A gather would count a negative value from the end, so it is moved beyond the start.
    indices = where(values < 0, values - (highest + 1), values)
    return Tensor(Gather(iota(highest + 1).node, indices.node, 0, index_name=name))


def checked_lengths(lengths: Tensor, steps: Size) -> Tensor:
    """Cast sequence lengths to int64. One outside [0, steps] fails the run."""
    return checked_range(lengths, steps, "sequence length")


def take_rows(table: Tensor, rows: Tensor, name: str) -> Tensor:
    """Gather rows of a table. A negative index fails the run, instead of counting from the end."""
    return table.take(checked_range(rows, table.shape[0] - 1, name), 0)


def element_offsets(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The offsets in the flattened `x` that GatherElements reads.

    Each index gives the coordinate along `axis`, and its own position gives the other coordinates.
    """
    problem = f"indices of shape {indices.shape} do not fit data of shape {x.shape}"
    require(indices.rank == x.rank, problem)
    offsets = constant(0, dtypes.int64)
    for each, size in enumerate(x.shape):
        if each == x.axis(axis):
            offsets = offsets * size + _checked(indices, size)
        else:
            guard_at_most(indices.shape[each], size, problem)
            offsets = offsets * size + iota(indices.shape[each]).along(each, x.rank)
    return offsets


def tuple_offsets(x: Tensor, indices: Tensor, batch_dims: int = 0) -> tuple[Tensor, int]:
    """The offsets that GatherND's coordinate tuples give in the flattened leading axes of `x`.

    Also returns the number of those axes.
    """
    problem = f"indices of shape {indices.shape} do not fit data of shape {x.shape}"
    (depth,) = integers(indices.shape[-1:], "number of coordinates")
    require(batch_dims + depth <= x.rank and 0 <= batch_dims < indices.rank, problem)
    offsets = constant(0, dtypes.int64)
    for axis, size in enumerate(x.shape[: batch_dims + depth]):
        if axis < batch_dims:
            indices = indices.expect(axis, size, problem)
            offsets = offsets * size + iota(size).along(axis, indices.rank - 1)
        else:
            offsets = offsets * size + _checked(indices.at(-1, axis - batch_dims), size)
    return offsets.broadcast(indices.shape[:-1]), batch_dims + depth


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.reshape([x.size]).take(element_offsets(x, indices, axis), 0)


@operator("GatherND")
@operator("GatherND", domain=MICROSOFT)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    offsets, indexed = tuple_offsets(x, indices, batch_dims)
    return x.reshape([symbolic.product(x.shape[:indexed]), *x.shape[indexed:]]).take(offsets, 0)


@operator("Pad")
def pad(
    x: Tensor,
    pads: Integers,
    constant_value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Tensor:
    supported("mode", mode, "constant", "edge", "reflect", "wrap")
    amounts = sizes(pads, "pads")
    chosen = [x.axis(axis) for axis in (range(x.rank) if axes is None else integers(axes, "axes"))]
    problem = f"cannot pad {x.shape} by {amounts}"
    require(len(amounts) == 2 * len(chosen), problem)
    before: list[Size] = [0] * x.rank
    after: list[Size] = [0] * x.rank
    for axis, head, tail in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        before[axis], after[axis] = _growth(head), _growth(tail)
        kept = x.shape[axis] + (head - before[axis]) + (tail - after[axis])
        if isinstance(kept, int) and kept < 0:  # the crop reaches into the other side's padding
            before[axis], after[axis], kept = 0, x.shape[axis] + head + tail, 0
            guard_at_most(0, after[axis], problem)
        guard_at_most(0, kept, problem)
        x = x.slice(axis, before[axis] - head, kept)
    if mode == "constant":
        return x.pad(before, after, constant_value if constant_value and constant_value.size != 0 else value)
    for axis, size in enumerate(x.shape):
        if (before[axis], after[axis]) != (0, 0):
            guard_at_most(1, size, problem)
            x = x.take(_padding_indices(iota(before[axis] + size + after[axis]) - before[axis], size, mode), axis)
    return x


def _growth(amount: Size) -> Size:
    """The number of elements that a pad amount adds: 0 for a negative amount, which crops instead."""
    return amount if not symbolic.at_most(amount, 0) and speculate_at_most(0, amount, usually=True) else 0


def _padding_indices(positions: Tensor, size: Size, mode: str) -> Tensor:
    """Map positions beyond the ends of an axis to the elements that they copy, in edge, wrap or reflect mode."""
    if mode == "edge":
        return positions.clip(0, size - 1)
    if mode == "wrap":
        return positions.apply("rem", size)  # a negative remainder counts from the end
    phase = abs(positions).apply("rem", 2 * (size - 1))
    return phase.apply("minimum", 2 * (size - 1) - phase)


@operator("Trilu")
@operator("Trilu", domain=MICROSOFT)
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonals = iota(x.shape[-1]) - iota(x.shape[-2]).along(0, 2)
    offset = k.reshape(()) if k else 0
    return where(diagonals >= offset if upper else diagonals <= offset, x, 0)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    (classes,) = sizes(depth.cast(dtypes.int64), "depth")
    guard_at_most(1, classes, "the depth must be positive")
    position = indices.with_rank(indices.rank + 1).axis(axis)
    labels = indices.cast(dtypes.int64).reshape([*indices.shape[:position], 1, *indices.shape[position:]])
    hot = where(labels < 0, labels + classes, labels).equal(iota(classes).along(position, labels.rank))
    values = values.reshape([2])
    return where(hot, values.slice(0, 1, 1), values.slice(0, 0, 1))
