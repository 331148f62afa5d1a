"""Unique and NonMaxSuppression."""

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import require
from tilework.executor.host.registry import host_operator
from tilework.system.stored_types import carrier


@host_operator("Unique")
def unique(x: np.ndarray, *, axis: int | None = None, sorted: int = 1) -> tuple[np.ndarray, ...]:
    """Find the distinct elements or slices. All NaNs count as one value, the largest."""
    source, along = (x.ravel(), 0) if axis is None else (x, axis)
    comparable = source if x.dtype == dtypes.string else source.astype(carrier(x.dtype))
    ranks = np.unique(comparable.ravel(), return_inverse=True)[1].reshape(source.shape)
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis=along)
    order = np.arange(len(first)) if sorted else first.argsort()
    numbers = first[order], order.argsort()[inverse.ravel()], counts[order]
    return (source.take(first[order], along), *(each.astype(np.int64) for each in numbers))


@host_operator("NonMaxSuppression")
def suppress(
    boxes: np.ndarray,
    scores: np.ndarray,
    most: np.ndarray | None = None,
    overlap: np.ndarray | None = None,
    least_score: np.ndarray | None = None,
    *,
    center_point_box: int = 0,
) -> np.ndarray:
    """Greedy non-maximum suppression. Returns a row of (image, class, box) for each box that is kept."""
    fits = scores.ndim == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
    require(fits, f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    areas, chosen = (high - low).prod(-1), []
    limit, threshold = (0 if each is None else each.item() for each in (most, overlap))
    for image, kind in np.ndindex(scores.shape[:2]):
        own = scores[image, kind]
        rest = np.arange(len(own)) if least_score is None else np.flatnonzero(own > least_score.item())
        rest = rest[np.argsort(-own[rest], kind="stable")]
        for _ in range(min(limit, len(rest))):
            if not len(rest):
                break
            best, rest = rest[0], rest[1:]
            chosen.append((image, kind, best))
            sides = np.minimum(high[image, rest], high[image, best]) - np.maximum(low[image, rest], low[image, best])
            shared = sides.clip(0).prod(-1)
            with np.errstate(all="ignore"):
                rest = rest[~(shared / (areas[image, rest] + areas[image, best] - shared) > np.float32(threshold))]
    return np.array(chosen, np.int64).reshape(-1, 3)
