"""Fourier transforms, computed as matmuls, and the mel scale."""

import math

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.errors import require
from tilework.core.symbolic import Size
from tilework.graph.builder import Tensor, iota, stack, where
from tilework.graph.guards import guard_at_most
from tilework.importer.data_dependent_sizes import integers, sizes
from tilework.importer.element_types import convert, element_type
from tilework.importer.registry import operator

_LONGEST_MATMUL = 128  # a longer transform is split in two, as in a fast Fourier transform


def _twiddle_factors(rows: Size, columns: Size, period: Size, dtype: DType) -> Tensor:
    """exp(-2 pi i row column / period), as [row, column, 2]."""
    steps = (iota(rows).along(0, 2) * iota(columns)).apply("rem", period)
    angles = steps.cast(dtypes.float64) * (-2 * math.pi) / period
    return stack([angles.apply("cos"), angles.apply("sin")], -1).cast(dtype)


def _complex_multiply(a: Tensor, b: Tensor) -> Tensor:
    (p, q), (r, s) = ((x.at(-1, 0), x.at(-1, 1)) for x in (a, b))
    return stack([p * r - q * s, p * s + q * r], -1)


def _conjugate(x: Tensor) -> Tensor:
    return where(iota(x.shape[-1]).equal(1), -x, x)


def _transform(x: Tensor, bins: Size) -> Tensor:
    """The first `bins` of the DFT of [..., length, 1 or 2], as [..., bins, 2].

    A short transform is one matmul. A long one is split by Cooley-Tukey, if its length has factors.
    """
    *batch, length, parts = x.shape
    divisors = range(2, math.isqrt(length) + 1) if isinstance(length, int) and length > _LONGEST_MATMUL else ()
    if first := max((each for each in divisors if length % each == 0), default=0):
        second = length // first
        columns = _transform(x.reshape([*batch, first, second, parts]).move_axis(-2, -3), first)
        rows = _transform(
            _complex_multiply(columns, _twiddle_factors(second, first, length, x.dtype)).move_axis(-2, -3), second
        )
        return rows.move_axis(-2, -3).reshape([*batch, length, 2]).slice(-2, 0, bins)
    twiddles = _twiddle_factors(length, bins, length, x.dtype)
    matrix = twiddles if parts == 1 else stack([twiddles, _conjugate(twiddles).flip(-1)], 1)
    product = x.reshape([*batch, 1, length * parts]) @ matrix.reshape([length * parts, bins * 2])
    return product.reshape([*batch, bins, 2])


def _complex_last(x: Tensor) -> Tensor:
    require(integers(x.shape[-1:], "last axis") in ([1], [2]), f"the last axis of {x.shape} must have size 1 or 2")
    return x


@operator("DFT", widens=True)
def fourier(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Tensor:
    """The discrete Fourier transform. Its length is compiled in, since the factorization depends on it."""
    if axis is None:
        axis = 1 if opset < 20 else -2
    (at,) = integers(axis, "axis") if isinstance(axis, Tensor) else [axis]
    require(x.axis(at) < x.rank - 1, "it cannot transform the last axis")
    signal = _complex_last(x).move_axis(at, -2)
    usual = 2 * (x.shape[at] - 1) if inverse and onesided else x.shape[at]
    (length,) = integers(dft_length or [usual], "length")
    require(length > 0, "its length must be positive")
    half = length // 2 + 1
    if inverse and onesided:  # each bin stands for its mirror image too, unless it is its own
        doubled = ((iota(half) * 2).apply("rem", length) > 0).along(0, 2)
        signal = signal.window(-2, 0, half) * (doubled.cast(x.dtype) + 1)
    signal = signal.window(-2, 0, length)
    if not inverse:
        return _transform(signal, half if onesided else length).move_axis(-2, at)
    result = _conjugate(_transform(_conjugate(signal), length)) / length
    return (result.slice(-1, 0, 1) if onesided else result).move_axis(-2, at)


@operator("STFT", widens=True)
def short_time_fourier(
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = _complex_last(x.unsqueeze(-1) if x.rank == 2 else x)
    (step,), (length,) = sizes(frame_step, "step"), integers(frame_length or (window or x.at(0, 0)).shape[:1], "length")
    guard_at_most(1, step, "its step must be positive")
    guard_at_most(length, x.shape[1], f"a frame of {length} is longer than the signal {x.shape}")
    frames = x.take(iota((x.shape[1] - length) // step + 1).along(0, 2) * step + iota(length), 1)
    return _transform(frames * window.along(0, 2) if window else frames, length // 2 + 1 if onesided else length)


@operator("MelWeightMatrix")
def mel_weights(
    bands: Tensor, dft_length: Tensor, sample_rate: Tensor, lowest: Tensor, highest: Tensor, *, output_datatype: int = 1
) -> Tensor:
    (count,), (length,) = sizes(bands, "number of bands"), sizes(dft_length, "length")
    low, high = ((1 + edge.cast(dtypes.float64) / 700).log() for edge in (lowest, highest))
    hertz = 700 * ((low + iota(count + 2).cast(low.dtype) * (high - low) / (count + 2)).exp() - 1)
    edges = (hertz * (length + 1) / sample_rate.cast(low.dtype)).floor()
    left, centre, right = (edges.part(0, start, count) for start in range(3))
    bins = iota(length // 2 + 1).cast(low.dtype).along(0, 2)
    slopes = where(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    weights = where(bins.equal(centre), 1, where((bins > left) & (bins < right), slopes, 0))
    return convert(weights, element_type(output_datatype))
