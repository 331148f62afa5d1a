"""Chunks, the pieces of a tile that one vector register holds, and their forms in LLVM IR."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType

_FLOAT_NAMES = {2: "half", 4: "float", 8: "double"}


@functools.cache
def llvm_type(dtype: DType, lanes: int = 1) -> str:
    if dtype == dtypes.bool_:
        element = "i1"
    else:
        element = _FLOAT_NAMES[dtype.itemsize] if dtypes.is_float(dtype) else f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def mangled(dtype: DType, lanes: int = 1) -> str:
    """Spell a type as it appears in the name of an LLVM intrinsic, such as "v8f32"."""
    element = f"f{8 * dtype.itemsize}" if dtypes.is_float(dtype) else llvm_type(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


class Register(NamedTuple):
    """An LLVM value: a vector, or a scalar that stands for a chunk whose lanes are all equal."""

    text: str
    dtype: DType
    lanes: int = 1
    known: int | float | None = None  # the value of every lane, if it is a constant

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{llvm_type(self.dtype, self.lanes)} {self.text}"


class Index(NamedTuple):
    """An int64 chunk in affine form, `base + offset + lane * stride`.

    `base` is an LLVM scalar that is known to be a multiple of `multiple`, or None. Indices stay in this form as long as
    they can, which is how a load finds out that it is contiguous.
    """

    offset: int = 0
    base: str | None = None
    multiple: int = 0
    stride: int = 0

    def plus(self, amount: int) -> Index:
        return Index(wrap(self.offset + amount), self.base, self.multiple, self.stride)

    def lane(self, lane: int) -> Index:
        """Return the index in one lane, as a scalar."""
        return Index(wrap(self.offset + lane * self.stride), self.base, self.multiple)


Chunk: TypeAlias = Register | Index


class Position(NamedTuple):
    """Where a chunk lies in a tile: `lanes` elements that start at `at` and run along `axis`.

    A single element has no axis.
    """

    at: tuple[Index, ...] = ()
    axis: int | None = None
    lanes: int = 1

    @staticmethod
    def run(at: Sequence[Index], lanes: int) -> Position:
        """Return the position of `lanes` elements along the last axis."""
        return Position(tuple(at), len(at) - 1 if lanes > 1 else None, lanes)

    def within(self, shape: tuple[int, ...]) -> Position:
        """Map this position to an operand of `shape` that broadcasts to the tile."""
        if not shape:
            return SCALAR
        if 1 not in shape and self.axis is not None:
            return self
        return _broadcast_from(self, shape)

    def moved(self, axis: int, index: Index) -> Position:
        """Return this position with its coordinate on one axis replaced."""
        return self._replace(at=(*self.at[:axis], index, *self.at[axis + 1 :]))


_ZERO, SCALAR = Index(), Position()


@functools.lru_cache(4096)
def _broadcast_from(position: Position, shape: tuple[int, ...]) -> Position:
    at, axis, lanes = position
    at = tuple([index if size > 1 else _ZERO for index, size in zip(at, shape, strict=True)])
    return Position(at, axis, lanes) if axis is not None and shape[axis] > 1 else Position(at)


def wrap(number: int) -> int:
    """Wrap an integer to the range of int64."""
    return (number + 2**63) % 2**64 - 2**63


def is_uniform(chunk: Chunk) -> bool:
    """Whether all lanes of a chunk are known to be equal."""
    return chunk.stride == 0 if isinstance(chunk, Index) else chunk.lanes == 1


def constant(number: int | float, dtype: DType, lanes: int = 1) -> Register:
    if dtype == dtypes.bool_:
        text = "true" if number else "false"
    elif dtype == dtypes.float16:
        text = f"0xH{int(np.float16(number).view(np.uint16)):04X}"
    elif dtypes.is_float(dtype):
        text = f"0x{struct.unpack('<Q', struct.pack('<d', float(dtype.type(number))))[0]:016X}"
    else:
        half = 1 << (8 * dtype.itemsize - 1)
        text = str((int(number) + half) % (2 * half) - half)
    return Register(text if lanes == 1 else f"splat ({llvm_type(dtype)} {text})", dtype, lanes, number)


TRUE = constant(True, dtypes.bool_)
