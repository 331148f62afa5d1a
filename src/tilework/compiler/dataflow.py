"""What selection builds: a lazy expression for each node, and the statements that materialize some of them.

A kernel's specification asks here for each operand in the form that the kernel reads. Where the operand is not in that
form, a `Store` into a temporary is recorded. Nothing is launched: scheduling turns the statements into launches.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from tilework.compiler import expressions
from tilework.compiler.expressions import COSTLY_OPS, Expr, IndexCheck, Leaf, PendingKernel, Storage
from tilework.compiler.layouts import Layout
from tilework.compiler.packing import Weight
from tilework.core import dtypes, scalar
from tilework.core.dtypes import DType
from tilework.core.symbolic import Shape, Size, exact_div, product, typical
from tilework.core.target import Target
from tilework.graph import nodes
from tilework.graph.nodes import Node
from tilework.language.jit import Kernel

Made = TypeVar("Made")
SPACE = 3  # the spatial axes that convolution and pooling kernels take
VECTORS_PER_TILE = 4  # of a kernel that only streams through memory


@dataclass(frozen=True)
class Store:
    """Compute `value` into `destination`, a view of memory of the same shape."""

    value: Expr
    destination: Expr


@dataclass(frozen=True)
class Run:
    """Run a kernel that takes no epilogue, because it reads what it writes or writes several tensors."""

    kernel: PendingKernel
    written: tuple[Expr, ...]
    out: Expr | None = None  # the one of those that is the kernel's `out`; the rest are among its arguments
    is_ordered: bool = False  # as in `RunSetup`


class Dataflow:
    """Collects statements, in the order in which they must run."""

    def __init__(self, target: Target, inputs: Sequence[nodes.Input]) -> None:
        self.target = target
        self.inputs = {x.name: Storage("input", product(x.shape) * x.dtype.itemsize) for x in inputs}
        self.statements: list[Store | Run] = []
        self.kernels: list[PendingKernel] = []
        self._made: dict[Hashable, Any] = {}

    # The graph's nodes

    def inline(self, node: Node, operands: Sequence[Expr]) -> Expr | None:
        """The lazy expression of a source, a view or an element-wise node. None if the node needs a kernel."""
        if 0 in node.shape:
            return Expr.number(0, node.dtype, node.shape)
        match node:
            case nodes.Input(name):
                return Expr.of(self.inputs[name], node.dtype, node.shape)
            case nodes.Const(value) if _is_immediate(value):
                return Expr.number(value.flat[0], node.dtype, node.shape)
            case nodes.Const(value):
                return Expr.constant(Weight(value))
            case nodes.Sizes(value):
                return Expr.of(Storage("sizes", 8 * value.size, sizes=value), node.dtype, node.shape)
            case nodes.Iota():
                return Expr.of(None, node.dtype, node.shape)
            case nodes.Reshape():
                return self.reshape(operands[0], node.shape)
            case nodes.Transpose(_, order):
                return self.transpose(operands[0], order)
            case nodes.Slice(_, starts, steps):
                return self.slice(operands[0], starts, steps, node.shape)
            case nodes.Broadcast():
                return self.broadcast(operands[0], node.shape)
            case nodes.MatMul() | nodes.Conv() if operands[1].size == 0:  # a sum of no terms
                return Expr.number(0, node.dtype, node.shape)
            case nodes.Reduce(op) if operands[0].size == 0:
                return Expr.number(scalar.identity(op, node.dtype), node.dtype, node.shape)
        if isinstance(node, nodes.Pointwise):
            return _pointwise(node, [self.broadcast(x, node.shape) for x in operands]).with_origin(node.origin)
        return None

    def output(self, x: Expr) -> Storage:
        """Store one of the graph's outputs. A temporary that holds exactly its elements becomes the output."""
        size = x.size * x.dtype.itemsize
        match x.view:
            case Leaf(Storage("temporary") as source, _, layout) if (
                layout.is_row_major(x.shape) and layout.offset == 0 and source.size == size
            ):
                source.kind = "output"
                return source
        storage = Storage("output", size)
        self.store(x, Expr.of(storage, x.dtype, x.shape))
        return storage

    def overwrite(self, states: Mapping[str, Expr]) -> None:
        """Store the new value of each of these inputs over it, unless it is there already. Nothing may follow this."""
        places = {name: Expr.of(self.inputs[name], x.dtype, x.shape) for name, x in states.items()}
        # One state's new value may read another's old one, and no launch may write over what it reads.
        copies = {name: temporary(x) for name, x in states.items() if x != places[name]}
        for name, copy in copies.items():
            self.store(states[name], copy)
        for name, copy in copies.items():
            self.store(copy, places[name])

    # Statements

    def call(
        self,
        kernel: Kernel[..., None],
        arguments: dict[str, Any],
        grid: Shape,
        dtype: DType,
        shape: Shape,
        cycles: Size = 0,
        index_check: IndexCheck | None = None,
        shares_code: bool = False,
    ) -> Expr:
        """Call a kernel lazily, and return its result. It stays pending until an expression that reads it is stored."""
        self.kernels.append(PendingKernel(kernel, arguments, grid, dtype, shape, cycles, index_check, shares_code))
        return Expr.of(self.kernels[-1], dtype, shape)

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """Make something that several nodes may need, such as a quantized operand, only for the first that asks."""
        if key not in self._made:
            self._made[key] = make()
        made: Made = self._made[key]
        return made

    def store(self, value: Expr, destination: Expr) -> None:
        if value.size != 0:
            self.statements.append(Store(value, destination))

    def run(self, result: Expr, written: Sequence[Expr], out: Expr | None = None, is_ordered: bool = False) -> None:
        """Run the kernel of a `call` now, with no epilogue."""
        self.statements.append(Run(result.pending[0], tuple(written), out, is_ordered))

    # Views. Each materializes its operand first where it cannot be expressed on it.

    def transpose(self, x: Expr, order: Sequence[int]) -> Expr:
        return self._viewed(x, lambda y: y.transpose(order))

    def broadcast(self, x: Expr, shape: Shape) -> Expr:
        if x.shape == shape:
            return x
        x = x if x.is_cheap else self.materialize(x)
        return self._viewed(x, lambda y: y.moved(shape, lambda layout: layout.broadcast(y.shape, shape)))

    def slice(self, x: Expr, starts: Shape, steps: Sequence[int], shape: Shape) -> Expr:
        x = self.materialize(x) if x.pending else x
        return self._viewed(x, lambda y: y.moved(shape, lambda layout: layout.slice(y.shape, starts, steps, shape)))

    def reshape(self, x: Expr, shape: Shape) -> Expr:
        reshaped = x.reshape(shape)
        if reshaped.size == x.size:
            return reshaped
        # The two sizes are equal only by a shape guard, which layouts cannot follow.
        (leaf,) = self.row_major(x).leaves
        return Expr.of(leaf.source, leaf.dtype, shape, replace(Layout.dense(shape), offset=leaf.layout.offset))

    def channels_last(self, x: Expr) -> Expr:
        """An image or filters, [N, C, *space], as convolution and pooling kernels take them: [N, z, y, x, C]."""
        return self.transpose(x.reshape((*x.shape[:2], *spatial_sizes(x.shape))), (0, 2, 3, 4, 1))

    def channels_first(self, node: nodes.Conv | nodes.Pool, result: Expr) -> Expr:
        """A kernel's result, whose elements are in the order [N, z, y, x, C], in the node's own shape."""
        by_pixel = result.reshape((node.shape[0], *spatial_sizes(node.shape), node.shape[1]))
        return self.transpose(by_pixel, (0, 4, 1, 2, 3)).reshape(node.shape)

    def _viewed(self, x: Expr, view: Callable[[Expr], Expr | None]) -> Expr:
        result = view(x) or view(self.row_major(x))
        assert result is not None, "every view can be expressed on a row-major tensor"
        return result

    # The forms in which a kernel can ask for an operand, from the least strict to the most

    def readable(self, x: Expr, shape: Shape) -> Expr:
        """View or copy `x` as an array of this shape that is quick to read along its last axis.

        It may keep a prologue.
        """
        x = self.materialize(x) if x.pending else x
        return (x if has_axes(x, shape, self.target, contiguous=True) else self.row_major(x)).reshape(shape)

    def materialize(self, x: Expr) -> Expr:
        """Store `x`, unless it is already in memory, with its axes in the order in which it is produced.

        That is how the channels-last layout spreads through a network.
        """
        return x if x.view else self._copy(x, Layout.dense(x.shape, natural_order(x)))

    def in_memory(self, x: Expr, shape: Shape) -> Expr:
        """View or copy `x` as an array in memory that has this shape and is contiguous along its last axis."""
        axes = x.view and has_axes(x, shape, self.target, contiguous=True) and x.view.layout.split(shape)
        is_usable = axes and Layout(axes[-1]).is_row_major(shape[-1:])
        return (x if is_usable else self.row_major(x)).reshape(shape)

    def row_major(self, x: Expr) -> Expr:
        """View or copy `x` as an array in memory that is contiguous and row-major."""
        return x if x.view and x.view.layout.is_row_major(x.shape) else self._copy(x, Layout.dense(x.shape))

    def _copy(self, x: Expr, layout: Layout) -> Expr:
        """Store `x` in a temporary with this layout, once however often that is asked for."""

        def stored() -> Expr:
            self.store(x, copy := temporary(x, layout))
            return copy

        return self.once((x, layout), stored)


def _pointwise(node: Node, operands: Sequence[Expr]) -> Expr:
    match node:
        case nodes.Elementwise(op):
            return expressions.combine(op, *operands)
        case nodes.Bitcast():
            return operands[0].bitcast(node.dtype)
        case nodes.Quantize():
            return expressions.quantize(*operands)
        case nodes.Dequantize():
            return expressions.dequantize(*operands)
        case nodes.Lookup(_, table):
            return operands[0].looked_up(Storage.of(Weight(table)), node.dtype)
    return operands[0].cast(node.dtype)


def _is_immediate(value: np.ndarray) -> bool:
    """Whether a constant is compiled into the code. Most scalars stay in memory, so that more layers share a kernel."""
    if value.size != 1:
        return False
    number = float(value.flat[0])
    return number in (0, 1) or (
        value.dtype not in (dtypes.int8, dtypes.uint8) and (number * 2 % 1 == 0 or np.isinf(number))
    )


def temporary(like: Expr, layout: Layout | None = None) -> Expr:
    """A view of new memory, with the type and shape of `like`."""
    return uninitialized(like.dtype, like.shape, layout)


def uninitialized(dtype: DType, shape: Shape, layout: Layout | None = None) -> Expr:
    """A view of new memory, with this type and shape."""
    return Expr.of(Storage("temporary", product(shape) * dtype.itemsize), dtype, shape, layout)


def spatial_sizes(shape: Shape) -> Shape:
    """The three spatial sizes of an image or of filters, whose first two axes are not spatial."""
    return (*[1] * (SPACE + 2 - len(shape)), *shape[2:])


def natural_order(x: Expr) -> list[int]:
    """The order of axes, outermost first, in which `x` is best computed: that of its kernel, or its largest leaf."""

    def importance(leaf: Leaf) -> tuple[bool, int]:
        elements = math.prod(typical(mode.size) for mode in leaf.layout.modes if mode.stride != 0)
        return isinstance(leaf.source, PendingKernel), elements

    guide = max(x.leaves, key=importance, default=None)
    return (guide and guide.layout.natural_order(x.shape)) or list(range(len(x.shape)))


def inverse(order: Sequence[int]) -> list[int]:
    """The transpose that undoes `order`."""
    return [list(order).index(axis) for axis in range(len(order))]


def has_axes(x: Expr, shape: Shape, target: Target, contiguous: bool, width: int | None = None) -> bool:
    """Whether every leaf can be indexed by these axes, with no load of `width` along the last one straddling modes."""
    for leaf in x.leaves:
        axes = leaf.layout.split(shape)
        if axes is None:
            return False
        last = axes[-1] if axes else ()
        if len(last) > 1 and exact_div(last[-1].size, width or target.load_width) is None:
            return False
        if contiguous and last and last[-1].stride not in (0, 1) and typical(shape[-1]) >= target.transpose_side:
            return False
    return True


def row_block(length: Size, target: Target) -> int:
    """How many elements of a row to take at a time: few enough for registers, and if possible with no remainder."""
    width = target.parallel_width
    if not isinstance(length, int):
        return VECTORS_PER_TILE * width
    if length <= VECTORS_PER_TILE * width:
        return max(length, 1)
    even = [count * width for count in range(VECTORS_PER_TILE, 1, -1) if length % (count * width) == 0]
    return even[0] if even else VECTORS_PER_TILE * width


def cycles_of(x: Expr, target: Target) -> Size:
    """A rough estimate of the cycles that computing and storing an expression takes, its kernels aside."""
    return x.size * (1 + sum(COSTLY_OPS.get(op, 1) for op in x.operations)) // target.parallel_width
