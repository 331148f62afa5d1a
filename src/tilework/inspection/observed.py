"""Plans that keep the compiler's records and their first runs, for `verify`, `inspect`, `tune` and `eject`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilework.compiler.pipeline import Compilation
from tilework.executor.loaded_block import BoundShapes, LoadedBlock
from tilework.runtime.backend import Destinations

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


class Observed(LoadedBlock):
    """A plan that keeps its compilation, and reports its first runs."""

    def __init__(self, compilation: Compilation, threads: int | None, observer: "Observer") -> None:
        self.compilation, self.graph, self.optimized = compilation, compilation.graph, compilation.optimized
        self.runs, self._observer = 0, observer
        super().__init__(compilation.compiled, compilation.backend, threads)

    def driven(self) -> None:
        return None

    def bind(self, dimensions: dict[str, int]) -> BoundShapes | None:
        bound = super().bind(dimensions)
        return bound and _Bound(bound.setup, bound.values, dimensions)

    def run_stored(self, bound: BoundShapes, inputs: Sequence[Any], into: Destinations | None = None) -> list[Any]:
        results = super().run_stored(bound, inputs, into)
        self.runs += 1
        if self.runs <= _KEPT_RUNS and self._observer.keeps_runs and isinstance(bound, _Bound):
            # Between blocks, a GPU's tensors stay on the device.
            feeds = {node.name: np.asarray(x) for node, x in zip(self.graph.inputs, inputs, strict=True)}
            self._observer.visits.append(Visit(self, bound.dimensions, feeds, list(map(np.asarray, results))))
        return results


class Observer:
    """Collects a model's plans and their runs, when it is given to `compile_model`."""

    def __init__(self) -> None:
        self.plans: list[Observed] = []
        self.visits: list[Visit] = []
        self.keeps_runs = True

    def __call__(self, compilation: Compilation, threads: int | None) -> LoadedBlock:
        self.plans.append(Observed(compilation, threads, self))
        return self.plans[-1]
