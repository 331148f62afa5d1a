"""Random operators, from a counter-based generator: each number is a hash of a key and its position.

So every device gives the same numbers. With a `seed` attribute, the key follows from it and from the number of earlier
runs. Without one, the key comes from the system's entropy.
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


def _splitmix64(x: Tensor) -> Tensor:
    """The output function of SplitMix64."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


def _uniform(
    shape: Sequence[Size], dtype: DType, random_seed: Tensor, seed: float | None, subsequence: int = 0
) -> Tensor:
    """Uniform numbers in [0, 1), as float32 or float64.

    They lie on a grid that `dtype` holds exactly, so that rounding to it never gives 1.
    """
    origin = random_seed.at(0, 0) if seed is None else constant(np.float64(seed).view(np.uint64))
    key = _splitmix64(_splitmix64(origin + _GOLDEN) + random_seed.at(0, 1) * 2 + subsequence)
    bits = _SIGNIFICANT_BITS[dtype.name]
    numbers = _splitmix64(key + iota(symbolic.product(shape)).cast(dtypes.uint64) * _GOLDEN) >> 64 - bits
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
    random_seed: Tensor,
) -> Tensor:
    return convert(_uniform(shape, element_type(dtype), random_seed, seed) * (high - low) + low, element_type(dtype))


@operator("RandomNormal")
def normal(
    *,
    shape: Sequence[Size],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    random_seed: Tensor,
) -> Tensor:
    """Normal numbers, by the Box-Muller transform."""
    a, b = (
        _uniform(shape, _at_least_single(element_type(dtype)), random_seed, seed, subsequence) for subsequence in (0, 1)
    )
    standard = ((1 - a).log() * -2).sqrt() * (b * (2 * math.pi)).apply("cos")
    return convert(standard * scale + mean, element_type(dtype))


@operator("RandomUniformLike", forwards_to=uniform)
def uniform_like(x: Tensor, *, dtype: int | None = None, random_seed: Tensor, **options: float) -> Tensor:
    return uniform(shape=x.shape, dtype=dtype or type_code(x), random_seed=random_seed, **options)


@operator("RandomNormalLike", forwards_to=normal)
def normal_like(x: Tensor, *, dtype: int | None = None, random_seed: Tensor, **options: float) -> Tensor:
    return normal(shape=x.shape, dtype=dtype or type_code(x), random_seed=random_seed, **options)


@operator("Bernoulli", widens=True)
def bernoulli(x: Tensor, *, dtype: int | None = None, seed: float | None = None, random_seed: Tensor) -> Tensor:
    return convert(_uniform(x.shape, x.dtype, random_seed, seed) < x, element_type(dtype) if dtype else type_of(x))


@operator("Multinomial", widens=True)
def multinomial(
    x: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, random_seed: Tensor
) -> Tensor:
    batch, classes = x.shape
    totals = x.softmax(1).scan("add", 1)
    picks = _uniform([batch, sample_size], x.dtype, random_seed, seed) * totals.part(1, classes - 1, 1)
    return (totals.unsqueeze(1) <= picks.unsqueeze(2)).cast(element_type(dtype)).sum([2]).squeeze([2])


@operator("Dropout", widens=True)
def dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
    random_seed: Tensor,
    opset: int,
) -> list[Tensor]:
    if training_mode is None or (training_mode.value is not None and not training_mode.value.item()):
        return [x, constant(True, x.dtype if opset < 10 else None).broadcast(x.shape)]
    wide = _at_least_single(x.dtype)
    share = where(training_mode.reshape(()), ratio.cast(wide) if isinstance(ratio, Tensor) else constant(0.5, wide), 0)
    kept = _uniform(x.shape, wide, random_seed, seed) >= share
    return [where(kept, x.cast(wide) / (1 - share), 0).cast(x.dtype), kept]
