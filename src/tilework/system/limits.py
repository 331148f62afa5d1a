"""Limits on the size of a model, which guard against malformed files. docs/serving.md states them."""

import math
from collections.abc import Sequence

from tilework.core.errors import ModelError
from tilework.core.symbolic import MAX_DIMENSION

MAX_NESTING = 24  # subgraphs and function calls inside each other
MAX_NODES = 1_000_000
MAX_UNROLLED = 4096  # the parts that one operator is spelled out in
MAX_RANK = 32
MAX_TENSOR_BYTES = 16 << 30
MAX_LOOP_BYTES = 4 << 30  # of a tensor, stack or sequence that a loop makes, so that one which never ends is stopped
MAX_INNER_ELEMENTS = 2**44  # of a tensor inside an operator, which may be fused and never stored


def unrolled(count: int, what: str) -> range:
    """`range(count)` with a limit, for an operator that makes nodes in a loop whose length the model decides."""
    if count > MAX_UNROLLED:
        raise ModelError(f"it has {count:,} {what}, and the limit is {MAX_UNROLLED:,}")
    return range(count)


def check_tensor(what: str, shape: Sequence[object], itemsize: int) -> None:
    """Raise `ModelError` if a tensor's rank or size is beyond the limits.

    A symbolic size counts as 1. So does 0, since strides and grids are made from the other sizes.
    """
    if len(shape) > MAX_RANK:
        raise ModelError(f"{what} has {len(shape)} axes, and the limit is {MAX_RANK}")
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ModelError(f"{what} has a negative size: its shape is {tuple(shape)}")
    sizes = [size for size in shape if isinstance(size, int) and size > 0]
    if max(sizes, default=0) > MAX_DIMENSION:
        raise ModelError(f"{what} has an axis of {max(sizes):,} elements, and the limit is {MAX_DIMENSION:,}")
    if (size := math.prod(sizes) * itemsize) > MAX_TENSOR_BYTES:
        raise ModelError(f"{what} takes {size / 2**30:,.1f} GiB, and the limit is {MAX_TENSOR_BYTES >> 30} GiB")


def check_inner_tensor(shape: Sequence[object]) -> None:
    """Raise `ModelError` if an operator's intermediate tensor has too many elements."""
    if math.prod(size for size in shape if isinstance(size, int) and size > 0) > MAX_INNER_ELEMENTS:
        raise ModelError(
            f"it works on a tensor of shape {tuple(shape)}, and the limit is {MAX_INNER_ELEMENTS:,} elements"
        )
