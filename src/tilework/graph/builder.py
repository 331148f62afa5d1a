"""Builds graphs with NumPy-like expressions. It aligns ranks, folds constants and records shape guards."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.core.dtypes import DType
from tilework.core.errors import ModelError, require
from tilework.core.symbolic import Shape, Size, Symbolic
from tilework.graph import nodes, scans
from tilework.graph.fold import fold
from tilework.graph.guards import guard_at_most, guard_equal, speculate_equal
from tilework.graph.nodes import Node
from tilework.graph.shape_values import sizes_node

Operand: TypeAlias = "Tensor | Size | float"


class Tensor:
    """A node with NumPy-like operators and methods, each of which builds further nodes.

    Numbers and sizes take the type of the tensor that they are combined with. Axes may be negative.
    """

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = fold(node)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def rank(self) -> int:
        return self.node.rank

    @property
    def size(self) -> Size:
        return symbolic.product(self.shape)

    @property
    def value(self) -> np.ndarray | None:
        """The elements, if they are known at compile time."""
        return self.node.value if isinstance(self.node, nodes.Const) else None

    def axis(self, axis: int) -> int:
        """Check an axis, and make it non-negative."""
        require(-self.rank <= axis < self.rank, f"there is no axis {axis} in a tensor of shape {self.shape}")
        return axis % self.rank

    def axes(self, axes: Iterable[int]) -> tuple[int, ...]:
        """Check the axes, and return them non-negative, distinct and in rising order."""
        return tuple(sorted({self.axis(axis) for axis in axes}))

    # Element-wise operations

    def __add__(self, other: Operand) -> Tensor:
        return elementwise("add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise("mul", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return elementwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return elementwise("div", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Tensor:
        return self.apply("neg")

    def __abs__(self) -> Tensor:
        return self.apply("abs")

    def __invert__(self) -> Tensor:
        return self.apply("not")

    def __and__(self, other: Operand) -> Tensor:
        return elementwise("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return elementwise("or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return elementwise("xor", self, other)

    def __lshift__(self, other: Operand) -> Tensor:
        return elementwise("shl", self, other)

    def __rshift__(self, other: Operand) -> Tensor:
        return elementwise("shr", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return elementwise("lt", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return elementwise("le", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return elementwise("lt", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return elementwise("le", other, self)

    def apply(self, op: str, *others: Operand) -> Tensor:
        """Apply one of `scalar.OPS`, with this tensor as its first operand."""
        return elementwise(op, self, *others)

    def equal(self, other: Operand) -> Tensor:
        return self.apply("eq", other)

    def is_nan(self) -> Tensor:
        return self.apply("ne", self)

    def exp(self) -> Tensor:
        return self.apply("exp")

    def log(self) -> Tensor:
        return self.apply("log")

    def floor(self) -> Tensor:
        return self.apply("floor")

    def sqrt(self) -> Tensor:
        return self.apply("sqrt")

    def gelu_tanh(self) -> Tensor:
        """GELU's tanh approximation. (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel."""
        slope = 2 * math.sqrt(2 / math.pi)
        return self * (self * (self * self * (0.044715 * slope) + slope)).apply("sigmoid")

    def clip(self, low: Operand | None = None, high: Operand | None = None) -> Tensor:
        raised = self if low is None else self.apply("maximum", low)
        return raised if high is None else raised.apply("minimum", high)

    def cast(self, dtype: DType) -> Tensor:
        return self if dtype == self.dtype else Tensor(nodes.Cast(self.node, dtype))

    def bitcast(self, dtype: DType) -> Tensor:
        return self if dtype == self.dtype else Tensor(nodes.Bitcast(self.node, dtype))

    def quantize(self, scale: Tensor, zero: Tensor) -> Tensor:
        return Tensor(nodes.Quantize(*(x.node for x in align(self, scale, zero))))

    def dequantize(self, scale: Tensor, zero: Tensor) -> Tensor:
        return Tensor(nodes.Dequantize(*(x.node for x in align(self, scale, zero))))

    # Views and movement

    def reshape(self, shape: Iterable[Size]) -> Tensor:
        sizes = tuple(shape)
        if sizes == self.shape:
            return self
        guard_equal(self.size, symbolic.product(sizes), f"cannot reshape {self.shape} to {sizes}")
        return Tensor(nodes.Reshape(self.node, sizes))

    def with_rank(self, rank: int) -> Tensor:
        """Add leading axes of size 1, up to this rank."""
        require(self.rank <= rank, f"a tensor of shape {self.shape} has more than {rank} axes")
        return self.reshape((1,) * (rank - self.rank) + self.shape)

    def along(self, axis: int, rank: int) -> Tensor:
        """Reshape to a tensor of this rank that has all the elements along `axis`."""
        return self.reshape(self.size if each == axis else 1 for each in range(rank))

    def squeeze(self, axes: Iterable[int]) -> Tensor:
        dropped = self.axes(axes)
        for axis in dropped:
            guard_equal(self.shape[axis], 1, f"cannot squeeze axis {axis} of {self.shape}")
        kept = tuple(size for axis, size in enumerate(self.shape) if axis not in dropped)
        return Tensor(nodes.Reshape(self.node, kept)) if dropped else self

    def transpose(self, order: Iterable[int]) -> Tensor:
        return Tensor(nodes.Transpose(self.node, tuple(map(self.axis, order))))

    def move_axis(self, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self if order == sorted(order) else self.transpose(order)

    def unsqueeze(self, axis: int) -> Tensor:
        at = self.with_rank(self.rank + 1).axis(axis)
        return self.reshape((*self.shape[:at], 1, *self.shape[at:]))

    def part(self, axis: int, start: Size, size: Size) -> Tensor:
        """Slice `size` elements from `start` along one axis, and guard that they exist."""
        problem = f"axis {axis} of {self.shape} has no {size} elements from position {start}"
        for low, high in ((0, start), (0, size), (start + size, self.shape[self.axis(axis)])):
            guard_at_most(low, high, problem)
        return self.slice(axis, start, size)

    def at(self, axis: int, index: Size) -> Tensor:
        """Select one position of an axis, and drop that axis."""
        return self.part(axis, index, 1).squeeze([axis])

    def flip(self, axis: int) -> Tensor:
        return self.slice(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def swap_last_axes(self) -> Tensor:
        return self.transpose([*range(self.rank - 2), -1, -2])

    def slice(self, axis: int, start: Size, size: Size, step: int = 1) -> Tensor:
        """Slice `size` elements along one axis, with no guard: the caller must ensure that they exist."""
        axis = self.axis(axis)
        if (start, size, step) == (0, self.shape[axis], 1):
            return self
        starts = tuple(start if each == axis and size != 0 else 0 for each in range(self.rank))
        steps = tuple(nodes.needed_step(step, size) if each == axis else 1 for each in range(self.rank))
        return Tensor(nodes.Slice(self.node, starts, steps, (*self.shape[:axis], size, *self.shape[axis + 1 :])))

    def fit(self, shape: Sequence[Size]) -> Tensor:
        """Rewrite each size as the one in `shape`, which a guard has made equal to it, or as 1 if it broadcasts."""
        result = self
        for axis, size in enumerate(shape):
            if self.shape[axis] not in (1, size):
                result = result.slice(axis, 0, 1 if _is_one(self.shape[axis]) else size)
        return result

    def expect(self, axis: int, size: Size, problem: str) -> Tensor:
        """Guard that an axis has this size, and return the tensor with its size written that way."""
        guard_equal(self.shape[axis], size, problem)
        return self.slice(axis, 0, size)

    def broadcast(self, shape: Sequence[Size]) -> Tensor:
        """Broadcast to the common shape of this tensor and `shape`, as ONNX's Expand does."""
        sizes = common_shape(self.shape, tuple(shape))
        x = self.with_rank(len(sizes)).fit(sizes)
        return x if x.shape == sizes else Tensor(nodes.Broadcast(x.node, sizes))

    def broadcast_to(self, shape: Sequence[Size]) -> Tensor:
        """Broadcast to exactly `shape`, as `np.broadcast_to` does."""
        result = self.with_rank(len(shape))
        for axis, size in enumerate(shape):
            if result.shape[axis] != size:
                needed = 1 if _is_one(result.shape[axis]) else size
                result = result.expect(axis, needed, f"{self.shape} does not broadcast to {tuple(shape)}")
        return result.broadcast(shape)

    def window(self, axis: int, start: Size, size: Size, fill: Operand = 0) -> Tensor:
        """Slice `size` elements along one axis, with `fill` for those that lie outside the tensor."""
        axis = self.axis(axis)
        before, after = symbolic.maximum(-start, 0), symbolic.maximum(start + size - self.shape[axis], 0)
        heads, tails = ([amount if each == axis else 0 for each in range(self.rank)] for amount in (before, after))
        return self.pad(heads, tails, fill).slice(axis, start + before, size)

    def pad(self, before: Sequence[Size], after: Sequence[Size], fill: Operand = 0) -> Tensor:
        if all(amount == 0 for amount in (*before, *after)):
            return self
        return Tensor(nodes.Pad(self.node, tuple(before), tuple(after), as_tensor(fill, self.dtype).reshape(()).node))

    def take(self, indices: Tensor, axis: int) -> Tensor:
        """Gather along one axis. Constant indices are checked now, and others by the run."""
        axis = self.axis(axis)
        size, known = self.shape[axis], indices.value
        if isinstance(size, int) and known is not None:
            for index in known[(known < -size) | (known >= size)][:1]:
                raise ModelError(f"index {index} is out of range for axis {axis} of {self.shape}")
        return Tensor(nodes.Gather(self.node, indices.node, axis))

    # Reductions and matmuls. Reduced axes stay, with size 1.

    def reduce(self, op: str, axes: Iterable[int]) -> Tensor:
        reduced = self.axes(axes)
        return Tensor(nodes.Reduce(op, self.node, reduced)) if reduced else self

    def sum(self, axes: Iterable[int]) -> Tensor:
        return self.reduce("add", axes)

    def mean(self, axes: Iterable[int]) -> Tensor:
        reduced = self.axes(axes)
        return self.sum(reduced) / symbolic.product(self.shape[axis] for axis in reduced)

    def scan(self, op: str, axis: int) -> Tensor:
        return Tensor(scans.Scan(op, self.node, self.axis(axis)))

    def softmax(self, axis: int) -> Tensor:
        return Tensor(nodes.Softmax(self.node, self.axis(axis)))

    def normalize(self, axes: Iterable[int], epsilon: float) -> Tensor:
        return Tensor(nodes.Normalize(self.node, self.axes(axes), epsilon))

    def __matmul__(self, other: Tensor) -> Tensor:
        a, b, added = as_matrices(self, other)
        return Tensor(nodes.MatMul(a.node, b.node)).squeeze(added)


def constant(value: Any, dtype: DType | None = None) -> Tensor:
    with np.errstate(over="ignore"):
        return Tensor(nodes.Const(np.asarray(value, dtype)))


def from_sizes(sizes: Size | Sequence[Size]) -> Tensor:
    """An int64 scalar or vector that holds these sizes."""
    return Tensor(sizes_node(np.array(sizes, object)))


def as_tensor(x: Operand, dtype: DType) -> Tensor:
    """Convert a number or a size to a scalar of this type. A tensor is returned as it is."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, Symbolic):
        return from_sizes(x).cast(dtype)
    require(dtypes.is_float(dtype) or float(x).is_integer(), f"{dtype} cannot hold {x}")
    return constant(x, dtype)


def iota(length: Size) -> Tensor:
    return Tensor(nodes.Iota(length))


def _is_one(size: Size) -> bool:
    """Whether a size is 1. It speculates on a size that can only be 0 or 1, as a clamped slice's may be."""
    return symbolic.at_most(size, 1) and speculate_equal(size, 1, usually=True)


def common_shape(*shapes: Shape) -> Shape:
    """Broadcast shapes by NumPy's rules. Sizes that can be above 1 are guarded to be equal."""
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = list(dict.fromkeys(size for size in sizes if size != 1))
        if len(distinct) > 1:
            distinct = [size for size in distinct if not _is_one(size)]
        common, *others = distinct or [1]
        for size in others:
            common = guard_equal(common, size, f"shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(common)
    return tuple(result)


def align(*tensors: Tensor) -> list[Tensor]:
    """Give the tensors equal ranks and identically written sizes, which the IR's strict broadcasting requires."""
    shape = common_shape(*(x.shape for x in tensors))
    return [x.with_rank(len(shape)).fit(shape) for x in tensors]


def elementwise(op: str, *operands: Operand) -> Tensor:
    """Apply one of `scalar.OPS`. Numbers and sizes take the type of the last tensor among the operands."""
    dtype = [x.dtype for x in operands if isinstance(x, Tensor)][-1]
    tensors = align(*(as_tensor(x, dtype) for x in operands))
    return Tensor(nodes.Elementwise(op, tuple(x.node for x in tensors)))


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """Select `a` where the condition holds, and else `b`. At least one of them is a tensor, which gives the type."""
    return elementwise("where", condition, a, b)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = parts[0].axis(axis)
    problem = f"cannot join {list(parts)} along axis {axis}"
    require(len({(part.rank, part.dtype) for part in parts}) == 1, problem)
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    for other in set(range(parts[0].rank)) - {axis}:
        common = parts[0].shape[other]
        for part in parts:
            common = guard_equal(common, part.shape[other], problem)
        parts = [part.slice(other, 0, common) for part in parts]
    return Tensor(nodes.Concat(tuple(part.node for part in parts), axis)) if len(parts) > 1 else parts[0]


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concatenate([part.unsqueeze(axis) for part in parts], axis)


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    """Convert the operands of `np.matmul` to those of a `MatMul` node.

    The third result lists the axes that the product gains from vector operands, for the caller to squeeze.
    """
    problem = f"cannot multiply {a.shape} by {b.shape}"
    require(a.rank > 0 and b.rank > 0, problem)
    added = [-2] * (a.rank == 1) + [-1] * (b.rank == 1)
    b = b.reshape((*b.shape, 1)) if b.rank == 1 else b
    a, b = a.with_rank(max(a.rank, b.rank)), b.with_rank(max(a.rank, b.rank))
    depth = guard_equal(a.shape[-1], b.shape[-2], problem)
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    return a.fit(batch).slice(-1, 0, depth), b.fit(batch).slice(-2, 0, depth), added
