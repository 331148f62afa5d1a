"""Order-preserving keys: unsigned integers that compare as numbers do, which is what the IR's trees split on.

A float's key is its sign and magnitude, counted from the middle of the unsigned range. So the two zeros share a key,
and neighbouring floats have neighbouring keys. Every NaN has the key 0, below that of minus infinity.
"""

from collections.abc import Sequence

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.graph.builder import Tensor, constant, where
from tilework.graph.evaluate import evaluate
from tilework.graph.graph import Graph
from tilework.graph.nodes import Const, Input
from tilework.graph.trees import TreeEnsemble, levels_of


def key_type(dtype: DType) -> DType:
    return dtypes.uint64 if dtype.itemsize == 8 else dtypes.uint32


def keys_of(x: Tensor, negated: np.ndarray | bool = False) -> Tensor:
    """The keys of a tensor of 32 or 64 bits. Floats are negated first where `negated`, which broadcasts, says so."""
    unsigned = key_type(x.dtype)
    bits, middle = x.bitcast(unsigned), 1 << 8 * unsigned.itemsize - 1
    if dtypes.is_integer(x.dtype):
        return bits ^ middle
    magnitude, infinity = bits & middle - 1, np.array(np.inf, x.dtype).view(unsigned).item()
    is_negative = (bits ^ constant(np.where(negated, unsigned.type(middle), unsigned.type(0)))) >= middle
    return where(magnitude > infinity, 0, where(is_negative, middle - magnitude, magnitude + middle))


def constant_keys(values: np.ndarray) -> np.ndarray:
    """`keys_of`, for an array."""
    x = Input("x", values.dtype, values.shape)
    return evaluate(Graph((x,), {"keys": keys_of(Tensor(x)).node}), {"x": values})["keys"]


class Splits:
    """The splits of a `TreeEnsemble` that is being built, to which binary searches can be added."""

    def __init__(self, columns: np.ndarray, bounds: np.ndarray, children: np.ndarray) -> None:
        self._given = columns, bounds, children
        self._added: dict[int, tuple[int, int, tuple[int, int]]] = {}
        self._count = len(columns)

    def search(self, column: int, edges: Sequence[int], outcomes: Sequence[int], replacing: int | None = None) -> int:
        """Add a binary search, and return a reference to it. With `replacing`, it takes the place of that split.

        It leads a key to `outcomes[n]`, where `n` counts the rising `edges` that are not above the key.
        """
        if not edges and replacing is None:
            return outcomes[0]
        if not edges:
            edges, outcomes = [0], [outcomes[0]] * 2
        half = len(edges) // 2
        below = self.search(column, edges[:half], outcomes[: half + 1])
        above = self.search(column, edges[half + 1 :], outcomes[half + 1 :])
        if replacing is None:
            replacing, self._count = self._count, self._count + 1
        self._added[replacing] = column, edges[half], (above, below)
        return replacing

    def ensemble(self, op: str, keys: Tensor, weights: np.ndarray, roots: np.ndarray) -> Tensor:
        """Build the node. The arguments are its fields."""
        columns, bounds, children = (np.resize(x, (self._count, *x.shape[1:])) for x in self._given)
        for split, fields in self._added.items():
            columns[split], bounds[split], children[split] = fields
        depth = len(levels_of(children))
        return Tensor(TreeEnsemble(op, keys.node, Const(weights), roots, columns, bounds, children, depth))


def steps_of(spans: Sequence[tuple[int, int, int]], otherwise: int) -> tuple[list[int], list[int]]:
    """The edges and outcomes of a search that gives `otherwise` outside some spans of keys.

    A span is its first key, the key after its last, and its outcome. They must rise, and not overlap.
    """
    starts = {0: otherwise}
    for start, end, outcome in spans:
        starts[start], starts[end] = outcome, otherwise
    edges, outcomes = list[int](), [starts.pop(0)]
    for start, outcome in starts.items():
        if outcome != outcomes[-1]:
            edges.append(start)
            outcomes.append(outcome)
    return edges, outcomes


def positions_in(table: np.ndarray, x: Tensor) -> Tensor:
    """For each element of `x`, its last position in `table`, or else the table's length. NaN equals NaN."""
    keys, count = constant_keys(table), len(table)
    last = {key: at for at, key in enumerate(keys.tolist())}
    edges, outcomes = steps_of([(key, key + 1, ~last[key]) for key in sorted(last)], ~count)
    if edges and edges[-1] > np.iinfo(keys.dtype).max:  # nothing follows the greatest integer
        del edges[-1], outcomes[-1]
    splits = Splits(np.zeros(0, np.int64), keys[:0], np.zeros((0, 2), np.int64))
    roots, positions = np.array([[splits.search(0, edges, outcomes)]]), np.arange(count + 1, dtype=np.int32)
    return splits.ensemble("add", keys_of(x).reshape((x.size, 1)), positions[:, None], roots).reshape(x.shape)
