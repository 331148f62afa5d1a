"""The native entry for a kernel's launch from Python: it binds the arguments, checks their guards, and runs.

A check that raises an exception has failed, since the full path will meet that exception again and explain it.
"""

import ctypes
import enum

from tilework.backends.cpu.native import cpython as py
from tilework.backends.cpu.native import system
from tilework.backends.cpu.native.cpython import Object, OwnedObject, Py_buffer
from tilework.backends.cpu.native.intrinsics import (
    ACQUIRE,
    RELEASE,
    address_of,
    atomic_store,
    compare_exchange,
)
from tilework.backends.cpu.native.pool import LaunchHeader, PoolRun, PoolState
from tilework.backends.cpu.native.types import NULL, Float32, FunctionPtr, Int32, Ptr, native, structure
from tilework.core.target import GRID_AXES, MAX_PROGRAMS

IGNORED = -1  # the position of a keyword that names no parameter


class Expected(enum.IntEnum):
    ARRAY = 0
    INTEGER = 1
    FLOAT = 2
    BOOL = 3
    CONSTANT = 4


@structure
class ParameterRow(ctypes.Structure):
    """The guard of one parameter. `runtime.guards` gives the meaning of its fields, and an absent object is null."""

    name: OwnedObject
    default: OwnedObject
    expected: int
    python_type: OwnedObject
    slot: int  # where its values start, among the step's arguments
    # An array
    dtype: OwnedObject
    rank: int
    unit_stride: bool
    group: int
    is_written: bool
    view: OwnedObject
    # An integer
    lowest: int
    highest: int
    first_excluded: int
    last_excluded: int
    # A constant
    value: OwnedObject
    spelling: OwnedObject
    is_immutable: bool


@structure
class LookupRow(ctypes.Structure):
    getter: OwnedObject
    name: OwnedObject
    value: OwnedObject


@structure
class VariableRow(ctypes.Structure):
    name: bytes
    value: bytes  # null if it is unset


@structure
class BoundArgument(ctypes.Structure):
    """The argument that one call gives a parameter. An array's buffer is held until the call ends."""

    given: Object
    buffer: Py_buffer
    start: int  # the addresses of the bytes that it reaches
    end: int


@structure
class CallFrame(ctypes.Structure):
    """The memory for one call at a time."""

    is_busy: bool
    next: Ptr["CallFrame"]
    bound: Ptr[BoundArgument]
    arguments: Ptr[int]
    run: Ptr[PoolRun]
    run_in_python: OwnedObject  # starts the workers, and reports to a listener


@structure
class GuardTable(ctypes.Structure):
    """The guards of one specialisation of a kernel, and what it takes to launch it."""

    parameters: Ptr[ParameterRow]
    parameter_count: int
    positions: OwnedObject  # a dict from keywords to parameters' positions
    lookups: Ptr[LookupRow]
    lookup_count: int
    variables: Ptr[VariableRow]
    variable_count: int
    hook: OwnedObject
    allows_listener: bool
    program_cost: int
    result: OwnedObject
    fail: OwnedObject
    pool: Ptr[PoolState]
    run_steps: FunctionPtr[[PoolState, PoolRun, Ptr[int], int, int], int]  # the pool's, to save compiling it again
    frames: Ptr[CallFrame]
    add_frame: OwnedObject
    dtype_name: OwnedObject  # the strings "dtype" and "listener"
    listener_name: OwnedObject


@native
def guarded_launch(self: Object, arguments: Ptr[Object], count: int, keywords: Object) -> Object:
    """Launch a kernel on a grid and its arguments, and return the table's result. Returns None if a guard fails."""
    table = Ptr[GuardTable](py.memory_of(self))[0]
    borrowed = _borrow_frame(table)
    if not borrowed:
        return NULL
    frame, result = borrowed[0], Object(NULL)
    if count > 0 and _bind(table, frame, arguments + 1, count - 1, keywords) and _guards_hold(table, frame):
        result = _launch(table, frame, arguments[0])
    else:
        result = py.decline()
    for at in range(table.parameter_count):
        py.PyBuffer_Release(frame.bound[at].buffer)  # it ignores one that is not held
    atomic_store(frame.is_busy, False, RELEASE)
    return result


@native
def _borrow_frame(table: GuardTable) -> Ptr[CallFrame]:
    """Take a frame that no other call is using, adding one if need be. Returns null after an exception."""
    while True:
        frame = table.frames
        while frame:
            if compare_exchange(frame[0].is_busy, False, True, ACQUIRE):
                return frame
            frame = frame[0].next
        if not py.succeeded(py.PyObject_CallNoArgs(table.add_frame)):
            return NULL


@native
def _bind(table: GuardTable, frame: CallFrame, arguments: Ptr[Object], count: int, keywords: Object) -> bool:
    """Give each parameter its argument or its default, as Python would."""
    if count > table.parameter_count:
        return False
    for at in range(table.parameter_count):
        frame.bound[at].given = arguments[at] if at < count else table.parameters[at].default
    for at in range(py.PyTuple_Size(keywords) if keywords else 0):
        found = py.PyDict_GetItemWithError(table.positions, py.PyTuple_GetItem(keywords, at))
        if not found:
            return False
        position = py.PyLong_AsLongLong(found)
        if position != IGNORED:
            if position < count:
                return False
            frame.bound[position].given = arguments[count + at]
    return True


@native
def _guards_hold(table: GuardTable, frame: CallFrame) -> bool:
    """Check every guard, and write the arguments' values into the frame."""
    for at in range(table.parameter_count):
        parameter = table.parameters[at]
        if not _pass_argument(table, parameter, frame.bound[at], frame.arguments + parameter.slot):
            return False
    for at in range(table.lookup_count):
        lookup = table.lookups[at]
        found = py.PyObject_CallFunctionObjArgs(lookup.getter, lookup.name, NULL)
        if not py.succeeded(found) or found != lookup.value:
            return False
    for at in range(table.variable_count):
        if not system.environment_has(table.variables[at].name, table.variables[at].value):
            return False
    return not _overlaps(table, frame) and (table.allows_listener or not _has_listener(table))


@native
def _pass_argument(table: GuardTable, parameter: ParameterRow, bound: BoundArgument, slots: Ptr[int]) -> bool:
    x = bound.given
    if not x:
        return False
    if py.type_of(x) != parameter.python_type:
        if not parameter.view:
            return False
        view = py.PyObject_CallFunctionObjArgs(parameter.view, x, NULL)
        fits = bool(view) and py.type_of(view) == parameter.python_type
        fits = fits and _pass_array(table, parameter, view, bound, slots)
        py.Py_DecRef(view)  # the buffer keeps it alive
        return fits
    match parameter.expected:
        case Expected.ARRAY:
            return _pass_array(table, parameter, x, bound, slots)
        case Expected.INTEGER:
            overflow: Int32 = 0
            slots[0] = value = py.PyLong_AsLongLongAndOverflow(x, address_of(overflow))
            is_excluded = parameter.first_excluded <= value <= parameter.last_excluded
            return not overflow and parameter.lowest <= value <= parameter.highest and not is_excluded
        case Expected.FLOAT:
            Ptr[Float32](slots)[0] = py.PyFloat_AsDouble(x)
        case Expected.BOOL:
            slots[0] = x == py.TRUE
        case Expected.CONSTANT:
            return _is_same_constant(parameter, x)
    return True


@native
def _pass_array(table: GuardTable, parameter: ParameterRow, x: Object, bound: BoundArgument, slots: Ptr[int]) -> bool:
    # A buffer's format string would cost more than the dtype, since NumPy builds it anew for each request.
    buffer = bound.buffer
    if not py.is_equal(py.PyObject_GetAttr(x, table.dtype_name), parameter.dtype):
        return False
    if py.PyObject_GetBuffer(x, buffer, py.PyBUF_STRIDES):
        return False
    rank, address, itemsize = buffer.ndim, int(buffer.buf), buffer.itemsize
    if rank != parameter.rank or (parameter.is_written and buffer.readonly):
        return False
    sizes, strides, low_bits = slots + 2, slots + 2 + rank, address
    slots[0], slots[1], bound.start, bound.end = address, 0, address, address + itemsize
    for axis in range(rank):
        size, stride = buffer.shape[axis], buffer.strides[axis]
        sizes[axis], strides[axis] = size, stride // itemsize
        bound.start += min((size - 1) * stride, 0)
        bound.end += max((size - 1) * stride, 0)
        low_bits |= stride
    if not buffer.len:
        bound.start = bound.end = 0
    unit_stride = rank > 0 and (strides[rank - 1] == 1 or sizes[rank - 1] == 1 or not buffer.len)
    return unit_stride == parameter.unit_stride and low_bits & (itemsize - 1) == 0


@native
def _is_same_constant(parameter: ParameterRow, x: Object) -> bool:
    if x == parameter.value and parameter.is_immutable:
        return True
    if py.PyObject_RichCompareBool(x, parameter.value, py.Py_EQ) != 1:
        return False
    return not parameter.spelling or py.is_equal(py.PyObject_Repr(x), parameter.spelling)


@native
def _overlaps(table: GuardTable, frame: CallFrame) -> bool:
    """Whether a written array overlaps one that the compiled code assumes is apart. Other arguments reach no bytes."""
    for written in range(table.parameter_count):
        for other in range(table.parameter_count if table.parameters[written].is_written else 0):
            a, b = frame.bound[written], frame.bound[other]
            if a.start < b.end and b.start < a.end and table.parameters[written].group != table.parameters[other].group:
                return True
    return False


@native
def _has_listener(table: GuardTable) -> bool:
    listener = py.PyObject_GetAttr(table.hook, table.listener_name)
    py.Py_DecRef(listener)
    return listener != py.NONE


@native
def _launch(table: GuardTable, frame: CallFrame, grid: Object) -> Object:
    """Run the kernel on a grid, or on the one that a function gives for the arguments."""
    sizes = _call_grid(table, frame, grid) if py.PyCallable_Check(grid) else py.new_reference(grid)
    if not sizes:
        return NULL
    header, run, pool = Ptr[LaunchHeader](frame.arguments)[0], frame.run[0], table.pool[0]
    is_valid = _read_grid(sizes, header)
    py.Py_DecRef(sizes)
    if not is_valid:
        return py.decline()
    header.cost = header.grid[0] * header.grid[1] * header.grid[2] * table.program_cost
    run.status.failed = 0
    if pool.started < run.most_workers or _has_listener(table):
        if not py.succeeded(py.PyObject_CallNoArgs(frame.run_in_python)):
            return NULL
    else:
        thread = py.PyEval_SaveThread()
        table.run_steps(pool, run, frame.arguments, 0, 1)
        py.PyEval_RestoreThread(thread)
    if run.status.failed:
        x, y, z = header.grid[0], header.grid[1], header.grid[2]
        return py.PyObject_CallFunction(table.fail, b"L(LLL)", run.status.detail, x, y, z)
    return py.new_reference(table.result)


@native
def _call_grid(table: GuardTable, frame: CallFrame, function: Object) -> Object:
    named = py.PyDict_New()
    is_whole = bool(named)
    for at in range(table.parameter_count):
        is_whole = is_whole and py.PyDict_SetItem(named, table.parameters[at].name, frame.bound[at].given) == 0
    grid = py.PyObject_CallFunctionObjArgs(function, named, NULL) if is_whole else NULL
    py.Py_DecRef(named)
    return grid


@native
def _read_grid(grid: Object, header: LaunchHeader) -> bool:
    """Write a grid's sizes into the header, padded to three axes. Returns False if it is not a valid grid."""
    sizes = py.PySequence_Tuple(grid)
    if not sizes:
        return False
    axes, programs = py.PyTuple_Size(sizes), 1
    is_valid = 1 <= axes <= GRID_AXES
    for axis in range(GRID_AXES):
        size = py.PyLong_AsLongLong(py.PyTuple_GetItem(sizes, axis)) if is_valid and axis < axes else 1
        is_valid = is_valid and 0 <= size <= MAX_PROGRAMS // max(programs, 1)
        header.grid[axis] = size
        programs *= size
    py.Py_DecRef(sizes)
    return is_valid
