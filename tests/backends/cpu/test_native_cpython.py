"""Native functions that Python calls as builtins."""

import ctypes
import gc
import sys
import weakref

import numpy as np
import pytest

from tilework.backends.cpu.native import cpython as py
from tilework.backends.cpu.native.cpython import Object
from tilework.backends.cpu.native.loading import permanent_code
from tilework.backends.cpu.native.types import NULL, Int32, Ptr, Routine, Symbol, external, native, structure

PyExc_TypeError = Symbol[Object]("PyExc_TypeError")


@external
def PyErr_SetString(kind: Object, message: bytes) -> None: ...
@external
def PyTuple_New(length: int) -> Object: ...
@external
def PyTuple_SetItem(items: Object, index: int, stolen: Object) -> Int32: ...
@external
def PyFloat_FromDouble(value: float) -> Object: ...


@structure
class Tally(ctypes.Structure):
    calls: int


@native
def total(self: Object, arguments: Ptr[Object], count: int) -> Object:
    """Return the sum of a float64 vector and its length, or None for None."""
    Ptr[Tally](py.memory_of(self))[0].calls += 1
    if count != 1:
        PyErr_SetString(PyExc_TypeError[0], b"give one vector")
        return NULL
    if arguments[0] == py.NONE:
        return py.new_reference(py.NONE)
    view = py.Py_buffer()
    if py.PyObject_GetBuffer(arguments[0], view, py.PyBUF_STRIDES):
        return NULL
    result, length, thread = 0.0, view.shape[0], py.PyEval_SaveThread()
    for at in range(length):
        result += Ptr[float](view.buf + at * view.strides[0])[0]
    py.PyEval_RestoreThread(thread)
    py.PyBuffer_Release(view)
    pair = PyTuple_New(2)
    PyTuple_SetItem(pair, 0, PyFloat_FromDouble(result))
    PyTuple_SetItem(pair, 1, py.PyLong_FromLongLong(length))
    return pair


@native
def forward(self: Object, arguments: Ptr[Object], count: int, names: Object) -> Object:
    """Call `self` with the first argument's type, and a dict of the keywords."""
    keywords = py.PyDict_New()
    for at in range(py.PyTuple_Size(names) if names else 0):
        py.PyDict_SetItem(keywords, py.PyTuple_GetItem(names, at), arguments[count + at])
    result = py.PyObject_CallFunctionObjArgs(self, py.type_of(arguments[0]), keywords, NULL)
    py.Py_DecRef(keywords)
    return result


@pytest.fixture(scope="module")
def code():
    return permanent_code(total, forward)


def test_a_builtin_reads_an_array_and_keeps_no_reference(code):
    tally, x = Tally(), np.arange(10.0)[::-3]
    function, references = py.builtin(code, total, tally), sys.getrefcount(x)
    assert function(x) == (18.0, 4)
    assert function(None) is None
    assert (tally.calls, sys.getrefcount(x), function.__name__) == (2, references, "total")


def test_a_builtin_raises(code):
    function = py.builtin(code, total, Tally())
    with pytest.raises(TypeError, match="give one vector"):
        function()
    with pytest.raises(TypeError, match="bytes-like"):
        function(3)
    with pytest.raises(ZeroDivisionError):
        py.builtin(code, forward, lambda *_: 1 / 0)(1)


def test_a_builtin_takes_keywords_and_calls_back(code):
    function = py.builtin(code, forward, lambda *arguments: arguments)
    assert function(1.5, 2, a=3, b=4) == (float, {"a": 3, "b": 4})
    assert function("x") == (str, {})


def test_a_builtin_owns_its_self(code):
    tally = Tally()
    function, alive = py.builtin(code, total, tally), weakref.ref(tally)
    del tally
    gc.collect()
    assert alive() is not None
    del function
    assert alive() is None


def test_this_interpreter_has_every_declared_name():
    names = [x.__name__ for x in vars(py).values() if isinstance(x, Routine) and x.is_external]
    names += [x.name for x in vars(py).values() if isinstance(x, Symbol)]
    assert [name for name in names if not hasattr(ctypes.pythonapi, name)] == []
