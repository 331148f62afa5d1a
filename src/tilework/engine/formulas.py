"""A tensor that has not been computed yet: an element-wise expression over views of memory.

Views and element-wise nodes only grow a formula, and cost nothing until it is stored. One of its leaves may be the
result of a kernel that has not been launched, which then runs with the rest of the formula as its epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from tilework.core import dtypes, scalar
from tilework.core.dtypes import DType
from tilework.core.symbolic import Shape, Size, product
from tilework.engine.layouts import Layout
from tilework.language.jit import Kernel


@dataclass(eq=False)
class Storage:
    """A block of memory. `data` holds a constant's elements, or the sizes that are filled in when a shape is bound."""

    kind: Literal["input", "output", "constant", "sizes", "temporary"]
    size: Size  # in bytes
    data: np.ndarray | None = None


@dataclass(eq=False)
class Job:
    """A launch that lacks only its `out`, an array of `shape`. `cost` is a rough count of cycles."""

    kernel: Kernel[..., None]
    arguments: dict[str, Any]
    grid: Shape
    dtype: DType
    shape: Shape
    cost: Size
    origin: tuple[str, ...]
    index_limit: Size | None = None  # of the axis whose indices the kernel checks
    index_name: str = ""  # as in `nodes.Gather`
    stored: Storage | None = None  # where it has been run with no epilogue
    flops: Size = 0
    on_bytes: bool = False  # whether those are int8 operations


class Leaf(NamedTuple):
    """Elements of a storage or a job. With no source, each element is its own address, which is how to count."""

    source: Storage | Job | None
    dtype: DType
    layout: Layout


class Number(NamedTuple):
    bits: bytes
    dtype: DType

    @property
    def value(self) -> np.generic:
        value: np.generic = np.frombuffer(self.bits, self.dtype)[0]
        return value


class Apply(NamedTuple):
    """One of `scalar.OPS`, "cast", "bitcast" or "lookup", on earlier terms."""

    op: str
    dtype: DType
    operands: tuple[int, ...]


Term = Leaf | Number | Apply


@dataclass(frozen=True)
class Formula:
    shape: Shape
    terms: tuple[Term, ...]  # the last is the result
    origin: tuple[str, ...] = field(default=(), compare=False)

    @staticmethod
    def of(source: Storage | Job | None, dtype: DType, shape: Shape, layout: Layout | None = None) -> Formula:
        return Formula(shape, (Leaf(source, dtype, layout or Layout.dense(shape)),))

    @staticmethod
    def number(value: Any, dtype: DType, shape: Shape = ()) -> Formula:
        return Formula(shape, (Number(np.asarray(value, dtype).tobytes(), dtype),))

    @property
    def dtype(self) -> DType:
        return self.terms[-1].dtype

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def leaves(self) -> list[Leaf]:
        return [term for term in self.terms if isinstance(term, Leaf)]

    @property
    def operations(self) -> list[str]:
        return [term.op for term in self.terms if isinstance(term, Apply)]

    @property
    def job(self) -> Job | None:
        return next((leaf.source for leaf in self.leaves if isinstance(leaf.source, Job)), None)

    @property
    def view(self) -> Leaf | None:
        """Its one leaf, if the formula is no more than a view of memory."""
        match self.terms:
            case (Leaf(Storage()) as leaf,):
                return leaf
        return None

    def equals(self, number: int) -> bool:
        return isinstance(self.terms[-1], Number) and bool(self.terms[-1].value == number)

    def with_origin(self, *more: Iterable[str]) -> Formula:
        return replace(self, origin=tuple(dict.fromkeys(name for names in (self.origin, *more) for name in names)))

    def with_leaves(self, change: Callable[[Leaf], Leaf]) -> Formula:
        return replace(self, terms=tuple(change(term) if isinstance(term, Leaf) else term for term in self.terms))

    def reshape(self, shape: Shape) -> Formula:
        return replace(self, shape=tuple(shape))

    def moved(self, shape: Shape, move: Callable[[Layout], Layout | None]) -> Formula | None:
        """The formula with a view applied to every leaf, if each of their layouts can express it."""
        layouts = {leaf: layout for leaf in self.leaves if (layout := move(leaf.layout)) is not None}
        if any(leaf not in layouts for leaf in self.leaves):
            return None
        return self.with_leaves(lambda leaf: leaf._replace(layout=layouts[leaf])).reshape(shape)

    def transpose(self, order: Sequence[int]) -> Formula | None:
        if list(order) == sorted(order):
            return self
        return self.moved(tuple(self.shape[axis] for axis in order), lambda layout: layout.transpose(self.shape, order))

    def cast(self, dtype: DType) -> Formula:
        if dtype == self.dtype:
            return self
        if isinstance(number := self.terms[-1], Number):
            return Formula.number(scalar.cast(np.asarray(number.value), dtype), dtype, self.shape)
        return replace(self, terms=(*self.terms, Apply("cast", dtype, (len(self.terms) - 1,))))

    def bitcast(self, dtype: DType) -> Formula:
        return replace(self, terms=(*self.terms, Apply("bitcast", dtype, (len(self.terms) - 1,))))

    def looked_up(self, table: Storage, dtype: DType) -> Formula:
        """The entries of a table at these bytes. Its leaf has no modes, so views of the formula leave it alone."""
        index = len(self.terms) - 1
        lookup = Leaf(table, dtype, Layout(())), Apply("lookup", dtype, (index + 1, index))
        return replace(self, terms=(*self.terms, *lookup))


def combine(op: str, *operands: Formula) -> Formula:
    """An element-wise operation on formulas of one shape. Terms that they share are kept once."""
    numbers: dict[Term, int] = {}
    results = []
    for operand in operands:
        renumbered: list[int] = []
        for term in operand.terms:
            if isinstance(term, Apply):
                term = term._replace(operands=tuple(renumbered[each] for each in term.operands))
            renumbered.append(numbers.setdefault(term, len(numbers)))
        results.append(renumbered[-1])
    result = Apply(op, scalar.result_type(op, [operand.dtype for operand in operands]), tuple(results))
    return Formula(operands[0].shape, (*numbers, result)).with_origin(*(operand.origin for operand in operands))


def quantize(x: Formula, scale: Formula, zero: Formula) -> Formula:
    rounded = combine("round", x if scale.equals(1) else combine("div", x, scale))
    return (rounded if zero.equals(0) else combine("add", rounded, zero.cast(dtypes.float32))).cast(zero.dtype)


def dequantize(x: Formula, scale: Formula, zero: Formula) -> Formula:
    wide = x.cast(dtypes.int32)
    centred = wide if zero.equals(0) else combine("sub", wide, zero.cast(dtypes.int32))
    return combine("mul", centred.cast(dtypes.float32), scale)
