"""Operators that make a tensor from attributes or from a shape."""

import math
from collections.abc import Sequence

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.graph.assumptions import assume_at_most
from tilework.graph.builder import Tensor, constant, from_sizes, iota
from tilework.graph.nodes import require
from tilework.importer.loading import element_type
from tilework.importer.registry import integers, operator, sizes


@operator("Constant")
def literal(
    *,
    value: np.ndarray | None = None,
    sparse_value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Tensor:
    forms = [(value, None), (sparse_value, None), (value_float, dtypes.float32), (value_floats, dtypes.float32)]
    forms += [(value_int, dtypes.int64), (value_ints, dtypes.int64)]
    given = [constant(content, dtype) for content, dtype in forms if content is not None]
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
    return expand(constant(np.float32(0) if value is None else value).reshape(()), shape)


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    target = sizes(shape, "shape")
    for size in target:
        assume_at_most(0, size, f"the shape {target} has a negative size")
    return x.broadcast(target)


@operator("Range", widens=True)
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    start, limit, delta = (x.reshape(()) for x in (start, limit, delta))
    require(delta.value is None or bool(delta.value != 0), "its step is zero")
    if dtypes.is_float(start.dtype) and (steps := ((limit - start) / delta).value) is not None:
        count: symbolic.Size = math.ceil(steps)
    else:
        (first,), (last,), (step,) = sizes(start, "start"), sizes(limit, "limit"), integers(delta, "step")
        count = symbolic.ceil_div(last - first, step) if step > 0 else symbolic.ceil_div(first - last, -step)
    return iota(symbolic.maximum(count, 0)).cast(start.dtype) * delta + start


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    diagonal = (iota(rows).along(0, 2) + k).equal(iota(columns))
    return diagonal.cast(x.dtype if dtype is None else element_type(dtype))
