"""The primitives whose elements must be made in order, each with its meaning in NumPy."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilework.core import dtypes, scalar
from tilework.core.cells import Cell
from tilework.core.dtypes import DType
from tilework.core.errors import InputError
from tilework.core.symbolic import Shape, Size
from tilework.graph.nodes import Node, require, wide_float


class Serial(Node):
    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        """The node's value, which has this shape, from those of its operands."""
        raise NotImplementedError


def check_indices(indices: np.ndarray, size: int) -> None:
    for index in indices[(indices < -size) | (indices >= size)][:1]:
        raise InputError(f"index {index} is out of range for an axis of size {size}")


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Serial):
    """The running "add" or "mul" along an axis, each element's own included."""

    op: str
    x: Node
    axis: int

    def result_type(self) -> tuple[DType, Shape]:
        require(self.x.dtype.kind in scalar.NUMBERS, f"cannot accumulate {self.x.dtype}")
        return self.x.dtype, self.x.shape

    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        return scalar.REDUCTIONS[self.op].accumulate(values[0], self.axis, self.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Serial):
    """`x` [outer, length, inner], in which each row of `updates` [outer, count, inner] in turn meets the row that
    `indices` [outer, count] names. `op` combines the two; without one, the update wins. Indices are as in `Gather`.
    """

    x: Node
    indices: Node
    updates: Node
    op: str | None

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
class Top(Serial):
    """The positions of the `count` largest integers in each row of `keys`, largest first, and earliest among equals."""

    keys: Node
    count: Size

    def result_type(self) -> tuple[DType, Shape]:
        require(self.keys.rank == 2 and dtypes.is_integer(self.keys.dtype), f"cannot rank {self.keys}")
        return dtypes.int64, (self.keys.shape[0], self.count)

    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        return np.argsort(~values[0], axis=1, kind="stable")[:, : shape[1]]


@dataclass(frozen=True, eq=False, repr=False)
class Recurrence(Serial):
    """The states of a recurrent layer after each step, as [time, state, batch, width].

    `x` [time, batch, gate, width] is the input's share of each gate, and `weights` [gate, width, width] multiply the
    first of the states, which start as `initial` [state, batch, width]. A step that is not `active` [time, batch]
    changes nothing. `extra` [any, width] is for the cell.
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
        return wide_float(self.x, self.weights, self.initial), (time, *self.initial.shape)

    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        def apply(op: str, *operands: Any) -> np.ndarray:
            return scalar.compute(op, *(np.asarray(x, self.dtype) if isinstance(x, float) else x for x in operands))

        x, weights, states, active, *extra = values
        result = np.empty(shape, self.dtype)
        for time, shares in enumerate(x.swapaxes(1, 2)):
            products = list(states[0] @ weights)
            if self.cell.resets_first:
                products[2] = self.cell.reset(apply, shares[1], products[1]) * states[0] @ weights[2]
            new = self.cell.step(apply, shares, products, [row for table in extra for row in table], states)
            states = result[time] = np.where(active[time, :, None], new, states)
        return result
