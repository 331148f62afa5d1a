"""The operations of the tile IR.

A function is a list of operations in static single assignment form, and loops and branches hold lists of their own.
A value is a tile of static shape; a scalar is a tile of rank 0. Operands broadcast where an operation says so:
each has rank 0 or the result's rank, with sizes that are 1 or the result's.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tilework.core import dtypes, scalar
from tilework.core.dtypes import DType
from tilework.core.errors import CompileError
from tilework.core.location import Location

INDEX = dtypes.int64
GRID_AXES = 3
MAX_PROGRAMS = 2**31 - 1
Interval = tuple[int, int]  # both ends included
ATOMIC_KINDS = dict.fromkeys(("add", "maximum", "minimum", "exchange", "cas"), scalar.NUMBERS)
ATOMIC_KINDS |= dict.fromkeys(("and", "or", "xor"), scalar.INTEGERS)


@dataclass(frozen=True, slots=True)
class TileType:
    dtype: DType
    shape: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape) if self.shape else ''}"


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    tiles = [shape for shape in shapes if shape]
    if len(set(map(len, tiles))) > 1 or any(len(set(sizes) - {1}) > 1 for sizes in zip(*tiles, strict=True)):
        raise CompileError(f"shapes {' and '.join(map(str, tiles))} do not broadcast")
    return tuple(map(max, zip(*tiles, strict=True)))


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    location: Location | None = field(default=None, kw_only=True)

    @property
    def fields(self) -> list[object]:
        """What the operation was made from, in order."""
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
    """An operation that is its own one result. One that breaks its rule raises `CompileError` when it is made."""

    type: TileType = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "type", self.result_type())

    def result_type(self) -> TileType:
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape


@dataclass(frozen=True, eq=False, repr=False)
class Variable(Value):
    """A value that a function, loop or branch defines. `interval` is what is known of an index's range."""

    declared: TileType
    interval: Interval | None = None

    def result_type(self) -> TileType:
        return self.declared


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Value):
    """A scalar. It belongs to no block, so it can be used anywhere."""

    value: np.generic

    def result_type(self) -> TileType:
        return TileType(self.value.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Value):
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
        return TileType(dtype, broadcast(*(x.shape for x in self.arguments)))


@dataclass(frozen=True, eq=False, repr=False)
class Unary(Value):
    x: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.x,)


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Unary):
    """`scalar.cast`, or with `bitwise` the same bits read as another type."""

    to: DType
    bitwise: bool = False

    def result_type(self) -> TileType:
        if self.bitwise and (self.to.itemsize != self.x.dtype.itemsize or dtypes.bool_ in (self.to, self.x.dtype)):
            raise CompileError(f"cannot read the bits of {self.x.dtype} as {self.to}")
        return TileType(self.to, self.x.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Broadcast(Unary):
    sizes: tuple[int, ...]

    def result_type(self) -> TileType:
        if broadcast(self.x.shape, self.sizes) != self.sizes:
            raise CompileError(f"cannot broadcast {self.x.shape} to {self.sizes}")
        return TileType(self.x.dtype, self.sizes)


@dataclass(frozen=True, eq=False, repr=False)
class Rearrange(Unary):
    """Result axis `i` is axis `axes[i]` of `x`, or a new one of size 1 for None. Axes left out have size 1."""

    axes: tuple[int | None, ...]

    def result_type(self) -> TileType:
        kept = sorted(axis for axis in self.axes if axis is not None)
        if kept != [axis for axis, size in enumerate(self.x.shape) if size != 1 or axis in kept]:
            raise CompileError(f"{self.axes} does not order the axes of {self.x.shape}")
        return TileType(self.x.dtype, tuple(1 if axis is None else self.x.shape[axis] for axis in self.axes))


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Unary):
    """One of `scalar.REDUCTIONS`, in any order. The axis stays, with size 1."""

    op: str
    axis: int

    def result_type(self) -> TileType:
        if self.x.dtype.kind not in scalar.OPS[self.op].kinds or not 0 <= self.axis < len(self.x.shape):
            raise CompileError(f"cannot reduce axis {self.axis} of {self.x.type} with {self.op}")
        return TileType(self.x.dtype, (*self.x.shape[: self.axis], 1, *self.x.shape[self.axis + 1 :]))


@dataclass(frozen=True, eq=False, repr=False)
class Dot(Value):
    """`acc + a @ b`. The accumulator is an operand so that a back end can keep it in registers.

    If `packed`, each element of `a` and `b` is that many integers that lie along the summed axis: four uint8 in a
    uint32, four int8 in an int32, or two int16 in an int32. For bytes, `pairs_fit` promises that in every aligned run
    of so many words the products of bytes 0 and 1, and those of 2 and 3, add up within int16, as does any part of them.
    """

    a: Value
    b: Value
    acc: Value
    packed: int = 0
    pairs_fit: int = 0

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.a, self.b, self.acc

    def result_type(self) -> TileType:
        a, b, acc = self.a.type, self.b.type, self.acc.type
        if self.packed == 2:
            typed = a.dtype == b.dtype == acc.dtype == dtypes.int32 and not self.pairs_fit
        elif self.packed:
            typed = {a.dtype, b.dtype} <= {dtypes.int32, dtypes.uint32} and acc.dtype == dtypes.int32
            typed &= self.packed == 4 and self.pairs_fit >= 0 and a.shape[-1] % max(self.pairs_fit, 1) == 0
        else:
            typed = a.dtype == b.dtype == acc.dtype != dtypes.bool_ and not self.pairs_fit
        match a.shape, b.shape:
            case (m, k), (rows, n) if typed and k == rows and acc.shape == (m, n):
                return acc
        raise CompileError(f"cannot add {'packed ' * bool(self.packed)}{a} @ {b} to {acc}")


@dataclass(frozen=True, eq=False)
class Memory:
    """Untyped bytes: an argument, or `scratch_bytes` private to one program.

    Two memories can overlap only if they have the same `group`.
    """

    name: str
    group: int
    scratch_bytes: int | None = None


@dataclass(frozen=True)
class Bound:
    """The condition `0 <= index < size`. If it is `promised`, only the interpreter checks it."""

    index: Value
    size: Value
    promised: bool = False


@dataclass(frozen=True)
class Access:
    """The elements `row + column` of a memory, wherever every bound holds. All the indices broadcast.

    The address is in two parts for the sake of `row_length`: where that is given, `column` is in [0, row_length).
    A back end may then point a row that is out of bounds at a row of fill values, and read it with no mask.
    """

    memory: Memory
    dtype: DType
    row: Value
    column: Value
    bounds: tuple[Bound, ...]
    row_length: int | None = None

    @property
    def checks(self) -> tuple[Bound, ...]:
        return tuple(bound for bound in self.bounds if not bound.promised)

    @property
    def indices(self) -> tuple[Value, ...]:
        return self.row, self.column, *(value for bound in self.bounds for value in (bound.index, bound.size))

    @property
    def shape(self) -> tuple[int, ...]:
        return broadcast(*(index.shape for index in self.indices))


@dataclass(frozen=True, eq=False, repr=False)
class Load(Value):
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
    """Combine `value` into each element in one indivisible step. Gives what was there, or 0 where a bound fails.

    `op` is one of `ATOMIC_KINDS`. "cas" writes `value` only over the very bits of `expected`, which the others ignore.
    If `ordered`, every program sees this one's other accesses stay on their side of it.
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
    """A hint that a byte will be wanted, though not at once. Any offset is harmless."""

    memory: Memory
    offset: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.offset,)


@dataclass(frozen=True, eq=False, repr=False)
class Check(Op):
    """If the scalar `condition` is false the program goes on, but the launch fails and reports the index `detail`."""

    condition: Value
    detail: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.condition, self.detail


@dataclass(eq=False)
class Block:
    ops: list[Op] = field(default_factory=list)
    yields: tuple[Value, ...] = ()

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(frozen=True, eq=False, repr=False)
class For(Op):
    """Python's `for index in range(start, stop, step)`.

    `carried` starts as `initial` and takes the body's yields after each turn; `results` are its last values.
    A `guarded` loop also ends as soon as the first of them, a scalar bool, is false.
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

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.start, self.stop, *self.initial

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False, repr=False)
class If(Op):
    """`results` are the yields of the block that ran."""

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
    """One program of a kernel. A launch runs it once for each point of a grid, in any order."""

    name: str
    location: Location
    program_ids: tuple[Variable, ...]
    grid: tuple[Variable, ...]
    parameters: list[Memory | Variable] = field(default_factory=list)
    scratch: list[Memory] = field(default_factory=list)
    body: Block = field(default_factory=Block)

    def written(self) -> set[Memory]:
        return {op.access.memory for op in self.body.walk() if isinstance(op, Store | Atomic)}
