"""The part of CPython's stable ABI, as of 3.11, that native entry points use, and a way to make one a builtin.

The declarations follow the C API's manual. As there, a call needs the GIL, an `Object` result is a new reference
unless it is marked as borrowed, and null or -1 means that an exception is set.
"""

# mypy: disable-error-code="empty-body"

import ctypes
import functools
from collections.abc import Callable
from typing import Annotated, Any

from tilework.backends.cpu.native.loading import NativeCode
from tilework.backends.cpu.native.types import NULL, FunctionPtr, Int32, Ptr, Symbol, external, native, structure
from tilework.runtime.lifetimes import keep_for_ever

PyBUF_SIMPLE, PyBUF_STRIDES = 0, 0x18
Py_EQ = 2
METH_KEYWORDS, METH_FASTCALL = 0x2, 0x80


class PyObject(ctypes.Structure):
    """A Python object. Its layout differs between builds, so native code only passes it on."""


Object = Ptr[PyObject]
OwnedObject = Annotated[Object, ctypes.py_object]  # a field that Python sets to any object, which it then keeps alive
NONE = Symbol[PyObject]("_Py_NoneStruct")
TRUE = Symbol[PyObject]("_Py_TrueStruct")
DICT_TYPE = Symbol[PyObject]("PyDict_Type")
PyExc_Exception = Symbol[Object]("PyExc_Exception")  # a variable that points to the class


@structure
class Py_buffer(ctypes.Structure):
    buf: Ptr[Any]
    obj: Object
    len: int
    itemsize: int
    readonly: Int32
    ndim: Int32
    format: bytes
    shape: Ptr[int]
    strides: Ptr[int]
    suboffsets: Ptr[int]
    internal: Ptr[Any]


@structure
class PyMethodDef(ctypes.Structure):
    ml_name: bytes
    ml_meth: Ptr[Any]
    ml_flags: Int32
    ml_doc: bytes


# Buffers
@external
def PyObject_GetBuffer(exporter: Object, view: Py_buffer, flags: Int32) -> Int32: ...
@external
def PyBuffer_Release(view: Py_buffer) -> None: ...


# Reference counts. Both ignore null.
@external
def Py_IncRef(x: Object) -> None: ...
@external
def Py_DecRef(x: Object) -> None: ...


# Any object
@external
def PyObject_Type(x: Object) -> Object: ...
@external
def PyObject_Repr(x: Object) -> Object: ...
@external
def PyObject_RichCompareBool(a: Object, b: Object, operator: Int32) -> Int32: ...
@external
def PyObject_GetAttr(x: Object, name: Object) -> Object: ...


# Calls
@external
def PyCallable_Check(x: Object) -> Int32: ...
@external
def PyObject_CallNoArgs(function: Object) -> Object: ...
@external
def PyObject_CallFunction(function: Object, format: bytes, *arguments: object) -> Object: ...
@external
def PyObject_CallFunctionObjArgs(function: Object, *arguments_then_null: Object) -> Object: ...


# Tuples, lists and dicts
@external
def PySequence_Tuple(items: Object) -> Object: ...
@external
def PyTuple_Size(items: Object) -> int: ...
@external
def PyTuple_GetItem(items: Object, index: int) -> Object: ...  # borrowed
@external
def PyList_GetItem(items: Object, index: int) -> Object: ...  # borrowed
@external
def PyList_SetItem(items: Object, index: int, stolen: Object) -> Int32: ...
@external
def PyDict_New() -> Object: ...
@external
def PyDict_Size(items: Object) -> int: ...
@external
def PyDict_GetItemWithError(items: Object, key: Object) -> Object: ...  # borrowed; null with no exception if absent
@external
def PyDict_SetItem(items: Object, key: Object, value: Object) -> Int32: ...


# Numbers
@external
def PyLong_FromLongLong(value: int) -> Object: ...
@external
def PyLong_AsLongLong(x: Object) -> int: ...
@external
def PyLong_AsLongLongAndOverflow(x: Object, overflow: Ptr[Int32]) -> int: ...
@external
def PyFloat_AsDouble(x: Object) -> float: ...


# Capsules
@external
def PyCapsule_New(pointer: Ptr[Any], name: bytes, destructor: FunctionPtr[[Object], None]) -> Object: ...
@external
def PyCapsule_GetPointer(capsule: Object, name: bytes) -> Ptr[Any]: ...


# The GIL
@external
def PyEval_SaveThread() -> Ptr[Any]: ...
@external
def PyEval_RestoreThread(thread: Ptr[Any]) -> None: ...


# Exceptions and signals
@external
def PyErr_Occurred() -> Object: ...  # borrowed
@external
def PyErr_ExceptionMatches(kind: Object) -> Int32: ...
@external
def PyErr_Clear() -> None: ...
@external
def PyErr_NoMemory() -> Object: ...


@native
def new_reference(x: Object) -> Object:
    Py_IncRef(x)
    return x


@native
def type_of(x: Object) -> Object:
    """Return an object's type, as a borrowed reference."""
    kind = PyObject_Type(x)
    Py_DecRef(kind)
    return kind


@native
def succeeded(result: Object) -> bool:
    """Drop the result of a call, and return whether there was one."""
    Py_DecRef(result)
    return bool(result)


@native
def is_equal(result: Object, expected: Object) -> bool:
    """Compare the result of a call with a value, and drop it."""
    matches = bool(result) and PyObject_RichCompareBool(result, expected, Py_EQ) == 1
    Py_DecRef(result)
    return matches


@native
def decline() -> Object:
    """Return None in place of any ordinary exception. The likes of KeyboardInterrupt are passed on."""
    if PyErr_Occurred():
        if not PyErr_ExceptionMatches(PyExc_Exception[0]):
            return NULL
        PyErr_Clear()
    return new_reference(NONE)


@native
def memory_of(x: Object) -> Ptr[Any]:
    """Return the address of a ctypes object, such as a builtin's `self`, or null with an exception set."""
    view = Py_buffer()
    if PyObject_GetBuffer(x, view, PyBUF_SIMPLE):
        return NULL
    memory = view.buf
    PyBuffer_Release(view)
    return memory


def builtin(code: NativeCode, entry: Callable[..., Object], self: object) -> Callable[..., Any]:
    """Wrap an entry point as a builtin function of Python, which keeps `self` alive and passes it to each call.

    The entry's parameters are `(self: Object, arguments: Ptr[Object], count: int)`. With a fourth, `names: Object`, it
    takes keywords too: `names` is null or a tuple of them, and their values follow the `count` positional arguments.
    """
    takes_keywords = vars(entry)["__wrapped__"].__code__.co_argcount == 4
    definition = _definition(entry.__name__, code.address(entry), METH_FASTCALL | METH_KEYWORDS * takes_keywords)
    function: Callable[..., Any] = _new_builtin(ctypes.addressof(definition), ctypes.py_object(self), None)
    return function


_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@functools.cache
def _definition(name: str, address: int, flags: int) -> PyMethodDef:
    definition = PyMethodDef(ml_name=name.encode(), ml_meth=address, ml_flags=flags)
    keep_for_ever(definition)  # a builtin points to it without owning it
    return definition
