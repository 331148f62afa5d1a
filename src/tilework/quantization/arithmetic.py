"""Scales, zero points and rounded weights. Activations are uint8, and weights symmetric int8."""

from typing import NamedTuple

import numpy as np

_SMALLEST_SCALE = 1e-18  # so that the product of two is still a normal float32
_REDUCED_LIMIT = 64  # two products of such a weight and a uint8 add up within int16
_LARGEST_BIAS = 2**30  # leaves the other half of int32 for the sums


class Encoding(NamedTuple):
    """How an activation is quantized: `real = (code - zero) * scale`."""

    scale: np.float32
    zero: np.uint8


def encoding_for(low: float, high: float) -> Encoding:
    """The encoding that covers [low, high]. Zero is always exact, since padding and ReLU make so much of it."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = max((high - low) / 255, _SMALLEST_SCALE) if high > low else 1.0
    return Encoding(np.float32(scale), np.uint8(round(-low / scale)))


def weight_scales(weights: np.ndarray, axis: int, reduce_range: bool) -> np.ndarray:
    """Symmetric per-channel scales: one for each position along `axis`."""
    largest = abs(weights).max(tuple(each for each in range(weights.ndim) if each != axis))
    return np.asarray(
        np.maximum(largest / np.float32(_REDUCED_LIMIT if reduce_range else 127), _SMALLEST_SCALE), np.float32
    )


def scales_with_room(scales: np.ndarray, bias: np.ndarray, data_scale: np.float32) -> np.ndarray:
    """Raise the scale of any channel whose weights are so small that its bias would overflow int32."""
    needed = abs(bias.astype(np.float64)) / (float(data_scale) * _LARGEST_BIAS)
    roomy: np.ndarray = np.maximum(scales, needed).astype(np.float32)
    return roomy


def along(scales: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """Reshape a vector so that it broadcasts along `axis` of an array of this rank."""
    return scales.reshape([-1 if each == axis else 1 for each in range(rank)])


def rounded_weights(weights: np.ndarray, scales: np.ndarray, axis: int) -> np.ndarray:
    codes: np.ndarray = np.rint(weights / along(scales, axis, weights.ndim)).clip(-127, 127).astype(np.int8)
    return codes
