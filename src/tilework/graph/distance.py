"""Measures how far a result is from the expected one."""

import numpy as np


def distance(result: np.ndarray, truth: np.ndarray) -> float:
    """The relative L2 distance. A NaN or an infinity must be matched exactly, or the distance is infinite."""
    if result.shape != truth.shape:
        return np.inf
    result, truth = result.astype(np.float64), truth.astype(np.float64)
    finite = np.isfinite(result) & np.isfinite(truth)
    if not np.array_equal(result[~finite], truth[~finite], equal_nan=True):
        return np.inf
    result, truth = result[finite], truth[finite]
    scale = abs(truth).max(initial=0)  # squares could overflow
    if not scale:
        return float(abs(result).max(initial=0))
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(result / scale - truth / scale) / np.linalg.norm(truth / scale))
