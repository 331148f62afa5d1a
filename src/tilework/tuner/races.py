"""Finds the layers that are worth tuning in a model's runs, and races each one's candidates against its best so far."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np

from tilework.compiler.pipeline import compile_graph
from tilework.compiler.selection import Choice, layer_key
from tilework.compiler.tuning.layers import (
    Layer,
    LayerSearch,
    PlanRun,
    Trial,
    bound_run,
    cut_layers,
    operations_of,
    varying_nodes,
)
from tilework.core import dtypes, symbolic
from tilework.core.options import CompileOptions, Tuning
from tilework.graph import nodes
from tilework.graph.graph import Graph
from tilework.inspection.observed import Visit
from tilework.runtime import timing
from tilework.runtime.backend import Backend

_MOST_SWEPT, _SWEPT_ROW = 64 << 20, 1 << 14  # bytes


class Race(LayerSearch):
    """The search for one layer, which stands for `count` runs of nodes like it. Times are relative to the first."""

    least_gain = timing.LEAST_GAIN

    def __init__(self, layer: Layer, count: int, sweep: timing.Run) -> None:
        super().__init__(layer)
        self.count, self._sweep = count, sweep

    @property
    def priority(self) -> float:
        """How soon this race gets its next step: higher for a large layer, and lower with each candidate tried."""
        return self.count * self.layer.operations / (1 + len(self.times) + len(self.rejected))

    @property
    def ratio(self) -> float:
        """The best candidate's time, relative to that of the first."""
        return self.best.time if self.best else 1

    def next_candidate(self) -> Tuning:
        """Pick the candidate to try next.

        The cheapest of an algorithm that has not been tried, else of the fastest algorithm, else of any.

        The cost model is least sure between algorithms, so a short budget is best spent there.
        """
        tried = {_algorithm(each) for each, _ in (*self.times, *self.rejected)}
        fastest = self.best and _algorithm(self.best.candidate)
        return min(self.untried, key=lambda each: (_algorithm(each) in tried, _algorithm(each) != fastest))

    def time(self, trial: Trial) -> float:
        return self.best.time * self.time_ratio(trial, self.best.trial) if self.best else 1

    def time_ratio(self, new: Trial, old: Trial) -> float:
        if (repeats := old.repeats()) == 1:
            return timing.time_ratio(new.run, old.run, self._sweep)
        return timing.time_ratio(new.repeated(repeats), old.repeated(repeats))

    def record(self, earlier: Tuning | None) -> Tuning | None:
        """The layer's tuning record so far, given its `earlier` one. It is None while nothing has been learned.

        A record ends the tuning that a custom layer would get at its first run, so a tie counts only at the end.
        """
        is_tested = not self.untried if self.layer.is_custom else len(self.times) > 1
        if self.best is None or not (is_tested or self.ratio < 1):
            return None
        start = earlier.time if earlier and earlier == self.layer.choice.tuning else 1
        return replace(self.best.candidate, time=start * self.ratio)


def _algorithm(tuning: Tuning) -> Hashable:
    """A candidate's method. Winograd's F(2, 3) and F(4, 3) count as two."""
    return tuning.method, tuning.config.get("SIDE") if tuning.method == "cpu.winograd" else None


def layer_identity(choice: Choice) -> Hashable:
    """The key that groups nodes into one race. A pinned node has a race of its own, which starts from its pin."""
    return layer_key(choice.node), choice.binding and repr(choice.tuning)


def races_of(visits: Iterable[Visit], weight_bytes: int, threads: int | None) -> list[Race]:
    """A race for each distinct layer of the plans that ran. Nodes whose kernel a plugin replaces are left out."""
    layers: dict[Hashable, Layer] = {}
    counts = Counter[Hashable]()
    for plan, visit in {each.plan: each for each in visits}.items():
        varying, distinct = varying_nodes(plan.optimized), dict[Hashable, Choice]()
        for choice in dict.fromkeys(each.choice for each in plan.compilation.launches if each.choice):
            is_open = len(choice.candidates) > 1 and not (choice.binding and choice.binding.kernels)
            if is_open and choice.node in varying and operations_of(choice.node, visit.dimensions):
                counts[identity := layer_identity(choice)] += plan.runs
                if identity not in layers:
                    distinct.setdefault(identity, choice)
        run = PlanRun(plan.compilation, visit.dimensions, list(visit.feeds.values()), threads)
        layers |= zip(distinct, cut_layers(list(distinct.values()), run), strict=True)
    if not layers:
        return []
    sweep = _cache_sweep(weight_bytes, next(iter(layers.values())).backend, threads)
    return [Race(layer, counts[identity], sweep) for identity, layer in layers.items()]


def _cache_sweep(weight_bytes: int, backend: Backend, threads: int | None) -> timing.Run:
    """A function that reads as much memory as the model's weights take, to evict a layer's own from the CPU's caches.

    Left there, they would flatter the candidates whose packed weights are larger.
    """
    if not backend.in_place:
        return lambda: None
    rows = nodes.Input("rows", dtypes.int32, (symbolic.symbol("rows"), _SWEPT_ROW // 4))
    graph = Graph((rows,), {"": nodes.Reduce("maximum", rows, (1,))})
    compiled = compile_graph(graph, backend, CompileOptions(), run_passes=False).compiled
    data = np.ones((1 + min(weight_bytes, _MOST_SWEPT) // _SWEPT_ROW, _SWEPT_ROW // 4), dtypes.int32)
    return bound_run(compiled, backend, threads, {"rows": len(data)}, [data])
