"""Arrays as a kernel sees them: tiles are loaded and stored by element offset, clipped at the edges."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.errors import CompileError
from tilework.core.forks import cached_property
from tilework.language.context import builder
from tilework.language.tiles import (
    Operand,
    Tile,
    as_index,
    as_tile,
    element_type,
    emit,
    expand,
    positions,
    static_shape,
    value_of,
    with_rank,
)
from tilework.language.types import bfloat16
from tilework.tile import ir
from tilework.tile.intervals import always_holds, interval

if TYPE_CHECKING:
    from tilework.language.pointers import Pointer

Index: TypeAlias = int | Tile
_LONGEST_FILL_ROW = 1 << 16


@dataclass(frozen=True)
class Region:
    """The elements that a load or store touches: an index tile for each axis, and the bounds not known to hold."""

    indices: tuple[Tile, ...]
    bounds: tuple[ir.Bound, ...]

    def contains(self) -> Tile | None:
        """Which elements are inside the array, or None if all are."""
        inside = None
        for bound in self.bounds:
            if not bound.promised:
                holds = (Tile(bound.index) >= 0) & (Tile(bound.index) < Tile(bound.size))
                inside = holds if inside is None else inside & holds
        return inside

    def access(self, memory: ir.Memory, dtype: DType, row: Index, column: Index) -> ir.Access:
        start, offset = value_of(row, ir.INDEX), value_of(column, ir.INDEX)
        low, high = interval(offset)
        row_length = high + 1 if low >= 0 and high < _LONGEST_FILL_ROW else None
        return ir.Access(memory, dtype, start, offset, self.bounds, row_length)


class Array:
    """A kernel's view of a tensor. `shape` holds a constant or a scalar for each axis."""

    def __init__(self, dtype: DType, shape: Sequence[Index]) -> None:
        self.dtype = dtype
        self.shape: tuple[Any, ...] = tuple(shape)

    def load(
        self, at: Sequence[Index], shape: Sequence[int] = (), *, fill: Operand | None = 0, inside: bool = False
    ) -> Tile:
        """Read a tile. Elements outside the array read as `fill`, or as any value if that is None.

        `at` has an entry for each axis of the array. The tile's axes line up with the last ones, where a scalar is
        the start of a run of elements. An entry may instead be a tile of indices, which gathers, and takes the place
        of the runs along its own axes.
        `inside=True` promises that no element is outside, which saves the checks.
        """
        sizes = _aligned_shape(at, static_shape(shape))
        region = self._region(at, sizes, inside)
        tile = self._read(region, None if fill is None else as_tile(fill, self.dtype))
        return expand(tile, ir.broadcast(sizes, *(index.shape for index in region.indices)))

    def store(self, at: Sequence[Index], value: Operand, *, inside: bool = False) -> None:
        """Write a tile, converted to the array's type, leaving out what falls outside. `at` is as for `load`."""
        tile = as_tile(value, self.dtype)
        sizes = _aligned_shape(at, tile.shape)
        region = self._region(at, sizes, inside)
        ir.broadcast(sizes, *(index.shape for index in region.indices))
        self._write(region, with_rank(tile, len(sizes)))

    def prefetch(self, at: Sequence[Index]) -> None:
        """Hint that an element will be wanted soon. The indices are not checked, and any are harmless."""
        if not isinstance(at, list | tuple) or len(at) != len(self.shape) or any(as_index(x).shape for x in at):
            raise CompileError(f"this array has {len(self.shape)} axes, so prefetch takes a list of that many scalars")
        self._prefetch(tuple(map(as_index, at)))

    def __getitem__(self, index: Index) -> Array:
        """The part of the array at one index of its first axis."""
        if not self.shape or as_index(index).shape:
            raise CompileError("an array can be indexed only with one scalar; read elements with .load")
        return _Part(self, as_index(index))

    def __add__(self, offset: Operand) -> Pointer:
        return self.pointer() + offset

    __radd__ = __add__

    def __sub__(self, offset: Operand) -> Pointer:
        return self.pointer() - offset

    def to(self, dtype: Any, bitcast: bool = False) -> Pointer:
        return self.pointer().to(dtype)

    def pointer(self) -> Pointer:
        """The array as Triton sees it: the address of its first element."""
        from tilework.language.pointers import Pointer  # which is built on this class

        if self._flat is None:
            raise CompileError("this array has no address; do pointer arithmetic on a whole argument")
        return Pointer(self._flat, as_tile(0, ir.INDEX))

    @cached_property
    def _flat(self) -> Array | None:
        """The memory from the first element on, as one axis."""
        return None

    def __repr__(self) -> str:
        return f"<array of {self.dtype}>"

    def __iter__(self) -> Iterator[Array]:
        # Without this, Python would count through `__getitem__` for ever.
        raise CompileError("an array cannot be unpacked or looped over; loop over range(array.shape[0])")

    def _read(self, region: Region, fill: Tile | None) -> Tile:
        raise CompileError("this array cannot be read")

    def _write(self, region: Region, value: Tile) -> None:
        raise CompileError("this array cannot be written")

    def _locate(self, region: Region) -> ir.Access:
        raise CompileError("this array takes no atomics")

    def _viewed_as(self, dtype: DType) -> tuple[Array, Index]:
        """All of the memory as another type, and how many of this array's own elements precede its first."""
        raise CompileError("this array cannot be read as another type")

    def _prefetch(self, indices: tuple[Tile, ...]) -> None:
        pass

    def _region(self, at: Sequence[Index], sizes: tuple[int, ...], inside: bool) -> Region:
        if not isinstance(at, list | tuple) or len(at) != len(self.shape):
            raise CompileError(f"this array has {len(self.shape)} axes, so it takes a list of that many indices")
        indices = [with_rank(as_index(entry), len(sizes)) for entry in at]
        gathered = ir.broadcast((1,) * len(sizes), *(index.shape for index in indices))
        for axis, size in enumerate(sizes):
            entry = axis + len(at) - len(sizes)
            if size > 1 and gathered[axis] == 1:
                if entry < 0 or indices[entry].shape:
                    raise CompileError(f"no index runs along axis {axis} of a tile of shape {sizes}")
                indices[entry] += positions(size, axis, len(sizes))
        return Region(tuple(indices), _open_bounds(indices, self.shape, inside))

    def _extend(self, region: Region, index: Tile, inside: bool) -> Region:
        """A region of `self[index]` as a region of the whole array."""
        return Region((index, *region.indices), _open_bounds([index], self.shape[:1], inside) + region.bounds)


def _open_bounds(indices: Sequence[Tile], shape: Sequence[Index], promised: bool) -> tuple[ir.Bound, ...]:
    pairs = zip(indices, shape, strict=True)
    bounds = [ir.Bound(value_of(index), value_of(size, ir.INDEX), bool(promised)) for index, size in pairs]
    return tuple(bound for bound in bounds if not always_holds(bound))


def _aligned_shape(at: Sequence[Index], sizes: tuple[int, ...]) -> tuple[int, ...]:
    """`sizes` with leading ones, up to the rank of the index tiles."""
    rank = max([len(x.shape) for x in at if isinstance(x, Tile)], default=0) if isinstance(at, list | tuple) else 0
    return (1,) * (rank - len(sizes)) + sizes


class _Part(Array):
    def __init__(self, whole: Array, index: Tile) -> None:
        super().__init__(whole.dtype, whole.shape[1:])
        self._whole, self._index = whole, index

    def _region(self, at: Sequence[Index], sizes: tuple[int, ...], inside: bool) -> Region:
        own = super()._region(at, sizes, inside)
        return self._whole._extend(own, self._index, inside)

    def _extend(self, region: Region, index: Tile, inside: bool) -> Region:
        return self._whole._extend(super()._extend(region, index, inside), self._index, inside)

    def _read(self, region: Region, fill: Tile | None) -> Tile:
        return self._whole._read(region, fill)

    def _write(self, region: Region, value: Tile) -> None:
        self._whole._write(region, value)

    def _prefetch(self, indices: tuple[Tile, ...]) -> None:
        self._whole._prefetch((self._index, *indices))


class StridedArray(Array):
    """An array in memory. Its offset and strides count elements."""

    def __init__(
        self, memory: ir.Memory, dtype: DType, shape: Sequence[Index], strides: Sequence[Index], offset: Index = 0
    ) -> None:
        super().__init__(dtype, shape)
        self._memory, self._strides, self._offset = memory, strides, offset
        self._stored = dtypes.uint16 if dtype is bfloat16 else dtype

    @cached_property
    def _flat(self) -> Array:
        return StridedArray(self._memory, self.dtype, [0], [1], self._offset)

    def _viewed_as(self, dtype: DType) -> tuple[Array, Index]:
        return StridedArray(self._memory, dtype, [0], [1]), self._offset

    def _locate(self, region: Region) -> ir.Access:
        offsets = [index * stride for index, stride in zip(region.indices, self._strides, strict=True)]
        *leading, last = offsets or [as_tile(0)]
        return region.access(self._memory, self._stored, sum(leading, as_tile(self._offset)), last)

    def _read(self, region: Region, fill: Tile | None) -> Tile:
        filler = self._as(as_tile(0 if fill is None else fill, self.dtype), self._stored)
        return self._as(emit(ir.Load(self._locate(region), value_of(filler))), self.dtype)

    def _write(self, region: Region, value: Tile) -> None:
        builder().append(ir.Store(self._locate(region), value_of(self._as(value, self._stored))))

    def _as(self, tile: Tile, dtype: DType) -> Tile:
        return tile if self.dtype is self._stored else tile.to(dtype, bitcast=True)

    def _prefetch(self, indices: tuple[Tile, ...]) -> None:
        access = self._locate(Region(indices, ()))
        offset = (Tile(access.row) + Tile(access.column)) * self.dtype.itemsize
        builder().append(ir.Prefetch(self._memory, value_of(offset)))


def scratch(shape: Sequence[int], dtype: DType) -> Array:
    """An array private to one program. Its contents are undefined until they are stored."""
    sizes, dtype = static_shape(shape), element_type(dtype)
    return row_major(builder().scratch(math.prod(sizes) * dtype.itemsize), dtype, sizes)


def row_major(memory: ir.Memory, dtype: DType, shape: Sequence[Any]) -> Array:
    return StridedArray(memory, dtype, shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
