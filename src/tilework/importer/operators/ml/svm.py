"""Support vector machines, as LIBSVM defines them: a matmul by the support vectors, and one by their coefficients."""

import math
from collections.abc import Sequence

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import require, supported
from tilework.graph.builder import Tensor, concatenate, constant, where
from tilework.graph.coupling import PairwiseCoupling
from tilework.importer.operators.arithmetic import power
from tilework.importer.operators.ml import scores
from tilework.importer.registry import ML, operator
from tilework.system.limits import check_tensor

# LIBSVM's: the least pairwise probability, and when the coupling stops. The tolerance is divided by the classes.
_LEAST_PROBABILITY, _TOLERANCE, _SWEEPS = 1e-7, 0.005, 100


def _similarities(x: Tensor, vectors: np.ndarray, kernel_type: str, kernel_params: Sequence[float]) -> Tensor:
    """The kernel function of each row and each support vector."""
    supported("kernel_type", kernel_type, "LINEAR", "POLY", "RBF", "SIGMOID")
    require(len(kernel_params) in (0, 3), "its kernel_params must be gamma, coef0 and the degree")
    gamma, coef0, degree = kernel_params or (0, 0, 0)
    if kernel_type == "RBF":
        return (_squared_distances(x, vectors).cast(x.dtype) * -gamma).exp()
    products = scores.products(x, vectors)
    if kernel_type == "LINEAR":
        return products
    affine = products * gamma + coef0
    return affine.apply("tanh") if kernel_type == "SIGMOID" else power(affine, constant(degree, x.dtype))


def _squared_distances(x: Tensor, vectors: np.ndarray) -> Tensor:
    """`|x|² - 2 x·v + |v|²`, which is a matmul. Its terms cancel, so it is in float64 and about the vectors' mean."""
    require(bool(np.isfinite(vectors).all()), "its support vectors must be finite")
    features, centre = vectors.shape[1], vectors.mean(0, np.float64)
    x = x.expect(1, features, f"it takes {features} features, not {x.shape[1]}").cast(dtypes.float64) - constant(centre)
    centred, norms = vectors - centre, (x * x).sum([1])
    distances = scores.products(x, -2 * centred) + constant((centred**2).sum(1)) + norms
    return where(norms.equal(math.inf), math.inf, distances.clip(low=0))


@operator("SVMRegressor", domain=ML)
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Sequence[float] = (),
) -> Tensor:
    x = scores.as_floats(scores.as_rows(x))
    require(len(rho) > 0, "it has no rho")
    if n_supports:
        require(len(coefficients) == n_supports, f"it has {len(coefficients)} coefficients for {n_supports} vectors")
        x = _similarities(x, scores.matrix("support_vectors", support_vectors, n_supports), kernel_type, kernel_params)
    score = scores.products(x, scores.matrix("coefficients", coefficients, 1)) + rho[0]
    if one_class:
        return where(score > 0, constant(1, dtypes.float32), -1)
    return scores.transformed(score, post_transform).cast(dtypes.float32)


@operator("SVMClassifier", domain=ML)
def svm_classifier(
    x: Tensor,
    *,
    classlabels_ints: Sequence[int],
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    """Each pair of classes has a decision function, and a vote. With no support vectors, a class is a hyperplane."""
    x, labels, classes = scores.as_floats(scores.as_rows(x)), classlabels_ints, len(classlabels_ints)
    require(len(rho) > 0, "it has no rho")
    if not any(vectors_per_class):
        raw = scores.products(x, scores.matrix("coefficients", coefficients, classes)) + rho[0]
        return scores.labelled(scores.best_class(raw), labels, scores.transformed(raw, post_transform))

    pairs, count = classes * (classes - 1) // 2, sum(vectors_per_class)
    fits = len(vectors_per_class) == classes > 1 and min(vectors_per_class) >= 0
    require(fits, f"its vectors_per_class do not fit its {classes} class(es)")
    require(len(rho) == pairs, f"it has {len(rho)} values of rho for {pairs} pair(s) of classes")
    require(len(prob_a) == len(prob_b) in (0, pairs), f"its prob_a and prob_b must have {pairs} value(s) each")
    require(len(coefficients) == (classes - 1) * count, f"it must have {(classes - 1) * count} coefficients")
    check_tensor("its table of coefficients", (pairs, max(count, classes)), x.dtype.itemsize)
    similarities = _similarities(
        x, scores.matrix("support_vectors", support_vectors, count), kernel_type, kernel_params
    )
    by_pair = _pair_coefficients(scores.matrix("coefficients", coefficients, classes - 1), vectors_per_class)
    decisions = scores.products(similarities, by_pair) + constant(rho, x.dtype)
    if prob_a:
        result = scores.transformed(_probabilities(decisions, prob_a, prob_b, classes), post_transform)
    elif classes == 2:
        result = scores.both_classes(decisions, post_transform, is_probability=post_transform != "NONE")
    else:
        result = scores.transformed(decisions, post_transform)
    return scores.labelled(_most_voted(decisions, classes), labels, result)


def _pair_coefficients(coefficients: np.ndarray, vectors_per_class: Sequence[int]) -> np.ndarray:
    """Spread out [other class, vector], where a vector's own class is left out, to [pair, vector]."""
    own = np.arange(len(vectors_per_class)).repeat(vectors_per_class)
    first, second = np.triu_indices(len(vectors_per_class), 1)
    of_first, of_second = coefficients[second - 1], coefficients[first]
    return np.where(own == first[:, None], of_first, np.where(own == second[:, None], of_second, 0))


def _most_voted(decisions: Tensor, classes: int) -> Tensor:
    """The class that wins the most pairs. A positive decision is a win for the first class of its pair."""
    if classes == 2:
        return ~(decisions > 0)
    first, second = (np.arange(classes)[:, None] == each for each in np.triu_indices(classes, 1))
    gained = scores.products((decisions > 0).cast(dtypes.float32), first.astype(np.float32) - second)
    return scores.best_class(gained + constant(second.sum(1), dtypes.float32))


def _probabilities(decisions: Tensor, slopes: Sequence[float], offsets: Sequence[float], classes: int) -> Tensor:
    """Platt scaling gives the probability that one class beats another, and coupling then one for each class."""
    dtype, rows = decisions.dtype, decisions.shape[0]
    wins = (-(decisions * constant(slopes, dtype) + constant(offsets, dtype))).apply("sigmoid")
    wins = wins.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    # Where each [i, j] is among the wins, the losses, and a zero for the diagonal.
    pairs, (first, second) = len(slopes), np.triu_indices(classes, 1)
    places = np.full((classes, classes), 2 * pairs)
    places[first, second], places[second, first] = np.arange(2 * pairs).reshape(2, pairs)
    table = concatenate([wins, 1 - wins, constant(0, dtype).broadcast((rows, 1))], 1)
    beats, loses = table.take(constant(places), 1), table.take(constant(places.T.copy()), 1)
    q = where(constant(np.eye(classes, dtype=bool)), (loses * loses).sum([2]), -(beats * loses))
    return Tensor(PairwiseCoupling(q.node, _TOLERANCE / classes, _SWEEPS))
