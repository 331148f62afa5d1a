"""The types that the compiler of native code works with, and how annotations map to them."""

import ctypes
import inspect
import sys
from dataclasses import dataclass
from typing import Annotated, Any, ForwardRef, get_args, get_origin

from tilework.backends.cpu.native.types import FixedArray, FunctionPtr, Ptr, Routine, Symbol, ctype


class Unsupported(Exception):
    """The source is outside the subset, or is wrongly typed. The compiler adds the line."""


@dataclass(frozen=True)
class Number:
    """An integer, a float or a bool, as it is stored."""

    name: str
    llvm: str
    size: int
    is_signed: bool = True

    @property
    def is_float(self) -> bool:
        return self.llvm in ("float", "double")

    def __str__(self) -> str:
        return self.name


class _Address:
    """A type whose values are addresses."""

    llvm = "ptr"


@dataclass(frozen=True)
class PointerTo(_Address):
    """A pointer. Its target is None for `Ptr[Any]`."""

    target: "Type | None"
    size = 8

    def __str__(self) -> str:
        return f"Ptr[{self.target or 'Any'}]"


@dataclass(frozen=True)
class Record(_Address):
    """A structure. In memory it is its fields, and as a value it is their address."""

    cls: type[ctypes.Structure]

    @property
    def size(self) -> int:
        return ctypes.sizeof(self.cls)

    def field(self, name: str) -> tuple["Type", int]:
        """Return a field's type and offset."""
        if name not in self.cls.__annotations__:
            raise Unsupported(f"{self} has no field '{name}'")
        scope = {self.cls.__name__: self.cls} | vars(sys.modules[self.cls.__module__])
        return resolve(self.cls.__annotations__[name], scope), getattr(self.cls, name).offset

    def __str__(self) -> str:
        return self.cls.__name__


@dataclass(frozen=True)
class ArrayOf(_Address):
    """An array that is embedded in a structure or in the stack. As a value it is a pointer to its first element."""

    element: "Type"
    length: int

    @property
    def size(self) -> int:
        return self.element.size * self.length

    def __str__(self) -> str:
        return f"FixedArray[{self.element}]"


@dataclass(frozen=True)
class Prototype(_Address):
    """A function's signature, which is also the type of a pointer to it."""

    parameters: tuple["Type", ...]
    result: "Type"
    is_variadic: bool = False
    size = 8

    def __str__(self) -> str:
        return f"FunctionPtr[[{', '.join(map(str, self.parameters))}], {self.result}]"


Type = Number | PointerTo | Record | ArrayOf | Prototype
INT, FLOAT, BOOL = Number("int", "i64", 8), Number("float", "double", 8), Number("bool", "i8", 1, is_signed=False)
VOID, BYTE = Number("None", "void", 0), Number("UInt8", "i8", 1, is_signed=False)
ANY_POINTER, C_STRING = PointerTo(None), PointerTo(BYTE)
_STORED_AS: dict[Any, Type] = {
    None: VOID,
    ctypes.c_bool: BOOL,
    ctypes.c_char_p: C_STRING,
    ctypes.c_double: FLOAT,
    ctypes.c_float: Number("Float32", "float", 4),
    ctypes.c_int8: Number("Int8", "i8", 1),
    ctypes.c_int16: Number("Int16", "i16", 2),
    ctypes.c_int32: Number("Int32", "i32", 4),
    ctypes.c_int64: INT,
    ctypes.c_uint8: BYTE,
    ctypes.c_uint32: Number("UInt32", "i32", 4, is_signed=False),
}


def resolve(annotation: Any, scope: dict[str, Any]) -> Type:
    """Return the type that an annotation names. Quoted names are looked up in `scope`."""
    if isinstance(annotation, ForwardRef | str):
        return resolve(eval(annotation if isinstance(annotation, str) else annotation.__forward_arg__, scope), scope)
    origin, details = get_origin(annotation), get_args(annotation)
    if origin in (Ptr, Symbol):
        return PointerTo(None if details[0] is Any else resolve(details[0], scope))
    if origin is FunctionPtr:
        return Prototype(tuple(resolve(each, scope) for each in details[0]), resolve(details[1], scope))
    if origin is Annotated and get_origin(details[0]) is FixedArray:
        return ArrayOf(resolve(get_args(details[0])[0], scope), details[1])
    if origin is Annotated and get_origin(details[0]) is Ptr:
        return resolve(details[0], scope)
    if isinstance(annotation, type) and issubclass(annotation, ctypes.Structure):
        return Record(annotation)
    if annotation is type(None):
        return VOID
    if found := _STORED_AS.get(ctype(annotation)):
        return found
    raise Unsupported(f"{annotation!r} is not a type of native code")


def prototype_of(routine: Routine) -> Prototype:
    """Return the signature that a function's annotations give it."""
    signature, scope = inspect.signature(routine.__wrapped__), routine.__wrapped__.__globals__
    named = [each for each in signature.parameters.values() if each.kind != each.VAR_POSITIONAL]
    annotations = [each.annotation for each in named] + [signature.return_annotation]
    if any(each is signature.empty for each in annotations):
        raise Unsupported(f"{routine.__name__} needs annotations on its parameters and its result")
    *parameters, result = (resolve(each, scope) for each in annotations)
    return Prototype(tuple(parameters), result, is_variadic=len(named) < len(signature.parameters))


def computed_as(stored: Type) -> Type:
    """Return the type of the value that a load from this type of storage gives."""
    if isinstance(stored, Number) and stored not in (BOOL, VOID):
        return FLOAT if stored.is_float else INT
    return PointerTo(stored.element) if isinstance(stored, ArrayOf) else stored
