"""`tilework.compile`: from a model's source to a `Model`, through the cache."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from tilework.core import dtypes
from tilework.core.errors import InputError, ModelError
from tilework.engine import plan_cache
from tilework.engine.executable import Executable
from tilework.engine.model import Model
from tilework.engine.plan import Compiled
from tilework.runtime import cache, dump
from tilework.runtime.backend import Backend, find_backend

Progress = Callable[[str, int, int], None]


def compile(
    source: Any,
    device: str | None = None,
    threads: int | None = None,
    *,
    shapes: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
) -> Model:
    """Compile an ONNX model, given as a path, as bytes or as a `ModelProto`.

    `device` is "cpu" unless TILEWORK_DEVICE names another. `threads` caps the workers of a run. `shapes` fixes named
    dimensions. `outputs` picks any of the model's tensors, by name, in place of its own outputs.
    """
    return compile_model(source, device=device, threads=threads, shapes=shapes, outputs=outputs)


class ReportingModel(Model):
    """A model with the figures that the command line shows."""

    threads: int
    device_name: str
    from_cache: bool

    @property
    def weight_bytes(self) -> int:
        return self._executable.weight_bytes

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
    progress: Progress | None = None,
) -> ReportingModel:
    if threads is not None and (not isinstance(threads, Integral) or threads < 1):
        raise InputError(f"threads must be a positive integer or None, not {threads!r}")
    if shapes is not None and not isinstance(shapes, Mapping):
        raise InputError(f"shapes must be a dict of sizes by dimension name, not {shapes!r}")
    if isinstance(outputs, str):
        raise InputError(f"outputs must be a list of names, as in [{outputs!r}]")
    found, cap = find_backend(device), None if threads is None else int(threads)
    request = _Request(*_identify(source), dict(shapes or {}), None if outputs is None else list(outputs), found)
    compiled, from_cache = request.load_or_build(progress or _silent)
    if not compiled.plan.assumptions:
        request = replace(request, source=None)  # it is never needed again, and may be large

    def specialise(fixed: dict[str, int]) -> Executable:
        if _identify(request.source)[1] != request.identity:
            raise ModelError(f"these sizes need a plan of their own, but {request.source} has changed")
        return Executable(replace(request, shapes=request.shapes | fixed).load_or_build(_silent)[0], found, cap)

    model = ReportingModel(Executable(compiled, found, cap), specialise)
    model.threads, model.device_name, model.from_cache = found.workers(cap), found.description, from_cache
    return model


@dataclass(frozen=True)
class _Request:
    source: Any
    identity: list[Any]
    shapes: dict[str, int]
    outputs: list[str] | None
    backend: Backend

    def load_or_build(self, progress: Progress) -> tuple[Compiled, bool]:
        key = cache.key("plan", self.identity, self.shapes, self.outputs, self.backend.target)
        if not dump.enabled() and (compiled := plan_cache.load(key, self.backend)):
            return compiled, True
        compiled, files = self._build(progress)
        plan_cache.store(key, compiled, files)
        return compiled, False

    def _build(self, progress: Progress) -> tuple[Compiled, Sequence[Path]]:
        # Imported here so that a start from the cache pays for none of them.
        from tilework.engine.assembly import assemble
        from tilework.graph.passes import optimize
        from tilework.importer import import_model

        progress("reading the model", 0, 1)
        graph = import_model(self.source, shapes=self.shapes, outputs=self.outputs)
        progress("optimizing the graph", 0, 1)
        graph = optimize(graph, activations=dtypes.int8 if self.backend.target.byte_dot == "sdot" else dtypes.uint8)
        return assemble(graph, self.backend, progress), graph.files


def _identify(source: Any) -> tuple[Any, list[Any]]:
    """The source in a form that the caller cannot change later, and what stands for its contents in a cache key."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).absolute()
        try:
            return path, [str(path), plan_cache.file_identity(path)]
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {source}: {getattr(error, 'strerror', error)}") from None
    if type(source).__name__ == "ModelProto":
        source = source.SerializeToString()
    if not isinstance(source, bytes | bytearray | memoryview):
        raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    return bytes(source), [hashlib.sha256(source).hexdigest()]


def _silent(stage: str, done: int, total: int) -> None:
    pass
