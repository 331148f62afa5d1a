"""Tunes the `@autotune` kernels of a plan's custom operators at its first run, as Triton does at a first launch.

That cannot happen while compiling: a user's kernel may index with its operands, so only real values are safe to run on.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilework.compiler.pipeline import Compilation, compile_graph
from tilework.compiler.selection import Choice, layer_key
from tilework.compiler.selection.custom import UserLaunch
from tilework.compiler.tuning.layers import Layer, LayerSearch, PlanRun, Trial, cut_layers, operations_of
from tilework.core.errors import CompileError, DeviceError, InputError
from tilework.core.options import CompileOptions, Tuning, Tunings
from tilework.executor.loaded_block import BoundShapes, LoadedBlock
from tilework.graph import nodes
from tilework.graph.graph import Graph
from tilework.runtime.backend import Backend, Destinations
from tilework.runtime.driver import DrivenBlock
from tilework.runtime.tuning_records import TuningRecords
from tilework.system.forks import Lock


@dataclass(frozen=True)
class Untuned:
    """A block's untuned launches, with all that is needed to tune them and to compile the block again."""

    compilation: Compilation
    choices: list[Choice]  # of the launches that have no tuning record
    threads: int | None
    records: TuningRecords
    recompile: Callable[[Tunings], LoadedBlock]  # the same graph, with these records added


@dataclass(frozen=True)
class _RebindableShapes(BoundShapes):
    """Sizes bound to a `SelfTuningBlock`. Callers keep them, so they are bound again to its replacement."""

    dimensions: dict[str, int]
    own: dict[bool, BoundShapes]  # by whether the block is the tuned one


class SelfTuningBlock(LoadedBlock):
    """A block that tunes its `@autotune` kernels at its first run, and is the tuned block from then on.

    The first run tunes, and then runs the tuned block. Other threads wait for it, which also keeps the timing quiet.
    """

    def __init__(self, loaded: LoadedBlock, untuned: Untuned) -> None:
        # It loads nothing itself, so that the untuned block's weights and code are freed once that is replaced.
        self._state: tuple[LoadedBlock, Untuned | None] = loaded, untuned
        self._tuning = Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state[0], name)

    @property
    def awaits_tuning(self) -> bool:
        loaded, untuned = self._state
        return untuned is not None or getattr(loaded, "awaits_tuning", False)

    def driven(self) -> DrivenBlock | None:
        loaded, untuned = self._state
        return None if untuned else loaded.driven()

    def bind(self, dimensions: dict[str, int]) -> BoundShapes | None:
        loaded, untuned = self._state
        bound = loaded.bind(dimensions)
        return bound and _RebindableShapes(bound.setup, bound.values, dimensions, {untuned is None: bound})

    def run_stored(self, bound: BoundShapes, inputs: Sequence[Any], into: Destinations | None = None) -> list[Any]:
        assert isinstance(bound, _RebindableShapes)
        if self._state[1]:
            with self._tuning:
                # In a context of its own, no timeout stops it. A short one would otherwise stop every run.
                if (work := self._state[1]) and (tuned := contextvars.Context().run(_tune, work, bound, inputs)):
                    self._state = tuned, None
        loaded, untuned = self._state
        if (own := bound.own.get(untuned is None)) is None:
            if (own := loaded.bind(bound.dimensions)) is None:
                raise InputError(f"a tuned kernel's grid is negative for the sizes {bound.dimensions}")
            bound.own[untuned is None] = own
        return loaded.run_stored(own, inputs, into)


def _tune(untuned: Untuned, bound: _RebindableShapes, inputs: Sequence[Any]) -> LoadedBlock | None:
    """Measure the launches that still have no record, and compile the block again.

    A launch that is empty at these sizes waits for a later run. Returns None if all do.
    """
    choices = {layer_key(x.node): x for x in untuned.choices[::-1] if operations_of(x.node, bound.dimensions)}
    if not choices:
        return None
    found = untuned.records.load()  # another plan or process may have measured them by now
    run = PlanRun(untuned.compilation, bound.dimensions, inputs, untuned.threads)
    for layer in cut_layers([each for key, each in choices.items() if key not in found], run):
        found[layer.key] = _AutotunerSearch(layer).record()
        untuned.records.add({layer.key: found[layer.key]})
    return untuned.recompile(found)


class _AutotunerSearch(LayerSearch):
    """Times a custom layer's candidates as its `@autotune` says: by its `do_bench`, `warmup` and `rep`."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        assert isinstance(layer.node, nodes.Custom)
        self._launch: UserLaunch = layer.node.launch
        self._repeats = 0

    def time(self, trial: Trial) -> float:
        assert self._launch.autotuner
        self._repeats = self._repeats or trial.repeats()
        run = trial.run if self._repeats == 1 else trial.repeated(self._repeats)
        return self._launch.autotuner._milliseconds(run) / self._repeats

    def record(self) -> Tuning:
        """Finish the search, and return the tuning record of the fastest candidate."""
        assert self._launch.autotuner
        best, first = self.finish(), self.times[0][1]
        times = [*self.times, *((each, math.inf) for each, _ in self.rejected)]
        self._launch.autotuner.configs_timings = {self._launch.user_config(x.config): time for x, time in times}
        return replace(best.candidate, time=best.time / first if 0 < best.time < first < math.inf else 1)


def first_that_compile(launches: Iterable[nodes.Custom], backend: Backend) -> Tunings:
    """For each launch, its first candidate that the back end can compile. Nothing is run."""
    found: dict[str, Tuning] = {}
    for key, node in {layer_key(each): each for each in launches}.items():
        inputs = tuple(nodes.Input(str(at), x.dtype, x.shape) for at, x in enumerate(node.operands))
        graph = Graph(inputs, {"": replace(node, inputs=inputs)})
        for traced in node.launch.traces:
            with contextlib.suppress(CompileError, DeviceError):
                tunings = {key: Tuning(node.launch.method, traced.settings)}
                compile_graph(graph, backend, CompileOptions(tunings=tunings), run_passes=False)
                found |= tunings
                break
    return found
