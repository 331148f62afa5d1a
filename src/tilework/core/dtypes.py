"""Element types. They are NumPy's own, so that arrays, tiles and graphs need no translation."""

from importlib import import_module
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

string: DType = np.dtype(object)


def named(name: str) -> DType:
    """The type of this name. `ml_dtypes`, which is slow to import, is asked only for what NumPy lacks."""
    found: DType = np.dtype(
        name if name == "object" or hasattr(np, name) else getattr(import_module("ml_dtypes"), name)
    )
    return found


def storage(dtype: DType) -> DType:
    """What kernels see of a type: the bits of one that they lack, such as bfloat16, and a number for each string."""
    return dtype if dtype in SUPPORTED else int64 if dtype == string else uint16 if dtype.itemsize == 2 else uint8


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f"


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_signed(dtype: DType) -> bool:
    return dtype.kind == "i"


def lowest(dtype: DType) -> int | float:
    """The value that no other is below: minus infinity for floats."""
    if dtype == bool_:
        return False
    return -np.inf if is_float(dtype) else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> int | float:
    """The value that no other is above: infinity for floats."""
    if dtype == bool_:
        return True
    return np.inf if is_float(dtype) else int(np.iinfo(dtype).max)
