"""Operators that depend on the order along an axis: CumSum, CumProd, TopK and ReverseSequence."""

import math

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.core.errors import require
from tilework.graph.builder import Tensor, iota, where
from tilework.graph.guards import guard_at_most
from tilework.graph.scans import TopK
from tilework.importer.data_dependent_sizes import integers, sizes
from tilework.importer.operators.indexing import checked_lengths, gather_elements
from tilework.importer.registry import operator


def _running(op: str, x: Tensor, axis: Tensor, exclusive: int, reverse: int) -> Tensor:
    """A scan with `op` along an axis, which may be exclusive or reversed."""
    (at,) = integers(axis, "axis")
    totals = (x.flip(at) if reverse else x).scan(op, at)
    if exclusive:
        totals = totals.window(at, -1, x.shape[at], int(op == "mul"))
    return totals.flip(at) if reverse else totals


@operator("CumSum", widens=True)
def running_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running("add", x, axis, exclusive, reverse)


@operator("CumProd", widens=True)
def running_product(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running("mul", x, axis, exclusive, reverse)


@operator("TopK", widens=True)
def top(x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    (count,), rows = sizes(k, "k") if isinstance(k, Tensor) else [k], x.move_axis(axis, -1)
    for low, high in ((0, count), (count, rows.shape[-1])):
        guard_at_most(low, high, f"cannot take {count} elements along axis {axis} of {x.shape}")
    keys = _ordered_integers(rows).reshape([symbolic.product(rows.shape[:-1]), rows.shape[-1]])
    positions = Tensor(TopK((keys if largest else ~keys).node, count))
    indices = positions.reshape([*rows.shape[:-1], count]).move_axis(-1, axis)
    return [gather_elements(x, indices, axis=axis), indices]


def _ordered_integers(x: Tensor) -> Tensor:
    """Map `x` to integer keys that sort in the same order. The two zeros are equal, and NaN is above infinity."""
    if not dtypes.is_float(x.dtype):
        return x
    size = where(x.is_nan(), math.nan, abs(x)).bitcast(np.dtype(f"i{x.dtype.itemsize}"))
    return where(x < 0, -size, size)


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    require({batch_axis, time_axis} == {0, 1}, "the batch and the time must be the first two axes")
    batch, time = x.shape[batch_axis], x.shape[time_axis]
    ends = lengths.expect(0, batch, f"expected {batch} lengths, not {lengths.shape}")
    ends, steps = checked_lengths(ends, time).along(batch_axis, 2), iota(time).along(time_axis, 2)
    sources, rows = where(steps < ends, ends - 1 - steps, steps), iota(batch).along(batch_axis, 2)
    offsets = rows * time + sources if time_axis else sources * batch + rows
    return x.reshape([batch * time, *x.shape[2:]]).take(offsets, 0)
