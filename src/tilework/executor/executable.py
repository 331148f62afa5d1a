"""A plan that is loaded on a device, and that grows when a run meets something for which it has no code."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from tilework.executor.contexts import Trimmer
from tilework.executor.driven_plan import DrivenPlan
from tilework.executor.host.values import Miss
from tilework.executor.interpreter import Interpreter
from tilework.executor.loaded_block import BoundShapes, LoadedBlock
from tilework.executor.signature import Kind, TensorInfo, bind_dimensions
from tilework.executor.variants import Dimensions
from tilework.runtime.backend import Backend, Listener, hook
from tilework.runtime.plan import Declared, Plan
from tilework.runtime.seeds import RunSeed, SeedSeries
from tilework.system.forks import Lock
from tilework.system.stored_types import dtype_named

Into = Mapping[str, Any] | None  # as in `Dispatcher.run_into`


class LoadedPlan:
    """A plan with its blocks, and with its back end's driver if there is one."""

    def __init__(
        self, plan: Plan, blocks: Sequence[LoadedBlock], backend: Backend, trimmer: Trimmer | None, seeds: SeedSeries
    ) -> None:
        self.plan, self.blocks, self.backend, self._trimmer, self.seeds = plan, blocks, backend, trimmer, seeds
        self.driven: DrivenPlan | None = None
        self._may_drive = True
        self.try_to_drive()

    def try_to_drive(self) -> None:
        """Make the driver, unless a block still needs Python for its runs, as one does until it is tuned."""
        if self.driven is None and self._may_drive:
            blocks = [driven for each in self.blocks if (driven := each.driven())]
            if len(blocks) == len(self.blocks):
                if driver := self.backend.driver(self.plan, blocks):
                    self.driven = DrivenPlan(self.plan, self.blocks, driver, self._trimmer, self.seeds)
                self._may_drive = False


class Bound(NamedTuple):
    """Sizes that an `Executable` has accepted."""

    dimensions: Dimensions
    shapes: BoundShapes | None = None  # of a model that is one block


# Compiles the plan again, with a case for what a run has met. The flag says whether it may forget old cases.
Extend = Callable[[LoadedPlan, Miss, bool], LoadedPlan]


class Executable:
    """A model's plan, ready to run. Any number of threads may run it at once."""

    def __init__(self, loaded: LoadedPlan, extend: Extend | None) -> None:
        self.loaded, self._extend, self._extending = loaded, extend, Lock()
        self.inputs, self.outputs = (list(map(_info, side)) for side in (loaded.plan.inputs, loaded.plan.outputs))

    @property
    def weight_bytes(self) -> int:
        return sum(each.weight_bytes for each in self.loaded.blocks)

    @property
    def largest_arena(self) -> int:
        """The most bytes that temporaries have taken. A driver has one arena for all blocks."""
        loaded = self.loaded
        driven = loaded.driven.driver.largest_arena if loaded.driven else 0
        return max(driven, sum(each.largest_arena for each in loaded.blocks))

    @property
    def awaits_tuning(self) -> bool:
        return any(getattr(each, "awaits_tuning", False) for each in self.loaded.blocks)

    @property
    def host_nodes(self) -> list[str]:
        plan = self.loaded.plan
        return list(dict.fromkeys(plan.nodes[each.node] for each in plan.host_calls if each.name))

    def bind(self, dimensions: Dimensions) -> Bound | None:
        """Accept any sizes, since the plan checks each block's shape guards when a run reaches it."""
        return Bound(dimensions)

    def speculation_fails(self, dimensions: Dimensions) -> bool:
        return False

    def run_feeds(self, feeds: object, into: Into = None) -> dict[str, Any] | None:
        """Run on a request's feeds with no Python on the way, or return None if they need any check or conversion."""
        loaded = self.loaded
        if (driven := loaded.driven) is None or hook.listener:
            return None
        try:
            if into is None:
                return driven.contexts.run(driven.run_feeds, feeds)
            return driven.contexts.run(partial(driven.run_feeds, into=into), feeds, may_retry=False)
        except Miss as raised:
            miss = raised.with_traceback(None)
        assert isinstance(feeds, dict)
        inputs = [feeds[info.name] for info in self.inputs]
        bound = Bound(bind_dimensions(self.inputs, [x.shape for x in inputs]))
        results = self._run_again(loaded, miss, bound, inputs, into)
        return {info.name: x for info, x in zip(self.outputs, results, strict=True)}

    def run_watched(self, listener: Listener, bound: Bound, feeds: object) -> dict[str, Any] | None:
        """Like `run_feeds`, under a listener. Returns None, except for a plan of one block."""
        return None

    def run(self, bound: Bound, inputs: Sequence[Any], into: Into = None) -> list[Any]:
        """Run the plan on checked inputs, and return the outputs in order."""
        loaded = self.loaded
        try:
            return self._attempt(loaded, bound, inputs, None, into)
        except Miss as raised:
            miss = raised.with_traceback(None)
        return self._run_again(loaded, miss, bound, inputs, into)

    def _run_again(self, loaded: LoadedPlan, miss: Miss, bound: Bound, inputs: Sequence[Any], into: Into) -> list[Any]:
        """Extend the plan after each miss and start the run again, which is safe as no input has changed by then.

        It keeps its random seed. With a new one it might never meet the same value twice, and it would favour the
        values that have cases already.
        """
        may_forget = True  # only once, since one run of a loop may need any number of cases
        while True:
            if self._add_case(loaded, miss, may_forget):
                may_forget = False
            loaded = self.loaded
            try:
                return self._attempt(loaded, bound, inputs, miss.seed, into)
            except Miss as raised:
                miss = raised.with_traceback(None)

    def _attempt(
        self, loaded: LoadedPlan, bound: Bound, inputs: Sequence[Any], seed: RunSeed | None, into: Into
    ) -> list[Any]:
        if (driven := loaded.driven) and not hook.listener:
            return driven.contexts.run(driven.run, (bound.dimensions, inputs, seed, into), may_retry=into is None)
        results = self._run_in_python(loaded, bound, inputs, seed, into)
        loaded.try_to_drive()
        return results

    def _run_in_python(
        self, loaded: LoadedPlan, bound: Bound, inputs: Sequence[Any], seed: RunSeed | None, into: Into
    ) -> list[Any]:
        return Interpreter(loaded.plan, loaded.blocks, loaded.backend, loaded.seeds, seed).run(
            bound.dimensions, inputs, into
        )

    def _add_case(self, loaded: LoadedPlan, miss: Miss, may_forget: bool) -> bool:
        """Extend the plan after a miss. Returns False if another thread has, which may have added what this lacks."""
        assert self._extend
        with self._extending:
            if is_current := self.loaded is loaded:
                self.loaded = self._extend(loaded, miss, may_forget)
        return is_current


class BlockExecutable(Executable):
    """A model that is one block. Sizes that fail its shape guards take another variant, so it never misses."""

    def __init__(self, block: LoadedBlock, trimmer: Trimmer | None, seeds: SeedSeries) -> None:
        super().__init__(LoadedPlan(Plan.of_block(block.block), [block], block.backend, trimmer, seeds), None)
        self._block = block

    def bind(self, dimensions: Dimensions) -> Bound | None:
        shapes = self._block.bind(dimensions)
        return None if shapes is None else Bound(dimensions, shapes)

    def speculation_fails(self, dimensions: Dimensions) -> bool:
        return self._block.speculation_fails(dimensions)

    def run_watched(self, listener: Listener, bound: Bound, feeds: object) -> dict[str, Any] | None:
        # `bound.shapes` may be those of the block before it was tuned.
        if (driven := self.loaded.driven) and (shapes := self._block.bound_within_plan(bound.dimensions)):
            return driven.contexts.run(driven.run_watched, (listener, shapes.setup, feeds))
        return None

    def _run_in_python(
        self, loaded: LoadedPlan, bound: Bound, inputs: Sequence[Any], seed: RunSeed | None, into: Into
    ) -> list[Any]:
        assert bound.shapes
        by_position = (
            None if into is None else {at: into[x.name] for at, x in enumerate(self.outputs) if x.name in into}
        )
        return self._block.run(bound.shapes, inputs, loaded.seeds, by_position)


def _info(declared: Declared) -> TensorInfo:
    name, dtype, shape, kind, optional, keys = declared
    element, axes = dtype_named(dtype) if dtype else None, None if shape is None else tuple(shape)
    return TensorInfo(name, element, axes, cast(Kind, kind), optional, dtype_named(keys) if keys else None)
