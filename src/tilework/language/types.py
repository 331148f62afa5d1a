"""The language's types as a user sees them, with the methods that Triton's have.

Tiles and the IR hold NumPy's types, which cannot be subclassed. So `tl.float32` is an object that stands for NumPy's,
and `triton_attribute` lends its methods to the types that a kernel reads from tiles.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import GenericAlias
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType

_MANTISSA_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}
_EXPONENT_BIASES = {"float16": 15, "bfloat16": 127, "float32": 127, "float64": 1023}
_FLOAT8 = ("e4nv", "e4b8", "e4b15", "e5", "e5b16")
_PREDICATES: dict[str, Callable[[Any], bool]] = {
    "is_floating": lambda x: x.kind == "f",
    "is_standard_floating": lambda x: x.name in _MANTISSA_BITS,
    "is_int": lambda x: x.kind in "biu",
    "is_int_signed": lambda x: x.kind == "i",
    "is_int_unsigned": lambda x: x.kind in "bu",
    **dict.fromkeys(("is_bool", "is_int1"), lambda x: x.kind == "b"),
    "is_bf16": lambda x: x.name == "bfloat16",
    "is_fp8": lambda x: x.name.startswith("float8"),
    "is_ptr": lambda x: isinstance(x, pointer_type),
    "is_const": lambda x: isinstance(x, pointer_type) and x.const,
    **{
        f"is_{name.replace('float', 'fp')}": partial(lambda name, x: x.name == name, name)
        for name in (*(dtype.name for dtype in dtypes.SUPPORTED), *(f"float8{form}" for form in _FLOAT8))
    },
}
_METHODS: dict[str, Callable[[Any], Any]] = {
    **_PREDICATES,
    "get_int_max_value": lambda x: int(dtypes.highest(np.dtype(x))),
    "get_int_min_value": lambda x: int(dtypes.lowest(np.dtype(x))),
}
_PROPERTIES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("element_ty", "scalar", "value"), lambda x: x),
    **dict.fromkeys(("primitive_bitwidth", "int_bitwidth"), lambda x: 1 if x.kind == "b" else 8 * x.itemsize),
    "fp_mantissa_width": lambda x: _MANTISSA_BITS[x.name],
    "exponent_bias": lambda x: _EXPONENT_BIASES[x.name],
}


class TypeMethods:
    """Gives Triton's methods to a class whose instances have NumPy's `name`, `kind` and `itemsize`."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.dtype  # so that `isinstance(x, tl.dtype)` holds for every type

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return partial(_METHODS[name], self)
        if name in _PROPERTIES and (self.kind == "f" or name not in ("fp_mantissa_width", "exponent_bias")):
            return _PROPERTIES[name](self)
        raise AttributeError(f"the type {self} has no attribute {name!r}")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), tuple(vars(self).values())


class _ActsAs(TypeMethods):
    """Stands for the element type `_element`: it equals that, and NumPy takes it for that."""

    _element: DType

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS or name in _PROPERTIES or name.startswith("_"):
            return super().__getattr__(name)
        return self._element if name == "dtype" and self._element is not bfloat16 else getattr(self._element, name)

    def __eq__(self, other: object) -> bool:
        return bool(self._element == plain_type(other))

    def __lt__(self, other: Any) -> bool:
        return bool(self._element < plain_type(other))

    def __le__(self, other: Any) -> bool:
        return bool(self._element <= plain_type(other))

    def __gt__(self, other: Any) -> bool:
        return bool(self._element > plain_type(other))

    def __ge__(self, other: Any) -> bool:
        return bool(self._element >= plain_type(other))

    def __hash__(self) -> int:
        return hash(self._element)

    def __repr__(self) -> str:
        return repr(self._element)

    def __str__(self) -> str:
        return str(self._element)


class _ElementType(_ActsAs):
    def __init__(self, element: DType) -> None:
        self._element = element


@dataclass(frozen=True, repr=False)
class MissingType(TypeMethods):
    """One of Triton's 8-bit floats, which a kernel can name and compare with, but not use."""

    name: str
    kind: str = "f"
    itemsize: int = 1

    def __repr__(self) -> str:
        return self.name


class _BFloat16(TypeMethods):
    """The type bfloat16, which the IR lacks. A tile of it is float32, rounded after each operation.

    An array of it is stored as uint16.
    """

    name, kind, itemsize = "bfloat16", "f", 2

    def __repr__(self) -> str:
        return self.name

    def __reduce_ex__(self, protocol: Any) -> str:
        return self.name  # the one instance, below


bfloat16 = cast(DType, _BFloat16())
HALVES = (dtypes.float16, bfloat16)
_PUBLIC = {dtype: cast(DType, _ElementType(dtype)) for dtype in dtypes.SUPPORTED}
int1, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float16, float32, float64 = _PUBLIC.values()


class pointer_type(TypeMethods):
    """The type of a pointer. `pointer.to(pointer_type(dtype))` reads the same memory as another type."""

    def __init__(self, element_ty: DType, address_space: int = 1, const: bool = False) -> None:
        self.element_ty, self.address_space = element_ty, address_space
        self.const: bool = const

    def __getattr__(self, name: str) -> Any:
        described = {"name": f"pointer<{self.element_ty}>", "kind": "p", "itemsize": 8}
        return described[name] if name in described else super().__getattr__(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, pointer_type) and self.element_ty == other.element_ty

    def __hash__(self) -> int:
        return hash(self.element_ty)

    def __repr__(self) -> str:
        return f"pointer<{self.element_ty}>"


class ArrayType(_ActsAs, pointer_type):
    """The `dtype` of an array or pointer under `tilework.jit`: a `pointer_type` that also acts as its element type."""

    @property
    def _element(self) -> DType:  # type: ignore[override]
        return self.element_ty

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other.element_ty if isinstance(other, pointer_type) else other)

    __hash__ = _ActsAs.__hash__


class _AnyType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, np.dtype)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, np.dtype | TypeMethods)


if TYPE_CHECKING:
    dtype: TypeAlias = np.dtype
else:

    class dtype(metaclass=_AnyType):
        """The class of all types. `dtype(name)` takes Triton's names, such as "fp32", and what `numpy.dtype` does."""

        SINT_TYPES = ["int8", "int16", "int32", "int64"]  # noqa: RUF012
        UINT_TYPES = ["int1", "uint8", "uint16", "uint32", "uint64"]  # noqa: RUF012
        STANDARD_FP_TYPES = ["fp16", "bf16", "fp32", "fp64"]  # noqa: RUF012
        FP_TYPES = [*(f"fp8{form}" for form in _FLOAT8), *STANDARD_FP_TYPES]  # noqa: RUF012
        __class_getitem__ = classmethod(GenericAlias)

        def __new__(cls, name, *options, **named):
            if isinstance(name, str) and name in (*cls.FP_TYPES, "int1"):
                name = "bool" if name == "int1" else name.replace("fp", "float").replace("bf16", "bfloat16")
                if name.startswith(("float8", "bfloat")):
                    return bfloat16 if name == "bfloat16" else MissingType(name)
            if isinstance(name, TypeMethods):
                return name
            made = np.dtype(name, *options, **named)
            return _PUBLIC.get(made, _ElementType(made))


class PropagateNan(enum.Enum):
    """Whether `maximum`, `minimum` and `clamp` give NaN if one operand is NaN (`ALL`), or the other (`NONE`)."""

    NONE = enum.auto()
    ALL = enum.auto()


def plain_type(x: Any) -> Any:
    """The type that tiles hold, for an object that stands for it. Anything else is returned as it is."""
    return x._element if isinstance(x, _ActsAs) else x


def public_type(x: Any) -> Any:
    """The object in `tl` that stands for an element type, such as `tl.float32`. Anything else is returned as it is."""
    x = plain_type(x)
    return _PUBLIC.get(x, x) if isinstance(x, np.dtype) else x


def triton_attribute(owner: Any, name: str) -> Any:
    """`getattr` for kernels. It adds Triton's attributes, such as `dtype.element_ty` and `constexpr.value`."""
    if isinstance(owner, np.dtype):
        if not isinstance(owner, TypeMethods) and (name in _METHODS or name in _PROPERTIES):
            return partial(_METHODS[name], owner) if name in _METHODS else _PROPERTIES[name](owner)
    elif name == "type" and not hasattr(owner, name) and hasattr(owner, "dtype"):
        return owner.dtype
    elif name == "value" and not hasattr(owner, name) and not hasattr(owner, "dtype"):
        return owner
    return getattr(owner, name)
