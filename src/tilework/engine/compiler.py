"""`tilework.compile`: from a model's source to a `Model`, through the cache."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

from tilework.core import plugins
from tilework.core.errors import InputError, ModelError
from tilework.core.precision import Precision
from tilework.core.target import GpuTarget
from tilework.engine import choices, plan_cache
from tilework.engine.declarations import declarations_of
from tilework.engine.dispatch import Dispatcher, Runnable
from tilework.engine.executable import Executable
from tilework.engine.identity import Source
from tilework.engine.model import Model, Recipe
from tilework.engine.plan import Compiled
from tilework.engine.variants import Dimensions
from tilework.runtime import cache, dump
from tilework.runtime.backend import Backend, find_backend

if TYPE_CHECKING:
    from tilework.graph.graph import Graph

Progress = Callable[[str, int, int], None]
PlanMaker = Callable[["Graph", Backend, int | None], Executable]
_GPU_LANES = 2  # one request's copies overlap another's kernels
_REMEMBERED_OVERRIDES = 8


def compile(
    source: Any,
    device: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    hint: Literal["latency", "throughput"] = "latency",
    shapes: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
    *,
    keep_float32: Sequence[str] = (),
) -> Model:
    """Compile an ONNX model, given as a path, as bytes or as a `ModelProto`.

    `device` is "cpu" unless TILEWORK_DEVICE names another. `threads` caps the workers. With the `hint` "latency" they
    share each request, and with "throughput" each takes a request of its own. `shapes` fixes named dimensions.
    `outputs` picks any of the model's tensors, by name, in place of its own outputs. `precision` is "f32", "f16" or
    "bf16", and None keeps the model's types. `keep_float32` names nodes that it must leave alone.
    """
    return compile_model(
        source,
        device=device,
        threads=threads,
        precision=precision,
        hint=hint,
        shapes=shapes,
        outputs=outputs,
        keep_float32=keep_float32,
    )


class ReportingModel(Model):
    """A model with the figures that the command line shows."""

    threads: int
    device_name: str
    from_cache: bool
    tuning_key: str  # of the cache entry that holds the winners of its choices

    @property
    def weight_bytes(self) -> int:
        return self._open()[0].general.weight_bytes

    @property
    def lanes(self) -> int:
        """How many requests it is meant to run at once."""
        return self._lanes

    @property
    def is_one_plan(self) -> bool:
        return isinstance(self._open()[0].general, Executable)

    @property
    def host_nodes(self) -> list[str]:
        """The nodes that have run on the host so far."""
        return [name for each in self._open()[0].variants.plans for name in getattr(each, "host_nodes", ())]

    @property
    def arena_bytes(self) -> int:
        return self._open()[0].general.largest_arena


def compile_model(
    source: Any,
    *,
    device: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    hint: str = "latency",
    shapes: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
    keep_float32: Sequence[str] = (),
    progress: Progress | None = None,
    plan_maker: PlanMaker | None = None,
    warm: Sequence[str] = (),
) -> ReportingModel:
    """`plan_maker` takes the place of the cache and the compiler, for a tool that wants to see each graph.

    `warm` names CPU levels. Every plan is then made anew, and is also made for each of those and left in the cache.
    """
    if threads is not None and (not isinstance(threads, Integral) or threads < 1):
        raise InputError(f"threads must be a positive integer or None, not {threads!r}")
    if hint not in ("latency", "throughput"):
        raise InputError(f"hint must be 'latency' or 'throughput', not {hint!r}")
    if shapes is not None and not isinstance(shapes, Mapping):
        raise InputError(f"shapes must be a dict of sizes by dimension name, not {shapes!r}")
    if isinstance(outputs, str):
        raise InputError(f"outputs must be a list of names, as in [{outputs!r}]")
    backend, cap = find_backend(device), None if threads is None else int(threads)
    sizes, names = dict(shapes or {}), None if outputs is None else list(outputs)
    workers = backend.workers(cap)
    lanes, each = (workers if backend.in_place else _GPU_LANES, 1) if hint == "throughput" else (1, cap)
    floats, source = Precision.on(backend.target, precision, keep_float32), Source.of(source)
    tuning_key = cache.key("tuning", source.digest, precision, backend.target)
    winners = choices.load_winners(tuning_key)
    request = _Request(source, sizes, names, floats, winners, backend, each, plan_maker, tuple(warm))

    def recipe() -> Recipe:
        if source.has_changed():
            raise ModelError(f"cannot pickle the model, since {source} has changed or gone")
        return _compile_again, (source, floats.kept, device, threads, precision, hint, sizes, names)

    dispatcher, from_cache = request.dispatcher(progress or _silent)
    model = ReportingModel(dispatcher, lanes, recipe)
    model.threads, model.device_name, model.from_cache = workers, backend.description, from_cache
    model.tuning_key = tuning_key
    return model


def _compile_again(source: Source, kept: Sequence[str], *options: Any) -> Model:
    if source.has_changed():
        raise ModelError(f"cannot unpickle the model, since {source} is missing or is not the file that was compiled")
    return compile(source, *options, keep_float32=kept)


@dataclass(frozen=True)
class _Request:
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
    made_at: int = field(default_factory=time.time_ns)

    def dispatcher(self, progress: Progress) -> tuple[Dispatcher, bool]:
        """And whether it came from the cache."""
        general, from_cache = self._load_or_build(progress)

        def build(fixed: Dimensions, example: Dimensions) -> Runnable:
            if not fixed and not example:
                return general
            if self.source.has_changed():
                raise ModelError(f"these sizes need a plan of their own, but {self.source} has changed")
            return replace(self, shapes=self.shapes | fixed, example=example)._load_or_build(_silent)[0]

        overriding = None if self.fed else functools.lru_cache(_REMEMBERED_OVERRIDES)(self._overriding)
        return Dispatcher(self.backend, build, overriding), from_cache

    def _overriding(self, names: frozenset[str]) -> Dispatcher | None:
        if self.source.has_changed() or not names <= {
            each["name"] for each in declarations_of(self.source)["overridable"]
        }:
            return None
        return replace(self, fed=tuple(sorted(names))).dispatcher(_silent)[0]

    def _load_or_build(self, progress: Progress) -> tuple[Runnable, bool]:
        if compiled := self._load(self.example):
            return Executable(compiled, self.backend, self.threads), True
        # Imported here so that a start from the cache pays for none of them.
        from tilework.engine.segments import SegmentedModel
        from tilework.importer.loading import ModelFile
        from tilework.importer.models import NeedsSegments, import_model
        from tilework.importer.node_names import check_node_names

        progress("reading the model", 0, 1)
        if self.precision.kept:
            check_node_names(ModelFile(self.source.content).model.graph, self.precision.kept)
        try:
            graph = import_model(
                self.source.content, shapes=self.shapes, outputs=self.outputs, example=self.example, fed=self.fed
            )
        except NeedsSegments as needs:
            scope, inputs = needs.scope, needs.inputs
        else:
            if self.example and not all(each.holds(self.example) for each in graph.assumptions):
                raise ModelError("these sizes break an assumption")  # so a plan for them would be compiled in vain
            return self._build(graph, self.example, progress), False
        watchers, built = [progress], []

        def load(graph: "Graph", part: object) -> Executable:
            if not graph.uses_plugins and (compiled := self._load(part)):
                return Executable(compiled, self.backend, self.threads)
            built.append(True)
            return self._build(graph, part, watchers[-1])

        model = SegmentedModel(scope, inputs, load)
        model.prepare()
        watchers.append(_silent)
        return model, model.weight_bytes > 0 and not built

    def _key(self, part: object, level: str | None = None) -> str:
        """A level's key leaves out the cache sizes and the tuning of the machine that it was warmed on."""
        options = self.shapes, self.outputs, self.precision, self.fed, sorted(plugins.OPERATORS)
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
        return Executable(compiled, self.backend, self.threads)

    def _compile(self, graph: "Graph", backend: Backend, key: str, progress: Progress) -> Compiled:
        from tilework.engine.assembly import compile_graph

        compiled = compile_graph(graph, backend, progress)
        if not graph.uses_plugins:  # nothing would show that a user's code has changed
            plan_cache.store(key, compiled, self.source, graph.files, self.made_at)
        return compiled


def _silent(stage: str, done: int, total: int) -> None:
    pass
