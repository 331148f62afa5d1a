"""The operations of the tile IR.

A function is a list of operations in static single assignment form, and loops and branches hold lists of their own.
A value is a tile of static shape; a scalar is a tile of rank 0. Operands broadcast where an operation says so:
each has rank 0 or the result's rank, with sizes that are 1 or the result's.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tilework.core import dtypes, scalar
from tilework.core.dtypes import DType
from tilework.core.errors import CompileError
from tilework.core.location import Location

INDEX = dtypes.int64
Interval = tuple[int, int]  # both ends included
ATOMIC_KINDS = dict.fromkeys(("add", "maximum", "minimum", "exchange", "cas"), scalar.NUMBERS)
ATOMIC_KINDS |= dict.fromkeys(("and", "or", "xor"), scalar.INTEGERS)


@dataclass(frozen=True, slots=True)
class TileType:
    """A value's element type and static shape. A scalar has the shape `()`."""

    dtype: DType
    shape: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape) if self.shape else ''}"


@functools.lru_cache(1024)
def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape that these broadcast to. Each must have rank 0 or the same rank as the others."""
    tiles = [shape for shape in shapes if shape]
    if len(set(map(len, tiles))) > 1 or any(len(set(sizes) - {1}) > 1 for sizes in zip(*tiles, strict=True)):
        raise CompileError(f"shapes {' and '.join(map(str, tiles))} do not broadcast")
    return tuple(map(max, zip(*tiles, strict=True)))


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """An operation. Operations are immutable, and compare by identity."""

    location: Location | None = field(default=None, kw_only=True)

    @property
    def fields(self) -> list[object]:
        """The arguments that the operation was constructed with, in order."""
        names: tuple[str, ...] = self.__match_args__
        return [getattr(self, name) for name in names]

    @property
    def operands(self) -> tuple[Value, ...]:
        return ()

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()


@dataclass(frozen=True, eq=False, repr=False)
class Value(Op):
    """An operation with one result, which the operation itself stands for.

    Constructing one checks its operands' types, and raises `CompileError` if they do not fit.
    """

    type: TileType = field(init=False)
    dtype: DType = field(init=False)
    shape: tuple[int, ...] = field(init=False)
    known_interval: Interval | None = field(default=None, init=False)  # where `intervals.interval` keeps its result

    def __post_init__(self) -> None:
        kind = self.result_type()
        vars(self).update(type=kind, dtype=kind.dtype, shape=kind.shape)

    def result_type(self) -> TileType:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class Variable(Value):
    """A parameter of a function, or a value that a loop or branch defines. `interval` is an index's known range."""

    declared: TileType
    interval: Interval | None = None

    def result_type(self) -> TileType:
        return self.declared


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Value):
    """A scalar constant. It belongs to no block, so it can be used anywhere."""

    value: np.generic

    def result_type(self) -> TileType:
        return TileType(self.value.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Value):
    """The indices 0 to `length - 1`."""

    length: int

    def result_type(self) -> TileType:
        return TileType(INDEX, (self.length,))


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Value):
    """One of `scalar.OPS`, on operands that broadcast."""

    op: str
    arguments: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.arguments

    def result_type(self) -> TileType:
        try:
            dtype = scalar.result_type(self.op, [x.dtype for x in self.arguments])
        except TypeError as error:
            raise CompileError(str(error)) from None
        return TileType(dtype, broadcast(*[x.shape for x in self.arguments]))


@dataclass(frozen=True, eq=False, repr=False)
class Unary(Value):
    """The base of the operations on one tile, `x`."""

    x: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.x,)


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Unary):
    """Convert `x` to another type as `scalar.cast` does, or with `bitwise`, reinterpret its bits."""

    to: DType
    bitwise: bool = False

    def result_type(self) -> TileType:
        if self.bitwise and (self.to.itemsize != self.x.dtype.itemsize or dtypes.bool_ in (self.to, self.x.dtype)):
            raise CompileError(f"cannot read the bits of {self.x.dtype} as {self.to}")
        return TileType(self.to, self.x.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Broadcast(Unary):
    """Repeat `x` along its axes of size 1, or repeat a scalar, to fill the shape `sizes`."""

    sizes: tuple[int, ...]

    def result_type(self) -> TileType:
        if broadcast(self.x.shape, self.sizes) != self.sizes:
            raise CompileError(f"cannot broadcast {self.x.shape} to {self.sizes}")
        return TileType(self.x.dtype, self.sizes)


@dataclass(frozen=True, eq=False, repr=False)
class Rearrange(Unary):
    """Permute the axes of `x`, and add or drop axes of size 1.

    Result axis `i` is axis `axes[i]` of `x`, or a new axis of size 1 for None. Axes that are left out must have size 1.
    """

    axes: tuple[int | None, ...]

    def result_type(self) -> TileType:
        kept = sorted(axis for axis in self.axes if axis is not None)
        if kept != [axis for axis, size in enumerate(self.x.shape) if size != 1 or axis in kept]:
            raise CompileError(f"{self.axes} does not order the axes of {self.x.shape}")
        return TileType(self.x.dtype, tuple(1 if axis is None else self.x.shape[axis] for axis in self.axes))


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Unary):
    """Reduce one axis by one of `scalar.REDUCTIONS`, in any order. The axis stays, with size 1."""

    op: str
    axis: int

    def result_type(self) -> TileType:
        if self.x.dtype.kind not in scalar.OPS[self.op].kinds or not 0 <= self.axis < len(self.x.shape):
            raise CompileError(f"cannot reduce axis {self.axis} of {self.x.type} with {self.op}")
        return TileType(self.x.dtype, (*self.x.shape[: self.axis], 1, *self.x.shape[self.axis + 1 :]))


# The dots whose accumulator is wider than their elements: (element, the type of the tile that holds it, accumulator).
_NARROW_OPERANDS = {
    ("float16", "float16", "float32"),
    ("bfloat16", "float32", "float32"),
    ("int16", "int32", "int32"),
    ("int8", "int32", "int32"),
    ("uint8", "uint32", "int32"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Dot(Value):
    """`acc + a @ b`. The accumulator is an operand so that a back end can keep it in registers.

    `a_type` and `b_type` name the elements that are multiplied, and `acc` has the type in which they are summed.
    Either all three are the same, or the elements are narrower and their tiles hold them as follows:

    | Element | Tile | Accumulator |
    |---|---|---|
    | float16 | float16 | float32 |
    | bfloat16 | float32, rounded to bfloat16 | float32 |
    | int16 | int32 words, each of two neighbours along the summed axis | int32 |
    | int8, uint8 | int32 or uint32 words, each of four such neighbours; the operands may differ | int32 |

    For bytes, `pairs_fit` promises that in every aligned run of so many words the products of bytes 0 and 1, and
    those of bytes 2 and 3, add up within int16, as does any part of them. That permits an instruction that saturates.
    """

    a: Value
    b: Value
    acc: Value
    a_type: str
    b_type: str
    pairs_fit: int = 0

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.a, self.b, self.acc

    @property
    def packing(self) -> int:
        """How many elements each item of an operand's tile holds."""
        return 4 if self.a_type in ("int8", "uint8") else 2 if self.a_type == "int16" else 1

    @property
    def depth(self) -> int:
        """How many products each sum has."""
        return self.a.shape[1] * self.packing

    @property
    def widens(self) -> bool:
        """Whether the operands' tiles are of a narrower type than the accumulator, which only float16 tiles can be."""
        return self.a.dtype.itemsize < self.dtype.itemsize

    def result_type(self) -> TileType:
        a, b, acc = self.a.type, self.b.type, self.acc.type
        forms = {(self.a_type, a.dtype.name, acc.dtype.name), (self.b_type, b.dtype.name, acc.dtype.name)}
        of_bytes = {self.a_type, self.b_type} <= {"int8", "uint8"}
        typed = forms <= _NARROW_OPERANDS and (len(forms) == 1 or of_bytes)
        typed |= forms == {(acc.dtype.name,) * 3} and acc.dtype.itemsize >= 4
        if self.pairs_fit:
            typed &= of_bytes and self.pairs_fit > 0 and a.shape[-1] % self.pairs_fit == 0
        match a.shape, b.shape:
            case (m, k), (rows, n) if typed and k == rows and acc.shape == (m, n):
                return acc
        raise CompileError(f"cannot add {'packed ' * (self.packing > 1)}{a} @ {b} to {acc}")


@dataclass(frozen=True, eq=False)
class Memory:
    """Untyped bytes that a kernel accesses: an argument, or `scratch_bytes` that are private to one program.

    `group` is an alias group: two memories can overlap only if they have the same one.
    """

    name: str
    group: int
    scratch_bytes: int | None = None


@dataclass(frozen=True)
class Bound:
    """A bounds check, `0 <= index < size`.

    If it is `promised`, compiled code trusts it and the interpreter checks it.
    """

    index: Value
    size: Value
    promised: bool = False


@dataclass(frozen=True)
class Access:
    """The elements that a load, store or atomic touches: offsets `row + column`, wherever every bound holds.

    All the indices broadcast. The offset is in two parts for the sake of `row_length`: where that is given, `column` is
    in [0, row_length). A back end may then point a row that is out of bounds at a row of fill values, and read it with
    no mask.
    """

    memory: Memory
    dtype: DType
    row: Value
    column: Value
    bounds: tuple[Bound, ...]
    row_length: int | None = None
    reads_table: bool = False  # `row` is 0 and `column` a widened byte, and the memory has all 256 elements

    @property
    def checks(self) -> tuple[Bound, ...]:
        """The bounds that compiled code must test, which are those that are not promised."""
        return tuple(bound for bound in self.bounds if not bound.promised)

    @property
    def indices(self) -> tuple[Value, ...]:
        return self.row, self.column, *(value for bound in self.bounds for value in (bound.index, bound.size))

    @property
    def shape(self) -> tuple[int, ...]:
        return broadcast(*(index.shape for index in self.indices))


@dataclass(frozen=True, eq=False, repr=False)
class Load(Value):
    """Read the elements of an access. Those that are out of bounds get the scalar `fill`."""

    access: Access
    fill: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return *self.access.indices, self.fill

    def result_type(self) -> TileType:
        if self.fill.type != TileType(self.access.dtype):
            raise CompileError(f"the fill must be one {self.access.dtype}, not {self.fill.type}")
        return TileType(self.access.dtype, self.access.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Store(Op):
    """Write `value`, which broadcasts with the access. All of `value` is read before any of it is written."""

    access: Access
    value: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return *self.access.indices, self.value

    @property
    def shape(self) -> tuple[int, ...]:
        return broadcast(self.access.shape, self.value.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Atomic(Value):
    """Combine `value` into each element atomically. The result is the old element, or 0 where a bound fails.

    `op` is one of `ATOMIC_KINDS`. "cas" writes `value` only over the very bits of `expected`, which the others ignore.
    If `ordered`, it is also a memory fence: no program sees this one's other accesses move across it.
    """

    access: Access
    op: str
    value: Value
    expected: Value
    ordered: bool

    @property
    def operands(self) -> tuple[Value, ...]:
        return *self.access.indices, self.value, self.expected

    def result_type(self) -> TileType:
        dtype = self.access.dtype
        if dtype.kind not in ATOMIC_KINDS[self.op] or not dtype == self.value.dtype == self.expected.dtype:
            raise CompileError(f"an atomic {self.op} does not take {self.value.dtype}")
        if self.access.memory.scratch_bytes is not None:
            raise CompileError("scratch is private to one program, so it takes no atomics")
        return TileType(dtype, broadcast(*(x.shape for x in self.operands)))


@dataclass(frozen=True, eq=False, repr=False)
class Prefetch(Op):
    """A hint to fetch the byte at `offset` into the cache, for use a little later. Any offset is harmless."""

    memory: Memory
    offset: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.offset,)


@dataclass(frozen=True, eq=False, repr=False)
class Check(Op):
    """A run-time assertion of the scalar `condition`.

    If it is false the program goes on, but the launch fails and reports the index `detail`.
    """

    condition: Value
    detail: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.condition, self.detail


@dataclass(eq=False)
class Block:
    """A sequence of operations. `yields` are the values that it hands to the loop or branch that holds it."""

    ops: list[Op] = field(default_factory=list)
    yields: tuple[Value, ...] = ()

    def walk(self) -> Iterator[Op]:
        """Yield every operation in order, including those in nested blocks."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(frozen=True, eq=False, repr=False)
class For(Op):
    """Python's `for index in range(start, stop, step)`, with loop-carried values.

    `carried` starts as `initial` and takes the body's yields after each iteration; `results` are its last values. A
    `guarded` loop also ends as soon as the first carried value, a scalar bool, is false.
    """

    index: Variable
    start: Value
    stop: Value
    step: int
    initial: tuple[Value, ...]
    carried: tuple[Variable, ...]
    body: Block
    results: tuple[Variable, ...]
    unroll: int = 1
    guarded: bool = False
    stages: int | None = None  # as `Function.stages`, for this loop alone

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.start, self.stop, *self.initial

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False, repr=False)
class If(Op):
    """A branch on a scalar condition. `results` are the yields of the block that ran."""

    condition: Value
    then: Block
    otherwise: Block
    results: tuple[Variable, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.condition,)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.then, self.otherwise


@dataclass(eq=False)
class Function:
    """A kernel: the code of one program. A launch runs it once for each point of a grid, in any order."""

    name: str
    location: Location
    program_ids: tuple[Variable, ...]
    grid: tuple[Variable, ...]
    parameters: list[Memory | Variable] = field(default_factory=list)
    scratch: list[Memory] = field(default_factory=list)
    body: Block = field(default_factory=Block)
    # Hints for a GPU: the warps that run one program, and how many iterations' operands a loop's dots have under way.
    warps: int | None = None
    stages: int | None = None

    def written(self) -> set[Memory]:
        """Return the memories that the kernel may write to."""
        return {op.access.memory for op in self.body.walk() if isinstance(op, Store | Atomic)}
