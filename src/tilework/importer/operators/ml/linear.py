"""Linear models, which are matmuls."""

from collections.abc import Sequence

from tilework.core import dtypes
from tilework.core.errors import require
from tilework.graph.builder import Tensor, constant
from tilework.importer.operators.ml import scores
from tilework.importer.registry import ML, operator


def _linear(x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float], count: int) -> Tensor:
    require(len(intercepts) in (0, count), f"it has {len(intercepts)} intercepts for {count} score(s)")
    result = scores.products(scores.as_floats(scores.as_rows(x)), scores.matrix("coefficients", coefficients, count))
    return result + constant(intercepts, result.dtype) if intercepts else result


@operator("LinearRegressor", domain=ML)
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    return scores.transformed(_linear(x, coefficients, intercepts, targets), post_transform).cast(dtypes.float32)


@operator("LinearClassifier", domain=ML)
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,  # it only tells how the model was trained
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    labels = classlabels_ints
    count = len(intercepts) or (1 if len(coefficients) == scores.as_rows(x).shape[1] else len(labels))
    raw = _linear(x, coefficients, intercepts, count)
    if count == 1 and len(labels) == 2:
        return scores.labelled(raw > 0, labels, scores.both_classes(raw, post_transform, is_probability=True))
    if count == 1 and not labels:
        return scores.labelled(raw > 0, (0, 1), scores.transformed(raw, post_transform))
    require(len(labels) == count, f"it has {len(labels)} labels for {count} score(s)")
    return scores.labelled(scores.best_class(raw), labels, scores.transformed(raw, post_transform))
