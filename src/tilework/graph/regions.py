"""The graph IR's outer level: control flow, host operators and sizes from data, around graphs.

A `Function` is a region of steps. A `Compute` step holds a `Graph`, which is pure dataflow, and the passes rewrite each
graph by itself. `If`, `Loop` and `Speculation` hold regions of their own. Steps pass values in variables, and each
variable is set by one step. This is the shape of TVM's Relax, whose `match_cast` the checks here resemble.

A size that only a run knows is a *symbol*, as a named dimension is, and shapes after the step that defines it may use
it. Where only one of a step's regions can end, its variables and symbols stay visible after the step.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilework.core.dtypes import DType
from tilework.core.options import States
from tilework.core.symbolic import Shape
from tilework.graph.graph import Graph


@dataclass(frozen=True, eq=False)
class Variable:
    """A tensor, with its element type in the model. With no `dtype` it is a *host value* instead.

    A host value is a sequence, an empty optional, or an array whose type and rank only a run knows.
    """

    name: str
    dtype: DType | None = None
    shape: Shape = ()


@dataclass(frozen=True)
class Region:
    """Steps that run in order, and the variables that they hand to the step around them."""

    steps: tuple[Step, ...]
    results: tuple[Variable, ...] | None  # None if it cannot end, since it leads to a speculation with no case

    def walk(self) -> Iterator[Step]:
        """Every step here and in the regions within."""
        for step in self.steps:
            yield step
            for region in step.regions:
                yield from region.walk()


class Step:
    """One statement of a region."""

    @property
    def regions(self) -> tuple[Region, ...]:
        return ()

    @property
    def variables(self) -> list[Variable]:
        """The variables that the step itself reads or sets, those of its regions aside."""
        values = (x for value in vars(self).values() for x in (value if isinstance(value, tuple) else (value,)))
        return [x for x in values if isinstance(x, Variable)]


@dataclass(frozen=True, eq=False)
class Compute(Step):
    """Evaluate a graph. If its sizes fail one of its shape guards, that is a failed `Check`."""

    graph: Graph
    inputs: tuple[Variable, ...]  # one for each of the graph's, but for the random seed
    outputs: tuple[Variable, ...]
    symbols: tuple[str, ...]  # all that the graph's sizes may use


@dataclass(frozen=True, eq=False)
class HostCall(Step):
    """Call a host operator. It takes tensors and host values, and gives host values."""

    operator: str
    attributes: Mapping[str, Any]
    inputs: tuple[Variable | None, ...]
    outputs: tuple[Variable | None, ...]
    name: str = ""  # of the ONNX node, or "" if it only moves a value
    label: str = ""  # how messages describe the node


@dataclass(frozen=True, eq=False)
class AxisSize(Step):
    """Define a symbol as the length of one of a tensor's axes."""

    symbol: str
    x: Variable
    axis: int


class Check(Step):
    """A step that may fail. The `Speculation` around it then tries its next case."""


@dataclass(frozen=True, eq=False)
class ElementSize(Check):
    """Define a symbol by an element of an int32 or int64 tensor, which must be a possible size.

    A symbol cannot be negative. So if `is_negative`, the element must be below -1, and equals `-2 - symbol`.
    """

    symbol: str
    x: Variable
    index: int
    is_negative: bool


@dataclass(frozen=True, eq=False)
class ExpectElement(Check):
    """Check one element of an int32 or int64 tensor."""

    x: Variable
    index: int
    value: int


@dataclass(frozen=True, eq=False)
class ExpectSize(Check):
    """Check a symbol's value."""

    symbol: str
    value: int


@dataclass(frozen=True, eq=False)
class ExpectConstant(Check):
    """Check a tensor's shape and all of its bits."""

    x: Variable
    value: np.ndarray


@dataclass(frozen=True, eq=False)
class Unbox(Check):
    """Take a host value as a tensor of the type and rank of `result`. With no `result`, check that it is no tensor."""

    x: Variable
    result: Variable | None


@dataclass(frozen=True, eq=False)
class Speculation(Step):
    """Run the first case that passes all of its checks, and take its results as `outputs`.

    A case is code for certain ranks, signs, axes or outcomes of shape guards. If none passes, the run *misses*: it
    stops, and the importer is shown the `observed` variables and `symbols`, so that it can add a case.
    """

    graph_break: str  # names this place in the model, with the types that reach it
    cases: tuple[Region, ...]
    outputs: tuple[Variable, ...]
    names: tuple[str, ...]  # in the model, of the `observed`
    observed: tuple[Variable, ...]
    symbols: tuple[str, ...]

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.cases


@dataclass(frozen=True, eq=False)
class If(Step):
    """Run one of two regions, and take its results as `outputs`. `condition` is one bool."""

    name: str
    label: str
    condition: Variable
    then: Region
    otherwise: Region
    outputs: tuple[Variable, ...]

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.then, self.otherwise


@dataclass(frozen=True, eq=False)
class Loop(Step):
    """Run `body` at most `count` times, and while the condition holds. ONNX's Scan and SequenceMap are loops too.

    The body reads the int64 `counter` and the `states`, which start as `initial`. Its results are the next condition
    if the loop has one, the next states, and a row for each stack. The `outputs` are the last states, then the stacks.
    After no iteration, those are the `empty_stacks`.
    """

    name: str
    label: str
    count: Variable | None  # one int64
    condition: Variable | None  # one bool, for the first iteration
    initial: tuple[Variable, ...]
    empty_stacks: tuple[Variable, ...]
    counter: Variable
    states: tuple[Variable, ...]
    body: Region
    outputs: tuple[Variable, ...]

    @property
    def regions(self) -> tuple[Region, ...]:
        return (self.body,)


@dataclass(frozen=True)
class Function:
    """A whole model. Each size in the shape of an input is an int or one symbol."""

    inputs: tuple[Variable, ...]
    body: Region
    outputs: tuple[str, ...]  # the names of the body's results
    states: States = ()  # outputs, each with an input that a run may overwrite with it
