"""The builtins through which Python runs a plan on the native driver: feeds go in, and new NumPy arrays come out."""

import ctypes
from typing import Any

from tilework.backends.cpu.native import cpython as py
from tilework.backends.cpu.native import system
from tilework.backends.cpu.native.cpython import Object, OwnedObject, Py_buffer
from tilework.backends.cpu.native.driver import (
    DONE,
    WANTS_RESULTS,
    Context,
    advance,
    begin_run,
    end_run,
    lend,
    take_input,
    write_output_shape,
)
from tilework.backends.cpu.native.recycling import SMALLEST_RECYCLED, SetHandler, handler_of, new_owner
from tilework.backends.cpu.native.tensors import MOST_AXES, Tensor
from tilework.backends.cpu.native.types import NULL, FixedArray, Ptr, UInt8, native, structure
from tilework.runtime.driver import Pause

_COPIED_WITH_GIL = 256 << 10  # bytes, at most


@structure
class ArrayRow(ctypes.Structure):
    """One of a plan's inputs or results, as Python sees it."""

    name: OwnedObject
    dtype: OwnedObject
    slot: int
    itemsize: int
    is_bool: bool
    state_slot: int  # of the input that a result may update in place, or -1


@structure
class Entry(ctypes.Structure):
    """A context, with what it takes to turn feeds into tensors and tensors into results."""

    context: Ptr[Context]
    inputs: Ptr[ArrayRow]
    results: Ptr[ArrayRow]
    result_count: int
    takes_feeds: bool  # whether every input and result is a tensor of numbers
    is_one_block: bool
    held: OwnedObject  # a list that keeps the run's arrays alive: the inputs, then the results or their destinations
    start_workers: OwnedObject
    array_type: OwnedObject
    new_array: OwnedObject  # `numpy.empty`
    set_handler: SetHandler  # chooses the allocator that it uses
    recyclers: OwnedObject  # a list with the owner of one for each result, or None until that is first large
    recycled_bytes: int  # of this run's large results
    dtype_name: OwnedObject  # the string "dtype"


@native
def start_plan(self: Object, arguments: Ptr[Object], count: int) -> Object:
    """`DriverContext.start`."""
    entry = Ptr[Entry](py.memory_of(self))[0]
    begin_run(entry.context[0], py.PyLong_AsLongLong(arguments[1]))
    entry.recycled_bytes = 0
    if _take_feeds(entry, arguments[0]):
        return _continue(entry, entry.is_one_block)
    _finish(entry)
    return py.decline()


@native
def resume_plan(self: Object, arguments: Ptr[Object], count: int) -> Object:
    """`DriverContext.resume`."""
    return _continue(Ptr[Entry](py.memory_of(self))[0], False)


@native
def _take_feeds(entry: Entry, feeds: Object) -> bool:
    context, plan, view = entry.context[0], entry.context[0].plan[0], Py_buffer()
    if not entry.takes_feeds or py.type_of(feeds) != py.DICT_TYPE or py.PyDict_Size(feeds) != plan.input_count:
        return False
    for at in range(plan.input_count):
        x = py.PyDict_GetItemWithError(feeds, entry.inputs[at].name)
        if not x or py.type_of(x) != entry.array_type:
            return False
        # An array's memory stays where it is while anyone refers to it, so this is held in the place of its buffer.
        py.PyList_SetItem(entry.held, at, py.new_reference(x))
        if not py.is_equal(py.PyObject_GetAttr(x, entry.dtype_name), entry.inputs[at].dtype):
            return False
        if py.PyObject_GetBuffer(x, view, py.PyBUF_C_CONTIGUOUS):
            return False
        is_aligned = int(view.buf) & (view.itemsize - 1) == 0
        fits = is_aligned and take_input(context, plan.inputs[at], view.buf, view.len, view.ndim, view.shape)
        py.PyBuffer_Release(view)
        if not fits:
            return False
    return True


@native
def _continue(entry: Entry, may_decline: bool) -> Object:
    """Run until the plan ends or pauses. Returns the results, a `Pause`, None to decline, or null for an exception."""
    context, outcome = entry.context[0], WANTS_RESULTS
    lacks_workers = context.pool[0].started < context.run[0].most_workers
    if lacks_workers and not py.succeeded(py.PyObject_CallNoArgs(entry.start_workers)):
        return NULL
    while outcome == WANTS_RESULTS:
        if entry.is_one_block and not context.has_asked:  # it computes nothing before it asks, so the GIL is kept
            outcome = advance(context)
        else:
            thread = py.PyEval_SaveThread()
            outcome = advance(context)
            py.PyEval_RestoreThread(thread)
        if outcome == WANTS_RESULTS and not _lend_results(entry):
            return NULL
    if outcome == DONE:
        results = _results(entry)
        _finish(entry)
        return results
    if may_decline and outcome in (Pause.HOST, Pause.UNUSUAL_SIZES):
        _finish(entry)
        return py.new_reference(py.NONE)
    return py.PyLong_FromLongLong(outcome)


@native
def _lend_results(entry: Entry) -> bool:
    """Make the arrays of the results that the current call computes, so that it writes straight into them."""
    context, plan, shape = entry.context[0], entry.context[0].plan[0], FixedArray[int](MOST_AXES)
    call = plan.calls[plan.code[context.position].b]
    block, values = plan.blocks[call.block], context.bindings[call.block].values
    for at in range(block.output_count):
        slot, output, number = call.outputs[at], block.outputs[at], 0
        while number < entry.result_count and entry.results[number].slot != slot:
            number += 1
        if number == entry.result_count:
            continue
        write_output_shape(output, values, shape)
        view = Py_buffer()
        if not _new_result(entry, number, output.rank, shape, view):
            return False
        if not lend(context, slot, view.buf, view.len, output.rank, shape):
            py.PyErr_NoMemory()
            return False
        context.slots[slot][0].result = 1 + number
    return True


@native
def _new_result(entry: Entry, number: int, rank: int, shape: Ptr[int], view: Py_buffer) -> bool:
    """Make a result's array and hold it, unless one of this shape is held. `view` gets its address and length."""
    place = entry.context[0].plan[0].input_count + number
    held = py.PyList_GetItem(entry.held, place)
    if held != py.NONE:
        if py.PyObject_GetBuffer(held, view, py.PyBUF_C_CONTIGUOUS):
            return False
        fits = view.ndim == rank
        for axis in range(rank):
            fits = fits and view.shape[axis] == shape[axis]
        py.PyBuffer_Release(view)
        if fits:
            return True
    sizes, length = py.PyTuple_New(rank), entry.results[number].itemsize
    is_whole = bool(sizes)
    for axis in range(rank):
        size = py.PyLong_FromLongLong(shape[axis]) if is_whole else Object(NULL)
        is_whole = bool(size) and py.PyTuple_SetItem(sizes, axis, size) == 0
        length *= shape[axis]
    array = Object(NULL)
    if is_whole and length < SMALLEST_RECYCLED:
        array = _empty(entry, number, sizes)
    elif is_whole:
        array = _recycled(entry, number, sizes)
        entry.recycled_bytes += length
    py.Py_DecRef(sizes)
    if not array:
        return False
    py.PyList_SetItem(entry.held, place, array)
    if py.PyObject_GetBuffer(array, view, py.PyBUF_SIMPLE):
        return False
    py.PyBuffer_Release(view)
    return True


@native
def _empty(entry: Entry, number: int, sizes: Object) -> Object:
    return py.PyObject_CallFunctionObjArgs(entry.new_array, sizes, entry.results[number].dtype, NULL)


@native
def _recycled(entry: Entry, number: int, sizes: Object) -> Object:
    """Make an array as `_empty` does, with this result's recycler as its allocator."""
    owner = py.PyList_GetItem(entry.recyclers, number)
    if owner == py.NONE:
        owner = new_owner()
        if not owner:
            return NULL
        py.PyList_SetItem(entry.recyclers, number, owner)
    usual = entry.set_handler(handler_of(owner))
    if not usual:
        return NULL
    array = _empty(entry, number, sizes)
    is_restored = py.succeeded(entry.set_handler(usual))
    py.Py_DecRef(usual)
    if is_restored:
        return array
    py.Py_DecRef(array)
    return NULL


@native
def _results(entry: Entry) -> Object:
    """Return the dict of results. One that no block wrote into an array of its own is copied."""
    context, results, view = entry.context[0], py.PyDict_New(), Py_buffer()
    is_whole = bool(results)
    for number in range(entry.result_count):
        row = entry.results[number]
        tensor = context.slots[row.slot][0]
        if row.state_slot >= 0 and context.slots[row.slot] == context.slots[row.state_slot]:
            continue
        if is_whole and tensor.result != 1 + number:
            is_whole = _new_result(entry, number, tensor.rank, tensor.shape, view)
            if is_whole:
                _copy_out(tensor, view.buf, row.is_bool)
        array = py.PyList_GetItem(entry.held, context.plan[0].input_count + number)
        is_whole = is_whole and py.PyDict_SetItem(results, row.name, array) == 0
    if is_whole:
        return results
    py.Py_DecRef(results)
    return NULL


@native
def _copy_out(tensor: Tensor, destination: Ptr[Any], is_bool: bool) -> None:
    thread = py.PyEval_SaveThread() if tensor.size > _COPIED_WITH_GIL else NULL
    if is_bool:  # a caller's array may hold any byte for true
        for at in range(tensor.size):
            Ptr[UInt8](destination)[at] = min(Ptr[UInt8](tensor.data)[at], 1)
    else:
        system.memcpy(destination, tensor.data, tensor.size)
    if thread:
        py.PyEval_RestoreThread(thread)


@native
def _finish(entry: Entry) -> None:
    """End the run, and let go of its arrays."""
    end_run(entry.context[0])
    for at in range(entry.context[0].plan[0].input_count + entry.result_count):
        py.PyList_SetItem(entry.held, at, py.new_reference(py.NONE))
