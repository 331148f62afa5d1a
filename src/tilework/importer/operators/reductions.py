"""Operators that reduce axes."""

from collections.abc import Callable, Sequence

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.graph.builder import Tensor, iota, where
from tilework.graph.guards import guard_at_most
from tilework.importer.data_dependent_sizes import Integers, integers
from tilework.importer.registry import operator

Reduction = Callable[[Tensor, Sequence[int]], Tensor]


def _in_floats(reduction: Reduction) -> Reduction:
    """Make a reduction compute on integers in float64, and cast its result back."""
    return lambda x, axes: reduction(x if dtypes.is_float(x.dtype) else x.cast(dtypes.float64), axes).cast(x.dtype)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The mean over `axes`. Integers are summed in 64 bits, since their mean fits where their sum may not."""
    is_narrow = dtypes.is_integer(x.dtype) and x.dtype.itemsize < 8
    return (x.cast(dtypes.int64) if is_narrow else x).mean(axes).cast(x.dtype)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    largest = float(np.finfo(x.dtype).max)
    peak = x.reduce("maximum", axes).clip(-largest, largest)  # an infinite peak would make NaN of x - peak
    return (x - peak).exp().sum(axes).log() + peak


REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes: abs(x).sum(axes),
    "ReduceL2": _in_floats(lambda x, axes: (x * x).sum(axes).sqrt()),
    "ReduceLogSum": _in_floats(lambda x, axes: x.sum(axes).log()),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
    "ReduceMax": lambda x, axes: x.reduce("maximum", axes),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: x.reduce("minimum", axes),
    "ReduceProd": lambda x, axes: x.reduce("mul", axes),
    "ReduceSum": Tensor.sum,
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes),
}


def _register(name: str, reduction: Reduction) -> None:
    @operator(name, widens=True)
    def reduce(x: Tensor, axes: Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = [] if axes is None else integers(axes, "axes")
        if not chosen and not noop_with_empty_axes:
            chosen = list(range(x.rank))
        result = reduction(x, chosen)
        return result if keepdims else result.squeeze(chosen)


for _name, _reduction in REDUCTIONS.items():
    _register(_name, _reduction)


@operator("ArgMax", widens=True)
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position_of("maximum", x, axis, keepdims, select_last_index)


@operator("ArgMin", widens=True)
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position_of("minimum", x, axis, keepdims, select_last_index)


def _position_of(op: str, x: Tensor, axis: int, keepdims: int, last: int) -> Tensor:
    """The index of the first (or `last`) maximum or minimum along an axis."""
    axis = x.axis(axis)
    size = x.shape[axis]
    others = symbolic.product(x.shape[:axis] + x.shape[axis + 1 :])
    guard_at_most(0 if others == 0 else 1, size, f"axis {axis} of {x.shape} is empty")
    hits = x.equal(x.reduce(op, [axis]))
    if dtypes.is_float(x.dtype):
        hits = hits | x.is_nan()  # as in NumPy, a NaN wins
    positions = where(hits, iota(size).along(axis, x.rank), -1 if last else size)
    result = positions.reduce("maximum" if last else "minimum", [axis])
    return result if keepdims else result.squeeze([axis])
