"""Gets each of a model's plans from the cache, or else from the compiler, which is imported only then."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tilework.api.blocks import BlockProvider
from tilework.api.declarations import declarations_of
from tilework.api.garbage import rare_collections
from tilework.core.errors import InputError, ModelError, require
from tilework.core.options import States, configuration_text
from tilework.executor import plan_cache
from tilework.executor.dispatch import Build, Dispatcher
from tilework.executor.executable import BlockExecutable, Executable, LoadedPlan
from tilework.executor.host.values import Miss
from tilework.executor.loaded_block import LoadedBlock
from tilework.executor.signature import TensorInfo, redeclared
from tilework.executor.variants import Dimensions
from tilework.runtime import cache
from tilework.system.forks import lazy_imports
from tilework.system.host import change_time
from tilework.system.logs import logged_compile, logger
from tilework.system.progress import Progress, silent

if TYPE_CHECKING:
    from tilework.compiler.driver import ImportedFunction
    from tilework.graph.graph import Graph

_REMEMBERED_OVERRIDES = 8


@dataclass(frozen=True)
class PlanProvider(BlockProvider):
    """Supplies the plans of one model under one set of options, each from the cache or else from the compiler."""

    request: str = ""  # what a request did that calls for this plan; empty for the model's first

    def dispatcher(self, progress: Progress) -> tuple[Dispatcher, bool]:
        """Make the model's dispatcher with its general plan. Also returns whether that plan came from the cache."""
        provider, (general, from_cache) = self._general_plan(progress)
        overriding = None if self.options.fed else functools.lru_cache(_REMEMBERED_OVERRIDES)(self._overriding)
        build = provider._variants_of(general)
        updating = None if self.options.states else functools.lru_cache(_REMEMBERED_OVERRIDES)(self._updating)
        return Dispatcher(self.backend, self.trimmer, build, provider._redeclaring, overriding, updating), from_cache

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

    def _later(self, request: str, **changes: Any) -> "PlanProvider":
        """A provider of the plans that requests ask for, with these options changed. `request` says why."""
        options = replace(self.options, **changes)
        return replace(self, source=self.source.as_it_was(), options=options, is_first=False, request=request)

    def _variants_of(self, general: Executable) -> Build:
        """Make the function with which the dispatcher builds variants of `general` for particular sizes."""

        def build(fixed: Dimensions, example: Dimensions) -> Executable:
            if not fixed and not example:
                return general
            request = f"the sizes {configuration_text(example | fixed)} fail a shape guard of the plans so far"
            later = self._later(request, shapes={**self.options.shapes, **fixed}, example=example)
            return later._load_or_compile(silent)[0]

        return build

    def _redeclaring(self, inputs: Sequence[TensorInfo], sizes: Dimensions) -> Build:
        """Compile a general plan for other declared input shapes, and return the builder of its variants."""
        request = f"a request's shapes are not as declared, and have the sizes {configuration_text(sizes)}"
        provider = self._later(request, declared=_shapes_of(inputs))
        general = provider._load_or_compile(silent, must_serve=sizes)[0]
        return replace(provider, source=self.source)._variants_of(general)

    def _overriding(self, names: frozenset[str]) -> Dispatcher | None:
        """A dispatcher that takes these initializers as inputs, if the model allows that."""
        try:
            fed = tuple(sorted(names))
            provider = self._later(f"a request overrides the initializers {', '.join(fed)}", fed=fed)
        except ModelError:
            return None  # the likelier cause is a misspelt name, which is then reported
        if not names <= {each["name"] for each in declarations_of(provider.source)["overridable"]}:
            return None
        return provider.dispatcher(silent)[0]

    def _updating(self, states: States) -> Dispatcher | None:
        """A dispatcher whose plans overwrite these inputs with these outputs. Without one, the caller copies them."""
        try:
            request = f"a request binds {', '.join(output for output, _ in states)} to the buffers of inputs"
            return self._later(request, states=states).dispatcher(silent)[0]
        except ModelError:  # the file has changed since it was loaded
            return None

    def _load_or_compile(self, progress: Progress, must_serve: Dimensions | None = None) -> tuple[Executable, bool]:
        """The model's plan under these options, and whether it came from the cache."""
        if block := self.load(None):
            logger.debug("loaded %s from the cache", self.source.label)
            return BlockExecutable(block, self.trimmer, self.seeds), True
        plan = None if self.observer else plan_cache.load_plan(self._plan_key, self.source)
        blocks = {name: block for name in (plan.blocks if plan else ()) if (block := self.load(name))}
        if plan and len(blocks) == len(plan.blocks) and not self.options.dump and not self.warm:
            loaded = LoadedPlan(plan, list(blocks.values()), self.backend, self.trimmer, self.seeds)
            logger.debug("loaded %s from the cache", self.source.label)
            return Executable(loaded, self._extended), True
        with logged_compile(self.source.label, self._cause), rare_collections(), self.backend.compiling():
            return self._compile(plan.cases if plan else {}, blocks, progress, must_serve), False

    @property
    def _cause(self) -> str:
        """Why a plan with these options has to be compiled, for the log."""
        if self.request:
            return self.request
        if self.options.dump:
            return "TILEWORK_DUMP is set"
        if not self.is_cacheable(uses_custom_operators=False):
            return "a plugin imports or reads other files, so its plans are never cached"
        return "a tool asked for a fresh compile" if self.observer or self.warm else "it is not in the cache"

    def _compile(
        self,
        cases: Mapping[str, list[Any]],
        blocks: dict[str, LoadedBlock],
        progress: Progress,
        must_serve: Dimensions | None,
    ) -> Executable:
        """Read the model and compile its plan. `cases` and `blocks` are what the cache has of it."""
        with lazy_imports():
            from tilework.compiler import driver

        progress("reading the model", 0, 1)
        model = driver.read_model(self.source, self.options, self.backend.target, cases, must_serve)
        with contextlib.suppress(OSError):
            for path in model.files:
                self.source.data_digest(path)
        if not isinstance(model, driver.ImportedFunction):
            return BlockExecutable(self.compile(model, None, progress), self.trimmer, self.seeds)
        return Executable(self._compile_plan(model, blocks, progress), self._extended)

    @property
    def _plan_key(self) -> str:
        """The name in the cache of a plan's instructions, which are the same for every machine."""
        return cache.key("plan", self.source.digest, self.options.fingerprint)

    def _extended(self, loaded: LoadedPlan, miss: Miss, may_forget: bool) -> LoadedPlan:
        """Compile a plan again, with a case for what a run has met. The blocks that stay the same are kept."""
        with lazy_imports():
            from tilework.compiler import driver

        may_forget &= not self.observer  # a tool wants every case that its runs have met
        request = f"a run met sizes, types or values that have no code yet, at {miss.graph_break}"
        try:
            with logged_compile(self.source.label, request), rare_collections(), self.backend.compiling():
                later = self._later(request)
                function = driver.read_function_again(later.source, later.options, loaded.plan.cases, miss, may_forget)
                for path in function.files:  # it may be one that no case has read before
                    is_same = self.source.knows_data(path) or change_time(path) <= self.made_at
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
