"""The options of a compile: all that decides its result besides the model and the target.

Data only, since a start from the cache needs it.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilework.core.errors import InputError
from tilework.core.target import GpuTarget, Target

_PRECISIONS = ("f32", "f16", "bf16")
Configuration = Mapping[str, Any]  # a kernel's tile sizes and other settings, by name
Operators = Mapping[tuple[str, str], Callable[..., Any]]  # custom operators for the importer, by domain and name
States = tuple[tuple[str, str], ...]  # outputs, each with the input that it is to overwrite in place

# What `tilework.operator` has defined outside any plugin. Entry points copy it into a compile's options.
PROCESS_OPERATORS: dict[tuple[str, str], Callable[..., Any]] = {}


def configuration_text(config: Configuration) -> str:
    return " ".join(f"{name}={value!r}" for name, value in config.items())


@dataclass(frozen=True)
class Tuning:
    """A method and its configuration. As a tuning record, it also says what was measured.

    `time` is in milliseconds for a kernel that is launched from Python. For a model's layer, it is relative to the time
    of the layer's default candidate. It changes no code, so it is left out of comparisons and cache keys.
    """

    method: str
    config: Configuration
    time: float = field(default=1, compare=False, repr=False)


Tunings = Mapping[str, Tuning]  # by the registry's `layer_key`


@dataclass(frozen=True, eq=False)
class Plugin:
    """A user's Python file, as it was when the compile began."""

    path: Path
    text: bytes
    is_self_contained: bool  # it imports and reads nothing of the user's, so that its text says all that it does


@dataclass(frozen=True)
class Precision:
    """The precision that a graph's floats are to have, as the user and the device ask for it."""

    name: str | None = None  # None keeps the model's types
    kept: tuple[str, ...] = ()  # the ONNX nodes that stay in float32
    device_has_float64: bool = True
    device_multiplies_halves: bool = False  # if not, only weights gain by being narrow

    @staticmethod
    def on(target: Target, name: str | None = None, kept: Iterable[str] = ()) -> "Precision":
        if name is not None and (not isinstance(name, str) or name not in _PRECISIONS):
            raise InputError(f"precision must be 'f32', 'f16', 'bf16' or None, not {name!r}")
        if isinstance(kept, str) or not isinstance(kept, Iterable):
            raise InputError(f"keep_float32 must be a list of node names, not {kept!r}")
        is_gpu, nodes = isinstance(target, GpuTarget), tuple(sorted(set(map(str, kept))))
        if nodes and name is None:
            raise InputError("keep_float32 needs a precision, from which it exempts the nodes")
        return Precision(name, nodes, not is_gpu or target.has("float64"), is_gpu)


@dataclass(frozen=True)
class CompileOptions:
    """The options of one compile.

    An entry point makes them from its arguments and the environment, and no later stage reads either.
    """

    shapes: Mapping[str, int] = field(default_factory=dict)  # the named dimensions that are fixed
    outputs: tuple[str, ...] | None = None  # None for the model's own
    precision: Precision = field(default_factory=Precision)
    winograd: bool = True
    plugins: tuple[Plugin, ...] = ()
    operators: Operators = field(default_factory=dict)  # besides those of the plugins
    tunings: Tunings = field(default_factory=dict)
    dump: Path | None = None  # the folder that receives each stage's result
    # A request that the model's general plan cannot serve gets a plan with some of these set.
    example: Mapping[str, int] = field(default_factory=dict)  # sizes that speculative shape guards must hold for
    fed: tuple[str, ...] = ()  # initializers that are inputs instead
    declared: Mapping[str, tuple[int | str, ...] | None] = field(default_factory=dict)  # in place of the file's shapes
    states: States = ()

    @property
    def fingerprint(self) -> tuple[object, ...]:
        """The form of these options that goes into a plan's cache key.

        The tunings are left out, since they go with the machine.
        """
        plugins = [(str(each.path), hashlib.sha256(each.text).hexdigest()) for each in self.plugins]
        importing = self.shapes, self.outputs, self.example, self.fed, self.declared, sorted(self.operators)
        return *importing, self.states, self.precision, self.winograd, plugins
