"""The types of native code, and the decorators that declare its functions and structures."""

import ctypes
import functools
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, Generic, NoReturn, ParamSpec, TypeVar, cast, get_args, get_origin

T = TypeVar("T")
Parameters = ParamSpec("Parameters")
AnyStructure = TypeVar("AnyStructure", bound=ctypes.Structure)

Int8 = Annotated[int, ctypes.c_int8]
Int16 = Annotated[int, ctypes.c_int16]
Int32 = Annotated[int, ctypes.c_int32]
UInt8 = Annotated[int, ctypes.c_uint8]
UInt32 = Annotated[int, ctypes.c_uint32]
Float32 = Annotated[float, ctypes.c_float]
_PLAIN = {int: ctypes.c_int64, float: ctypes.c_double, bool: ctypes.c_bool, bytes: ctypes.c_char_p, None: None}


class Ptr(ctypes.c_void_p, Generic[T]):
    """A pointer to `T`. Python code may make one from an address and read its `value`, but may not follow it."""

    if TYPE_CHECKING:

        def __init__(self, address: "int | bytes | ctypes.c_void_p" = 0) -> None: ...
        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...
        def __add__(self, elements: int) -> "Ptr[T]": ...
        def __sub__(self, elements: int) -> "Ptr[T]": ...

    def __int__(self) -> int:
        return self.value or 0


class FixedArray(Ptr[T]):
    """An array whose length is a constant. In Python, such a field is a ctypes array."""


class Symbol(Ptr[T]):
    """The address of a C library's global variable, which the linker finds by name."""

    def __init__(self, name: str) -> None:
        self.name = name


class FunctionPtr(ctypes.c_void_p, Generic[Parameters, T]):
    """A pointer to a function that has C's calling convention."""

    if TYPE_CHECKING:

        def __init__(self, address: "int | ctypes.c_void_p | Callable[Parameters, T]" = 0) -> None: ...
        def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> T: ...


NULL: Ptr[Any] = Ptr()


class Routine:
    """A function that only native code can call. `__wrapped__` is its Python definition."""

    __wrapped__: Any
    __name__: str

    def __init__(self, definition: Callable[..., Any], is_external: bool) -> None:
        functools.update_wrapper(self, definition)
        self.is_external = is_external
        self.versions: dict[str, Routine] = {}  # by operating system, if it only stands for them

    def __call__(self, *arguments: Any) -> NoReturn:
        raise TypeError(f"{self.__name__} is native code; to call it from Python, use `permanent_code`")

    def __reduce__(self) -> str:
        return self.__name__  # it is pickled by name, as a function is


def native(definition: Callable[Parameters, T]) -> Callable[Parameters, T]:
    """Mark a function as native code. Its source is read only when it is compiled."""
    return cast(Callable[Parameters, T], Routine(definition, is_external=False))


def external(declaration: Callable[Parameters, T]) -> Callable[Parameters, T]:
    """Declare the C function of this name. `*arguments` stands for C's `...`."""
    return cast(Callable[Parameters, T], Routine(declaration, is_external=True))


def per_system(**modules: ModuleType) -> Callable[[Callable[Parameters, T]], Callable[Parameters, T]]:
    """Make a decorator for a declaration that stands for the function of its name in the target system's module."""

    def declare(declaration: Callable[Parameters, T]) -> Callable[Parameters, T]:
        routine = Routine(declaration, is_external=False)
        routine.versions = {system: getattr(module, routine.__name__) for system, module in modules.items()}
        return cast(Callable[Parameters, T], routine)

    return declare


def structure(cls: type[AnyStructure]) -> type[AnyStructure]:
    """Give a `ctypes.Structure` the fields that it annotates. Quote a later class as `Ptr["Later"]`."""
    cls._fields_ = [(name, ctype(annotation)) for name, annotation in cls.__annotations__.items()]
    return cls


def ctype(annotation: Any) -> Any:
    """Return the ctypes type that stores a value with this annotation."""
    if get_origin(annotation) is Annotated:
        base, detail = get_args(annotation)
        return ctype(get_args(base)[0]) * detail if get_origin(base) is FixedArray else detail
    plain = get_origin(annotation) or annotation
    return _PLAIN.get(plain, plain)
