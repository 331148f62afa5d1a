"""Recognises float weights that were designed and not trained, whose sums a model may expect to be exact."""

import numpy as np

_WHOLE_BITS = 10  # whole numbers below 2 to this power count as small, times any power of two
_MOST_MULTIPLES = 63  # of any other unit. Weights that were trained and then rounded to 7 or 8 bits have more
_SAMPLED_WEIGHTS = 16
_TRANSFORMABLE = 2.0**-120, 2.0**120  # the transform scales weights by less than 64, up or down


def reason_for_direct_sums(weights: np.ndarray) -> str | None:
    """Say why Winograd's method does not suit these float32 weights, or return None.

    The filters are their first axis.
    """
    filters = weights.transpose(0, *sorted(range(1, weights.ndim), key=lambda axis: -weights.strides[axis]))
    filters = filters.reshape(len(weights), -1)  # in the order of memory, which takes no copy
    lows, highs = filters.min(1), filters.max(1)
    peaks = np.maximum(highs, -lows)
    live = np.flatnonzero(peaks)
    if ((lows[live] >= 0) | (highs[live] <= 0)).any():
        return "the weights of a filter all have one sign"
    if ((peaks[live] < _TRANSFORMABLE[0]) | (peaks[live] > _TRANSFORMABLE[1])).any():
        return "the transformed weights would overflow or underflow"
    # A few weights of each filter rule out nearly all the units that it might be a multiple of.
    shares = np.ldexp(np.frexp(peaks[live])[0], _WHOLE_BITS)
    counts = np.column_stack([shares, np.tile(np.arange(1.0, _MOST_MULTIPLES + 1), (len(live), 1))])
    units = peaks[live, None] / counts
    likely = _are_whole(filters[live, None, :1] / units[..., None])
    rows, places = np.nonzero(likely)
    likely[rows, places] = _are_whole(filters[live[rows], :_SAMPLED_WEIGHTS] / units[rows, places, None])
    for row in np.flatnonzero(likely.any(1)):
        values = filters[live[row]]
        values = values[values != 0]
        candidates = units[row, likely[row]]
        candidates = candidates[_are_whole(values[:_SAMPLED_WEIGHTS] / candidates[:, None])]  # for a sparse filter
        if _are_whole(values / candidates[:, None]).any():
            return "the weights of a filter are small whole numbers, or a multiple of them"
    return None


def _are_whole(numbers: np.ndarray) -> np.ndarray:
    """Whether all the numbers along the last axis are integers, to within a few roundings in float32."""
    return np.asarray((abs(numbers - np.rint(numbers)) <= 1e-6 * abs(numbers)).all(-1))
