"""The builtins through which Python runs a plan on the native driver: feeds go in, and new NumPy arrays come out."""

import ctypes
from typing import Any

from tilework.backends.cpu.native import cpython as py
from tilework.backends.cpu.native import system
from tilework.backends.cpu.native.cpython import Object, OwnedObject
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
from tilework.backends.cpu.native.ndarrays import ArrayFields, NumpyApi, element_count, fields_of, is_dense
from tilework.backends.cpu.native.recycling import SMALLEST_RECYCLED, handler_of, new_owner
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
    numpy: NumpyApi
    recyclers: OwnedObject  # a list with the owner of one for each result, or None until that is first large


@native
def start_plan(self: Object, arguments: Ptr[Object], count: int) -> Object:
    """`DriverContext.start`."""
    entry = Ptr[Entry](py.memory_of(self))[0]
    begin_run(entry.context[0], py.PyLong_AsLongLong(arguments[1]))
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
    context, plan = entry.context[0], entry.context[0].plan[0]
    if not entry.takes_feeds or py.type_of(feeds) != py.DICT_TYPE or py.PyDict_Size(feeds) != plan.input_count:
        return False
    for at in range(plan.input_count):
        row = entry.inputs[at]
        x = py.PyDict_GetItemWithError(feeds, row.name)
        if not x or py.type_of(x) != entry.array_type:
            return False
        # An array's memory stays where it is while anyone refers to it.
        py.PyList_SetItem(entry.held, at, py.new_reference(x))
        array = fields_of(entry.numpy, x)[0]
        if py.PyObject_RichCompareBool(array.descr, row.dtype, py.Py_EQ) != 1 or not is_dense(array):
            return False
        size = element_count(array.nd, array.dimensions) * row.itemsize
        if not take_input(context, plan.inputs[at], array.data, size, array.nd, array.dimensions):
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
        array = _result_array(entry, number, output.rank, shape)
        if not array:
            return False
        size = element_count(output.rank, shape) * entry.results[number].itemsize
        if not lend(context, slot, array[0].data, size, output.rank, shape):
            py.PyErr_NoMemory()
            return False
        context.slots[slot][0].result = 1 + number
    return True


@native
def _result_array(entry: Entry, number: int, rank: int, shape: Ptr[int]) -> Ptr[ArrayFields]:
    """Make a result's array and hold it, unless one of this shape is held. Returns null with an exception set."""
    place = entry.context[0].plan[0].input_count + number
    array = py.PyList_GetItem(entry.held, place)
    if array != py.NONE:
        held = fields_of(entry.numpy, array)
        fits = is_dense(held[0]) and held[0].nd == rank
        for axis in range(rank):
            fits = fits and held[0].dimensions[axis] == shape[axis]
        if fits:
            return held
    size = element_count(rank, shape) * entry.results[number].itemsize
    if size < SMALLEST_RECYCLED:
        array = _empty(entry, number, rank, shape)
    else:
        array = _recycled(entry, number, rank, shape)
        entry.context[0].memory.needed += size  # the context keeps that memory
    if not array:
        return NULL
    py.PyList_SetItem(entry.held, place, array)
    return fields_of(entry.numpy, array)


@native
def _empty(entry: Entry, number: int, rank: int, shape: Ptr[int]) -> Object:
    return entry.numpy.empty(rank, shape, py.new_reference(entry.results[number].dtype), 0)


@native
def _recycled(entry: Entry, number: int, rank: int, shape: Ptr[int]) -> Object:
    """Make an array as `_empty` does, with this result's recycler as its allocator."""
    owner = py.PyList_GetItem(entry.recyclers, number)
    if owner == py.NONE:
        owner = new_owner()
        if not owner:
            return NULL
        py.PyList_SetItem(entry.recyclers, number, owner)
    usual = entry.numpy.set_handler(handler_of(owner))
    if not usual:
        return NULL
    array = _empty(entry, number, rank, shape)
    is_restored = py.succeeded(entry.numpy.set_handler(usual))
    py.Py_DecRef(usual)
    if is_restored:
        return array
    py.Py_DecRef(array)
    return NULL


@native
def _results(entry: Entry) -> Object:
    """Return the dict of results. One that no block wrote into an array of its own is copied."""
    context, results = entry.context[0], py.PyDict_New()
    is_whole = bool(results)
    for number in range(entry.result_count):
        row = entry.results[number]
        tensor = context.slots[row.slot][0]
        if row.state_slot >= 0 and context.slots[row.slot] == context.slots[row.state_slot]:
            continue
        if is_whole and tensor.result != 1 + number:
            copy = _result_array(entry, number, tensor.rank, tensor.shape)
            is_whole = bool(copy)
            if is_whole:
                _copy_out(tensor, copy[0].data, row.is_bool)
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
