"""Recycles the memory of a plan's large results, through NumPy's interface for allocators (NEP 49).

The C library gives a long run of freed memory back to the system. A model with large results, such as a key-value
cache, would then take a page fault for each of their pages in every run, which costs more than writing them. So each
result has a *recycler*, which keeps the memory of the last such array that was dropped. Arrays still own their data.

NumPy calls these functions with the GIL held.
"""

import ctypes
import importlib
from typing import Annotated, Any

from tilework.backends.cpu.native import cpython as py
from tilework.backends.cpu.native import system
from tilework.backends.cpu.native.cpython import Object
from tilework.backends.cpu.native.intrinsics import size_of
from tilework.backends.cpu.native.types import NULL, FixedArray, FunctionPtr, Ptr, UInt8, native, structure
from tilework.system.capsules import capsule_pointer

SMALLEST_RECYCLED = 64 << 10  # bytes
_SMALLEST_HUGE = 4 << 20  # bytes; from here on NumPy's own allocator asks for huge pages too
_HEADER = 64  # bytes before an array's data, which hold the size of the whole block
_HEADROOM = 8  # a new block is larger by this fraction, for a result that grows from run to run
_SLACK = 2  # a block serves an array that is up to this many times smaller
_SET_HANDLER = 304  # the place of `PyDataMem_SetHandler` in the table of NumPy's C API

SetHandler = FunctionPtr[[Object], Object]


@structure
class Recycler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`, version 1, and then a field of our own. Its `context` points to itself."""

    name: Annotated[FixedArray[UInt8], 127]
    version: UInt8
    context: Ptr[Any]
    malloc: FunctionPtr[[Ptr[Any], int], Ptr[Any]]
    calloc: FunctionPtr[[Ptr[Any], int, int], Ptr[Any]]
    realloc: FunctionPtr[[Ptr[Any], Ptr[Any], int], Ptr[Any]]
    free: FunctionPtr[[Ptr[Any], Ptr[Any], int], None]
    spare: Ptr[int]  # a block that no array uses, or null


def set_handler_address() -> int:
    """The address of the NumPy function that makes a handler the current one, and returns the one before."""
    table = capsule_pointer(importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API, None)
    return int(ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p))[_SET_HANDLER])


@native
def new_recycler() -> Object:
    """Return a recycler in the capsule that NumPy takes. Each of its arrays keeps that alive."""
    made = Ptr[Recycler](system.calloc(1, size_of(Recycler)))
    if not made:
        return py.PyErr_NoMemory()
    recycler = made[0]
    system.strcpy(recycler.name, b"tilework")
    recycler.version, recycler.context = 1, made
    recycler.malloc = FunctionPtr[[Ptr[Any], int], Ptr[Any]](_allocate)
    recycler.calloc = FunctionPtr[[Ptr[Any], int, int], Ptr[Any]](_allocate_zeros)
    recycler.realloc = FunctionPtr[[Ptr[Any], Ptr[Any], int], Ptr[Any]](_reallocate)
    recycler.free = FunctionPtr[[Ptr[Any], Ptr[Any], int], None](_keep)
    capsule = py.PyCapsule_New(made, b"mem_handler", FunctionPtr[[Object], None](_destroy))
    if not capsule:
        system.free(made)
    return capsule


@native
def _destroy(capsule: Object) -> None:
    recycler = Ptr[Recycler](py.PyCapsule_GetPointer(capsule, b"mem_handler"))
    _replace_spare(recycler[0], NULL)
    system.free(recycler)


@native
def _allocate(context: Ptr[Any], size: int) -> Ptr[Any]:
    recycler, needed = Ptr[Recycler](context)[0], _HEADER + size
    block = recycler.spare
    if block and needed <= block[0] <= _SLACK * needed:
        recycler.spare = NULL
    else:
        _replace_spare(recycler, NULL)  # the old one goes first, since the two may not fit together
        block = _new_block(needed + needed // _HEADROOM)
        if not block:
            block = _new_block(needed)
    return Ptr[Any](block) + _HEADER if block else NULL


@native
def _allocate_zeros(context: Ptr[Any], count: int, size: int) -> Ptr[Any]:
    data = _allocate(context, count * size)
    return system.memset(data, 0, count * size) if data else NULL


@native
def _reallocate(context: Ptr[Any], old: Ptr[Any], size: int) -> Ptr[Any]:
    data = _allocate(context, size)
    if data and old:
        system.memcpy(data, old, min(size, Ptr[int](old - _HEADER)[0] - _HEADER))
        system.free(old - _HEADER)
    return data


@native
def _keep(context: Ptr[Any], data: Ptr[Any], size: int) -> None:
    if data:
        _replace_spare(Ptr[Recycler](context)[0], Ptr[int](data - _HEADER))


@native
def _replace_spare(recycler: Recycler, block: Ptr[int]) -> None:
    system.free(recycler.spare)
    recycler.spare = block


@native
def _new_block(size: int) -> Ptr[int]:
    block = Ptr[int](system.allocate_lines(size) if size > 0 else NULL)  # or else the size has overflowed
    if block:
        block[0] = size
        if size >= _SMALLEST_HUGE:
            system.prefer_huge_pages(block, size)
    return block
