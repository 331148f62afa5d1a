"""Gets a model's plans, from the cache or from the compiler."""

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tilework.core import plugins
from tilework.core.errors import ModelError
from tilework.core.precision import Precision
from tilework.core.progress import Progress, silent
from tilework.core.target import GpuTarget
from tilework.engine import plan_cache
from tilework.engine.contexts import Trimmer
from tilework.engine.declarations import declarations_of
from tilework.engine.dispatch import Build, Dispatcher, Runnable
from tilework.engine.executable import Executable
from tilework.engine.identity import Source
from tilework.engine.plan import Compiled
from tilework.engine.signature import TensorInfo, redeclared
from tilework.engine.tuning import choices
from tilework.engine.variants import Dimensions
from tilework.runtime import cache, dump
from tilework.runtime.backend import Backend

if TYPE_CHECKING:
    from tilework.graph.graph import Graph

PlanMaker = Callable[["Graph", Backend, int | None], Executable]
_REMEMBERED_OVERRIDES = 8


@dataclass(frozen=True)
class Builder:
    """One model under one set of options. Each plan that it needs comes from the cache, or is compiled into it."""

    source: Source
    shapes: dict[str, int]
    outputs: list[str] | None
    precision: Precision
    winners: choices.Winners
    backend: Backend
    threads: int | None
    plan_maker: PlanMaker | None
    warm: tuple[str, ...]
    example: dict[str, int] = field(default_factory=dict)
    fed: tuple[str, ...] = ()  # initializers that are inputs instead
    declared: dict[str, tuple[int | str, ...] | None] = field(default_factory=dict)  # in place of the file's shapes
    made_at: int = field(default_factory=time.time_ns)
    trimmer: Trimmer = field(default_factory=Trimmer)

    def dispatcher(self, progress: Progress) -> tuple[Dispatcher, bool]:
        """And whether it came from the cache."""
        builder, (general, from_cache) = self._general_plan(progress)
        overriding = None if self.fed else functools.lru_cache(_REMEMBERED_OVERRIDES)(self._overriding)
        build = builder._variants_of(general)
        return Dispatcher(self.backend, self.trimmer, build, builder._redeclaring, overriding), from_cache

    def _general_plan(self, progress: Progress) -> tuple["Builder", tuple[Runnable, bool]]:
        """The plan that fixes no size, with the builder that made it."""
        try:
            return self, self._load_or_build(progress)
        except ModelError:
            # The graph may need two axes of one name to differ, as when a mask is one longer than a cache.
            with contextlib.suppress(ModelError):
                if (builder := self._with_distinct_names()) is not self:
                    return builder, builder._load_or_build(progress)
            raise

    def _variants_of(self, general: Runnable) -> Build:
        def build(fixed: Dimensions, example: Dimensions) -> Runnable:
            if not fixed and not example:
                return general
            variant = replace(self, source=self.source.as_it_was(), shapes=self.shapes | fixed, example=example)
            return variant._load_or_build(silent)[0]

        return build

    def _with_distinct_names(self) -> "Builder":
        """The same model with a name of its own for every axis. This very builder, if that is so already."""
        from tilework.importer.models import declared_inputs

        inputs = tuple(TensorInfo(*each) for each in declared_inputs(self.source.content, self.shapes, self.fed))
        distinct = redeclared(inputs)
        return self if distinct == inputs else replace(self, declared={x.name: x.shape for x in distinct})

    def _redeclaring(self, inputs: Sequence[TensorInfo], sizes: Dimensions) -> Build:
        builder = replace(self, source=self.source.as_it_was(), declared={x.name: x.shape for x in inputs})
        general = builder._load_or_build(silent, must_serve=sizes)[0]
        return replace(builder, source=self.source)._variants_of(general)

    def _overriding(self, names: frozenset[str]) -> Dispatcher | None:
        try:
            source = self.source.as_it_was()
        except ModelError:
            return None  # the likelier cause is a misspelt name, which is then reported
        if not names <= {each["name"] for each in declarations_of(source)["overridable"]}:
            return None
        return replace(self, source=source, fed=tuple(sorted(names))).dispatcher(silent)[0]

    def _load_or_build(self, progress: Progress, must_serve: Dimensions | None = None) -> tuple[Runnable, bool]:
        """If the graph cannot take the sizes `must_serve`, that is reported before anything is compiled."""
        if compiled := self._load(self.example):
            return Executable(compiled, self.backend, self.threads, self.trimmer), True
        # Imported here so that a start from the cache pays for none of them.
        from tilework.engine.segments.model import SegmentedModel
        from tilework.importer.loading import ModelFile
        from tilework.importer.models import NeedsSegments, import_model
        from tilework.importer.node_names import check_node_names

        progress("reading the model", 0, 1)
        if self.precision.kept:
            check_node_names(ModelFile(self.source.content).model.graph, self.precision.kept)
        read = functools.partial(
            import_model, self.source.content, outputs=self.outputs, fed=self.fed, declared=self.declared
        )
        if must_serve:
            with contextlib.suppress(NeedsSegments):
                read(shapes=self.shapes | must_serve)
        try:
            graph = read(shapes=self.shapes, example=self.example)
        except NeedsSegments as needs:
            scope, inputs = needs.scope, needs.inputs
        else:
            if self.example and not all(each.holds(self.example) for each in graph.assumptions):
                raise ModelError("these sizes break an assumption")  # so a plan for them would be compiled in vain
            return self._build(graph, self.example, progress), False
        gc.collect()  # a model of segments is full of cycles, so one that was dropped unclosed still holds its weights
        watchers, built = [progress], []

        def load(graph: "Graph", part: object) -> Executable:
            if not graph.uses_plugins and (compiled := self._load(part)):
                return Executable(compiled, self.backend, self.threads, self.trimmer)
            built.append(True)
            return self._build(graph, part, watchers[-1])

        model = SegmentedModel(scope, inputs, load)
        model.prepare()
        watchers.append(silent)
        return model, model.weight_bytes > 0 and not built

    def _key(self, part: object, level: str | None = None) -> str:
        """A level's key leaves out the cache sizes and the tuning of the machine that it was warmed on."""
        options = self.shapes, self.outputs, self.precision, self.fed, self.declared, sorted(plugins.OPERATORS)
        target = self.backend.target
        machine = (level, target.winograd) if level else (target, self.winners)
        return cache.key("plan", self.source.digest, options, part, machine)

    def _load(self, part: object) -> Compiled | None:
        if dump.enabled() or self.plan_maker or self.warm:
            return None
        for level in (None, *self._levels()):
            if compiled := plan_cache.load(self._key(part, level), self.source, self.backend):
                return compiled
        return None

    def _levels(self) -> list[str]:
        """Those whose warmed plans will do. Once the model is tuned for this machine, none will."""
        if self.winners or isinstance(self.backend.target, GpuTarget):
            return []
        from tilework.backends.cpu.targets import levels_within

        return levels_within(self.backend.target)[::-1]

    def _build(self, graph: "Graph", part: object, progress: Progress) -> Executable:
        graph = replace(graph, precision=self.precision)
        for level in self.warm:
            from tilework.backends.cpu.backend import CpuBackend
            from tilework.backends.cpu.targets import level_target

            backend = CpuBackend(replace(level_target(level), winograd=self.backend.target.winograd))
            self._compile(graph, backend, self._key(part, level), progress)
        with choices.following(self.winners):
            if self.plan_maker:
                return self.plan_maker(graph, self.backend, self.threads)
            compiled = self._compile(graph, self.backend, self._key(part), progress)
        return Executable(compiled, self.backend, self.threads, self.trimmer)

    def _compile(self, graph: "Graph", backend: Backend, key: str, progress: Progress) -> Compiled:
        from tilework.engine.assembly import compile_graph

        compiled = compile_graph(graph, backend, progress)
        if not graph.uses_plugins:  # nothing would show that a user's code has changed
            plan_cache.store(key, compiled, self.source, graph.files, self.made_at)
        return compiled
