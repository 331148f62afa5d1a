"""The primitive that walks decision trees."""

from dataclasses import dataclass

import numpy as np

from tilework.core import dtypes, scalar
from tilework.core.dtypes import DType
from tilework.core.errors import require
from tilework.core.symbolic import Shape
from tilework.graph.nodes import Const, Node, SelfEvaluating


@dataclass(frozen=True, eq=False, repr=False)
class TreeEnsemble(SelfEvaluating):
    """Walk each tree for each row of `keys`, and reduce the weights of the leaves that are reached with `op`.

    Every split has one form: a row goes to `children[split, keys[row, columns[split]] < bounds[split]]`. The keys are
    unsigned integers, so no device's handling of NaN or of subnormal numbers can change a branch. A *reference*, in
    `roots` or `children`, is a split's number, or `~leaf` if negative. Several may lead to one place.

    The trees of each *group* have a result of their own, as those of one class do in boosting. The result is
    [row, group, width].
    """

    op: str  # "add", "minimum" or "maximum"
    keys: Node  # [row, column]
    weights: Const  # [leaf, width]
    roots: np.ndarray  # [group, tree]
    columns: np.ndarray  # [split]
    bounds: np.ndarray  # [split], of the keys' type
    children: np.ndarray  # [split, 2]
    depth: int  # no path has more splits; see `levels_of`

    def result_type(self) -> tuple[DType, Shape]:
        fits = self.keys.rank == 2 and self.keys.dtype == self.bounds.dtype in (dtypes.uint32, dtypes.uint64)
        require(fits, f"cannot compare {self.keys} with bounds of {self.bounds.dtype}")
        return self.weights.dtype, (self.keys.shape[0], len(self.roots), self.weights.shape[1])

    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        keys, weights = values
        result = np.full(shape, scalar.identity(self.op, self.dtype), self.dtype)
        for roots in self.roots.T:
            at = np.tile(roots, (len(keys), 1))
            while (walking := at >= 0).any():
                splits = at[walking]
                is_below = keys[walking.nonzero()[0], self.columns[splits]] < self.bounds[splits]
                at[walking] = self.children[splits, is_below.astype(int)]
            result = scalar.compute(self.op, result, weights[~at])
        return result


def levels_of(children: np.ndarray) -> list[np.ndarray]:
    """Sort the splits into levels, each below all its parents, by Kahn's method. Raises `ModelError` for a cycle.

    There are as many levels as there are splits on the longest path.
    """
    parents = np.bincount(children[children >= 0], minlength=len(children))
    level, levels = np.flatnonzero(parents == 0), []
    while level.size:
        levels.append(level)
        below = children[level]
        reached, counts = np.unique(below[below >= 0], return_counts=True)
        parents[reached] -= counts
        level = reached[parents[reached] == 0]
    require(not parents.any(), "one of its trees has a cycle")
    return levels
