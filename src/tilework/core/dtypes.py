"""Element types. They are NumPy's own, so that arrays, tiles and graphs need no translation."""

import functools
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float16: DType = np.dtype(np.float16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)

SUPPORTED = (bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float16, float32, float64)
_CANONICAL = {dtype: dtype for dtype in SUPPORTED}

string: DType = np.dtype(object)


def canonical(dtype: DType) -> DType:
    """Return the object in SUPPORTED that equals `dtype`, so that `is` compares them. Any other type is left as it is.

    NumPy has equal types that are other objects: C's `int` on Windows, `long long` on Linux, and any unpickled one.
    """
    return _CANONICAL.get(dtype, dtype)


def itemsize(name: str) -> int:
    """The bytes in one element of the type with this name. It knows bfloat16, which NumPy does not."""
    return 2 if name == "bfloat16" else np.dtype(name).itemsize


def storage(dtype: DType) -> DType:
    """Return the type in which kernels see an array of `dtype`.

    A type that kernels lack, such as bfloat16, is seen as its bits, and a string as an int64 that stands for it.
    """
    return dtype if dtype in SUPPORTED else int64 if dtype == string else uint16 if dtype.itemsize == 2 else uint8


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f"


def is_bfloat16(dtype: DType) -> bool:
    """Whether a type is bfloat16. It goes by name, since NumPy lacks the type and ml_dtypes is slow to import."""
    return dtype.itemsize == 2 and dtype.name == "bfloat16"  # NumPy builds `name` anew each time


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_signed(dtype: DType) -> bool:
    return dtype.kind == "i"


@functools.cache
def lowest(dtype: DType) -> int | float:
    """Return the least value of a type, which is minus infinity for floats."""
    if dtype == bool_:
        return False
    return -np.inf if is_float(dtype) else int(np.iinfo(dtype).min)


@functools.cache
def highest(dtype: DType) -> int | float:
    """Return the greatest value of a type, which is infinity for floats."""
    if dtype == bool_:
        return True
    return np.inf if is_float(dtype) else int(np.iinfo(dtype).max)
