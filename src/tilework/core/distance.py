"""How far a result is from the truth."""

import numpy as np


def distance(result: np.ndarray, truth: np.ndarray) -> float:
    """The relative L2 distance. A NaN or an infinity must be matched exactly, or the distance is infinite."""
    if result.shape != truth.shape:
        return np.inf
    result, truth = result.astype(np.float64), truth.astype(np.float64)
    finite = np.isfinite(result) & np.isfinite(truth)
    if not np.array_equal(result[~finite], truth[~finite], equal_nan=True):
        return np.inf
    scale = max(abs(truth[finite]).max(initial=0), np.finfo(np.float64).tiny)  # squares could overflow
    error, size = (np.linalg.norm(x / scale) for x in (result[finite] - truth[finite], truth[finite]))
    return float(error / size if size else abs(result[finite]).max(initial=0))
