"""Scan, scatter, top-k and recurrence: the primitives that step through an axis in order.

Unlike those in `nodes`, each carries its own NumPy definition.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilework.core import dtypes, scalar
from tilework.core.dtypes import DType
from tilework.core.errors import InputError, require
from tilework.core.symbolic import Shape, Size
from tilework.graph.cells import Cell
from tilework.graph.nodes import Node, SelfEvaluating, wide_float


def check_indices(indices: np.ndarray, size: int) -> None:
    """Raise `InputError` if an index is out of range for an axis of this size. Negative ones are allowed."""
    for index in indices[(indices < -size) | (indices >= size)][:1]:
        raise InputError(f"index {index} is out of range for an axis of size {size}")


@dataclass(frozen=True, eq=False, repr=False)
class Scan(SelfEvaluating):
    """An inclusive prefix sum ("add") or product ("mul") along one axis."""

    op: str
    x: Node
    axis: int

    def result_type(self) -> tuple[DType, Shape]:
        require(self.x.dtype.kind in scalar.NUMBERS, f"cannot accumulate {self.x.dtype}")
        return self.x.dtype, self.x.shape

    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        return scalar.REDUCTIONS[self.op].accumulate(values[0], self.axis, self.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(SelfEvaluating):
    """Copy `x` [outer, length, inner], and write `updates` [outer, count, inner] into its rows, in order.

    `indices` [outer, count] names the row for each update, and is checked as in `Gather`. `op` combines the row with
    the update; without one, the update replaces it.
    """

    x: Node
    indices: Node
    updates: Node
    op: str | None
    in_place: bool = False  # `x` is a state that nothing else reads, so it need not be copied

    def result_type(self) -> tuple[DType, Shape]:
        x, updates = self.x.shape, self.updates.shape
        fits = len(x) == 3 and updates == (*self.indices.shape, x[2]) and updates[0] == x[0]
        require(fits and self.x.dtype == self.updates.dtype, f"cannot scatter {self.updates} into {self.x}")
        require(dtypes.is_signed(self.indices.dtype), f"indices must be signed integers, not {self.indices.dtype}")
        require(not self.op or self.x.dtype.kind in scalar.OPS[self.op].kinds, f"cannot {self.op} {self.x.dtype}")
        return self.x.dtype, x

    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        result, indices, updates = np.array(values[0]), values[1].astype(np.int64), values[2]
        check_indices(indices, shape[1])
        places = np.arange(shape[0])[:, None], indices
        if self.op:
            scalar.REDUCTIONS[self.op].at(result, places, updates)
        else:
            result[places] = updates
        return result


@dataclass(frozen=True, eq=False, repr=False)
class TopK(SelfEvaluating):
    """The positions of the `count` largest integers in each row of `keys`, largest first. Ties go to the earliest."""

    keys: Node
    count: Size

    def result_type(self) -> tuple[DType, Shape]:
        require(self.keys.rank == 2 and dtypes.is_integer(self.keys.dtype), f"cannot rank {self.keys}")
        return dtypes.int64, (self.keys.shape[0], self.count)

    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        return np.argsort(~values[0], axis=1, kind="stable")[:, : shape[1]]


@dataclass(frozen=True, eq=False, repr=False)
class Recurrence(SelfEvaluating):
    """Run an RNN, GRU or LSTM layer, and give its states after each step as [time, state, batch, width].

    `x` [time, batch, gate, width] is the input's projection for each gate. `weights` [gate, width, width] multiply the
    first of the states, which start as `initial` [state, batch, width]. A step that is not `active` [time, batch]
    changes nothing. `extra` [any, width] holds the cell's further parameters.
    """

    x: Node
    weights: Node
    initial: Node
    active: Node
    extra: Node | None
    cell: Cell

    def result_type(self) -> tuple[DType, Shape]:
        time, batch, gates, width = self.x.shape
        fits = self.weights.shape == (gates, width, width) and self.initial.shape[1:] == (batch, width)
        require(fits and self.active.shape == (time, batch), f"{self.operands} do not make a recurrent layer")
        return self._float_type(), (time, *self.initial.shape)

    def _float_type(self) -> DType:
        return wide_float(self.x, self.weights, self.initial)

    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        return self._run(shape, values, lambda state: state @ values[1])

    def _run(
        self, shape: list[int], values: Sequence[np.ndarray], times_weights: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        def apply(op: str, *operands: Any) -> np.ndarray:
            return scalar.compute(op, *(np.asarray(x, self.dtype) if isinstance(x, float) else x for x in operands))

        x, weights, states, active, *extra = values
        result = np.empty(shape, self.dtype)
        for time, projections in enumerate(x.swapaxes(1, 2)):
            products = list(times_weights(states[0]))
            if self.cell.resets_first:
                products[2] = self.cell.reset(apply, projections[1], products[1]) * states[0] @ weights[2]
            new = self.cell.step(apply, projections, products, [row for table in extra for row in table], states)
            states = result[time] = np.where(active[time, :, None], new, states)
        return result


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedRecurrence(Recurrence):
    """A `Recurrence` whose weights are int8, and stand for `(weights - zeros) * scales`.

    At each step, each row of the state is rounded to bytes as by DynamicQuantizeLinear, and multiplied exactly.
    `scales`, `zeros` and `sums` are [gate, width], and `sums` holds the total of each column of the weights.
    """

    scales: Node
    zeros: Node
    sums: Node

    def _float_type(self) -> DType:
        types = self.weights.dtype, self.zeros.dtype, self.sums.dtype
        fits = types == (dtypes.int8, dtypes.int32, dtypes.int32) and not self.cell.resets_first
        require(fits and self.x.dtype == dtypes.float32, f"{self.operands} do not make a quantized recurrent layer")
        return wide_float(self.x, self.initial, self.scales)

    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        weights = values[1].astype(np.float64)  # which holds the products' sums exactly
        scales, zeros, sums = (each[:, None] for each in values[-3:])

        def times_weights(state: np.ndarray) -> np.ndarray:
            low, high = state.min(1, keepdims=True, initial=0), state.max(1, keepdims=True, initial=0)
            scale = np.where(high == low, 1, (high - low) / 255)
            zero = np.rint(-low / scale).clip(0, 255)
            codes = (np.rint(state / scale) + zero).clip(0, 255).astype(np.float64)
            # This is (codes - zero) @ (weights - zeros), multiplied out so that the matmul reads plain bytes.
            exact = codes @ weights - zero * sums - zeros * (codes - zero).sum(1, keepdims=True)
            return np.asarray(exact.astype(self.dtype) * (scale * scales))

        return self._run(shape, values[:-3], times_weights)
