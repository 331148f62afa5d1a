"""Scheduling: turns selection's statements into launches, in the order in which they run.

A `Store` that reads a pending kernel becomes one launch of that kernel, with the rest of the expression as its
epilogue. Any other `Store` becomes an element-wise launch: of `copy`, or `transpose` to change the innermost axis.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilework.compiler.dataflow import VECTORS_PER_TILE, Run, Store, cycles_of, has_axes, row_block, temporary
from tilework.compiler.expressions import (
    Expr,
    IndexCheck,
    PendingKernel,
    Storage,
    expressions_in,
    merged_origins,
)
from tilework.compiler.selection import Choice, Selection
from tilework.core.dtypes import DType
from tilework.core.symbolic import Shape, Size, ceil_div, exact_div, typical
from tilework.core.target import Target
from tilework.graph.graph import Refusal
from tilework.kernels import movement
from tilework.language.jit import Kernel

_COLUMNS_PER_PROGRAM = 4096  # of the element-wise kernel
_SQUARES_PER_PROGRAM = 16  # of the transposing kernel
_SMALLEST_STORE = 16  # bytes


class Output(NamedTuple):
    """A kernel's `out`. What the kernel stores goes through `epilogue`, as its pending leaf, into `destination`."""

    epilogue: Expr | None
    destination: Expr
    piece: int | None = None  # if it is contiguous only in runs of so many elements, which are less than a vector


@dataclass(frozen=True, eq=False)
class Launch:
    """All that is decided about one launch. Code generation, `inspect`, `tune` and `eject` read these."""

    kernel: Kernel[..., None]
    arguments: dict[str, Any]  # by name: expressions with their layouts and prologues, an `Output`, sizes, constants
    grid: Shape
    written: tuple[Expr, ...]  # the memory that it writes
    dtype: DType  # of what the kernel computes, before any epilogue
    cycles: Size  # as in `PendingKernel`, with the epilogue
    origin: tuple[str, ...]  # the ONNX nodes fused into it
    choice: Choice | None = None  # None for an element-wise launch
    finishes_node: bool = False  # it is the last of its choice's launches
    index_check: IndexCheck | None = None
    is_replaced: bool = False  # its kernel is a plugin's
    is_ordered: bool = False  # as in `RunSetup`
    shares_code: bool = False  # as in `PendingKernel`

    @property
    def name(self) -> str:
        return self.kernel._name

    @property
    def expressions(self) -> list[Expr]:
        return list(expressions_in(tuple(self.arguments.values())))

    @property
    def storages(self) -> list[Storage]:
        """The memory that it reads or writes, in the order of its arguments."""
        sources = (leaf.source for x in self.expressions for leaf in x.leaves)
        return list(dict.fromkeys(each for each in sources if isinstance(each, Storage)))


@dataclass(frozen=True)
class Schedule:
    """The result of scheduling: the launches in order, and the storages of the graph's inputs and outputs."""

    launches: list[Launch]
    inputs: list[Storage]
    outputs: list[Storage]
    refusals: list[Refusal]


def schedule_launches(selection: Selection, target: Target) -> Schedule:
    """Turn each of selection's statements into one or more launches."""
    scheduler = _Scheduler(selection, target)
    launches = [launch for statement in selection.statements for launch in scheduler.launches(statement)]
    return Schedule(launches, selection.inputs, selection.outputs, scheduler.refusals)


class _Scheduler:
    """Makes the launches of each statement, and remembers the kernels whose results are already in memory."""

    def __init__(self, selection: Selection, target: Target) -> None:
        self._selection, self._target = selection, target
        self._choices = {kernel: choice for choice, kernels in selection.choices.items() for kernel in kernels}
        stores = [each for each in selection.statements if isinstance(each, Store)]
        self._readers = Counter(kernel for store in stores for kernel in store.value.pending)
        self._results: dict[PendingKernel, Expr] = {}  # of the kernels that have been launched with no epilogue
        self.refusals: list[Refusal] = []

    def launches(self, statement: Store | Run) -> Iterator[Launch]:
        if isinstance(statement, Run):
            out = Output(None, statement.out) if statement.out else None
            yield replace(self._launch(statement.kernel, out, statement.written), is_ordered=statement.is_ordered)
            return
        value, destination = statement.value, statement.destination
        for kernel in value.pending:
            is_only_reader = self._readers[kernel] == 1 and len(value.pending) == 1
            if is_only_reader and (out := _as_epilogue(kernel, value, destination, self._target)):
                yield self._launch(kernel, out, (out.destination,))
                return
            if value.operations:
                reason = (
                    "they take its elements in another order" if is_only_reader else "other nodes read its result too"
                )
                origin = self._choices[kernel].node.origin
                self.refusals.append(Refusal("epilogue", origin, f"the nodes after it run apart: {reason}"))
            if kernel not in self._results:
                result = self._results[kernel] = temporary(Expr.of(kernel, kernel.dtype, kernel.shape))
                yield self._launch(kernel, Output(None, result), (result,))
            value = self._from_memory(value, kernel)
        yield from _elementwise(value, destination, self._target)

    def _from_memory(self, value: Expr, kernel: PendingKernel) -> Expr:
        """Rewrite `value` to read the stored result of a kernel that has been launched."""
        storage = self._results[kernel].leaves[0].source
        return value.with_leaves(lambda leaf: leaf._replace(source=storage) if leaf.source is kernel else leaf)

    def _launch(self, kernel: PendingKernel, out: Output | None, written: tuple[Expr, ...]) -> Launch:
        choice, epilogue = self._choices[kernel], out and out.epilogue
        prologues = [x.origin for x in kernel.arguments.values() if isinstance(x, Expr)]
        further = [x for x in written if out and x != out.destination]
        others = {name: Output(None, x) for name, x in kernel.arguments.items() if any(x is each for each in further)}
        return Launch(
            kernel.kernel,
            kernel.arguments | others | ({"out": out} if out else {}),
            kernel.grid,
            written,
            kernel.dtype,
            kernel.cycles + (cycles_of(epilogue, self._target) if epilogue else 0),
            merged_origins(choice.node.origin, *prologues, epilogue.origin if epilogue else ()),
            choice,
            kernel is self._selection.choices[choice][-1],
            kernel.index_check,
            shares_code=kernel.shares_code,
        )


def _as_epilogue(kernel: PendingKernel, value: Expr, destination: Expr, target: Target) -> Output | None:
    """Fuse a store into a kernel, as the epilogue of its `out`.

    Returns None unless every other leaf can follow the kernel's order of elements.
    """
    results = [leaf for leaf in value.leaves if leaf.source is kernel]
    if len(results) > 1:
        return None
    shape, order = results[0].layout.inverse_transpose()
    epilogue, into = value.reshape(shape).transpose(order), destination.reshape(shape).transpose(order)
    if not (epilogue and into and has_axes(epilogue, kernel.shape, target, contiguous=False)):
        return None
    piece = None
    if not has_axes(into, kernel.shape, target, contiguous=True):
        # A blocked destination can take parts of vectors, but an epilogue then runs at their width.
        piece = _SMALLEST_STORE // into.dtype.itemsize
        if len(value.operations) > 2 or not has_axes(into, kernel.shape, target, contiguous=True, width=piece):
            return None
    return Output(epilogue.reshape(kernel.shape), into.reshape(kernel.shape), piece)


def _elementwise(value: Expr, destination: Expr, target: Target) -> Iterator[Launch]:
    """Store an expression that reads only memory, walking the destination in the order in which it lies."""
    layout = destination.leaves[0].layout
    if not layout.is_row_major(destination.shape) and (order := layout.memory_order(destination.shape)):
        if value.transpose(order) is None:  # every transpose can be expressed on a row-major copy
            yield from _elementwise(value, copy := temporary(value), target)
            value = copy
        source, into = value.transpose(order), destination.transpose(order)
        assert source is not None
        assert into is not None
        value, destination = source, into
    yield _by_squares(value, destination, target) or _by_rows(value, destination, target)


def _by_rows(value: Expr, destination: Expr, target: Target) -> Launch:
    """Copy along the longest run of elements in which every leaf and the destination have a single stride."""
    layouts = [leaf.layout for leaf in (*value.leaves, *destination.leaves)]
    runs = {layout.modes[-1].size for layout in layouts if layout.modes}
    candidates = [*runs, math.gcd(*(run for run in runs if isinstance(run, int))) or 1, 1]
    columns = next(each for each in candidates if all(exact_div(run, each) is not None for run in runs))
    shape, width = (value.size // columns, columns), row_block(columns, target)
    height = max(1, VECTORS_PER_TILE * target.parallel_width // max(width, target.load_width))
    height, span = min(height, max(typical(shape[0]), 1)), _COLUMNS_PER_PROGRAM // width * width
    into = destination.reshape(shape)
    arguments = {"x": value.reshape(shape), "out": Output(None, into), "ROWS": height, "COLUMNS": width, "SPAN": span}
    grid = ceil_div(columns, span), ceil_div(shape[0], height)
    return Launch(movement.copy, arguments, grid, (into,), value.dtype, cycles_of(value, target), value.origin)


def _by_squares(value: Expr, destination: Expr, target: Target) -> Launch | None:
    """Copy by square tiles, if a leaf is contiguous along the mode just outside the destination's last."""
    side = target.transpose_side
    for leaf in value.leaves:
        *_, rows, columns = (None, None, *leaf.layout.modes)
        if not (rows and columns and rows.stride == 1 and columns.stride != 0):
            continue
        shape = (value.size // (rows.size * columns.size), rows.size, columns.size)
        source, into = value.reshape(shape).transpose((0, 2, 1)), destination.reshape(shape)
        is_large = min(typical(rows.size), typical(columns.size)) >= side
        if is_large and source and all(has_axes(x, x.shape, target, contiguous=True) for x in (source, into)):
            span, cycles = _SQUARES_PER_PROGRAM * side, 4 * cycles_of(value, target)
            arguments = {"x": source, "out": Output(None, into), "SIDE": side, "SPAN": span}
            grid = ceil_div(rows.size, side), ceil_div(columns.size, span), shape[0]
            return Launch(movement.transpose, arguments, grid, (into,), value.dtype, cycles, value.origin)
    return None
