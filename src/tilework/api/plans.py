"""Gets each of a model's plans from the cache, or else from the compiler, which is imported only then."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tilework.api.blocks import BlockProvider
from tilework.api.declarations import declarations_of
from tilework.core.errors import InputError, ModelError, require
from tilework.executor import plan_cache
from tilework.executor.dispatch import Build, Dispatcher
from tilework.executor.executable import BlockExecutable, Executable, LoadedPlan
from tilework.executor.host.values import Miss
from tilework.executor.loaded_block import LoadedBlock
from tilework.executor.signature import TensorInfo, redeclared
from tilework.executor.variants import Dimensions
from tilework.runtime import cache
from tilework.system.forks import lazy_imports
from tilework.system.progress import Progress, silent

if TYPE_CHECKING:
    from tilework.compiler.driver import ImportedFunction
    from tilework.graph.graph import Graph

_REMEMBERED_OVERRIDES = 8


class PlanProvider(BlockProvider):
    """Supplies the plans of one model under one set of options, each from the cache or else from the compiler."""

    def dispatcher(self, progress: Progress) -> tuple[Dispatcher, bool]:
        """Make the model's dispatcher with its general plan. Also returns whether that plan came from the cache."""
        provider, (general, from_cache) = self._general_plan(progress)
        overriding = None if self.options.fed else functools.lru_cache(_REMEMBERED_OVERRIDES)(self._overriding)
        build = provider._variants_of(general)
        return Dispatcher(self.backend, self.trimmer, build, provider._redeclaring, overriding), from_cache

    def _general_plan(self, progress: Progress) -> tuple["PlanProvider", tuple[Executable, bool]]:
        """The plan that fixes no size, with the provider that made it."""
        try:
            return self, self._load_or_compile(progress)
        except ModelError:
            # The graph may need two axes of one name to differ, as when a mask is one longer than a cache.
            with contextlib.suppress(ModelError):
                with lazy_imports():
                    from tilework.compiler import driver
                inputs = driver.declared_inputs(self.source, self.options)
                if (distinct := redeclared(inputs)) != inputs:
                    provider = replace(self, options=replace(self.options, declared=_shapes_of(distinct)))
                    return provider, provider._load_or_compile(progress)
            raise

    def _later(self, **changes: Any) -> "PlanProvider":
        """A provider of the plans that requests ask for, with these options changed."""
        return replace(self, source=self.source.as_it_was(), options=replace(self.options, **changes), is_first=False)

    def _variants_of(self, general: Executable) -> Build:
        """Make the function with which the dispatcher builds variants of `general` for particular sizes."""

        def build(fixed: Dimensions, example: Dimensions) -> Executable:
            if not fixed and not example:
                return general
            return self._later(shapes={**self.options.shapes, **fixed}, example=example)._load_or_compile(silent)[0]

        return build

    def _redeclaring(self, inputs: Sequence[TensorInfo], sizes: Dimensions) -> Build:
        """Compile a general plan for other declared input shapes, and return the builder of its variants."""
        provider = self._later(declared=_shapes_of(inputs))
        general = provider._load_or_compile(silent, must_serve=sizes)[0]
        return replace(provider, source=self.source)._variants_of(general)

    def _overriding(self, names: frozenset[str]) -> Dispatcher | None:
        """A dispatcher that takes these initializers as inputs, if the model allows that."""
        try:
            provider = self._later(fed=tuple(sorted(names)))
        except ModelError:
            return None  # the likelier cause is a misspelt name, which is then reported
        if not names <= {each["name"] for each in declarations_of(provider.source)["overridable"]}:
            return None
        return provider.dispatcher(silent)[0]

    def _load_or_compile(self, progress: Progress, must_serve: Dimensions | None = None) -> tuple[Executable, bool]:
        """The model's plan under these options, and whether it came from the cache."""
        if block := self.load(None):
            return BlockExecutable(block, self.trimmer, self.seeds), True
        plan = None if self.observer else plan_cache.load_plan(self._plan_key, self.source)
        blocks = {name: block for name in (plan.blocks if plan else ()) if (block := self.load(name))}
        if plan and len(blocks) == len(plan.blocks) and not self.options.dump and not self.warm:
            loaded = LoadedPlan(plan, list(blocks.values()), self.backend, self.trimmer, self.seeds)
            return Executable(loaded, self._extended), True
        with lazy_imports():
            from tilework.compiler import driver

        progress("reading the model", 0, 1)
        model = driver.read_model(
            self.source, self.options, self.backend.target, plan.cases if plan else {}, must_serve
        )
        with contextlib.suppress(OSError):
            for path in model.files:
                self.source.data_digest(path)
        if not isinstance(model, driver.ImportedFunction):
            return BlockExecutable(self.compile(model, None, progress), self.trimmer, self.seeds), False
        return Executable(self._compile_plan(model, blocks, progress), self._extended), False

    @property
    def _plan_key(self) -> str:
        """The name in the cache of a plan's instructions, which are the same for every machine."""
        return cache.key("plan", self.source.digest, self.options.fingerprint)

    def _extended(self, loaded: LoadedPlan, miss: Miss, may_forget: bool) -> LoadedPlan:
        """Compile a plan again, with a case for what a run has met. The blocks that stay the same are kept."""
        with lazy_imports():
            from tilework.compiler import driver

        try:
            later = self._later()
            function = driver.read_function_again(later.source, later.options, loaded.plan.cases, miss, may_forget)
            for path in function.files:  # it may be one that no case has read before
                is_same = self.source.knows_data(path) or path.stat().st_ctime_ns <= self.made_at
                require(is_same, f"{path} has changed since the model was loaded")
            return later._compile_plan(function, dict(zip(loaded.plan.blocks, loaded.blocks, strict=True)), silent)
        except ModelError as error:
            raise InputError(f"the model cannot take these inputs: {error}") from None

    def _compile_plan(self, model: "ImportedFunction", known: dict[str, LoadedBlock], progress: Progress) -> LoadedPlan:
        """Compile a function into the cache, with each of its blocks that is neither `known` nor cached."""
        plan, graphs = model.lower(self.options.dump)

        def block(name: str, graph: "Graph") -> LoadedBlock:
            cached = known.get(name) or (self.load(name) if self.is_cacheable(graph.uses_custom_operators) else None)
            return cached or self.compile(graph, name, progress)

        blocks = [block(name, graphs[name]) for name in plan.blocks]
        if self.is_cacheable(model.uses_custom_operators) and not self.observer:
            plan_cache.store_plan(self._plan_key, plan, plan_cache.Provenance(self.source, model.files, self.made_at))
        return LoadedPlan(plan, blocks, self.backend, self.trimmer, self.seeds)


def _shapes_of(inputs: Sequence[TensorInfo]) -> dict[str, tuple[int | str, ...] | None]:
    return {x.name: x.shape for x in inputs}
