"""Bit operations on 32- and 64-bit integers. They are written in the language, so every device agrees."""

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.errors import CompileError
from tilework.language.tiles import Operand, Tile, as_tile, common_type


def _word_type(*operands: Operand) -> DType:
    """The operands' common type, which must be a 32- or 64-bit integer. A word is one value of that type."""
    dtype = common_type(operands)
    if not dtypes.is_integer(dtype) or dtype.itemsize < 4:
        raise CompileError(f"bit operations take 32- and 64-bit integers, not {dtype}")
    return dtype


def _unsigned(x: Operand, dtype: DType) -> Tile:
    if not dtypes.is_integer(as_tile(x).dtype):
        raise CompileError(f"bit operations take integers, not {as_tile(x).dtype}")
    return as_tile(x).to(np.dtype(f"u{dtype.itemsize}"))


def _field(dtype: DType, offset: Operand, width: Operand) -> tuple[Tile, Tile]:
    """A bit field's offset, and a mask of `width` low bits. Both counts are taken modulo the word size."""
    start, length = (_unsigned(x, dtype) & (8 * dtype.itemsize - 1) for x in (offset, width))
    return start, (1 << length) - 1


def _stripes(run: int, dtype: DType) -> int:
    """The word in which `run` ones and `run` zeros alternate, ones lowest."""
    return ((1 << 8 * dtype.itemsize) - 1) // ((1 << run) + 1)


def _run_lengths(dtype: DType) -> list[int]:
    """The powers of two below the word size."""
    return [1 << power for power in range((8 * dtype.itemsize).bit_length() - 1)]


def bit_extract(x: Operand, offset: Operand, width: Operand) -> Tile:
    """The `width` bits of `x` from `offset` up, with zeros above them. Bits past the word's end read as zero."""
    dtype = _word_type(x)
    start, mask = _field(dtype, offset, width)
    return (_unsigned(x, dtype) >> start & mask).to(dtype)


def bit_insert(base: Operand, field: Operand, offset: Operand, width: Operand) -> Tile:
    """`base` with the low `width` bits of `field` written at `offset`. Bits past the word's end are dropped."""
    dtype = _word_type(base) if isinstance(base, Tile) else _word_type(base, field)
    start, mask = _field(dtype, offset, width)
    return (_unsigned(base, dtype) & ~(mask << start) | (_unsigned(field, dtype) & mask) << start).to(dtype)


def popcount(x: Operand) -> Tile:
    """Count the bits that are set."""
    dtype = _word_type(x)
    word = _unsigned(x, dtype)
    word -= word >> 1 & _stripes(1, dtype)
    word = (word & _stripes(2, dtype)) + (word >> 2 & _stripes(2, dtype))
    word = (word + (word >> 4)) & _stripes(4, dtype)
    # The product adds every byte into the top one.
    return (word * int.from_bytes(b"\1" * dtype.itemsize, "little") >> 8 * dtype.itemsize - 8).to(dtype)


def leading_zeros(x: Operand) -> Tile:
    """Count the zeros above the highest set bit. For 0 that is the word size."""
    dtype = _word_type(x)
    word = _unsigned(x, dtype)
    for run in _run_lengths(dtype):
        word |= word >> run
    return popcount(~word).to(dtype)


def trailing_zeros(x: Operand) -> Tile:
    """Count the zeros below the lowest set bit. For 0 that is the word size."""
    dtype = _word_type(x)
    word = _unsigned(x, dtype)
    return popcount(~word & (word - 1)).to(dtype)


def bit_reverse(x: Operand) -> Tile:
    """Reverse the order of the bits."""
    dtype = _word_type(x)
    word = _unsigned(x, dtype)
    for run in _run_lengths(dtype):
        word = word >> run & _stripes(run, dtype) | (word & _stripes(run, dtype)) << run
    return word.to(dtype)


def umulhi(x: Operand, y: Operand) -> Tile:
    """The upper half of the unsigned product, which has twice the operands' width."""
    dtype = _word_type(x, y)
    a, b = (_unsigned(each, dtype).to(dtypes.uint64) for each in (x, y))
    if dtype.itemsize == 4:
        return (a * b >> 32).to(dtype)
    (a_high, a_low), (b_high, b_low) = ((each >> 32, each & 0xFFFFFFFF) for each in (a, b))
    first = a_high * b_low + (a_low * b_low >> 32)
    second = a_low * b_high + (first & 0xFFFFFFFF)
    return (a_high * b_high + (first >> 32) + (second >> 32)).to(dtype)
