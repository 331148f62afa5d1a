"""Random operators. Each number is a hash of a key and of its position, so every device draws the same ones.

With a seed, the key follows from it and from the number of earlier runs. Without one, it comes from the system.
"""

import math
from collections.abc import Sequence

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.core.dtypes import DType
from tilework.core.symbolic import Size
from tilework.graph.builder import Tensor, constant, iota, where
from tilework.importer.element_types import convert, element_type, type_code, type_of
from tilework.importer.registry import operator

_GOLDEN = 0x9E3779B97F4A7C15
_SIGNIFICANT_BITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}


def _mixed(x: Tensor) -> Tensor:
    """The output function of SplitMix64."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


def _uniform(shape: Sequence[Size], dtype: DType, draw: Tensor, seed: float | None, stream: int = 0) -> Tensor:
    """In [0, 1), on a grid that `dtype` holds, so that no rounding makes a 1. The result is at least float32."""
    origin = draw.at(0, 0) if seed is None else constant(np.float64(seed).view(np.uint64))
    key = _mixed(_mixed(origin + _GOLDEN) + draw.at(0, 1) * 2 + stream)
    bits = _SIGNIFICANT_BITS[dtype.name]
    numbers = _mixed(key + iota(symbolic.product(shape)).cast(dtypes.uint64) * _GOLDEN) >> 64 - bits
    wide = numbers.cast(dtypes.float64) if bits > 24 else numbers.cast(dtypes.int32).cast(dtypes.float32)
    return (wide * 2.0**-bits).reshape(shape)


def _at_least_single(dtype: DType) -> DType:
    return dtypes.float64 if dtype == dtypes.float64 else dtypes.float32


@operator("RandomUniform")
def uniform(
    *,
    shape: Sequence[Size],
    dtype: int = 1,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    draw: Tensor,
) -> Tensor:
    return convert(_uniform(shape, element_type(dtype), draw, seed) * (high - low) + low, element_type(dtype))


@operator("RandomNormal")
def normal(
    *,
    shape: Sequence[Size],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    draw: Tensor,
) -> Tensor:
    a, b = (_uniform(shape, _at_least_single(element_type(dtype)), draw, seed, stream) for stream in (0, 1))
    standard = ((1 - a).log() * -2).sqrt() * (b * (2 * math.pi)).apply("cos")
    return convert(standard * scale + mean, element_type(dtype))


@operator("RandomUniformLike", forwards_to=uniform)
def uniform_like(x: Tensor, *, dtype: int | None = None, draw: Tensor, **options: float) -> Tensor:
    return uniform(shape=x.shape, dtype=dtype or type_code(x), draw=draw, **options)


@operator("RandomNormalLike", forwards_to=normal)
def normal_like(x: Tensor, *, dtype: int | None = None, draw: Tensor, **options: float) -> Tensor:
    return normal(shape=x.shape, dtype=dtype or type_code(x), draw=draw, **options)


@operator("Bernoulli", widens=True)
def bernoulli(x: Tensor, *, dtype: int | None = None, seed: float | None = None, draw: Tensor) -> Tensor:
    return convert(_uniform(x.shape, x.dtype, draw, seed) < x, element_type(dtype) if dtype else type_of(x))


@operator("Multinomial", widens=True)
def multinomial(x: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, draw: Tensor) -> Tensor:
    batch, classes = x.shape
    totals = x.softmax(1).scan("add", 1)
    picks = _uniform([batch, sample_size], x.dtype, draw, seed) * totals.part(1, classes - 1, 1)
    return (totals.unsqueeze(1) <= picks.unsqueeze(2)).cast(element_type(dtype)).sum([2]).squeeze([2])


@operator("Dropout", widens=True)
def dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
    draw: Tensor,
    opset: int,
) -> list[Tensor]:
    if training_mode is None or (training_mode.value is not None and not training_mode.value.item()):
        return [x, constant(True, x.dtype if opset < 10 else None).broadcast(x.shape)]
    wide = _at_least_single(x.dtype)
    share = where(training_mode.reshape(()), ratio.cast(wide) if isinstance(ratio, Tensor) else constant(0.5, wide), 0)
    kept = _uniform(x.shape, wide, draw, seed) >= share
    return [where(kept, x.cast(wide) / (1 - share), 0).cast(x.dtype), kept]
