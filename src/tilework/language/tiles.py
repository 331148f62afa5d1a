"""Tiles as a kernel sees them: Python's operators, broadcasting and type promotion."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilework.core import dtypes, scalar
from tilework.core.dtypes import DType
from tilework.core.errors import CompileError
from tilework.language.context import builder
from tilework.tile import ir

Number: TypeAlias = bool | int | float
_MAX_ELEMENTS = 2**31 - 1
_KIND_RANK = {"b": 0, "i": 1, "u": 1, "f": 2}


def _operator(op: str, reflected: bool = False) -> Callable[[Tile, Operand], Tile]:
    def method(self: Tile, other: Operand) -> Tile:
        return apply(op, other, self) if reflected else apply(op, self, other)

    return method


class Tile:
    """A value inside a kernel: a block of elements with a static shape, or a scalar. `//` and `%` truncate."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operator to us

    def __init__(self, value: ir.Value) -> None:
        self._value = value

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    def to(self, dtype: DType, bitcast: bool = False) -> Tile:
        """Convert, or with `bitcast` read the same bits as another type. Floats saturate to an integer's range."""
        return emit(ir.Cast(self._value, element_type(dtype), bool(bitcast)))

    def __getitem__(self, key: Any) -> Tile:
        """Add axes, as in `x[:, None]`."""
        entries = key if isinstance(key, tuple) else (key,)
        whole = [entry for entry in entries if entry is not None]
        if len(whole) > len(self.shape) or any(not isinstance(e, slice) or e != slice(None) for e in whole):
            raise CompileError(f"a tile of shape {self.shape} can be indexed only with None, and a : for each axis")
        axes = iter(range(len(self.shape)))
        return rearrange(self, [None if entry is None else next(axes) for entry in entries] + list(axes))

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __mod__, __rmod__ = _operator("rem"), _operator("rem", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)

    def __eq__(self, other: Operand) -> Tile:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Operand) -> Tile:  # type: ignore[override]
        return apply("ne", self, other)

    def __truediv__(self, other: Operand) -> Tile:
        return apply("div", *as_floats(self, other))

    def __rtruediv__(self, other: Operand) -> Tile:
        return apply("div", *as_floats(other, self))

    def __floordiv__(self, other: Operand) -> Tile:
        return _integer_quotient(self, other)

    def __rfloordiv__(self, other: Operand) -> Tile:
        return _integer_quotient(other, self)

    def __neg__(self) -> Tile:
        return apply("neg", self)

    def __pos__(self) -> Tile:
        return self

    def __abs__(self) -> Tile:
        return apply("abs", self)

    def __invert__(self) -> Tile:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise CompileError("this needs a constant, but the value is known only when the kernel runs")

    __index__ = __bool__

    def __iter__(self) -> Any:
        raise CompileError("a tile cannot be unpacked or looped over")

    def __repr__(self) -> str:
        return f"<tile {self._value.type}>"


Operand: TypeAlias = Tile | Number | np.generic


def emit(value: ir.Value) -> Tile:
    return Tile(builder().value(value))


def element_type(dtype: Any) -> DType:
    known = isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic))
    if not known or np.dtype(dtype) not in dtypes.SUPPORTED:
        raise CompileError(f"{dtype!r} is not an element type of the language, such as tl.float32")
    checked: DType = np.dtype(dtype)
    return checked


def static_shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, tuple | list) or not all(isinstance(n, int | np.integer) and n > 0 for n in shape):
        raise CompileError(f"a shape must be a list of positive constants, not {shape!r}")
    sizes = tuple(map(int, shape))
    if math.prod(sizes) > _MAX_ELEMENTS:
        raise CompileError(f"the shape {sizes} has more than {_MAX_ELEMENTS} elements")
    return sizes


def as_tile(x: Operand, dtype: DType | None = None) -> Tile:
    """`x` as a tile of this type. Without one, a Python int is int64 and a float is float32."""
    if isinstance(x, np.generic):
        x = Tile(builder().constant(element_type(x.dtype).type(x)))
    if isinstance(x, Tile):
        return x if dtype is None or x.dtype == dtype else x.to(dtype)
    dtype = _natural_type(x) if dtype is None else dtype
    if not isinstance(x, Number):
        raise CompileError(f"expected a tile or a number, not {x!r}")
    if isinstance(x, float):
        return Tile(builder().constant(scalar.cast(np.asarray(x), dtype).flat[0]))
    if dtypes.is_integer(dtype) and not dtypes.lowest(dtype) <= x <= dtypes.highest(dtype):
        raise CompileError(f"{x} does not fit in {dtype}")
    with np.errstate(over="ignore"):
        return Tile(builder().constant(dtype.type(x)))


def value_of(x: Operand, dtype: DType | None = None) -> ir.Value:
    return as_tile(x, dtype)._value


def as_index(x: Operand) -> Tile:
    tile = as_tile(x)
    if not dtypes.is_integer(tile.dtype):
        raise CompileError(f"an index must be an integer, not {tile.dtype}")
    return as_tile(tile, ir.INDEX)


def _natural_type(x: Any) -> DType:
    if isinstance(x, Tile | np.generic):
        return x.dtype
    if not isinstance(x, Number):
        raise CompileError(f"expected a tile or a number, not {x!r}")
    return dtypes.bool_ if isinstance(x, bool) else ir.INDEX if isinstance(x, int) else dtypes.float32


def common_type(operands: Sequence[Operand]) -> DType:
    """The highest kind wins, then the widest type, then unsigned. A Python number counts only for its kind."""

    def precedence(x: Operand) -> tuple[int, bool, int, bool]:
        dtype = _natural_type(x)
        return _KIND_RANK[dtype.kind], isinstance(x, Tile | np.generic), dtype.itemsize, dtype.kind == "u"

    return _natural_type(max(operands, key=precedence))


def as_floats(*operands: Operand) -> list[Tile]:
    dtype = common_type(operands)
    return [as_tile(x, dtype if dtypes.is_float(dtype) else dtypes.float32) for x in operands]


def rearrange(x: Tile, axes: Sequence[int | None]) -> Tile:
    return emit(ir.Rearrange(x._value, tuple(axes)))


def with_rank(x: Tile, rank: int) -> Tile:
    """Add leading axes as NumPy's broadcasting does. A scalar broadcasts as it is."""
    missing = rank - len(x.shape)
    return rearrange(x, [*[None] * missing, *range(len(x.shape))]) if x.shape and missing > 0 else x


def broadcast_to(x: Operand, shape: Sequence[int]) -> Tile:
    """Repeat `x` along its missing axes and its axes of size 1."""
    sizes = static_shape(shape)
    return emit(ir.Broadcast(with_rank(as_tile(x), len(sizes))._value, sizes))


def apply(op: str, *operands: Operand) -> Tile:
    """One of `scalar.OPS`, after promotion and broadcasting."""
    conditions = [as_tile(x, dtypes.bool_) for x in operands[: op == "where"]]
    values = operands[len(conditions) :]
    dtype = common_type(values)
    tiles = conditions + [as_tile(x, dtype) for x in values]
    rank = max(len(x.shape) for x in tiles)
    return emit(ir.Elementwise(op, tuple(with_rank(x, rank)._value for x in tiles)))


def _integer_quotient(a: Operand, b: Operand) -> Tile:
    if dtypes.is_float(common_type([a, b])):
        raise CompileError("// takes integers; for floats use tl.floor(a / b)")
    return apply("div", a, b)
