"""Tiles as a kernel sees them: Python's operators, broadcasting and type promotion."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from tilework.core import dtypes, scalar
from tilework.core.dtypes import DType
from tilework.core.errors import CompileError
from tilework.language import emulated_floats
from tilework.language.context import builder
from tilework.language.rules import Rules, current_rules, earlier_type, follows_triton, widened
from tilework.language.typed_numbers import TypedNumber, typed, untyped, with_type
from tilework.language.types import is_emulated, is_narrow_float, plain_type, pointer_type, stored_type
from tilework.tile import ir
from tilework.tile.affine import is_unsigned_size, widen
from tilework.tile.intervals import interval

Number: TypeAlias = bool | int | float
_MAX_ELEMENTS = 2**31 - 1
_MAX_MULTIPLIED_POWER = 16
_KIND_RANK = {"b": 0, "i": 1, "u": 1, "f": 2}
_LINEAR = (operator.add, operator.sub, operator.mul, operator.lshift, operator.neg)
_NEVER_ROUND = ("where", "maximum", "minimum", "abs", "neg")
_AS_ONE_BIT = {"add": "xor", "sub": "xor", "mul": "and"}
# The methods of a tile that later modules define, such as `sum`. The package's `__init__` fills this in.
METHODS: dict[str, Callable[..., Any]] = {}


def _operator(op: str, reflected: bool = False) -> Callable[[Tile, Operand], Tile]:
    """Make the method of `Tile` for a binary operator. If `reflected`, the tile is the right operand."""

    def method(self: Tile, other: Operand) -> Tile:
        if op == "add" and not isinstance(other, Tile | Number | np.generic) and hasattr(other, "__radd__"):
            return NotImplemented  # an offset to the left of a pointer
        operands = _dividing(*_of_one_signedness(self, other)) if op == "rem" else [self, other]
        return apply(op, *operands[:: -1 if reflected else 1])

    return method


def _comparison(op: str, reflected: bool = False) -> Callable[[Tile, Any], Tile]:
    return lambda self, other: apply(op, *with_typed_literals(self, other)[:: -1 if reflected else 1])


class Tile:
    """A value inside a kernel: a block of elements with a static shape, or a scalar. `//` and `%` truncate."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operator to us

    def __init__(self, value: ir.Value, dtype: DType | None = None) -> None:
        """Wrap an IR value. `dtype` is the value's own, or an emulated float for a float32 that is rounded to it."""
        self._value, self.dtype = value, value.dtype if dtype is None else dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Tile:
        return METHODS["trans"](self)  # type: ignore[no-any-return]

    def to(self, dtype: DType, fp_downcast_rounding: str | None = None, bitcast: bool = False) -> Tile:
        """Convert, or with `bitcast` read the same bits as another type. Floats saturate to an integer's range."""
        dtype = element_type(dtype)
        if bitcast and self.dtype.itemsize > dtype.itemsize:
            narrow = earlier_type(self._value)
            if narrow is not None and narrow.itemsize == dtype.itemsize:
                return self.to(narrow).to(dtype, fp_downcast_rounding, bitcast)
        between_floats = dtypes.is_float(self.dtype) and dtypes.is_float(dtype)
        toward_zero = fp_downcast_rounding == "rtz" and between_floats
        if fp_downcast_rounding not in (None, "rtne") and not toward_zero:
            raise CompileError(f"fp_downcast_rounding is 'rtne' or 'rtz', between floats, not {fp_downcast_rounding!r}")
        if is_emulated(dtype) or is_emulated(self.dtype):
            return _convert_emulated(self, dtype, fp_downcast_rounding, bitcast)
        converted = emit(ir.Cast(self._value, dtype, bool(bitcast)))
        if not toward_zero:
            return converted
        bits = converted.to(np.dtype(f"u{converted.dtype.itemsize}"), bitcast=True)
        return (bits - (abs(converted) > abs(self))).to(dtype, bitcast=True)

    def __getitem__(self, key: Any) -> Tile:
        """Add axes, as in `x[:, None]`, and take constant slices or single positions, as in `x[0, 2:8]`."""
        return METHODS["__getitem__"](self, key if isinstance(key, tuple) else (key,))  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name not in METHODS:
            raise AttributeError(f"a tile has no attribute {name!r}")
        return functools.partial(METHODS[name], self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __mod__, __rmod__ = _operator("rem"), _operator("rem", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __lt__, __gt__ = _comparison("lt"), _comparison("lt", True)
    __le__, __ge__ = _comparison("le"), _comparison("le", True)

    def __eq__(self, other: Operand) -> Tile:  # type: ignore[override]
        return apply("eq", *with_typed_literals(self, other))

    def __ne__(self, other: Operand) -> Tile:  # type: ignore[override]
        return apply("ne", *with_typed_literals(self, other))

    def __truediv__(self, other: Operand) -> Tile:
        return apply("div", *_dividing(*as_floats(*_of_one_signedness(self, other))))

    def __rtruediv__(self, other: Operand) -> Tile:
        return apply("div", *_dividing(*as_floats(*_of_one_signedness(other, self))))

    def __floordiv__(self, other: Operand) -> Tile:
        return _integer_quotient(self, other)

    def __rfloordiv__(self, other: Operand) -> Tile:
        return _integer_quotient(other, self)

    def __pow__(self, power: Operand) -> Tile:
        power = int(power) if isinstance(power, int) and not isinstance(power, bool) else power
        if type(power) is int and 0 < power <= _MAX_MULTIPLIED_POWER:
            return functools.reduce(Tile.__mul__, [self] * power)
        if type(power) is int and power > 0 and dtypes.is_integer(self.dtype):  # float32 would round the result
            return (self * self) ** (power // 2) * (self if power % 2 else 1)
        return METHODS["pow"](self, power)  # type: ignore[no-any-return]

    def __rshift__(self, count: Operand) -> Tile:
        return _shifted_right(self, count)

    def __rrshift__(self, other: Operand) -> Tile:
        return _shifted_right(other, self)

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
        return f"<tile {ir.TileType(self.dtype, self.shape)}>"


Operand: TypeAlias = Tile | Number | np.generic
_HAS_TYPE = (Tile, np.generic, TypedNumber)


def emit(value: ir.Value) -> Tile:
    """Add a value to the kernel being built, and return it as a tile."""
    return Tile(builder().value(value))


def _convert_emulated(x: Tile, dtype: DType, rounding: str | None, bitcast: bool) -> Tile:
    """Convert or bitcast to or from an emulated float."""
    if x.dtype is dtype:
        return x
    if bitcast and x.dtype.itemsize != dtype.itemsize:
        raise CompileError(f"cannot read the bits of {x.dtype} as {dtype}")
    if is_emulated(x.dtype):
        plain = emulated_floats.to_bits(Tile(x._value), x.dtype) if bitcast else Tile(x._value)
        return plain.to(dtype, rounding, bitcast)
    if bitcast:
        return Tile(emulated_floats.from_bits(x.to(stored_type(dtype), bitcast=True), dtype)._value, dtype)
    return Tile(emulated_floats.rounded(x, dtype, rounding == "rtz")._value, dtype)


def element_type(dtype: Any) -> DType:
    """Check that a user's `dtype` is one of the language's types, and return its canonical form."""
    dtype = plain_type(dtype)
    if is_emulated(dtype):
        return cast(DType, dtype)
    if isinstance(dtype, pointer_type):
        raise CompileError(f"{dtype} is a pointer's type, and a number cannot become a pointer; try its element_ty")
    known = isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic))
    if not known or np.dtype(dtype) not in dtypes.SUPPORTED:
        raise CompileError(f"{dtype!r} is not an element type of the language, such as tl.float32")
    return dtypes.canonical(np.dtype(dtype))


def static_shape(shape: Any) -> tuple[int, ...]:
    """Check that a user's `shape` is a list of positive constants, and return it as a tuple."""
    if not isinstance(shape, tuple | list) or not all(isinstance(n, int | np.integer) and n > 0 for n in shape):
        raise CompileError(f"a shape must be a list of positive constants, not {shape!r}")
    sizes = tuple(map(int, shape))
    if math.prod(sizes) > _MAX_ELEMENTS:
        raise CompileError(f"the shape {sizes} has more than {_MAX_ELEMENTS} elements")
    return sizes


def as_tile(x: Operand, dtype: DType | None = None) -> Tile:
    """Convert `x` to a tile of this type. Without one, a Python float is float32, and an int is int32 if it fits."""
    if type(x) is Tile and (dtype is None or dtype is x.dtype):
        return x
    if type(x) is int and dtype is ir.INDEX and -(2**63) <= x < 2**63:  # the next commonest case
        return Tile(builder().constant(np.int64(x)))
    if isinstance(x, TypedNumber) and x.exact is not None:
        x = _wrapped_constant(x.exact, x.dtype)
    elif isinstance(x, np.generic | TypedNumber):
        x = Tile(builder().constant(element_type(x.dtype).type(x)))
    if isinstance(x, Tile):
        return x if dtype is None or x.dtype == dtype else x.to(dtype)
    dtype = _natural_type(x) if dtype is None else dtype
    if not isinstance(x, Number):
        raise CompileError(f"expected a tile or a number, not {x!r}")
    if is_emulated(dtype):
        return as_tile(x, dtypes.float32).to(dtype)
    if isinstance(x, float):
        return Tile(builder().constant(scalar.cast(np.asarray(x), dtype).flat[0]))
    if dtypes.is_integer(dtype):
        if not dtypes.lowest(dtype) <= x <= dtypes.highest(dtype):
            raise CompileError(f"{x} does not fit in {dtype}")
        return Tile(builder().constant(dtype.type(x)))
    with np.errstate(over="ignore"):
        return Tile(builder().constant(dtype.type(x)))


def _wrapped_constant(exact: int, dtype: DType) -> Tile:
    """A number that has wrapped to 32 bits. The cast is not folded, so that addresses and masks can look through it."""
    wide = value_of(exact, ir.INDEX)
    builder().append(narrow := ir.Cast(wide, dtype))
    builder().unwrapped.add(narrow)
    if dtype == dtypes.uint32:
        builder().unsigned_sizes[narrow] = "add", (wide, value_of(0, ir.INDEX))
    return Tile(narrow)


def value_of(x: Operand, dtype: DType | None = None) -> ir.Value:
    """The IR value of a tile or number, converted to `dtype` if that is given."""
    return as_tile(x, dtype)._value


def as_index(x: Operand) -> Tile:
    """Convert an integer to int64, for use in an address. The int32 sums and products in it are redone in 64 bits."""
    tile = as_tile(x)
    if not dtypes.is_integer(tile.dtype):
        raise CompileError(f"an index must be an integer, not {tile.dtype}")
    return as_tile(tile, ir.INDEX) if builder().integer == ir.INDEX else Tile(widen(builder(), tile._value))


def from_index(index: Tile) -> Tile:
    """Convert an int64 to the kernel's own integer type, noting that it fits, so that `as_index` can undo this."""
    narrow = as_tile(index, builder().integer)
    builder().unwrapped.add(narrow._value)
    return narrow


def checked_axis(x: Tile, axis: Any, extra: int = 0) -> int:
    """Check a user's axis, and count a negative one from the end. `extra` is how many axes are being added."""
    rank = len(x.shape) + extra
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise CompileError(f"a tile of shape {x.shape} has no axis {axis!r}")
    return axis % rank


def _natural_type(x: Any) -> DType:
    """The type of a tile, or the type that a Python number takes by itself."""
    if isinstance(x, _HAS_TYPE):
        return x.dtype
    if not isinstance(x, Number):
        raise CompileError(f"expected a tile or a number, not {x!r}")
    if isinstance(x, bool | float):
        return dtypes.bool_ if isinstance(x, bool) else dtypes.float32
    return builder().integer if -(2**31) <= x < 2**31 else ir.INDEX if x < 2**63 else dtypes.uint64


def common_type(operands: Sequence[Operand]) -> DType:
    """The type that operands are promoted to.

    The highest kind wins (bool, integer, float), then the widest type, then unsigned. A Python number with no type
    counts only for its kind.
    """

    def precedence(x: Operand) -> tuple[int, bool, int, bool]:
        dtype = _natural_type(x)
        return _KIND_RANK[dtype.kind], isinstance(x, _HAS_TYPE), dtype.itemsize, dtype.kind == "u"

    dtype = _natural_type(max(operands, key=precedence))
    if is_narrow_float(dtype) and any(isinstance(x, Tile) and is_emulated(x.dtype) for x in operands):
        kinds = {x.dtype for x in operands if isinstance(x, _HAS_TYPE)}
        all_float8 = all(is_emulated(kind) and kind.itemsize == 1 for kind in kinds)
        return dtype if len(kinds) == 1 else dtypes.float16 if all_float8 or dtypes.float16 in kinds else dtypes.float32
    too_large = dtype == dtypes.int32 and any(isinstance(x, int) and not -(2**31) <= x < 2**31 for x in operands)
    return ir.INDEX if too_large else dtype


def with_typed_literals(*operands: Operand) -> tuple[Operand, ...]:
    """Give Python numbers their own types, as Triton does in comparisons, `maximum` and `minimum`."""
    rules = current_rules.get()
    if rules is Rules.LIBRARY:
        return operands
    if rules is Rules.TILEWORK and any(isinstance(x, Tile) and x.dtype == dtypes.float64 for x in operands):
        return operands  # a type could only round the number
    return tuple(map(typed, operands))


def fold(operation: Callable[..., Any], *numbers: Any) -> Any:
    """Apply an operator to numbers, some of them typed, as it would apply to scalars. The result is a constant.

    What scalars cannot do, such as `//` of floats, keeps Python's meaning.
    """
    try:
        scalars = (as_tile(x.dtype.type(x)) if isinstance(x, TypedNumber) else x for x in numbers)
        result = value_of(operation(*scalars))
    except CompileError:
        return typed(operation(*numbers))
    assert isinstance(result, ir.Constant)
    number: Any = result.value.item()
    if result.dtype == dtypes.bool_:
        return number
    made = with_type(number, result.dtype)
    if operation in _LINEAR and result.dtype in (dtypes.int32, dtypes.uint32) and current_rules.get() is Rules.TILEWORK:
        exact = operation(*(int(x) if getattr(x, "exact", None) is None else x.exact for x in numbers))
        made.exact = exact if exact != number and abs(exact) < 2**63 else None
    return made


def as_floats(*operands: Operand) -> list[Tile]:
    """Convert operands to their common type, or to float32 if that is not a float."""
    dtype = common_type(operands)
    return [as_tile(x, dtype if dtypes.is_float(dtype) else dtypes.float32) for x in operands]


def rearrange(x: Tile, axes: Sequence[int | None]) -> Tile:
    """Add, drop or reorder axes. Each entry of `axes` is an axis of `x`, or None for a new one of size 1."""
    return Tile(builder().value(ir.Rearrange(x._value, tuple(axes))), x.dtype)


def positions(length: int, axis: int, rank: int) -> Tile:
    """The int64 tile 0, ..., length - 1 along `axis`, with size 1 along its other axes."""
    return rearrange(emit(ir.Iota(length)), [0 if each == axis else None for each in range(rank)])


def with_rank(x: Tile, rank: int) -> Tile:
    """Add leading axes as NumPy's broadcasting does. A scalar broadcasts as it is."""
    missing = rank - len(x.shape)
    return rearrange(x, [*[None] * missing, *range(len(x.shape))]) if x.shape and missing > 0 else x


def expand(x: Operand, shape: Sequence[int]) -> Tile:
    """Repeat `x` along its missing axes and its axes of size 1."""
    sizes, tile = static_shape(shape), as_tile(x)
    return Tile(builder().value(ir.Broadcast(with_rank(tile, len(sizes))._value, sizes)), tile.dtype)


def apply(op: str, *operands: Operand) -> Tile:
    """Apply one of `scalar.OPS` element by element, after promotion and broadcasting."""
    if op != "where" and _are_indices(operands):  # most of a kernel, and nothing is promoted
        return emit(ir.Elementwise(op, tuple([as_tile(x, ir.INDEX)._value for x in operands])))
    conditions = [as_tile(x, dtypes.bool_) for x in operands[: op == "where"]]
    values = operands[len(conditions) :]
    dtype = common_type(values)
    tiles = conditions + [as_tile(x, dtype) for x in values]
    rank = max(len(x.shape) for x in tiles)
    op = _AS_ONE_BIT.get(op, op) if dtype == dtypes.bool_ else op
    result = emit(ir.Elementwise(op, tuple(with_rank(x, rank)._value for x in tiles)))
    if any(isinstance(x, TypedNumber) for x in values) and not scalar.OPS[op].compares:
        narrow = common_type([untyped(x) for x in values])
        if narrow.itemsize < dtype.itemsize and any(isinstance(x, Tile) for x in values):
            widened.get({})[result._value] = narrow
    if dtype == dtypes.uint32 and op in ("add", "sub", "mul") and current_rules.get() is Rules.TILEWORK:
        _note_unsigned_size(result, op, values, tiles)
    if not is_emulated(dtype) or result.dtype != dtypes.float32:
        return result
    is_exact = op in _NEVER_ROUND and not (op == "neg" and cast(Any, dtype).nan == "minus zero")
    return Tile(result._value, dtype) if is_exact else result.to(dtype)


def _are_indices(operands: Sequence[Operand]) -> bool:
    """Whether these are int64 scalars, at least one, and Python integers with no type."""
    tiles = 0
    for x in operands:
        if type(x) is Tile and x.dtype is ir.INDEX and not x._value.shape:
            tiles += 1
        elif type(x) is not int:
            return False
    return tiles > 0


def _note_unsigned_size(result: Tile, op: str, operands: Sequence[Operand], converted: Sequence[Tile]) -> None:
    """If only a named size from 2**31 up made a sum or product unsigned, note that, so that no address wraps."""
    unsigned = [x for x in operands if isinstance(x, _HAS_TYPE) and x.dtype.kind == "u"]
    are_sizes = (isinstance(x, TypedNumber) or is_unsigned_size(builder(), value_of(x)) for x in unsigned)
    is_new = isinstance(result._value, ir.Elementwise) and all(result._value is not x._value for x in converted)
    if is_new and all(are_sizes):
        own = [value_of(with_rank(as_tile(x), len(result.shape))) for x in operands]
        builder().unsigned_sizes[result._value] = op, own


def _dividing(*operands: Operand) -> list[Operand]:
    """Widen the operands of `/` or `%` from narrow floats to float32, as Triton does."""
    return [as_tile(x, dtypes.float32) if is_narrow_float(common_type(operands)) else x for x in operands]


def _of_one_signedness(a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """Under Triton's rules, refuse to divide a signed and an unsigned integer, unless the signed one is a known size.

    That lets through an argument that is 1, which Triton makes a constant.
    """
    by_kind = {x.dtype.kind: x for x in (a, b) if isinstance(x, _HAS_TYPE)}
    if by_kind.keys() == {"i", "u"} and follows_triton():
        low, high = interval(value_of(by_kind["i"], ir.INDEX))
        if not 0 <= low == high:
            types = f"{by_kind['i'].dtype} and {by_kind['u'].dtype}"
            raise CompileError(f"triton.jit refuses /, // and % between {types}; convert one of them with .to")
    return a, b


def _integer_quotient(a: Operand, b: Operand) -> Tile:
    if dtypes.is_float(common_type([a, b])):
        raise CompileError("// takes integers; for floats use tl.floor(a / b)")
    return apply("div", *_of_one_signedness(a, b))


def _shifted_right(x: Operand, count: Operand) -> Tile:
    """Compute `x >> count`.

    As in Triton, a signed number shifts in its sign even where the count makes the result unsigned.
    """
    dtype = common_type([x, count])
    if dtype.kind != "u" or not isinstance(x, _HAS_TYPE) or not dtypes.is_signed(x.dtype):
        return apply("shr", x, count)
    signed: DType = np.dtype(f"i{dtype.itemsize}")
    return apply("shr", as_tile(x, signed), as_tile(count, signed)).to(dtype)


def reduce_with(op: str, x: Tile, axis: int | None, keep_dims: bool) -> Tile:
    """Reduce along one axis, or all, with one of `scalar.REDUCTIONS`. The type is not widened."""
    x = as_tile(x)
    if x.dtype == dtypes.bool_ and op in ("add", "mul"):  # one bit wraps, so its sum is the parity
        return (reduce_with(op, x.to(dtypes.int32), axis, keep_dims) & 1).to(dtypes.bool_)
    rank = len(x.shape)
    axes = range(rank) if axis is None else [checked_axis(x, axis)]
    for each in axes:
        x = emit(ir.Reduce(value_of(x), op, each)) if x.shape[each] > 1 else x
    return x if keep_dims else rearrange(x, [each for each in range(rank) if each not in axes])
