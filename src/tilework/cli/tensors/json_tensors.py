"""Tensors as nested JSON lists. JSON has no element types, so numbers take the type of the input that they feed."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType

NON_FINITE = ("NaN", "Infinity", "-Infinity")  # written as strings, since strict JSON has no such numbers
LARGEST_EXACT_INTEGER = 2**53


@dataclass(frozen=True, slots=True)
class JsonTensor:
    """Nested lists from a JSON file, which have no element type yet."""

    values: Any

    def to_array(self, dtype: DType) -> np.ndarray:
        """Convert to an array.

        Raises ValueError, naming the element, if the lists are ragged or a number does not fit.
        """
        shape, elements = _flatten(self.values)
        if dtype == dtypes.string:
            return np.array(elements, object).reshape(shape)  # the model checks them
        if dtype not in dtypes.SUPPORTED:
            return self._to_narrow_array(dtype)
        low, high = _limits(dtype)
        is_float = dtypes.is_float(dtype)
        numbers = [_to_float(x, low, high) if is_float else _to_integer(x, low, high) for x in elements]
        if None in numbers:
            at = numbers.index(None)
            shown = json.dumps(elements[at])[:40]
            fault = f"does not fit {dtype}" if isinstance(elements[at], int | float) else "is not a number"
            raise ValueError(f"{shown}{_position(at, shape)} {fault}")
        return np.array(numbers, dtype).reshape(shape)

    def _to_narrow_array(self, dtype: DType) -> np.ndarray:
        import ml_dtypes

        is_float = "float" in dtype.name
        wide = self.to_array(dtypes.float32 if is_float else dtypes.int8)
        limits = (ml_dtypes.finfo if is_float else ml_dtypes.iinfo)(dtype)
        narrow = wide.astype(dtype)
        is_outside = (wide < float(limits.min)) | (wide > float(limits.max))
        is_kept = (narrow.astype(wide.dtype) == wide) | (np.isnan(narrow) & np.isnan(wide))  # some have no inf or NaN
        if (unfit := np.where(np.isfinite(wide), is_outside, ~is_kept)).any():
            at = int(unfit.argmax())
            raise ValueError(f"{wide.flat[at]!s}{_position(at, wide.shape)} does not fit {dtype}")
        return narrow


def parse_json(data: bytes) -> Any:
    """Parse JSON in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Raises ValueError if it is bad."""
    try:
        return json.loads(data, object_pairs_hook=_without_repeats, parse_float=_finite_float)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}") from None
    except UnicodeDecodeError:
        raise ValueError("it is not valid JSON: the text is not UTF-8") from None


def to_json(array: np.ndarray) -> Any:
    if not dtypes.is_float(array.dtype):
        return array.tolist()
    values = array.astype(object)
    for spelling, where in zip(NON_FINITE, (np.isnan(array), array == np.inf, array == -np.inf), strict=True):
        values[where] = spelling
    return values.tolist()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has {name!r} more than once")
    return dict(pairs)


def _finite_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text} does not fit any floating-point type")
    return number


def _flatten(values: Any) -> tuple[tuple[int, ...], list[Any]]:
    shape: tuple[int, ...] = ()
    level = [values]
    while level and isinstance(level[0], list):
        length = len(level[0])
        for at, row in enumerate(level):
            if not isinstance(row, list) or len(row) != length:
                found = f"has {len(row)}" if isinstance(row, list) else "is not a list"
                raise ValueError(f"the first row has {length} items, but the one{_position(at, shape)} {found}")
        shape += (length,)
        level = [item for row in level for item in row]
    return shape, level


def _position(flat_index: int, shape: tuple[int, ...]) -> str:
    return f" at {[int(i) for i in np.unravel_index(flat_index, shape)]}" if shape else ""


def _limits(dtype: DType) -> tuple[float, float]:
    if not dtypes.is_float(dtype):
        return dtypes.lowest(dtype), dtypes.highest(dtype)
    # Up to half a step beyond the largest float still rounds to it, and that is where its printed form lies.
    largest = np.finfo(dtype).max
    half_step = float(largest - np.nextafter(largest, dtype.type(0))) / 2
    limit = math.nextafter(float(largest) + half_step, 0)
    return -limit, limit


def _to_float(element: Any, low: float, high: float) -> float | None:
    if element in NON_FINITE or (isinstance(element, float) and not math.isfinite(element)):
        return float(element)
    return float(element) if isinstance(element, int | float) and low <= element <= high else None


def _to_integer(element: Any, low: float, high: float) -> int | None:
    if isinstance(element, float) and element.is_integer() and abs(element) < LARGEST_EXACT_INTEGER:
        element = int(element)
    return element if isinstance(element, int) and low <= element <= high else None
