"""Operators that make a tensor from attributes or from a shape."""

from collections.abc import Sequence

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.core.errors import require
from tilework.graph.builder import Tensor, from_sizes, iota
from tilework.graph.guards import guard_at_most
from tilework.importer.data_dependent_sizes import NeedsHost, known_sizes, sizes
from tilework.importer.element_types import CarriedTensor, convert, element_type, from_array, type_of
from tilework.importer.registry import operator


@operator("Constant")
def literal(
    *,
    value: np.ndarray | None = None,
    sparse_value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Tensor:
    if value_string is not None or value_strings is not None or (value is not None and value.dtype == dtypes.string):
        raise NeedsHost
    forms = [(value, None), (sparse_value, None), (value_float, dtypes.float32), (value_floats, dtypes.float32)]
    forms += [(value_int, dtypes.int64), (value_ints, dtypes.int64)]
    given = [from_array(np.asarray(content, dtype)) for content, dtype in forms if content is not None]
    require(len(given) == 1, "it must have exactly one value")
    return given[0]


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return from_sizes(x.shape[start:end])


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return from_sizes(x.size)


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    fill = from_array(np.zeros((), np.float32) if value is None else value.reshape(()))
    return CarriedTensor(expand(fill, shape), fill.declared) if isinstance(fill, CarriedTensor) else expand(fill, shape)


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    target = sizes(shape, "shape")
    for size in target:
        guard_at_most(0, size, f"the shape {target} has a negative size")
    return x.broadcast(target)


@operator("Range", widens=True)
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    start, limit, delta = (x.reshape(()) for x in (start, limit, delta))
    require(delta.value is None or bool(delta.value != 0), "its step is zero")
    first, last, step = (known_sizes(x) for x in (start, limit, delta))
    if first and last and step and isinstance(step[0], int):
        count = symbolic.ceil_div((last[0] - first[0]) * (1 if step[0] > 0 else -1), abs(step[0]))
    elif dtypes.is_float(start.dtype):
        # A quotient just above a whole number would round down to it in float32, and lose the last element.
        steps = (limit - start).cast(dtypes.float64) / delta.cast(dtypes.float64)
        (count,) = sizes(steps.apply("ceil").clip(low=0).cast(dtypes.int64), "length")
    else:
        span, stride = limit.cast(dtypes.int64) - start.cast(dtypes.int64), delta.cast(dtypes.int64)
        (count,) = sizes(((span + stride - stride.clip(-1, 1)) / stride).clip(low=0), "length")
    return iota(symbolic.maximum(count, 0)).cast(start.dtype) * delta + start


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    diagonal = (iota(rows).along(0, 2) + k).equal(iota(columns))
    return convert(diagonal, type_of(x) if dtype is None else element_type(dtype))
