"""Checks that folding a scale into a constant makes it neither overflow nor underflow."""

import numpy as np

from tilework.graph.builder import Tensor


def leaves_range(value: np.ndarray, factor: np.ndarray, scaled: np.ndarray) -> bool:
    """Whether scaling overflowed or underflowed. `scaled` is `value` multiplied or divided by `factor`.

    It underflowed if an element has shrunk to a denormal or to zero. A zero factor does not count, and nor does one
    that leaves a denormal as large as it was.
    """
    sizes = abs(scaled)
    if not np.isfinite(sizes.max(initial=0)):
        return True
    small = sizes < np.finfo(scaled.dtype).tiny
    return bool(small.any() and (small & (sizes < abs(value)) & (factor != 0)).any())


def fold_leaves_range(value: Tensor, factor: Tensor, scaled: Tensor) -> bool:
    """Apply `leaves_range` to tensors. It returns False unless all three are constants."""
    if value.value is None or factor.value is None or scaled.value is None:
        return False
    return leaves_range(value.value, factor.value, scaled.value)


def times_scales(sums: Tensor, first: Tensor, *others: Tensor) -> Tensor:
    """Multiply `sums` by the scales. They are first multiplied together, as far as that stays in range."""
    for other in others:
        if fold_leaves_range(first, other, product := first * other):
            sums, first = sums * first, other
        else:
            first = product
    return sums * first
