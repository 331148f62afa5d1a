"""`constexpr`, bfloat16 and Triton's other names for types.

Element types are NumPy's, so the attributes that Triton's have and those lack are supplied here.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import eq
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType

if TYPE_CHECKING:
    constexpr: TypeAlias = Any
else:

    class constexpr:
        """The annotation of a parameter whose value is compiled in. `constexpr(value)` is just that value."""

        def __new__(cls, value):
            return value


@dataclass(frozen=True)
class MissingType:
    """One of Triton's types that a kernel can name and compare with, but not use."""

    name: str


@dataclass(frozen=True, repr=False)
class _BFloat16:
    """The type bfloat16, which the IR lacks. A tile of it is float32, rounded after each operation.

    An array of it is stored as uint16.
    """

    name: str = "bfloat16"
    kind: str = "f"
    itemsize: int = 2

    def __repr__(self) -> str:
        return self.name


bfloat16 = cast(DType, _BFloat16())
HALVES = (dtypes.float16, bfloat16)


@dataclass(frozen=True)
class pointer_type:
    """For `pointer.to(pointer_type(dtype))`, which reads the same memory as another type."""

    element_ty: DType


class PropagateNan(enum.Enum):
    """Triton's option for `maximum`, `minimum` and `clamp`. It is ignored: they always pass a NaN on."""

    NONE = enum.auto()
    ALL = enum.auto()


_PREDICATES: dict[str, Callable[[DType], bool]] = {
    "is_floating": dtypes.is_float,
    "is_standard_floating": dtypes.is_float,
    "is_int": lambda dtype: not dtypes.is_float(dtype),
    "is_int_signed": dtypes.is_signed,
    "is_int_unsigned": lambda dtype: dtype.kind in "bu",
    **dict.fromkeys(("is_bool", "is_int1"), partial(eq, dtypes.bool_)),
    "is_bf16": partial(eq, bfloat16),
    "is_fp8": lambda dtype: False,
    **{f"is_{dtype.name.replace('float', 'fp')}": partial(eq, dtype) for dtype in dtypes.SUPPORTED},
}


def triton_attribute(owner: Any, name: str) -> Any:
    """`getattr` for kernels. It adds Triton's attributes, such as `dtype.element_ty` and `constexpr.value`."""
    if isinstance(owner, np.dtype) or owner is bfloat16:
        if name in ("element_ty", "scalar"):
            return owner
        if name in ("primitive_bitwidth", "int_bitwidth"):
            return 1 if owner == dtypes.bool_ else 8 * owner.itemsize
        if name in _PREDICATES:
            return lambda: _PREDICATES[name](owner)
    elif name == "type" and not hasattr(owner, name) and hasattr(owner, "dtype"):
        return owner.dtype
    elif name == "value" and type(owner) in (bool, int, float, str):
        return owner
    return getattr(owner, name)
