"""Checked access to the settings in a model's file."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

from tilework.core.errors import ModelError

T = TypeVar("T")
_REQUIRED: Any = object()
_LARGEST_SIZE = 1 << 31
_LARGEST_NUMBER = 1e38  # fits float32


class Settings:
    """Named values from a file. A value of the wrong kind is a `ModelError` that names the setting.

    A null counts as a missing value. Without a default, that is an error too.
    """

    def __init__(self, values: Mapping[str, Any], origin: object, prefix: str = "") -> None:
        self.values, self.origin, self._prefix = values, origin, prefix
        self._read: set[str] = set()

    @classmethod
    def of_json(cls, path: Path) -> Settings:
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise ModelError(f"{path} does not hold a JSON object")
        return cls(values, path)

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def with_defaults(self, defaults: Mapping[str, Any]) -> Settings:
        """These settings, with defaults for those that the file leaves out. A null is not left out."""
        return Settings({**defaults, **self.values}, self.origin, self._prefix)

    def without_zeros(self, *names: str) -> Settings:
        """These settings, without those of the given names whose value is 0."""
        values = {name: value for name, value in self.values.items() if name not in names or value != 0}
        return Settings(values, self.origin, self._prefix)

    def section(self, name: str) -> Settings:
        """The settings in a nested object, which may be missing."""
        values = self._get(name, {}, lambda value: isinstance(value, dict), "an object")
        return Settings(values, self.origin, f"{self._prefix}{name}.")

    def under(self, prefix: str) -> Settings:
        """The settings whose names begin with `prefix`, named without it."""
        values = {name.removeprefix(prefix): value for name, value in self.values.items() if name.startswith(prefix)}
        return Settings(values, self.origin, self._prefix + prefix)

    def size(self, name: str, default: int = _REQUIRED, least: int = 1) -> int:
        def is_size(value: Any) -> bool:
            return type(value) is int and least <= value < _LARGEST_SIZE

        return int(self._get(name, default, is_size, f"an integer of at least {least}"))

    @overload
    def number(self, name: str, default: float = ...) -> float: ...
    @overload
    def number(self, name: str, default: None) -> float | None: ...
    def number(self, name: str, default: float | None = _REQUIRED) -> float | None:
        value = self._get(name, default, _is_positive, "a positive number")
        return None if value is None else float(value)

    def numbers(self, name: str, count: int) -> list[float]:
        def are_numbers(value: Any) -> bool:
            return isinstance(value, list) and len(value) == count and all(map(_is_positive, value))

        return list(self._get(name, _REQUIRED, are_numbers, f"a list of {count} positive numbers"))

    def flag(self, name: str, default: bool) -> bool:
        return bool(self._get(name, default, lambda value: isinstance(value, bool), "true or false"))

    def text(self, name: str, default: str = _REQUIRED) -> str:
        return str(self._get(name, default, lambda value: isinstance(value, str), "text"))

    def list_of(self, kind: type[T], name: str, count: int | None = None) -> list[T]:
        def is_list(value: Any) -> bool:
            return isinstance(value, list) and count in (None, len(value)) and all(type(x) is kind for x in value)

        return list(self._get(name, _REQUIRED, is_list, f"a list of {f'{count} ' if count else ''}{kind.__name__}"))

    def choice(self, name: str, choices: Collection[str], default: str = _REQUIRED) -> str:
        if (value := self.text(name, default)) not in choices:
            raise self.error(name, f"= {value!r} is not supported; these are: {', '.join(choices)}")
        return value

    def expect(self, name: str, *harmless: object) -> None:
        """Refuse a setting unless it is missing or has one of these values."""
        self._read.add(name)
        if name in self and self.values[name] not in harmless:
            raise self.error(name, f"= {reprlib.repr(self.values[name])} is not supported")

    def refuse_unread(self, *harmless: str) -> None:
        """Refuse any other setting that nothing has read, since it might change the result."""
        for name in sorted(self.values.keys() - self._read - set(harmless)):
            self.expect(name)

    def error(self, name: str, complaint: str) -> ModelError:
        return ModelError(f"{self.origin}: the setting {self._prefix}{name} {complaint}")

    def _get(self, name: str, default: Any, is_valid: Callable[[Any], bool], kind: str) -> Any:
        self._read.add(name)
        if (value := self.values.get(name)) is None:
            if default is _REQUIRED:
                raise self.error(name, "is missing")
            return default
        if not is_valid(value):
            raise self.error(name, f"must be {kind}, not {reprlib.repr(value)}")
        return value


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1 / _LARGEST_NUMBER < value < _LARGEST_NUMBER
