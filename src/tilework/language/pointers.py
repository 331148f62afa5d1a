"""Triton's pointers: an array, and a tile of element offsets from its start."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.errors import CompileError
from tilework.language.arrays import Array, Region
from tilework.language.context import builder
from tilework.language.tiles import (
    METHODS,
    Operand,
    Tile,
    apply,
    as_index,
    as_tile,
    element_type,
    expand,
    value_of,
    with_rank,
)
from tilework.language.types import pointer_type
from tilework.tile import ir
from tilework.tile.affine import mask_bounds
from tilework.tile.intervals import always_holds

_SHAPE_METHODS = ("broadcast_to", "expand_dims", "permute", "ravel", "reshape", "trans", "view")


def _comparison(compare: Callable[[Tile, Tile], Any]) -> Callable[[Pointer, Any], Any]:
    def method(self: Pointer, other: Any) -> Any:
        if not is_pointer(other):
            return NotImplemented
        if as_pointer(other).array is not self.array:
            raise CompileError("only pointers into one array can be compared")
        return compare(self.offset, as_pointer(other).offset)

    return method


@dataclass(frozen=True, eq=False)
class Pointer:
    array: Array  # of one axis
    offset: Tile

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.offset.shape

    @property
    def T(self) -> Pointer:
        return Pointer(self.array, self.offset.T)

    def __add__(self, offset: Operand) -> Pointer:
        return Pointer(self.array, self.offset + _as_offset(offset))

    __radd__ = __add__

    def __sub__(self, offset: Operand) -> Pointer:
        return Pointer(self.array, self.offset - _as_offset(offset))

    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = map(_comparison, (operator.eq, operator.ne))

    def __getitem__(self, key: Any) -> Pointer:
        return Pointer(self.array, self.offset[key])

    def __getattr__(self, name: str) -> Any:
        if name not in (*_SHAPE_METHODS, "cast", "store") and not name.startswith("atomic_"):
            raise AttributeError(f"a pointer has no attribute {name!r}")
        return functools.partial(METHODS[name], self)

    def __iter__(self) -> Any:
        raise CompileError("a pointer cannot be unpacked or looped over")

    def __repr__(self) -> str:
        return f"<pointer to {ir.TileType(self.dtype, self.shape)}>"

    def to(self, dtype: Any, bitcast: bool = False) -> Pointer:
        if not isinstance(dtype, pointer_type):
            raise CompileError(f"a pointer converts only to tl.pointer_type(...), not to {dtype}")
        element = element_type(dtype.element_ty)
        if element == self.dtype:
            return self
        array, start = self.array._viewed_as(element)
        offset = self.offset + as_index(start)
        if element.itemsize <= self.dtype.itemsize:
            return Pointer(array, offset * (self.dtype.itemsize // element.itemsize))
        from tilework.language.debug import device_assert  # which is built on this class

        ratio = element.itemsize // self.dtype.itemsize
        device_assert(offset % ratio == 0, f"a pointer to {element} must be aligned to {element.itemsize} bytes")
        return Pointer(array, offset // ratio)

    def aligned(self, mask: Operand | None, *values: Tile) -> tuple[Region, tuple[int, ...], list[Tile]]:
        """The elements under the mask, the shape that everything broadcasts to, and the values at its rank."""
        flag = as_tile(True if mask is None else mask)
        if dtypes.is_float(flag.dtype):
            raise CompileError(f"a mask must be bool, not {flag.dtype}")
        tiles = [self.offset, as_tile(flag, dtypes.bool_), *values]
        offset, flag, *rest = tiles = [with_rank(x, max(len(each.shape) for each in tiles)) for x in tiles]
        shape = ir.broadcast(*(x.shape for x in tiles))
        bounds = [bound for bound in mask_bounds(builder(), value_of(flag)) if not always_holds(bound)]
        return Region((expand(offset, shape),), tuple(bounds)), shape, rest


class OneOf(Array):
    """The memory of whichever array a scalar picks. Every access goes to them all, masked for all but that one."""

    def __init__(self, arrays: Sequence[Array], which: Tile) -> None:
        super().__init__(arrays[0].dtype, [0])
        self.arrays, self.which = arrays, which

    def _regions(self, region: Region) -> Iterator[tuple[Array, Region]]:
        for number, array in enumerate(self.arrays):
            picked = ir.Bound(value_of(self.which - number), value_of(1, ir.INDEX))
            yield array, Region(region.indices, (picked, *region.bounds))

    def _read(self, region: Region, fill: Tile | None) -> Tile:
        result, *others = (array._read(own, fill) for array, own in self._regions(region))
        for number, other in enumerate(others, 1):
            result = apply("where", self.which == number, other, result)
        return result

    def _write(self, region: Region, value: Tile) -> None:
        for array, own in self._regions(region):
            array._write(own, value)


def choices(pointer: Pointer) -> tuple[Sequence[Array], Tile]:
    """The arrays that a pointer may be into, and the number of the one that it is."""
    array = pointer.array
    return (array.arrays, array.which) if isinstance(array, OneOf) else ([array], as_tile(0, ir.INDEX))


def _as_offset(x: Operand) -> Tile:
    if is_pointer(x):
        raise CompileError("two pointers cannot be added or subtracted")
    return as_index(as_tile(x, dtypes.int32) if as_tile(x).dtype == dtypes.bool_ else x)


def is_pointer(x: Any) -> bool:
    return isinstance(x, Pointer | Array)


def as_pointer(x: Any) -> Pointer:
    if not is_pointer(x):
        raise CompileError(f"expected an array or a pointer into one, not {x!r}")
    pointer: Pointer = x.pointer() if isinstance(x, Array) else x
    return pointer


def also_for_pointers(function: Callable[..., Tile]) -> Callable[..., Any]:
    """A function that moves a tile's elements moves a pointer's offsets."""

    @functools.wraps(function)
    def either(input: Any, *arguments: Any, **keywords: Any) -> Any:
        if not is_pointer(input):
            return function(as_tile(input), *arguments, **keywords)
        pointer = as_pointer(input)
        return Pointer(pointer.array, function(pointer.offset, *arguments, **keywords))

    return either
