"""The frequencies of rotary positions, and the ways to scale them to a longer context."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tilework.core.errors import require
from tilework.llm.checkpoint import Rotary

Frequencies = NDArray[np.float64]


def unscaled(base: float, dimensions: int) -> Frequencies:
    """The angle by which each pair turns from one position to the next."""
    require(base > 1, f"the base of rotary positions must be above 1, not {base}")
    require(dimensions > 0 and dimensions % 2 == 0, f"rotary positions turn pairs, and not {dimensions} elements")
    return np.asarray(base ** (-np.arange(0, dimensions, 2) / dimensions))


def llama3(frequencies: Frequencies, factor: float, original_context: int, low: float, high: float) -> Frequencies:
    """Slow down the pairs that turn under `low` times in the original context, keep those over `high`, and blend."""
    require(low < high, f"low_freq_factor must be under high_freq_factor, but they are {low} and {high}")
    turns = original_context * frequencies / (2 * math.pi)
    return _blended(frequencies, factor, kept=(turns - low) / (high - low))


def yarn(
    base: float, dimensions: int, factor: float, original_context: int, fast: float, slow: float, truncate: bool
) -> Frequencies:
    """YaRN: like `llama3` between `slow` and `fast` turns, but the blend is linear in the pair's index."""

    def pair_with(turns: float) -> float:
        return dimensions / 2 * math.log(original_context / (2 * math.pi * turns), base)

    frequencies, first, last = unscaled(base, dimensions), pair_with(fast), pair_with(slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dimensions - 1)
    return _blended(frequencies, factor, kept=1 - (np.arange(dimensions // 2) - first) / (last - first or 1e-3))


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def longrope_magnitude(factor: float, original_context: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1), max(original_context, 2)))


def table(
    frequencies: Frequencies,
    divisors: float | Sequence[float] | NDArray[np.float32] = 1.0,
    magnitude: float = 1.0,
    interleaved: bool = False,
) -> Rotary:
    """Make a `Rotary` of `frequencies / divisors`. A divisor for each pair is LongRoPE, and one for all is linear."""
    with np.errstate(all="ignore"):
        rounded = (frequencies / np.asarray(divisors)).astype(np.float32)
    require(bool(np.isfinite(rounded).all()), "the scaling of rotary positions gives frequencies that are not finite")
    return Rotary(tuple(rounded.tolist()), magnitude, interleaved)


def _blended(frequencies: Frequencies, factor: float, kept: NDArray[np.float64]) -> Frequencies:
    kept = kept.clip(0, 1)
    return np.asarray(frequencies * (kept + (1 - kept) / factor))
