"""The primitives of the graph IR.

A node is one immutable tensor. Its operands are the fields that hold nodes, and its type follows from them.
Shapes are logical: where the elements lie in memory is the engine's choice. Axes are never negative.
A node that breaks its rule raises `ModelError` when it is made.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypeVar

import numpy as np

from tilework.core import dtypes, scalar
from tilework.core.dtypes import DType
from tilework.core.errors import ModelError
from tilework.core.forks import cached_property
from tilework.core.symbolic import Shape, Size, at_most

T = TypeVar("T")
BYTES = (dtypes.int8, dtypes.uint8)
# The name of a last input that the engine supplies to random operators: two uint64, some entropy and the run's number.
DRAW = "tilework:draw"


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    origin: tuple[str, ...] = field(default=(), kw_only=True)  # the ONNX nodes that it came from
    dtype: DType = field(init=False)
    shape: Shape = field(init=False)

    def __post_init__(self) -> None:
        dtype, shape = self.result_type()
        if any(isinstance(size, int) and size < 0 for size in shape):
            raise ModelError(f"the shape {tuple(shape)} has a negative size")
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "shape", tuple(shape))

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{self.dtype}{list(self.shape)}>"

    def result_type(self) -> tuple[DType, Sequence[Size]]:
        raise NotImplementedError

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def operands(self) -> list[Node]:
        flat = [
            item for value in self.parameters().values() for item in (value if isinstance(value, tuple) else (value,))
        ]
        return [item for item in flat if isinstance(item, Node)]

    def map_operands(self, change: Callable[[Node], Node]) -> Self:
        """The same operation on other operands."""

        def changed(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            return change(value) if isinstance(value, Node) else value

        return replace(self, **{name: changed(value) for name, value in self.parameters().items()})

    def parameters(self) -> dict[str, Any]:
        """The fields that say what it computes, operands included."""
        return {name: getattr(self, name) for name in self._parameter_names()}

    def by_field(self, values: Sequence[T]) -> dict[str, T]:
        """One value for each operand, under the name of its field. For a node that has no tuple of operands."""
        names = [name for name, value in self.parameters().items() if isinstance(value, Node)]
        return dict(zip(names, values, strict=True))

    @classmethod
    @functools.cache
    def _parameter_names(cls) -> list[str]:
        return [each.name for each in fields(cls) if each.init and each.name != "origin"]


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ModelError(message)


def broadcast_shape(*shapes: Shape) -> Shape:
    """Broadcasting in the IR is strict: ranks are equal, and along an axis every size but a literal 1 is the same."""
    problem = f"shapes {' and '.join(map(str, shapes))} do not broadcast"
    require(len(set(map(len, shapes))) == 1, problem)
    result = []
    for sizes in zip(*shapes, strict=True):
        larger = set(sizes) - {1}
        require(len(larger) <= 1, problem)
        result.append(larger.pop() if larger else 1)
    return tuple(result)


# Sources


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    name: str
    element: DType
    sizes: Shape  # each an int or one named dimension

    def result_type(self) -> tuple[DType, Shape]:
        return self.element, self.sizes


@dataclass(frozen=True, eq=False, repr=False)
class Const(Node):
    value: np.ndarray

    def result_type(self) -> tuple[DType, Shape]:
        return self.value.dtype, self.value.shape


@dataclass(frozen=True, eq=False, repr=False)
class Sizes(Node):
    """A small int64 tensor that is known once a shape is bound. `value` is an object array of sizes."""

    value: np.ndarray

    def result_type(self) -> tuple[DType, Shape]:
        return dtypes.int64, self.value.shape


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Node):
    """0, 1, ..., length - 1."""

    length: Size

    def result_type(self) -> tuple[DType, Shape]:
        return dtypes.int64, (self.length,)


# Element by element


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Node):
    """One of `scalar.OPS`."""

    op: str
    arguments: tuple[Node, ...]

    def result_type(self) -> tuple[DType, Shape]:
        try:
            dtype = scalar.result_type(self.op, [x.dtype for x in self.arguments])
        except TypeError as error:
            raise ModelError(str(error)) from None
        return dtype, broadcast_shape(*(x.shape for x in self.arguments))


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Node):
    """`scalar.cast`."""

    x: Node
    to: DType

    def result_type(self) -> tuple[DType, Shape]:
        return self.to, self.x.shape


@dataclass(frozen=True, eq=False, repr=False)
class Bitcast(Node):
    """The same bits as another type."""

    x: Node
    to: DType

    def result_type(self) -> tuple[DType, Shape]:
        fits = self.x.dtype.itemsize == self.to.itemsize and dtypes.bool_ not in (self.x.dtype, self.to)
        require(fits, f"the bits of {self.x.dtype} cannot be read as {self.to}")
        return self.to, self.x.shape


@dataclass(frozen=True, eq=False, repr=False)
class Quantize(Node):
    """`cast(round(x / scale) + float32(zero))` in float32, to the type of `zero`. The three broadcast."""

    x: Node
    scale: Node
    zero: Node

    def result_type(self) -> tuple[DType, Shape]:
        require(self.x.dtype == self.scale.dtype == dtypes.float32, "only float32 can be quantized")
        require(dtypes.is_integer(self.zero.dtype), f"cannot quantize to {self.zero.dtype}")
        return self.zero.dtype, broadcast_shape(self.x.shape, self.scale.shape, self.zero.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Dequantize(Node):
    """`float32(int32(x) - int32(zero)) * scale`. The three broadcast."""

    x: Node
    scale: Node
    zero: Node

    def result_type(self) -> tuple[DType, Shape]:
        require(self.x.dtype == self.zero.dtype, f"the data is {self.x.dtype} but its zero point {self.zero.dtype}")
        require(dtypes.is_integer(self.x.dtype), f"cannot dequantize {self.x.dtype}")
        require(self.scale.dtype == dtypes.float32, f"the scale must be float32, not {self.scale.dtype}")
        return dtypes.float32, broadcast_shape(self.x.shape, self.scale.shape, self.zero.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Node):
    """`table[x]`, where the bits of each byte of `x` are read as a number from 0 to 255."""

    x: Node
    table: np.ndarray

    def result_type(self) -> tuple[DType, Shape]:
        require(self.x.dtype in BYTES and self.table.shape == (256,), "a table has one entry for each byte")
        return self.table.dtype, self.x.shape


# Views. Whoever makes one with symbolic sizes records the assumption that keeps it inside its operand.


@dataclass(frozen=True, eq=False, repr=False)
class Reshape(Node):
    x: Node
    sizes: Shape

    def result_type(self) -> tuple[DType, Shape]:
        return self.x.dtype, self.sizes


@dataclass(frozen=True, eq=False, repr=False)
class Transpose(Node):
    x: Node
    order: tuple[int, ...]

    def result_type(self) -> tuple[DType, list[Size]]:
        require(sorted(self.order) == list(range(self.x.rank)), f"{self.order} does not order {self.x.rank} axes")
        return self.x.dtype, [self.x.shape[axis] for axis in self.order]


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Node):
    """Along each axis, `sizes` elements from `starts`, `steps` apart. A step may be negative."""

    x: Node
    starts: Shape
    steps: tuple[int, ...]
    sizes: Shape

    def result_type(self) -> tuple[DType, Shape]:
        require(len(self.starts) == len(self.steps) == len(self.sizes) == self.x.rank, "a slice names every axis")
        for start, step, size, whole in zip(self.starts, self.steps, self.sizes, self.x.shape, strict=True):
            if isinstance(start, int) and isinstance(size, int) and isinstance(whole, int) and size:
                inside = size > 0 and 0 <= start < whole and 0 <= start + (size - 1) * step < whole
                require(inside, f"a slice of {self.sizes} from {self.starts} leaves {self.x.shape}")
        return self.x.dtype, self.sizes


def needed_step(step: int, size: Size) -> int:
    """A slice of at most one element takes no step. Its own might be so large that a stride would overflow."""
    return 1 if at_most(size, 1) else step


@dataclass(frozen=True, eq=False, repr=False)
class Broadcast(Node):
    x: Node
    sizes: Shape

    def result_type(self) -> tuple[DType, Shape]:
        fits = broadcast_shape(self.x.shape, self.sizes) == self.sizes
        require(fits, f"{self.x.shape} does not broadcast to {self.sizes}")
        return self.x.dtype, self.sizes


# Movement


@dataclass(frozen=True, eq=False, repr=False)
class Pad(Node):
    """Surround `x` with `fill`, which has rank 0. No amount is negative."""

    x: Node
    before: Shape
    after: Shape
    fill: Node

    def result_type(self) -> tuple[DType, list[Size]]:
        require(self.fill.shape == () and self.fill.dtype == self.x.dtype, f"the fill must be one {self.x.dtype}")
        return self.x.dtype, [a + b + c for a, b, c in zip(self.before, self.x.shape, self.after, strict=True)]


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Node):
    parts: tuple[Node, ...]
    axis: int

    def result_type(self) -> tuple[DType, Shape]:
        others = {(x.dtype, x.rank, x.shape[: self.axis], x.shape[self.axis + 1 :]) for x in self.parts}
        require(len(others) == 1, f"cannot join {list(self.parts)} along axis {self.axis}")
        dtype, _, before, after = others.pop()
        return dtype, (*before, sum(x.shape[self.axis] for x in self.parts), *after)


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """`np.take`. A negative index counts from the end, and one out of range fails the run with an `InputError`."""

    x: Node
    indices: Node
    axis: int
    index_name: str = ""  # what the error calls an index, if the gather is the check of `indexing.checked_range`

    def result_type(self) -> tuple[DType, Shape]:
        require(dtypes.is_signed(self.indices.dtype), f"indices must be signed integers, not {self.indices.dtype}")
        return self.x.dtype, (*self.x.shape[: self.axis], *self.indices.shape, *self.x.shape[self.axis + 1 :])


# Sums and products


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """`scalar.reduce`: the axes, in rising order, stay with size 1."""

    op: str
    x: Node
    axes: tuple[int, ...]

    def result_type(self) -> tuple[DType, list[Size]]:
        require(self.x.dtype.kind in scalar.OPS[self.op].kinds, f"cannot reduce {self.x.dtype} with {self.op}")
        return self.x.dtype, [1 if axis in self.axes else size for axis, size in enumerate(self.x.shape)]


def product_type(a: Node, b: Node) -> DType:
    """Two 8-bit operands of any signs give exact int32 sums. Others share a type of 32 or 64 bits, and give it."""
    if a.dtype in BYTES and b.dtype in BYTES:
        return dtypes.int32
    require(a.dtype == b.dtype and a.dtype.itemsize >= 4, f"cannot multiply {a.dtype} by {b.dtype}")
    return a.dtype


@dataclass(frozen=True, eq=False, repr=False)
class MatMul(Node):
    """`a @ b` for operands of one rank, 2 or more, whose leading axes broadcast."""

    a: Node
    b: Node

    def result_type(self) -> tuple[DType, Shape]:
        a, b = self.a.shape, self.b.shape
        require(len(a) == len(b) >= 2 and a[-1] == b[-2], f"cannot multiply {a} by {b}")
        return product_type(self.a, self.b), (*broadcast_shape(a[:-2], b[:-2]), a[-2], b[-1])


@dataclass(frozen=True, eq=False, repr=False)
class PackedMatMul(Node):
    """`a` [rows, depth] by the transpose of `(codes - zeros) * scales`, in float32.

    `codes` is uint8 [width, blocks, bytes], with `bits` to a code and the lowest bits first. `scales` has an entry for
    each block, and `zeros` broadcasts to it.
    """

    a: Node
    codes: Const
    scales: Const
    zeros: Const
    bits: int

    def result_type(self) -> tuple[DType, Shape]:
        (rows, depth), (width, blocks, size) = self.a.shape, self.codes.shape
        fits = depth * self.bits == 8 * blocks * size and size % 4 == 0 and self.scales.shape == (width, blocks)
        require(fits and self.a.dtype == dtypes.float32, f"cannot multiply {self.a} by codes of {self.codes.shape}")
        return dtypes.float32, (rows, width)


@dataclass(frozen=True)
class Window:
    """A sliding window, with one entry per spatial axis in each field.

    Output `o` reads input `o * stride + tap * dilation - before`. Whatever falls outside the input is padding.
    """

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    outputs: Shape


@dataclass(frozen=True, eq=False, repr=False)
class Conv(Node):
    """Cross-correlate `x` [N, C, *space] with `weight` [O, C / groups, *taps]. Padding reads as the scalar `fill`.

    There is no bias: it is an addition, and fuses like any other. The weight's shape is static.
    """

    x: Node
    weight: Node
    window: Window
    groups: int
    fill: Node
    direct_because: str | None = None  # why each window must be summed by itself, and not by Winograd's method

    def result_type(self) -> tuple[DType, Shape]:
        x, weight = self.x.shape, self.weight.shape
        fits = len(x) == len(weight) > 2 and weight[2:] == self.window.taps and self.groups > 0
        fits = fits and x[1] == weight[1] * self.groups and weight[0] % self.groups == 0
        require(fits, f"cannot convolve {x} with {weight} in {self.groups} group(s)")
        require(self.fill.shape == () and self.fill.dtype == self.x.dtype, f"the fill must be one {self.x.dtype}")
        return product_type(self.x, self.weight), (x[0], weight[0], *self.window.outputs)


@dataclass(frozen=True, eq=False, repr=False)
class Pool(Node):
    """Reduce each window of `x` [N, C, *space] with "add" or "maximum". Padding reads as the identity."""

    op: str
    x: Node
    window: Window

    def result_type(self) -> tuple[DType, Shape]:
        require(self.x.rank == len(self.window.taps) + 2, f"cannot pool {self.x.shape} by {self.window.taps}")
        return self.x.dtype, (*self.x.shape[:2], *self.window.outputs)


# Composites, which stay whole because each has a kernel of its own. They take float32 or float64.


def wide_float(*operands: Node) -> DType:
    types = {x.dtype for x in operands}
    require(types in ({dtypes.float32}, {dtypes.float64}), f"expected float32 or float64, not {list(operands)}")
    return types.pop()


@dataclass(frozen=True, eq=False, repr=False)
class Softmax(Node):
    x: Node
    axis: int

    def result_type(self) -> tuple[DType, Shape]:
        return wide_float(self.x), self.x.shape


@dataclass(frozen=True, eq=False, repr=False)
class Normalize(Node):
    """`(x - mean) / sqrt(variance + epsilon)` over `axes`, in rising order: a layer, group or instance norm."""

    x: Node
    axes: tuple[int, ...]
    epsilon: float

    def result_type(self) -> tuple[DType, Shape]:
        return wide_float(self.x), self.x.shape


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Node):
    """`softmax(cap(scale * query @ key^T) + bias) @ value`, with the softmax over the keys that each query sees.

    The shapes are [*batch, queries, depth], [*batch, keys, depth] and [*batch, keys, width], with static depth and
    width. The last axis of the batch may be shorter for the keys and values: neighbouring heads then share them.
    `bias` and `mask` broadcast to [*batch, queries, keys], and `offset`, `key_lengths` and `sinks` to [*batch, 1, 1].

    A key is hidden by `mask`, `causal`, `window`, `key_lengths`, or a bias of minus infinity. It then takes no part,
    whatever it and its value hold, and a query that sees no key gives zeros.

    A model that spells attention out means something else, and says so with `masked_score`. That number replaces the
    product where `mask` is false, and nothing is hidden: every value is multiplied by its weight, even by 0, and a
    row whose scores are all minus infinity is NaN.
    """

    query: Node
    key: Node
    value: Node
    scale: float
    bias: Node | None = None
    mask: Node | None = None  # true where a query sees a key
    offset: Node | None = None  # the first query's position among the keys, by default 0
    causal: bool = False  # a query sees no key after its own position
    window: tuple[int | None, int | None] = (None, None)  # how many keys it sees before and after that position
    key_lengths: Node | None = None
    soft_cap: float = 0.0  # if positive, cap(x) is soft_cap * tanh(x / soft_cap)
    sinks: Node | None = None  # one more score in each softmax, whose value is zero
    masked_score: float | None = None
    nan_guard: bool = False  # weights that are NaN become 0

    def result_type(self) -> tuple[DType, Shape]:
        q, k, v = self.query.shape, self.key.shape, self.value.shape
        fits = len(q) == len(k) >= 2 and q[:-3] == k[:-3] and k[:-1] == v[:-1] and q[-1] == k[-1]
        fits = fits and (len(q) == 2 or q[-3] == self.group * k[-3])
        require(fits and isinstance(q[-1], int) and isinstance(v[-1], int), f"cannot attend with {q}, {k} and {v}")
        dtype, scores, heads = wide_float(self.query, self.key, self.value), (*q[:-1], k[-2]), (*q[:-2], 1, 1)
        for x, element, shape in (
            (self.bias, dtype, scores),
            (self.mask, dtypes.bool_, scores),
            (self.offset, dtypes.int64, heads),
            (self.key_lengths, dtypes.int64, heads),
            (self.sinks, dtype, heads),
        ):
            fits = x is None or (x.dtype == element and broadcast_shape(x.shape, shape) == shape)
            require(fits, f"{x} does not broadcast to {element}{list(shape)}")
        require(self.masked_score is None or not self.limits_positions, "a masked score goes only with a mask")
        return dtype, (*q[:-1], v[-1])

    @property
    def group(self) -> int:
        """How many heads of queries share one of keys and values."""
        match self.query.shape[-3:-2], self.key.shape[-3:-2]:
            case (int(heads),), (int(shared),) if heads and shared:
                return heads // shared
        return 1

    @property
    def limits_positions(self) -> bool:
        """Whether it hides keys for their positions alone."""
        return self.causal or self.window != (None, None) or self.key_lengths is not None


@dataclass(frozen=True, eq=False, repr=False)
class Custom(Node):
    """Output `number` of a launch of a user's kernel. Only the engine looks inside `launch`."""

    inputs: tuple[Node, ...]
    launch: Any  # hashable by identity
    number: int
    element: DType
    sizes: Shape

    def result_type(self) -> tuple[DType, Shape]:
        return self.element, self.sizes
