"""Decides whether a scale may be folded into a constant, which must then neither overflow nor underflow."""

import numpy as np

from tilework.graph.builder import Tensor


def leaves_range(value: np.ndarray, factor: np.ndarray, scaled: np.ndarray) -> bool:
    """Whether `scaled`, which is `value` times or over `factor`, is not finite, or has shrunk to a denormal or to zero.

    A zero factor loses nothing, and nor does one that leaves a denormal as large as it was.
    """
    sizes = abs(scaled)
    if not np.isfinite(sizes.max(initial=0)):
        return True
    small = sizes < np.finfo(scaled.dtype).tiny
    return bool(small.any() and (small & (sizes < abs(value)) & (factor != 0)).any())


def fold_leaves_range(value: Tensor, factor: Tensor, scaled: Tensor) -> bool:
    """`leaves_range` for tensors. False unless all are constants, since nothing can be said of any others."""
    if value.value is None or factor.value is None or scaled.value is None:
        return False
    return leaves_range(value.value, factor.value, scaled.value)


def times_scales(sums: Tensor, first: Tensor, *others: Tensor) -> Tensor:
    """`sums` times the scales, which are first multiplied together as far as their product stays in range."""
    for other in others:
        if fold_leaves_range(first, other, product := first * other):
            sums, first = sums * first, other
        else:
            first = product
    return sums * first
