"""Lazy expressions: tensors that have not been computed yet, as element-wise operations over views of memory.

Views and element-wise nodes only grow an expression, and cost nothing until it is materialized. A leaf may be the
result of a pending kernel, which then runs with the rest of the expression as its epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from tilework.compiler.layouts import Layout
from tilework.compiler.packing import Weight
from tilework.core import dtypes, scalar
from tilework.core.dtypes import DType
from tilework.core.symbolic import Shape, Size, product
from tilework.language.jit import Kernel

# Cycles for a vector, of the operations that take more than one.
COSTLY_OPS = dict.fromkeys(("exp", "log", "tanh", "erf", "sigmoid", "gelu", "lookup"), 10) | {"div": 4, "sqrt": 4}
COSTLY_OPS |= dict.fromkeys(("sin", "cos", "pow", "rem"), 200)


@dataclass(eq=False)
class Storage:
    """A block of memory, which the memory plan or the packing stage will place."""

    kind: Literal["input", "output", "constant", "sizes", "temporary"]
    size: Size  # in bytes
    weight: Weight | None = None  # what a constant holds
    sizes: np.ndarray | None = None  # symbolic sizes, which are written to it when a shape is bound

    @staticmethod
    def of(weight: Weight) -> Storage:
        return Storage("constant", weight.nbytes, weight)


class IndexCheck(NamedTuple):
    """What it takes to explain the failure of a kernel that checks indices from data."""

    limit: Size  # the length of the indexed axis
    name: str = ""  # as in `nodes.Gather`


@dataclass(frozen=True, eq=False)
class PendingKernel:
    """A kernel with its arguments and grid, which lacks only its `out`: an array of `dtype` and `shape`."""

    kernel: Kernel[..., None]
    arguments: dict[str, Any]  # expressions, sizes and constants, or tuples of those
    grid: Shape
    dtype: DType
    shape: Shape
    cycles: Size  # a rough estimate, by which a CPU decides whether to share the launch among threads
    index_check: IndexCheck | None = None
    shares_code: bool = False  # with layers of other sizes; it is then given its own at run time


class Leaf(NamedTuple):
    """The elements of a storage or of a pending kernel's result. With no source, each element is its own address."""

    source: Storage | PendingKernel | None
    dtype: DType
    layout: Layout


class Number(NamedTuple):
    """A scalar that is compiled into the code."""

    bits: bytes
    dtype: DType

    @property
    def value(self) -> np.generic:
        value: np.generic = np.frombuffer(self.bits, self.dtype)[0]
        return value


class Apply(NamedTuple):
    """An operation on earlier terms: one of `scalar.OPS`, "cast", "bitcast" or "lookup"."""

    op: str
    dtype: DType
    operands: tuple[int, ...]


Term = Leaf | Number | Apply


@dataclass(frozen=True)
class Expr:
    """A lazy expression. All of its terms have its shape."""

    shape: Shape
    terms: tuple[Term, ...]  # operands first; the last is the result
    origin: tuple[str, ...] = field(default=(), compare=False)  # the ONNX nodes that it computes

    @staticmethod
    def of(source: Storage | PendingKernel | None, dtype: DType, shape: Shape, layout: Layout | None = None) -> Expr:
        """A view of `source`, by default row-major."""
        return Expr(shape, (Leaf(source, dtype, layout or Layout.dense(shape)),))

    @staticmethod
    def number(value: Any, dtype: DType, shape: Shape = ()) -> Expr:
        return Expr(shape, (Number(np.asarray(value, dtype).tobytes(), dtype),))

    @staticmethod
    def constant(weight: Weight) -> Expr:
        """A view of a weight, as it will be once it is packed."""
        return Expr.of(Storage.of(weight), weight.dtype, weight.shape)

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
    def pending(self) -> list[PendingKernel]:
        """The pending kernels whose results the expression reads."""
        return list(dict.fromkeys(leaf.source for leaf in self.leaves if isinstance(leaf.source, PendingKernel)))

    @property
    def view(self) -> Leaf | None:
        """The expression's one leaf if it is only a view of memory, and otherwise None."""
        match self.terms:
            case (Leaf(Storage()) as leaf,):
                return leaf
        return None

    @property
    def is_cheap(self) -> bool:
        """Whether computing the expression again at every use costs less than materializing it."""
        return not self.pending and are_cheap(self.operations)

    def equals(self, number: int) -> bool:
        return isinstance(self.terms[-1], Number) and bool(self.terms[-1].value == number)

    def with_origin(self, *more: Iterable[str]) -> Expr:
        return replace(self, origin=merged_origins(self.origin, *more))

    def with_leaves(self, change: Callable[[Leaf], Leaf]) -> Expr:
        return replace(self, terms=tuple(change(term) if isinstance(term, Leaf) else term for term in self.terms))

    def reshape(self, shape: Shape) -> Expr:
        return replace(self, shape=tuple(shape))

    def moved(self, shape: Shape, move: Callable[[Layout], Layout | None]) -> Expr | None:
        """Apply a view to every leaf. Returns None if one of their layouts cannot express it."""
        layouts = {leaf: layout for leaf in self.leaves if (layout := move(leaf.layout)) is not None}
        if any(leaf not in layouts for leaf in self.leaves):
            return None
        return self.with_leaves(lambda leaf: leaf._replace(layout=layouts[leaf])).reshape(shape)

    def transpose(self, order: Sequence[int]) -> Expr | None:
        """Permute the axes. Returns None if a leaf's layout cannot express that."""
        if list(order) == sorted(order):
            return self
        return self.moved(tuple(self.shape[axis] for axis in order), lambda layout: layout.transpose(self.shape, order))

    def cast(self, dtype: DType) -> Expr:
        if dtype == self.dtype:
            return self
        if isinstance(number := self.terms[-1], Number):
            return Expr.number(scalar.cast(np.asarray(number.value), dtype), dtype, self.shape)
        return replace(self, terms=(*self.terms, Apply("cast", dtype, (len(self.terms) - 1,))))

    def bitcast(self, dtype: DType) -> Expr:
        return replace(self, terms=(*self.terms, Apply("bitcast", dtype, (len(self.terms) - 1,))))

    def looked_up(self, table: Storage, dtype: DType) -> Expr:
        """Look each byte of this expression up in a table.

        The table's leaf has no modes, so later views leave it alone.
        """
        index = len(self.terms) - 1
        lookup = Leaf(table, dtype, Layout(())), Apply("lookup", dtype, (index + 1, index))
        return replace(self, terms=(*self.terms, *lookup))


def are_cheap(operations: Iterable[str]) -> bool:
    """Whether these element-wise operations are few and quick enough to repeat at every use of their result."""
    arithmetic = [op for op in operations if op != "cast"]
    return len(arithmetic) <= 2 and not COSTLY_OPS.keys() & arithmetic


def merged_origins(*origins: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for names in origins for name in names))


def expressions_in(argument: Any) -> Iterator[Expr]:
    """The expressions in a kernel's argument, which may be a tuple of arguments."""
    if isinstance(argument, Expr):
        yield argument
    elif isinstance(argument, tuple):
        for item in argument:
            yield from expressions_in(item)


def combine(op: str, *operands: Expr) -> Expr:
    """Apply an element-wise operation to expressions of one shape. Terms that they share are kept once."""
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
    return Expr(operands[0].shape, (*numbers, result)).with_origin(*(operand.origin for operand in operands))


def quantize(x: Expr, scale: Expr, zero: Expr) -> Expr:
    rounded = combine("round", x if scale.equals(1) else combine("div", x, scale))
    return (rounded if zero.equals(0) else combine("add", rounded, zero.cast(dtypes.float32))).cast(zero.dtype)


def dequantize(x: Expr, scale: Expr, zero: Expr) -> Expr:
    wide = x.cast(dtypes.int32)
    centred = wide if zero.equals(0) else combine("sub", wide, zero.cast(dtypes.int32))
    return combine("mul", centred.cast(dtypes.float32), scale)


def centred_integers(x: Expr) -> Expr | None:
    """Given a `Dequantize` node's value, the int32 that `dequantize` scales. None if it has been stored as floats."""
    match x.terms[-1]:
        case Apply("mul", _, (floats, _)):
            match x.terms[floats]:
                case Apply("cast", _, (centred,)):
                    return replace(x, terms=x.terms[: centred + 1])  # `combine` puts its first operand's terms first
    return None
