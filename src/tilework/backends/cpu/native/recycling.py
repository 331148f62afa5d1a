"""Recycles the memory of a plan's large results, through NumPy's interface for allocators (NEP 49).

The C library gives a long run of freed memory back to the system. A model with large results, such as a key-value
cache, would then take a page fault for each of their pages in every run, which costs more than writing them. So each
result has a *recycler*, which keeps the memory of the last such array that was dropped. Arrays still own their data.

Each array keeps its recycler alive. So an execution context holds a recycler through an *owner*, whose end stops the
recycling: an array that outlives the context must not keep the memory of others.

NumPy calls these functions with the GIL held.
"""

import ctypes
from typing import Annotated, Any

from tilework.backends.cpu.native import cpython as py
from tilework.backends.cpu.native import system
from tilework.backends.cpu.native.cpython import Object
from tilework.backends.cpu.native.intrinsics import size_of
from tilework.backends.cpu.native.types import NULL, FixedArray, FunctionPtr, Ptr, UInt8, native, structure

SMALLEST_RECYCLED = 64 << 10  # bytes
_SMALLEST_HUGE = 4 << 20  # bytes; from here on NumPy's own allocator asks for huge pages too
_HEADER = 64  # bytes before an array's data, which hold the size of the whole block
_HEADROOM = 8  # once a result has grown from one run to the next, a new block is larger by this fraction
_SLACK = 2  # a block serves an array that is up to this many times smaller


@structure
class Recycler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`, version 1, and then fields of our own. Its `context` points to itself."""

    name: Annotated[FixedArray[UInt8], 127]
    version: UInt8
    context: Ptr[Any]
    malloc: FunctionPtr[[Ptr[Any], int], Ptr[Any]]
    calloc: FunctionPtr[[Ptr[Any], int, int], Ptr[Any]]
    realloc: FunctionPtr[[Ptr[Any], Ptr[Any], int], Ptr[Any]]
    free: FunctionPtr[[Ptr[Any], Ptr[Any], int], None]
    spare: Ptr[int]  # a block that no array uses, or null
    last_size: int  # of the latest array, or 0
    has_owner: bool


@native
def new_owner() -> Object:
    """Make a recycler, and return its owner: a capsule that holds a reference to the handler."""
    handler = _new_handler()
    if not handler:
        return NULL
    owner = py.PyCapsule_New(handler, b"owner", FunctionPtr[[Object], None](_disown))
    if not owner:
        py.Py_DecRef(handler)
    return owner


@native
def handler_of(owner: Object) -> Object:
    """Borrow an owner's recycler, in the capsule that NumPy takes."""
    return Object(py.PyCapsule_GetPointer(owner, b"owner"))


@native
def _new_handler() -> Object:
    made = Ptr[Recycler](system.calloc(1, size_of(Recycler)))
    if not made:
        return py.PyErr_NoMemory()
    recycler = made[0]
    system.strcpy(recycler.name, b"tilework")
    recycler.version, recycler.context, recycler.has_owner = 1, made, True
    recycler.malloc = FunctionPtr[[Ptr[Any], int], Ptr[Any]](_allocate)
    recycler.calloc = FunctionPtr[[Ptr[Any], int, int], Ptr[Any]](_allocate_zeros)
    recycler.realloc = FunctionPtr[[Ptr[Any], Ptr[Any], int], Ptr[Any]](_reallocate)
    recycler.free = FunctionPtr[[Ptr[Any], Ptr[Any], int], None](_keep)
    capsule = py.PyCapsule_New(made, b"mem_handler", FunctionPtr[[Object], None](_destroy))
    if not capsule:
        system.free(made)
    return capsule


@native
def _disown(owner: Object) -> None:
    handler = handler_of(owner)
    recycler = Ptr[Recycler](py.PyCapsule_GetPointer(handler, b"mem_handler"))[0]
    recycler.has_owner = False
    _replace_spare(recycler, NULL)
    py.Py_DecRef(handler)


@native
def _destroy(handler: Object) -> None:
    system.free(py.PyCapsule_GetPointer(handler, b"mem_handler"))


@native
def _allocate(context: Ptr[Any], size: int) -> Ptr[Any]:
    recycler, needed = Ptr[Recycler](context)[0], _HEADER + size
    block, is_growing = recycler.spare, 0 < recycler.last_size < size
    recycler.last_size = size
    if block and needed <= block[0] <= _SLACK * needed:
        recycler.spare = NULL
    else:
        _replace_spare(recycler, NULL)  # the old one goes first, since the two may not fit together
        block = _new_block(needed + needed // _HEADROOM if is_growing else needed)
        if is_growing and not block:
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
        system.free_lines(old - _HEADER)
    return data


@native
def _keep(context: Ptr[Any], data: Ptr[Any], size: int) -> None:
    recycler = Ptr[Recycler](context)[0]
    if data and recycler.has_owner:
        _replace_spare(recycler, Ptr[int](data - _HEADER))
    elif data:
        system.free_lines(data - _HEADER)


@native
def _replace_spare(recycler: Recycler, block: Ptr[int]) -> None:
    system.free_lines(recycler.spare)
    recycler.spare = block


@native
def _new_block(size: int) -> Ptr[int]:
    block = Ptr[int](system.allocate_lines(size) if size > 0 else NULL)  # or else the size has overflowed
    if block:
        block[0] = size
        if size >= _SMALLEST_HUGE:
            system.prefer_huge_pages(block, size)
    return block
