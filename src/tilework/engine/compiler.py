"""`tilework.compile`: from a model's source to a `Model`, through the cache."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilework.core import plugins
from tilework.core.errors import InputError, ModelError
from tilework.core.precision import Precision
from tilework.engine import choices, plan_cache
from tilework.engine.executable import Executable
from tilework.engine.model import Model, Runnable
from tilework.engine.plan import Compiled
from tilework.engine.variants import Dimensions
from tilework.runtime import cache, dump
from tilework.runtime.backend import Backend, find_backend

if TYPE_CHECKING:
    from tilework.engine.segments import SegmentedModel
    from tilework.graph.graph import Graph

Progress = Callable[[str, int, int], None]
PlanMaker = Callable[["Graph", Backend, int | None], Executable]


def compile(
    source: Any,
    device: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    *,
    shapes: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
    keep_float32: Sequence[str] = (),
) -> Model:
    """Compile an ONNX model, given as a path, as bytes or as a `ModelProto`.

    `device` is "cpu" unless TILEWORK_DEVICE names another. `threads` caps the workers of a run. `shapes` fixes named
    dimensions. `outputs` picks any of the model's tensors, by name, in place of its own outputs. `precision` is
    "f32", "f16" or "bf16", and None keeps the model's types. `keep_float32` names nodes that it must leave alone.
    """
    return compile_model(
        source,
        device=device,
        threads=threads,
        precision=precision,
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
        return self._executable.weight_bytes

    @property
    def host_nodes(self) -> list[str]:
        """The nodes that have run on the host so far."""
        return [name for each in self._variants.plans for name in getattr(each, "host_nodes", ())]

    @property
    def arena_bytes(self) -> int:
        return self._executable.largest_arena


def compile_model(
    source: Any,
    *,
    device: str | None = None,
    threads: int | None = None,
    shapes: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    keep_float32: Sequence[str] = (),
    progress: Progress | None = None,
    plan_maker: PlanMaker | None = None,
) -> ReportingModel:
    """`plan_maker` takes the place of the cache and the compiler, for a tool that wants to see each graph."""
    if threads is not None and (not isinstance(threads, Integral) or threads < 1):
        raise InputError(f"threads must be a positive integer or None, not {threads!r}")
    if shapes is not None and not isinstance(shapes, Mapping):
        raise InputError(f"shapes must be a dict of sizes by dimension name, not {shapes!r}")
    if isinstance(outputs, str):
        raise InputError(f"outputs must be a list of names, as in [{outputs!r}]")
    found, cap = find_backend(device), None if threads is None else int(threads)
    names = None if outputs is None else list(outputs)
    floats, (source, identity) = Precision.on(found.target, precision, keep_float32), _identify(source)
    tuning_key = cache.key("tuning", identity, precision, found.target)
    winners = choices.load_winners(tuning_key)
    request = _Request(source, identity, dict(shapes or {}), names, found, cap, plan_maker, floats, winners)
    general, from_cache = request.load_or_build(progress or _silent)
    if not isinstance(general, Executable) or not general.plan.assumptions:
        request = replace(request, source=None)  # it is never needed again, and may be large

    def build(fixed: Dimensions, example: Dimensions) -> Runnable:
        if not fixed and not example:
            return general
        if _identify(request.source)[1] != request.identity:
            raise ModelError(f"these sizes need a plan of their own, but {request.source} has changed")
        return replace(request, shapes=request.shapes | fixed, example=example).load_or_build(_silent)[0]

    model = ReportingModel(general.inputs, general.outputs, found, build)
    model.threads, model.device_name, model.from_cache = found.workers(cap), found.description, from_cache
    model.tuning_key = tuning_key
    return model


@dataclass(frozen=True)
class _Request:
    source: Any
    identity: list[Any]
    shapes: dict[str, int]
    outputs: list[str] | None
    backend: Backend
    threads: int | None
    plan_maker: PlanMaker | None
    precision: Precision
    winners: choices.Winners
    example: dict[str, int] = field(default_factory=dict)

    def load_or_build(self, progress: Progress) -> tuple["Executable | SegmentedModel", bool]:
        if compiled := self._load(self.example):
            return Executable(compiled, self.backend, self.threads), True
        # Imported here so that a start from the cache pays for none of them.
        from tilework.engine.segments import SegmentedModel
        from tilework.importer.loading import ModelFile
        from tilework.importer.models import NeedsSegments, import_model
        from tilework.importer.node_names import check_node_names

        progress("reading the model", 0, 1)
        if self.precision.kept:
            check_node_names(ModelFile(self.source).model.graph, self.precision.kept)
        try:
            graph = import_model(self.source, shapes=self.shapes, outputs=self.outputs, example=self.example)
        except NeedsSegments as needs:
            scope, inputs = needs.scope, needs.inputs
        else:
            return self._build(graph, self.example, progress), False
        request, watchers, built = replace(self, source=None), [progress], []

        def load(graph: "Graph", part: object) -> Executable:
            if not graph.uses_plugins and (compiled := request._load(part)):
                return Executable(compiled, request.backend, request.threads)
            built.append(True)
            return request._build(graph, part, watchers[-1])

        model = SegmentedModel(scope, inputs, load)
        model.prepare()
        watchers.append(_silent)
        return model, model.weight_bytes > 0 and not built

    def _key(self, part: object) -> str:
        options = self.shapes, self.outputs, sorted(plugins.OPERATORS), self.precision, self.winners
        return cache.key("plan", self.identity, options, part, self.backend.target)

    def _load(self, part: object) -> Compiled | None:
        return None if dump.enabled() or self.plan_maker else plan_cache.load(self._key(part), self.backend)

    def _build(self, graph: "Graph", part: object, progress: Progress) -> Executable:
        from tilework.engine.assembly import compile_graph

        graph = replace(graph, precision=self.precision)
        with choices.following(self.winners):
            if self.plan_maker:
                return self.plan_maker(graph, self.backend, self.threads)
            compiled = compile_graph(graph, self.backend, progress)
        if not graph.uses_plugins:  # nothing would show that a user's code has changed
            plan_cache.store(self._key(part), compiled, graph.files)
        return Executable(compiled, self.backend, self.threads)


def _identify(source: Any) -> tuple[Any, list[Any]]:
    """The source in a form that the caller cannot change later, and what stands for its contents in a cache key."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).absolute()
        try:
            return path, [str(path), plan_cache.file_identity(path)]
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {source}: {getattr(error, 'strerror', error)}") from None
    if type(source).__name__ == "ModelProto":
        try:
            source = source.SerializeToString()
        except Exception:  # protobuf's own error type differs between its implementations
            raise InputError("a model of over 2 GB must be saved with external data, and given by its path") from None
    if not isinstance(source, bytes | bytearray | memoryview):
        raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    return bytes(source), [hashlib.sha256(source).hexdigest()]


def _silent(stage: str, done: int, total: int) -> None:
    pass
