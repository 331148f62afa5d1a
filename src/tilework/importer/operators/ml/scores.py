"""What the domain's models share: rows of features going in, and scores and labels coming out."""

import math
from collections.abc import Sequence

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import require, supported
from tilework.graph.builder import Tensor, concatenate, constant, where
from tilework.importer.operators.reductions import arg_max

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # in the order of TreeEnsemble's codes
_ZERO = 1e-7  # SOFTMAX_ZERO leaves out the scores that are no larger
_WINITZKI = 0.147


def as_floats(x: Tensor) -> Tensor:
    """Keep float64, and convert any other numbers to float32."""
    return x if x.dtype == dtypes.float64 else x.cast(dtypes.float32)


def as_rows(x: Tensor) -> Tensor:
    """A model's input as [row, feature]. A vector is one row."""
    require(x.rank in (1, 2), f"it takes a row of features or a matrix of them, not the shape {x.shape}")
    return x.with_rank(2)


def matrix(name: str, values: Sequence[float], rows: int) -> np.ndarray:
    """An attribute as a float32 matrix with this many rows."""
    require(0 < rows <= len(values) and len(values) % rows == 0, f"its {len(values)} {name} do not make {rows} row(s)")
    return np.array(values, np.float32).reshape(rows, -1)


def products(x: Tensor, vectors: np.ndarray) -> Tensor:
    """The dot product of each row of `x` with each of these vectors."""
    features = vectors.shape[1]
    x = x.expect(1, features, f"it takes {features} features, not {x.shape[1]}")
    return x @ constant(np.ascontiguousarray(vectors.T), x.dtype)


def transformed(scores: Tensor, transform: str) -> Tensor:
    """Apply a `post_transform` to [row, score]. A softmax leaves a lone score as it is."""
    supported("post_transform", transform, *TRANSFORMS)
    if transform == "LOGISTIC":
        return scores.apply("sigmoid")
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "SOFTMAX":
        return scores.softmax(1)
    is_zero = abs(scores) <= _ZERO
    return where(is_zero, 0, where(is_zero, -math.inf, scores).softmax(1))


def _probit(p: Tensor) -> Tensor:
    """The normal distribution's quantiles, by Winitzki's approximation of the inverse of erf, as in ONNX Runtime."""
    x = 2 * p - 1
    logarithm = ((1 - x) * (1 + x)).log()
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    size = (2 * ((middle * middle - logarithm / _WINITZKI).sqrt() - middle)).clip(low=0).sqrt()
    return where(x < 0, -size, size)


def both_classes(score: Tensor, transform: str, is_probability: bool) -> Tensor:
    """The scores of two classes, from the one score [row, 1] of the second.

    The first class gets `1 - score` if that `is_probability`, and else `-score`.
    """
    pair = concatenate([1 - score if is_probability and transform != "LOGISTIC" else -score, score], 1)
    return transformed(pair, "NONE" if transform in ("SOFTMAX", "SOFTMAX_ZERO") else transform)


def best_class(scores: Tensor) -> Tensor:
    return arg_max(scores, axis=1, keepdims=0)


def labelled(classes: Tensor, labels: Sequence[int], scores: Tensor) -> tuple[Tensor, Tensor]:
    """A classifier's outputs, from the number of each row's class. `classes` may be bool."""
    classes = classes.cast(dtypes.int64).reshape(scores.shape[:1])
    if list(labels) != list(range(len(labels))):
        classes = constant(labels, dtypes.int64).take(classes, 0)
    return classes, scores.cast(dtypes.float32)
