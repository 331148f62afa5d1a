"""A loop's stacked outputs, which ONNX calls scan outputs: each iteration gives one row of each."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.core.dtypes import DType
from tilework.core.symbolic import Shape, Size
from tilework.graph import nodes
from tilework.graph.graph import Graph
from tilework.graph.regions import Compute, Step, Variable
from tilework.importer.declared_types import Declaration
from tilework.importer.regions.builder import RegionBuilder
from tilework.importer.regions.values import Boxed, Entry, Known, Prediction, Stored

_MOST_STATIC_ROWS = 2**24  # a larger count mostly stands for "no limit", and as a shape would be refused


@dataclass(frozen=True)
class TensorStack:
    """A stack whose rows are tensors of one type and rank, which the `Loop` step gathers itself."""

    empty: Variable  # the result of no iterations
    row: Variable | None  # in the body; None if that cannot end yet
    output: Variable
    definitions: list[Step]  # of the output's new symbols

    @staticmethod
    def of(
        outer: RegionBuilder,
        name: str,
        row: Variable,
        declared: Declaration,
        count: Entry | None,
        invariant: Collection[str],
    ) -> "TensorStack":
        """Make a stack of rows. `count` is given if it alone ends the loop, and `invariant` symbols never change."""
        assert row.dtype is not None
        sizes = [size if all(each in invariant for each in symbolic.symbols(size)) else None for size in row.shape]
        fallback = _declared_sizes(declared, len(sizes))
        empty = _no_rows(outer, row.dtype, tuple(b if a is None else a for a, b in zip(sizes, fallback, strict=True)))
        return TensorStack(empty, row, *outer.new_tensor(name, row.dtype, [_row_count(count), *sizes]))

    @staticmethod
    def always_empty(outer: RegionBuilder, declared: Declaration) -> "TensorStack":
        """Make the stack of a body that cannot end yet, so that only a loop of no iterations gets past it."""
        empty = _no_rows(outer, dtypes.float32 if declared.dtype is None else declared.dtype, _declared_sizes(declared))
        return TensorStack(empty, None, Variable(declared.name, empty.dtype, empty.shape), [])

    def result(self, outer: RegionBuilder, label: str) -> Entry:
        """Add the steps that follow the loop, and return the stack."""
        outer.steps += self.definitions
        return Stored(self.output)


@dataclass(frozen=True)
class HostStack:
    """A stack whose rows are host values. One more state of the loop gathers them in a sequence."""

    initial: Variable
    state: Variable
    following: Variable
    output: Variable
    prediction: Prediction  # for a row
    declared: Declaration

    @staticmethod
    def of(
        outer: RegionBuilder, body: RegionBuilder, row: Variable, prediction: Prediction, declared: Declaration
    ) -> "HostStack":
        initial, state = outer.on_host("SequenceConstruct", row.name, []), Variable(row.name)
        following = body.on_host("SequenceInsert", row.name, [state, row])
        return HostStack(initial, state, following, Variable(row.name), prediction, declared)

    def result(self, outer: RegionBuilder, label: str) -> Entry:
        """Add the step that stacks the sequence after the loop, and return the stack."""
        dtype, rank, _ = self.prediction
        likely = next(each for each in (self.declared.dtype, dtype, dtypes.float32) if each is not None)
        no_rows = np.zeros([0, *_declared_sizes(self.declared, rank if self.declared.shape is None else None)], likely)
        stack = outer.on_host("Stack", self.output.name, [self.output], label, no_rows=no_rows)
        return Boxed(stack, Prediction(dtype, None if rank is None else rank + 1))


def _declared_sizes(declared: Declaration, rank: int | None = None) -> tuple[int, ...]:
    """A row's sizes as the model declares them, with 0 for each open one. All are open if it is not of this `rank`."""
    sizes = tuple(size if isinstance(size, int) else 0 for size in declared.shape or ())
    return sizes if rank is None or rank == len(sizes) else (0,) * rank


def _row_count(count: Entry | None) -> Size | None:
    """How many iterations a loop with only this count makes, if that is known at compile time."""
    size = count.only_element if isinstance(count, Known) else None
    most = _MOST_STATIC_ROWS if isinstance(size, int) else symbolic.MAX_DIMENSION
    return None if size is None or symbolic.bounds(size)[1] > most else symbolic.maximum(size, 0)


def _no_rows(builder: RegionBuilder, dtype: DType, row: Shape) -> Variable:
    """Add a step that makes a stack with no rows."""
    shape, types = (0, *row), {} if dtype in dtypes.SUPPORTED else {"empty": dtype}
    zero = nodes.Const(np.zeros((1,) * len(shape), dtypes.storage(dtype)))
    graph, x = Graph((), {"empty": nodes.Broadcast(zero, shape)}, types=types), Variable("empty", dtype, shape)
    builder.steps.append(Compute(graph, (), (x,), tuple(sorted(set().union(*map(symbolic.symbols, shape))))))
    return x
