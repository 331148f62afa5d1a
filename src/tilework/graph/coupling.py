"""The primitive that turns a support vector machine's pairwise probabilities into one for each class."""

from dataclasses import dataclass

import numpy as np

from tilework.core.dtypes import DType
from tilework.core.errors import require
from tilework.core.symbolic import Shape
from tilework.graph.nodes import Node, SelfEvaluating, wide_float


@dataclass(frozen=True, eq=False, repr=False)
class PairwiseCoupling(SelfEvaluating):
    """For each symmetric matrix of `q` [row, class, class], the `p` of sum 1 that minimizes `p @ q @ p`.

    This is the second method of Wu, Lin and Weng (2004). It sweeps over the classes until every element of `q @ p` is
    within `tolerance` of `p @ q @ p`. LIBSVM stops early enough for that to show, so the iteration is the definition.
    """

    q: Node
    tolerance: float
    sweeps: int  # at most

    def result_type(self) -> tuple[DType, Shape]:
        shape = self.q.shape
        require(len(shape) == 3 and isinstance(shape[1], int) and shape[1] == shape[2], f"{shape} is not square")
        return wide_float(self.q), shape[:2]

    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        q, p = values[0], np.full(shape, 1 / shape[1], self.dtype)

        def residuals() -> np.ndarray:
            qp = np.einsum("rij,rj->ri", q, p)
            return np.asarray((p * qp).sum(1, keepdims=True) - qp)

        for _ in range(self.sweeps):
            unconverged = ~(abs(residuals()).max(1) < self.tolerance)
            if not unconverged.any():
                break
            for at in range(shape[1]):
                step = np.where(unconverged, residuals()[:, at] / q[:, at, at], 0)
                p[:, at] += step
                p /= 1 + step[:, None]
        return p
