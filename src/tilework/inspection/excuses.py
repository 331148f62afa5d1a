"""Decides whether a result's errors are no more than those that random rounding gives."""

import numpy as np

MARGIN = 8  # errors of this many times what noise gives still count as rounding


def errors_of(result: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Each element's absolute error. It is infinite where a NaN or an infinity is not matched."""
    with np.errstate(invalid="ignore", over="ignore"):
        errors = abs(result.astype(np.float64) - truth.astype(np.float64))
        is_same = (result == truth) | ((result != result) & (truth != truth))
    return np.where(is_same, 0, np.where(np.isnan(errors), np.inf, errors))


def is_rounding(errors: np.ndarray, noise: np.ndarray, truth: np.ndarray, tolerance: float, has_poles: bool) -> bool:
    """Whether the errors are about as few and as small as those of the noise.

    Both are needed: one element that noise tips or blows up must not excuse the others, nor any size of error. But near
    a pole, as in a division by almost nothing, a few trials show only that no digit is left, and not how far it may go.
    """
    sizes = np.nan_to_num(abs(truth.astype(np.float64)), nan=0, posinf=0)
    with np.errstate(over="ignore"):
        allowed = tolerance * (sizes + np.median(sizes))
        if np.count_nonzero(errors > MARGIN * allowed) > MARGIN * np.count_nonzero(noise > allowed):
            return False
        finite = np.isfinite(errors) & np.isfinite(noise)
        if not has_poles and np.isinf(errors).any() and np.isfinite(noise).all():
            return False
        scale = sizes.max() or 1  # squares could overflow
        found, moved, whole = (np.linalg.norm(x[finite] / scale) for x in (errors, noise, sizes))
    return bool(MARGIN * moved >= (min(found, whole or 1) if has_poles else found))
