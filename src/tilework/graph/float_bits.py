"""Converts between float32 and the bits of a float64 without float64 arithmetic, which a device may lack."""

import numpy as np

from tilework.core.dtypes import float32, int32, int64, uint32
from tilework.graph.builder import Tensor, where

LARGEST, SMALLEST = float(np.finfo(float32).max), float(np.finfo(float32).smallest_normal)
_EXTRA_BITS, _REBIAS = 52 - 23, 1023 - 127
_INFINITY, _MAGNITUDE = 0x7FF << 52, 2**63 - 1


def _double_bits(number: float) -> int:
    return int(np.float64(number).view(int64))


def from_double_bits(bits: Tensor) -> Tensor:
    """Round float64 values, given as int64 bits, to the nearest float32.

    It saturates at both ends: a finite value stays finite, and a nonzero value stays nonzero.
    """
    size = bits & _MAGNITUDE
    limited = size.clip(_double_bits(SMALLEST), _double_bits(LARGEST)) - (_REBIAS << 52)
    to_even = limited + (2 ** (_EXTRA_BITS - 1) - 1) + (limited >> _EXTRA_BITS & 1) >> _EXTRA_BITS
    finite = where(size.equal(0), 0, to_even.cast(int32).bitcast(float32))
    result = where(size > _INFINITY, np.nan, where(size.equal(_INFINITY), np.inf, finite))
    return where(bits < 0, -result, result)


def to_double_bits(x: Tensor) -> Tensor:
    """Widen float32 values to float64, exactly, and give their bits as int64."""
    bits = x.bitcast(uint32).cast(int64)
    size = bits & 0x7FFFFFFF
    subnormal = size < 1 << 23
    # A subnormal's bits are its value in units of 2**-149, so converting them normalizes it.
    normal = where(subnormal, size.cast(float32).bitcast(int32).cast(int64) - (149 << 23), size)
    wide = (normal << _EXTRA_BITS) + (_REBIAS << 52)
    return where(size.equal(0), 0, where(size >= 0xFF << 23, wide | _INFINITY, wide)) | bits >> 31 << 63
