"""Python numbers that have an element type, as a number has in Triton once it is assigned to a name.

They promote as scalars do. They are still constants, so they also serve as sizes, axes and bounds of unrolled loops.
"""

import functools
import math
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType

_INTEGERS = (dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64)
_FLOAT32_RANGE = (2.0**-126, float(np.finfo(np.float32).max))


class TypedNumber:
    """An `int` or `float` with a `dtype`.

    Its own operators are Python's, so that code which works out shapes is not affected. The frontend applies the type.
    """

    dtype: DType
    exact: int | None = None  # if sums and products wrapped to give this number, what they come to in an address


class _TypedInt(TypedNumber, int):
    pass


class _TypedFloat(TypedNumber, float):
    pass


def with_type(number: int | float, dtype: DType) -> Any:
    made = _TypedFloat(number) if dtypes.is_float(dtype) else _TypedInt(number)
    made.dtype = dtype
    return made


@functools.lru_cache(1024)
def _typed_integer(number: int) -> Any:
    fitting = (dtype for dtype in _INTEGERS if dtypes.lowest(dtype) <= number <= dtypes.highest(dtype))
    return next((with_type(number, dtype) for dtype in fitting), number)


def typed(value: Any) -> Any:
    """Give a Python number, or each one in a tuple, the first of Triton's types that holds it."""
    if type(value) is int:
        return _typed_integer(value)
    if type(value) is float:
        fits = value == 0 or not math.isfinite(value) or _FLOAT32_RANGE[0] <= abs(value) <= _FLOAT32_RANGE[1]
        return with_type(value, dtypes.float32 if fits else dtypes.float64)
    return _map_tuple(typed, value) if isinstance(value, tuple) else value


def untyped(value: Any) -> Any:
    """The inverse of `typed`."""
    if isinstance(value, _TypedInt | _TypedFloat):
        return int(value) if isinstance(value, int) else float(value)
    return _map_tuple(untyped, value) if isinstance(value, tuple) else value


def is_same_constant(a: Any, b: Any) -> bool:
    """Whether two values are one object, or equal numbers that differ at most in that only one has a type."""
    if not isinstance(a, TypedNumber) and not isinstance(b, TypedNumber):
        return a is b
    a, b = typed(a), typed(b)
    return type(a) is type(b) and (a.dtype, a.exact, repr(a)) == (b.dtype, b.exact, repr(b))  # repr shows -0.0


def _map_tuple(change: Any, items: tuple[Any, ...]) -> tuple[Any, ...]:
    """Change each item of a tuple or named tuple. Other subclasses, and tuples that stay the same, are not copied."""
    changed = list(map(change, items))
    if all(new is old for new, old in zip(changed, items, strict=True)):
        return items
    return tuple(changed) if type(items) is tuple else getattr(items, "_make", lambda _: items)(changed)
