"""The primitives of the graph IR.

A node is one immutable tensor. Its operands are the fields that hold nodes, and its type follows from them.
Shapes are logical: where the elements lie in memory is the compiler's choice. Axes are never negative.
Each node checks its operands in `result_type`, and raises `ModelError` from its constructor if they do not fit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from tilework.core import dtypes, scalar
from tilework.core.dtypes import DType
from tilework.core.errors import ModelError, require
from tilework.core.symbolic import Shape, Size, at_most
from tilework.system.forks import cached_property

T = TypeVar("T")
BYTES = (dtypes.int8, dtypes.uint8)
# The name of a hidden last input, which the executor feeds to random operators: two uint64, entropy and a run counter.
RANDOM_SEED = "tilework:random_seed"


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operation and the tensor that it produces. Nodes compare and hash by identity."""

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
        """Check the operands, and infer the result's element type and shape."""
        raise NotImplementedError

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def operands(self) -> list[Node]:
        """The nodes that this one reads, in the order of its fields."""
        flat = [
            item for value in self.parameters().values() for item in (value if isinstance(value, tuple) else (value,))
        ]
        return [item for item in flat if isinstance(item, Node)]

    def map_operands(self, change: Callable[[Node], Node]) -> Self:
        """Copy the node, with each operand `x` replaced by `change(x)`."""

        def changed(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            return change(value) if isinstance(value, Node) else value

        return replace(self, **{name: changed(value) for name, value in self.parameters().items()})

    def with_operands(self, new: Mapping[Node, Node]) -> Self:
        """Return the node with each operand `x` replaced by `new[x]`. It is copied only if one of them changes."""
        return self if all(new[x] is x for x in self.operands) else self.map_operands(new.__getitem__)

    def parameters(self) -> dict[str, Any]:
        """The node's operands and attributes by field name: everything that decides what it computes."""
        return {name: getattr(self, name) for name in self._parameter_names()}

    def by_field(self, values: Sequence[T]) -> dict[str, T]:
        """Key one value per operand by the operand's field name. The node must have no tuple of operands."""
        names = [name for name, value in self.parameters().items() if isinstance(value, Node)]
        return dict(zip(names, values, strict=True))

    @classmethod
    @functools.cache
    def _parameter_names(cls) -> list[str]:
        return [each.name for each in fields(cls) if each.init and each.name != "origin"]


class SelfEvaluating(Node):
    """A node that carries its own NumPy definition. Those of the others are in `evaluate.py`."""

    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        """Evaluate the node in NumPy. `shape` is its concrete shape, and `values` are its operands'."""
        raise NotImplementedError


def broadcast_shape(*shapes: Shape) -> Shape:
    """The shape that these shapes broadcast to.

    The IR is stricter than NumPy: ranks must be equal, and along an axis every size but a literal 1 must be the same.
    """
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
    """A tensor that the caller feeds to each run."""

    name: str
    element: DType
    sizes: Shape

    def result_type(self) -> tuple[DType, Shape]:
        return self.element, self.sizes


@dataclass(frozen=True, eq=False, repr=False)
class Const(Node):
    """A tensor whose elements are known at compile time."""

    value: np.ndarray

    def result_type(self) -> tuple[DType, Shape]:
        return self.value.dtype, self.value.shape


@dataclass(frozen=True, eq=False, repr=False)
class Sizes(Node):
    """A small int64 tensor of symbolic sizes, known once the dimensions are bound. `value` is an object array."""

    value: np.ndarray

    def result_type(self) -> tuple[DType, Shape]:
        return dtypes.int64, self.value.shape


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Node):
    """The int64 vector 0, 1, ..., length - 1."""

    length: Size

    def result_type(self) -> tuple[DType, Shape]:
        return dtypes.int64, (self.length,)


# Element-wise operations


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Node):
    """Apply the operation `scalar.OPS[op]` to each element of the arguments, which broadcast."""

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
    """Convert each element to another type, as `scalar.cast` does."""

    x: Node
    to: DType

    def result_type(self) -> tuple[DType, Shape]:
        return self.to, self.x.shape


@dataclass(frozen=True, eq=False, repr=False)
class Bitcast(Node):
    """Reinterpret each element's bits as another type of the same size."""

    x: Node
    to: DType

    def result_type(self) -> tuple[DType, Shape]:
        fits = self.x.dtype.itemsize == self.to.itemsize and dtypes.bool_ not in (self.x.dtype, self.to)
        require(fits, f"the bits of {self.x.dtype} cannot be read as {self.to}")
        return self.to, self.x.shape


@dataclass(frozen=True, eq=False, repr=False)
class Quantize(Node):
    """Quantize floats to the type of `zero`: `cast(round(x / scale) + float32(zero))`. The operands broadcast.

    The arithmetic is in float32.
    """

    x: Node
    scale: Node
    zero: Node

    def result_type(self) -> tuple[DType, Shape]:
        require(self.x.dtype == self.scale.dtype == dtypes.float32, "only float32 can be quantized")
        require(dtypes.is_integer(self.zero.dtype), f"cannot quantize to {self.zero.dtype}")
        return self.zero.dtype, broadcast_shape(self.x.shape, self.scale.shape, self.zero.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Dequantize(Node):
    """Dequantize integers to float32: `float32(int32(x) - int32(zero)) * scale`. The operands broadcast."""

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
    """Look each byte of `x` up in a table of 256 entries. The byte is read as unsigned, whatever its type."""

    x: Node
    table: np.ndarray

    def result_type(self) -> tuple[DType, Shape]:
        require(self.x.dtype in BYTES and self.table.shape == (256,), "a table has one entry for each byte")
        return self.table.dtype, self.x.shape


Pointwise = Elementwise | Cast | Bitcast | Quantize | Dequantize | Lookup


# Views. Code that makes one with symbolic sizes must record the shape guards that keep it inside its operand.


@dataclass(frozen=True, eq=False, repr=False)
class Reshape(Node):
    """The elements of `x`, in row-major order, under another shape."""

    x: Node
    sizes: Shape

    def result_type(self) -> tuple[DType, Shape]:
        return self.x.dtype, self.sizes


@dataclass(frozen=True, eq=False, repr=False)
class Transpose(Node):
    """Permute the axes: axis `i` of the result is axis `order[i]` of `x`."""

    x: Node
    order: tuple[int, ...]

    def result_type(self) -> tuple[DType, list[Size]]:
        require(sorted(self.order) == list(range(self.x.rank)), f"{self.order} does not order {self.x.rank} axes")
        return self.x.dtype, [self.x.shape[axis] for axis in self.order]


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Node):
    """Along each axis, take `sizes` elements from `starts`, `steps` apart. A step may be negative."""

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
    """The step to give a slice of `size` elements: 1 if it has at most one, since a huge step could overflow."""
    return 1 if at_most(size, 1) else step


@dataclass(frozen=True, eq=False, repr=False)
class Broadcast(Node):
    """Repeat `x` along its axes of size 1, up to the shape `sizes`."""

    x: Node
    sizes: Shape

    def result_type(self) -> tuple[DType, Shape]:
        fits = broadcast_shape(self.x.shape, self.sizes) == self.sizes
        require(fits, f"{self.x.shape} does not broadcast to {self.sizes}")
        return self.x.dtype, self.sizes


View = Reshape | Transpose | Slice | Broadcast


# Data movement


@dataclass(frozen=True, eq=False, repr=False)
class Pad(Node):
    """Surround `x` with the scalar `fill`. `before` and `after` give each axis's amounts, and none is negative."""

    x: Node
    before: Shape
    after: Shape
    fill: Node

    def result_type(self) -> tuple[DType, list[Size]]:
        require(self.fill.shape == () and self.fill.dtype == self.x.dtype, f"the fill must be one {self.x.dtype}")
        return self.x.dtype, [a + b + c for a, b, c in zip(self.before, self.x.shape, self.after, strict=True)]


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Node):
    """Join tensors along one axis."""

    parts: tuple[Node, ...]
    axis: int

    def result_type(self) -> tuple[DType, Shape]:
        others = {(x.dtype, x.rank, x.shape[: self.axis], x.shape[self.axis + 1 :]) for x in self.parts}
        require(len(others) == 1, f"cannot join {list(self.parts)} along axis {self.axis}")
        dtype, _, before, after = others.pop()
        return dtype, (*before, sum(x.shape[self.axis] for x in self.parts), *after)


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """Pick entries of `x` along one axis, as `np.take` does.

    A negative index counts from the end, and one out of range fails the run with an `InputError`.
    """

    x: Node
    indices: Node
    axis: int
    index_name: str = ""  # what the error calls an index, if the gather is the check of `indexing.checked_range`

    def result_type(self) -> tuple[DType, Shape]:
        require(dtypes.is_signed(self.indices.dtype), f"indices must be signed integers, not {self.indices.dtype}")
        return self.x.dtype, (*self.x.shape[: self.axis], *self.indices.shape, *self.x.shape[self.axis + 1 :])


Movement = View | Pad | Concat | Gather  # the nodes that only copy elements


# Reductions, matmuls, convolutions and pools


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """Reduce `x` over `axes` with `op`, as `scalar.reduce` does. The axes are in rising order, and keep size 1."""

    op: str
    x: Node
    axes: tuple[int, ...]

    def result_type(self) -> tuple[DType, list[Size]]:
        require(self.x.dtype.kind in scalar.OPS[self.op].kinds, f"cannot reduce {self.x.dtype} with {self.op}")
        return self.x.dtype, [1 if axis in self.axes else size for axis, size in enumerate(self.x.shape)]


def is_16_bit_float(dtype: DType) -> bool:
    """Whether the type is float16 or bfloat16."""
    return dtype == dtypes.float16 or dtypes.is_bfloat16(dtype)


class MatMulLike(Node):
    """A node that sums products of its *factors*: `MatMul`, `Conv` or `Attention`.

    Each factor has its own type, and the node's `dtype` is that of the accumulator. The factors are widened to it
    exactly, and then multiplied and summed in it, so no `Cast` is needed in front of a narrow one:

        factors                                      accumulator
        int8 and uint8, in any mix                   int32
        float16, bfloat16 and float32, in any mix    float32
        one other type of 32 or 64 bits              that type

    The importer makes only wide factors, and the passes narrow them. A factor in bfloat16 is a `Const`, a view of one,
    or a `Bitcast` that nothing else reads.
    """

    FACTORS: ClassVar[tuple[str, ...]]  # the names of the fields that hold them

    @property
    def factors(self) -> list[Node]:
        return [getattr(self, name) for name in self.FACTORS]

    def accumulator_type(self) -> DType:
        """The type that the products are summed in, by the table in this class's docstring.

        Raises `ModelError` if it has no row for the factors.
        """
        types = [x.dtype for x in self.factors]
        if all(dtype in BYTES for dtype in types):
            return dtypes.int32
        wide, *others = (dtypes.float32 if is_16_bit_float(dtype) else dtype for dtype in types)
        require(set(others) == {wide} and wide.itemsize >= 4, f"cannot multiply {' by '.join(map(str, types))}")
        return wide


@dataclass(frozen=True, eq=False, repr=False)
class MatMul(MatMulLike):
    """The matrix product `a @ b`. The operands have the same rank, 2 or more, and their leading axes broadcast."""

    FACTORS = ("a", "b")

    a: Node
    b: Node

    def result_type(self) -> tuple[DType, Shape]:
        a, b = self.a.shape, self.b.shape
        require(len(a) == len(b) >= 2 and a[-1] == b[-2], f"cannot multiply {a} by {b}")
        return self.accumulator_type(), (*broadcast_shape(a[:-2], b[:-2]), a[-2], b[-1])


@dataclass(frozen=True, eq=False, repr=False)
class BlockQuantizedMatMul(Node):
    """A float32 matmul of `a` [rows, depth] by block-quantized weights: `a @ ((codes - zeros) * scales).T`.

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
    """The geometry of a convolution or pool, with one entry per spatial axis in each field.

    Output `o` reads input `o * stride + tap * dilation - before`. Whatever falls outside the input is padding.
    """

    taps: tuple[int, ...]  # the filter's size
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape  # the leading padding
    outputs: Shape  # the result's size, which implies the trailing padding

    @property
    def suits_winograd(self) -> bool:
        """Whether it is 3 x 3 with no stride, along its last two axes alone."""
        return self.taps[-2:] == (3, 3) and {*self.taps[:-2], *self.strides} == {1}


@dataclass(frozen=True, eq=False, repr=False)
class Conv(MatMulLike):
    """Cross-correlate `x` [N, C, *space] with `weight` [O, C / groups, *taps]. Padding reads as the scalar `fill`.

    There is no bias: it is an addition, and fuses like any other. The weight's shape is static.
    """

    FACTORS = ("x", "weight")

    x: Node
    weight: Node
    window: Window
    groups: int
    fill: Node
    direct_because: str | None = None  # if set, the reason why Winograd's method must not be used

    def result_type(self) -> tuple[DType, Shape]:
        x, weight = self.x.shape, self.weight.shape
        fits = len(x) == len(weight) > 2 and weight[2:] == self.window.taps and self.groups > 0
        fits = fits and x[1] == weight[1] * self.groups and weight[0] % self.groups == 0
        require(fits, f"cannot convolve {x} with {weight} in {self.groups} group(s)")
        require(self.fill.shape == () and self.fill.dtype == self.x.dtype, f"the fill must be one {self.x.dtype}")
        return self.accumulator_type(), (x[0], weight[0], *self.window.outputs)

    @property
    def is_depthwise(self) -> bool:
        """Whether each of several channels has exactly one filter of its own."""
        return self.weight.shape[1] == 1 and self.weight.shape[0] == self.groups > 1


@dataclass(frozen=True, eq=False, repr=False)
class Pool(Node):
    """Reduce each window of `x` [N, C, *space] with "add" or "maximum". Padding reads as the identity."""

    op: str
    x: Node
    window: Window

    def result_type(self) -> tuple[DType, Shape]:
        require(self.x.rank == len(self.window.taps) + 2, f"cannot pool {self.x.shape} by {self.window.taps}")
        return self.x.dtype, (*self.x.shape[:2], *self.window.outputs)


# Composites, which stay whole because each has a kernel of its own. They compute in float32 or float64.


def wide_float(*operands: Node) -> DType:
    """The type that the operands share, which must be float32 or float64."""
    types = {x.dtype for x in operands}
    require(types in ({dtypes.float32}, {dtypes.float64}), f"expected float32 or float64, not {list(operands)}")
    return types.pop()


@dataclass(frozen=True, eq=False, repr=False)
class Softmax(Node):
    """`exp(x) / sum(exp(x))` along one axis, computed with the maximum subtracted first."""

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
class Attention(MatMulLike):
    """Scaled dot-product attention: `softmax(cap(scale * query @ key^T) + bias) @ value`, over the visible keys.

    The shapes are [*batch, queries, depth], [*batch, keys, depth] and [*batch, keys, width], with static depth and
    width. The last axis of the batch may be shorter for the keys and values: neighbouring heads then share them.
    `bias` and `mask` broadcast to [*batch, queries, keys], and `offset`, `key_lengths` and `sinks` to [*batch, 1, 1].

    A key is hidden by `mask`, `causal`, `window`, `key_lengths`, or a bias of minus infinity. It then takes no part,
    whatever it and its value hold, and a query that sees no key gives zeros.

    Attention that was recognised from separate operators keeps their meaning, and has a `masked_score`. That number
    replaces the score where `mask` is false, and no key is hidden: every value is multiplied by its weight, even by 0,
    and a row whose scores are all minus infinity is NaN.
    """

    FACTORS = ("query", "key", "value")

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
        dtype, scores, heads = self.accumulator_type(), (*q[:-1], k[-2]), (*q[:-2], 1, 1)
        require(dtypes.is_float(dtype), f"expected floats, not {self.factors}")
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
        """The number of query heads that share one key-value head, as in grouped-query attention."""
        match self.query.shape[-3:-2], self.key.shape[-3:-2]:
            case (int(heads),), (int(shared),) if heads and shared:
                return heads // shared
        return 1

    @property
    def limits_positions(self) -> bool:
        """Whether causality, a window or key lengths hide some keys by their position."""
        return self.causal or self.window != (None, None) or self.key_lengths is not None


@dataclass(frozen=True, eq=False, repr=False)
class Custom(Node):
    """One output of a user's kernel, the one at position `number`. `launch` is opaque to the graph and its passes."""

    inputs: tuple[Node, ...]
    launch: Any  # hashable by identity
    number: int
    element: DType
    sizes: Shape

    def result_type(self) -> tuple[DType, Shape]:
        return self.element, self.sizes
