"""Records the globals and attributes that a kernel reads as it is traced, so that a change never runs stale code."""

import dataclasses
import enum
from collections.abc import Callable
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

from tilework.language.constants import unwrapped

# Immutable types. A module counts, because each attribute that a kernel takes from one is recorded separately.
_PLAIN = (NoneType, int, float, str, bytes, range, enum.Enum, np.number, np.bool_, np.dtype, ModuleType)
_READ_ANYTHING = (getattr, hasattr, vars, globals, eval, open)


def is_ours(module: str | None) -> bool:
    """Whether a module is part of Tilework. Its names are taken never to change."""
    return (module or "").partition(".")[0] == "tilework"


def may_be_rebound(owner: object, name: str) -> bool:
    """Whether an attribute may change even if its owner is immutable, and so must be recorded by itself.

    That holds for a user's module, and for a property or method of a user's frozen class.
    """
    if isinstance(owner, ModuleType):
        return not is_ours(owner.__name__)
    package = type(owner).__module__.partition(".")[0]
    return package not in ("builtins", "numpy", "tilework") and name not in getattr(owner, "_fields", ())


class Reads:
    """What one trace read from outside the kernel: each name with its value, and whether all values are immutable."""

    def __init__(self) -> None:
        self.names: dict[tuple[int, str], tuple[Callable[[str], Any], Any]] = {}
        self.all_fixed = True

    def note_name(self, owner: object, getter: Callable[[str], Any], name: str, value: Any) -> None:
        """Record that `getter(name)` gave `value`."""
        self.names[id(owner), name] = getter, value
        self.note_value(value)

    def note_value(self, value: Any) -> None:
        self.all_fixed = self.all_fixed and _is_fixed(value)

    def surely_unchanged(self) -> bool:
        """Whether the trace is certain to be still valid: every name is bound to the same, immutable value.

        It is never true after reading a list, an object or a plain function, which can change with no name rebound.
        """
        return self.all_fixed and all(getter(name) is value for (_, name), (getter, value) in self.names.items())


def _is_fixed(value: Any) -> bool:
    """Whether a value is deeply immutable, so that the same object always traces to the same code."""
    value = unwrapped(value)
    if isinstance(value, tuple | frozenset):
        return all(map(_is_fixed, value))
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        package = (value.__module__ or "").partition(".")[0]
        trusted = package in ("builtins", "math", "tilework") or (package == "numpy" and isinstance(value, type))
        return trusted and value not in _READ_ANYTHING
    if dataclasses.is_dataclass(value):
        frozen = vars(type(value)).get("__dataclass_params__")
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return bool(frozen and frozen.frozen) and not callable(value) and all(map(_is_fixed, fields))
    # A kernel notes what its body reads as it is inlined.
    if any(base.__module__ == "tilework.language.jit" for base in type(value).__mro__):
        function = value.__wrapped__
        return _is_fixed((function.__defaults__, *(function.__kwdefaults__ or {}).values()))
    return isinstance(value, _PLAIN)


current_reads: ContextVar[Reads | None] = ContextVar("reads", default=None)
