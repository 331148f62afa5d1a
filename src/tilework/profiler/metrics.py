"""The metrics that a user gives to a scope, or that a kernel's `launch_metadata` returns."""

import math
from collections.abc import Mapping
from numbers import Integral, Number, Real
from typing import Any

from tilework.core.errors import InputError
from tilework.profiler.frames import Metrics

_RESERVED = ("function", "stream")  # in Triton's launch metadata


def checked_metrics(metrics: object) -> Metrics:
    """Validate a user's metrics, and convert their values to plain Python types. This reads the tensors among them."""
    return {name: _plain(name, value) for name, value in _mapping(metrics).items()}


def launch_metrics(metadata: object) -> Metrics:
    """The metrics in a kernel's launch metadata. As in Proton, a value of another type, such as None, is left out."""
    kept = {name: x for name, x in _mapping(metadata).items() if isinstance(x, str | Number | list) or is_tensor(x)}
    return checked_metrics({name: x for name, x in kept.items() if name not in _RESERVED})


def split_off_tensors(metrics: object) -> tuple[Metrics, dict[str, Any]]:
    """Check the metrics that are not tensors. Return them, and the tensors unread."""
    given = {} if metrics is None else _mapping(metrics)
    tensors = {name: x for name, x in given.items() if is_tensor(x)}
    return checked_metrics({name: x for name, x in given.items() if name not in tensors}), tensors


def is_tensor(value: object) -> bool:
    return hasattr(value, "tolist") and not isinstance(value, str | Number)


def _mapping(metrics: object) -> Mapping[Any, Any]:
    if not isinstance(metrics, Mapping):
        raise InputError(f"metrics are a dict of values by name, not {metrics!r}")
    return metrics


def _plain(name: object, value: Any) -> str | float | list[float]:
    """A string, a number or a list of numbers. A tensor of one element is a number, and any other a flat list."""
    if isinstance(name, str) and isinstance(value, str):
        return value
    items = _flattened(value.tolist()) if is_tensor(value) else value if isinstance(value, list | tuple) else [value]
    if not (isinstance(name, str) and all(isinstance(x, Real) and math.isfinite(x) for x in items)):
        raise InputError(f"a metric has a name, and a string or finite numbers, not {name!r}: {value!r}")
    numbers = [int(x) if isinstance(x, Integral) else float(x) for x in items]
    return numbers if isinstance(value, list | tuple) or len(numbers) != 1 else numbers[0]


def _flattened(nested: Any) -> list[Any]:
    return [x for each in nested for x in _flattened(each)] if isinstance(nested, list) else [nested]
