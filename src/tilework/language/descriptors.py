"""Triton's tensor descriptors and block pointers: arrays whose shape and strides a kernel gives itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.errors import CompileError
from tilework.language.arrays import Array, Index, Pointer, Region, as_pointer
from tilework.language.tiles import Operand, Tile, apply, as_index, as_tile, expand, static_shape, value_of
from tilework.tile import ir


class Described(Array):
    """An array with a given shape and strides, over the memory at a pointer."""

    def __init__(self, base: Pointer, shape: Sequence[Index], strides: Sequence[Index]) -> None:
        super().__init__(base.dtype, shape)
        self._base, self.strides = base, tuple(strides)

    def _flattened(self, region: Region) -> Region:
        """Convert a region of this array to element offsets in the base pointer's array."""
        offsets = (index * stride for index, stride in zip(region.indices, self.strides, strict=True))
        return Region((sum(offsets, self._base.offset),), region.bounds)

    def _read(self, region: Region, fill: Tile | None) -> Tile:
        return self._base.array._read(self._flattened(region), fill)

    def _write(self, region: Region, value: Tile) -> None:
        self._base.array._write(self._flattened(region), value)

    def _locate(self, region: Region) -> ir.Access:
        return self._base.array._locate(self._flattened(region))


@dataclass(frozen=True, eq=False)
class tensor_descriptor:
    """Loads and stores blocks of one shape by element offset, clipped at the edges."""

    _array: Described
    block_shape: tuple[int, ...]
    _padding: str = "zero"

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._array.shape

    @property
    def strides(self) -> tuple[Any, ...]:
        return self._array.strides

    def load(self, offsets: Sequence[Index]) -> Tile:
        return self._array.load(offsets, self.block_shape, fill=padding(self._padding, self.dtype))

    def store(self, offsets: Sequence[Index], value: Operand) -> None:
        self._array.store(offsets, expand(as_tile(value, self.dtype), self.block_shape))


@dataclass
class TensorDescriptor:
    """A tensor descriptor that is made on the host. As an argument, it reaches the kernel as a `tensor_descriptor`.

    Its strides count elements. A hook of the autotuner may change `block_shape` between launches.
    """

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"

    @staticmethod
    def from_tensor(tensor: Any, block_shape: Sequence[int], padding: str = "zero") -> TensorDescriptor:
        """Describe the whole of a PyTorch tensor or a NumPy array."""
        strides = tensor.stride() if hasattr(tensor, "stride") else [n // tensor.itemsize for n in tensor.strides]
        return TensorDescriptor(tensor, tensor.shape, strides, block_shape, padding)


@dataclass(frozen=True, eq=False)
class BlockPointer:
    """What `make_block_ptr` returns: a tensor descriptor, and the offsets of the current block."""

    descriptor: tensor_descriptor
    offsets: tuple[Tile, ...]

    @property
    def dtype(self) -> DType:
        return self.descriptor.dtype

    def advance(self, offsets: Sequence[Index]) -> BlockPointer:
        steps = _scalars("offsets", offsets, len(self.offsets))
        return replace(self, offsets=tuple(at + step for at, step in zip(self.offsets, steps, strict=True)))

    def region(self, boundary_check: Sequence[int] | int) -> tuple[Array, Region]:
        """The array and the region of the current block. Only the axes in `boundary_check` are checked."""
        array, rank = self.descriptor._array, len(self.offsets)
        axes = [boundary_check] if isinstance(boundary_check, int) else boundary_check
        if not all(axis in range(rank) for axis in axes):
            raise CompileError(f"boundary_check names axes of a block, here 0 to {rank - 1}, not {boundary_check!r}")
        indices = array._region(self.offsets, self.descriptor.block_shape, False).indices
        bounds = (ir.Bound(value_of(indices[axis]), value_of(array.shape[axis], ir.INDEX)) for axis in axes)
        return array, Region(indices, tuple(bounds))


def padding(option: str, dtype: DType) -> Tile:
    """The value that elements outside the array read as, for Triton's `padding_option`."""
    if option not in ("", "zero", "nan") or (option == "nan" and not dtypes.is_float(dtype)):
        raise CompileError(f"padding_option is 'zero', or 'nan' for floats, not {option!r}")
    return as_tile(math.nan if option == "nan" else 0, dtype)


def _scalars(what: str, values: Any, count: int) -> list[Tile]:
    items = list(map(as_index, values if isinstance(values, list | tuple) else [values]))
    if len(items) != count or any(item.shape for item in items):
        raise CompileError(f"the block has {count} axes, so {what} must be that many scalars")
    return items


def make_tensor_descriptor(
    base: Any, shape: Sequence[Index], strides: Sequence[Index], block_shape: Any, padding_option: str = "zero"
) -> tensor_descriptor:
    """Describe the memory at `base` as an array, to be loaded and stored in blocks of `block_shape`."""
    pointer, block = as_pointer(base), static_shape([block_shape] if isinstance(block_shape, int) else block_shape)
    if pointer.shape:
        raise CompileError(f"the base must be one pointer, not {pointer!r}")
    sizes = [apply("maximum", size, 0) for size in _scalars("shape", shape, len(block))]
    return tensor_descriptor(Described(pointer, sizes, _scalars("strides", strides, len(block))), block, padding_option)


def load_tensor_descriptor(desc: tensor_descriptor, offsets: Sequence[Index]) -> Tile:
    return desc.load(offsets)


def store_tensor_descriptor(desc: tensor_descriptor, offsets: Sequence[Index], value: Operand) -> None:
    desc.store(offsets, value)


def make_block_ptr(base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any) -> BlockPointer:
    """Point at the block at `offsets` of an array at `base`, for `load` and `store`. `order` is ignored."""
    descriptor = make_tensor_descriptor(base, shape, strides, block_shape)
    return BlockPointer(descriptor, tuple(_scalars("offsets", offsets, len(descriptor.block_shape))))


def advance(base: BlockPointer, offsets: Sequence[Index]) -> BlockPointer:
    """Move a block pointer by `offsets` elements along each axis."""
    if not isinstance(base, BlockPointer):
        raise CompileError(f"advance takes what tl.make_block_ptr gives, not {base!r}")
    return base.advance(offsets)
