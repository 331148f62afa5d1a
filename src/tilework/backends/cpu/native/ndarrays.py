"""The part of NumPy's C API that the model's entry uses, as `ndarraytypes.h` and `__multiarray_api.h` declare it.

It makes and reads an array in a fraction of the time that `numpy.empty` and the buffer protocol take.
"""

import ctypes
import importlib
from typing import Any

from tilework.backends.cpu.native.cpython import Object
from tilework.backends.cpu.native.types import FunctionPtr, Int32, Ptr, UInt8, native, structure
from tilework.system.capsules import capsule_pointer

_DENSE = 0x0001 | 0x0100  # NPY_ARRAY_C_CONTIGUOUS and NPY_ARRAY_ALIGNED
_EMPTY, _SET_HANDLER = 184, 304  # the places of `PyArray_Empty` and `PyDataMem_SetHandler` in the API's table


@structure
class ArrayFields(ctypes.Structure):
    """The start of `PyArrayObject_fields`, after the header that every Python object has."""

    data: Ptr[Any]
    nd: Int32
    dimensions: Ptr[int]
    strides: Ptr[int]
    base: Object
    descr: Object
    flags: Int32


@structure
class NumpyApi(ctypes.Structure):
    """What only the running process can tell about NumPy."""

    header_size: int  # of a Python object, which differs between builds
    empty: FunctionPtr[[Int32, Ptr[int], Object, Int32], Object]  # of rank, shape, a stolen dtype and Fortran order
    set_handler: FunctionPtr[[Object], Object]  # chooses the allocator of new arrays, and returns the one before


def numpy_api() -> NumpyApi:
    address = capsule_pointer(importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API, None)
    table = ctypes.cast(address, ctypes.POINTER(ctypes.c_void_p))
    return NumpyApi(header_size=object.__basicsize__, empty=table[_EMPTY], set_handler=table[_SET_HANDLER])


@native
def fields_of(api: NumpyApi, array: Object) -> Ptr[ArrayFields]:
    return Ptr[ArrayFields](Ptr[UInt8](array) + api.header_size)


@native
def is_dense(array: ArrayFields) -> bool:
    """Whether an array is aligned and contiguous, in row-major order."""
    return array.flags & _DENSE == _DENSE


@native
def element_count(rank: int, shape: Ptr[int]) -> int:
    count = 1
    for axis in range(rank):
        count *= shape[axis]
    return count
