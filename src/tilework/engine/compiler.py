"""`tilework.compile`: from a model's source to a `Model`, through the cache."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from tilework.core.errors import InputError, ModelError
from tilework.core.precision import Precision
from tilework.core.progress import Progress, silent
from tilework.core.shortage import memory_errors
from tilework.core.target import GpuTarget
from tilework.engine.building import Builder, PlanMaker
from tilework.engine.executable import Executable, checked_threads
from tilework.engine.identity import Source
from tilework.engine.model import Model, Recipe
from tilework.engine.tuning import choices
from tilework.runtime import cache
from tilework.runtime.backend import Backend, find_backend

_GPU_LANES = 2  # one request's copies overlap another's kernels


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
    winograd: bool = True,
) -> Model:
    """Compile an ONNX model, given as a path, as bytes or as a `ModelProto`.

    `device` is "cpu" unless TILEWORK_DEVICE names another. `threads` caps the workers. With the `hint` "latency" they
    share each request, and with "throughput" each takes a request of its own. `shapes` fixes named dimensions.
    `outputs` picks any of the model's tensors, by name, in place of its own outputs. `precision` is "f32", "f16" or
    "bf16", and None keeps the model's types. `keep_float32` names nodes that it must leave alone. With `winograd`
    false, no convolution goes by Winograd's method.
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
        winograd=winograd,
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


@memory_errors()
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
    winograd: bool = True,
    progress: Progress | None = None,
    plan_maker: PlanMaker | None = None,
    warm: Sequence[str] = (),
) -> ReportingModel:
    """`plan_maker` takes the place of the cache and the compiler, for a tool that wants to see each graph.

    `warm` names CPU levels. Every plan is then made anew, and is also made for each of those and left in the cache.
    """
    cap = checked_threads(threads)
    if hint not in ("latency", "throughput"):
        raise InputError(f"hint must be 'latency' or 'throughput', not {hint!r}")
    if shapes is not None and not isinstance(shapes, Mapping):
        raise InputError(f"shapes must be a dict of sizes by dimension name, not {shapes!r}")
    if isinstance(outputs, str):
        raise InputError(f"outputs must be a list of names, as in [{outputs!r}]")
    if winograd not in (True, False):
        raise InputError(f"winograd must be True or False, not {winograd!r}")
    backend = find_backend(device) if winograd else _without_winograd(find_backend(device))
    sizes, names = dict(shapes or {}), None if outputs is None else list(outputs)
    workers = backend.workers(cap)
    lanes, each = (workers if backend.in_place else _GPU_LANES, 1) if hint == "throughput" else (1, cap)
    floats, source = Precision.on(backend.target, precision, keep_float32), Source.of(source)
    tuning_key = cache.key("tuning", source.digest, precision, backend.target)
    winners = choices.load_winners(tuning_key)
    builder = Builder(source, sizes, names, floats, winners, backend, each, plan_maker, tuple(warm))

    def recipe() -> Recipe:
        if source.has_changed():
            raise ModelError(f"cannot pickle the model, since {source} has changed or gone")
        return _compile_again, (source, floats.kept, winograd, device, threads, precision, hint, sizes, names)

    dispatcher, from_cache = builder.dispatcher(progress or silent)
    model = ReportingModel(dispatcher, lanes, recipe)
    model.threads, model.device_name, model.from_cache = workers, backend.description, from_cache
    model.tuning_key = tuning_key
    return model


def _without_winograd(backend: Backend) -> Backend:
    """The switch is part of the target, and so of every cache key."""
    if isinstance(backend.target, GpuTarget):
        return backend
    from tilework.backends.cpu.backend import CpuBackend

    return CpuBackend(replace(backend.target, winograd=False))


def _compile_again(source: Source, kept: Sequence[str], winograd: bool, *options: Any) -> Model:
    if source.has_changed():
        raise ModelError(f"cannot unpickle the model, since {source} is missing or is not the file that was compiled")
    return compile(source, *options, keep_float32=kept, winograd=winograd)
