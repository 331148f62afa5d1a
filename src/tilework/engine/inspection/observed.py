"""Plans that keep their graphs and their first runs, for `tilework verify` and `tilework inspect`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilework.core.progress import Progress, silent
from tilework.engine.assembly import activation_type, assemble
from tilework.engine.executable import BoundShapes, Executable
from tilework.graph.graph import Graph
from tilework.graph.passes import optimize
from tilework.runtime.backend import Backend

_KEPT_RUNS = 16  # of each plan; a loop may run one thousands of times


class Visit(NamedTuple):
    """One run of a plan, in the types that kernels see."""

    plan: "Observed"
    dimensions: dict[str, int]
    feeds: dict[str, np.ndarray]
    results: list[np.ndarray]


@dataclass(frozen=True)
class _Bound(BoundShapes):
    dimensions: dict[str, int]


class Observed(Executable):
    def __init__(self, graph: Graph, backend: Backend, threads: int | None, observer: "Observer") -> None:
        self.graph, self.optimized = graph, optimize(graph, activations=activation_type(backend.target))
        self.runs, self._observer = 0, observer
        super().__init__(assemble(self.optimized, backend, observer.progress), backend, threads)

    def bind(self, dimensions: dict[str, int]) -> BoundShapes | None:
        bound = super().bind(dimensions)
        return bound and _Bound(bound.binding, bound.values, dimensions)

    def run_stored(self, bound: BoundShapes, inputs: Sequence[Any]) -> list[Any]:
        results = super().run_stored(bound, inputs)
        self.runs += 1
        if self.runs <= _KEPT_RUNS and isinstance(bound, _Bound):
            feeds = {node.name: x for node, x in zip(self.graph.inputs, inputs, strict=True)}
            self._observer.visits.append(Visit(self, bound.dimensions, feeds, results))
        return results


class Observer:
    """A `plan_maker` for `compile_model`."""

    def __init__(self, progress: Progress = silent) -> None:
        self.progress = progress
        self.plans: list[Observed] = []
        self.visits: list[Visit] = []

    def __call__(self, graph: Graph, backend: Backend, threads: int | None) -> Executable:
        self.plans.append(Observed(graph, backend, threads, self))
        return self.plans[-1]
