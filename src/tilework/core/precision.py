"""What a user and a device ask of a graph's floats. Data only, since it is part of a cached plan's key."""

from collections.abc import Iterable
from dataclasses import dataclass

from tilework.core.errors import InputError
from tilework.core.target import GpuTarget, Target

NAMES = ("f32", "f16", "bf16")


@dataclass(frozen=True)
class Precision:
    name: str | None = None  # None keeps the model's types
    kept: tuple[str, ...] = ()  # the ONNX nodes that stay in float32
    device_has_float64: bool = True
    device_multiplies_halves: bool = False  # if not, only weights gain by being narrow

    @staticmethod
    def on(target: Target, name: str | None = None, kept: Iterable[str] = ()) -> "Precision":
        if name is not None and (not isinstance(name, str) or name not in NAMES):
            raise InputError(f"precision must be 'f32', 'f16', 'bf16' or None, not {name!r}")
        if isinstance(kept, str) or not isinstance(kept, Iterable):
            raise InputError(f"keep_float32 must be a list of node names, not {kept!r}")
        is_gpu, nodes = isinstance(target, GpuTarget), tuple(sorted(set(map(str, kept))))
        if nodes and name is None:
            raise InputError("keep_float32 needs a precision, from which it exempts the nodes")
        return Precision(name, nodes, not is_gpu or target.has("float64"), is_gpu)
