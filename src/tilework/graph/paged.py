"""The nodes of a paged key-value cache: the write of new tokens, and attention over it, with their NumPy definitions.

A cache is a pool of pages, [page, layer, key head, 2, slots * depth], in float16 or float32. The first of the two parts
holds a page's keys, transposed to [depth, slots]. The second holds its values, as [slots, depth].

`tables` is int32 [sequence, entries]: position `p` of a sequence is slot `p % slots` of the page in entry `p // slots`.
`positions` is int32 [sequence, token]. A position outside its table, or a page outside the pool, fails the run.
"""

from dataclasses import dataclass

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.errors import InputError, require
from tilework.core.symbolic import Shape
from tilework.graph.nodes import Node, SelfEvaluating

KEYS, VALUES = range(2)  # the parts of a page


@dataclass(frozen=True, eq=False, repr=False)
class PagedAccess(SelfEvaluating):
    """A node that writes or reads one layer of a paged cache, for some tokens of some sequences."""

    cache: Node
    layer: int
    tables: Node
    positions: Node

    @property
    def depth(self) -> int:
        """The length of a key, and of a value."""
        raise NotImplementedError

    @property
    def slots(self) -> int:
        """How many tokens a page holds."""
        return _static(self.cache.shape[-1]) // self.depth

    def _check(self, x: Node) -> None:
        """Check the common operands, and that `x` is float32 [sequence, token, head, depth]."""
        cache, tables, positions = self.cache, self.tables, self.positions
        require(x.rank == 4 and x.dtype == dtypes.float32 and self.depth > 0, f"{x} is not a tensor of heads")
        is_pool = cache.rank == 5 and cache.shape[3:] == (2, self.slots * self.depth) and self.slots > 0
        require(is_pool and cache.dtype in (dtypes.float16, dtypes.float32), f"{cache} is not a paged cache for {x}")
        require(0 <= self.layer < _static(cache.shape[1]), f"{cache} has no layer {self.layer}")
        fits = tables.rank == 2 and tables.shape[0] == x.shape[0] and positions.shape == x.shape[:2]
        require(fits and tables.dtype == positions.dtype == dtypes.int32, f"{tables} and {positions} do not place {x}")

    def _places(self, cache: np.ndarray, table: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The page and the slot of each of these positions in one sequence."""
        _check_range("position", positions, len(table) * self.slots)
        _check_range("page", pages := table[positions // self.slots], len(cache))
        return pages, positions % self.slots

    def _parts(self, cache: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Views of the layer's keys and values, each as [page, slot, key head, depth]."""
        layer, outer = cache[:, self.layer], (len(cache), cache.shape[2])
        keys = layer[:, :, KEYS].reshape(*outer, self.depth, self.slots)
        values = layer[:, :, VALUES].reshape(*outer, self.slots, self.depth)
        return keys.transpose(0, 3, 1, 2), values.transpose(0, 2, 1, 3)


@dataclass(frozen=True, eq=False, repr=False)
class PagedWrite(PagedAccess):
    """Copy the cache, and write `keys` and `values`, each [sequence, token, key head, depth], at their positions.

    They are rounded to the cache's type. An element of a key that overflows becomes NaN, since an infinity might only
    hide the key. No two tokens may have the same place.
    """

    keys: Node
    values: Node
    in_place: bool = False  # the cache is a state whose earlier value of this layer nothing reads

    @property
    def depth(self) -> int:
        return _static(self.keys.shape[-1])

    def result_type(self) -> tuple[DType, Shape]:
        self._check(self.keys)
        self._check(self.values)
        fits = self.keys.shape == self.values.shape and self.keys.shape[2] == self.cache.shape[2]
        require(fits, f"cannot write {self.keys} and {self.values} to {self.cache}")
        return self.cache.dtype, self.cache.shape

    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        cache, tables, positions, keys, new_values = values
        with np.errstate(over="ignore"):
            written = np.where(np.isinf(keys.astype(cache.dtype)), np.nan, keys), new_values
        result = cache.copy()
        for sequence, table in enumerate(tables):
            for part, new in zip(self._parts(result), written, strict=True):
                part[self._places(cache, table, positions[sequence])] = new[sequence]
        return result


@dataclass(frozen=True, eq=False, repr=False)
class PagedAttention(PagedAccess):
    """Causal attention of `query` [sequence, token, head, depth] over the keys and values in a paged cache.

    A query sees its own position and those before it, at most `window` in all. No other slot takes part, whatever it
    holds. Neighbouring heads share a key head, and `scale` and `soft_cap` are as in `Attention`.
    """

    query: Node
    scale: float
    window: int | None = None
    soft_cap: float = 0.0

    @property
    def depth(self) -> int:
        return _static(self.query.shape[-1])

    @property
    def group(self) -> int:
        """The number of query heads that share one key head."""
        return _static(self.query.shape[2]) // _static(self.cache.shape[2])

    def result_type(self) -> tuple[DType, Shape]:
        self._check(self.query)
        require(self.group * self.cache.shape[2] == self.query.shape[2], f"{self.query} cannot share {self.cache}")
        require(self.window is None or self.window > 0, f"a window of {self.window} keys hides them all")
        return dtypes.float32, self.query.shape

    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        cache, tables, positions, query = values
        result, parts = np.empty(query.shape), self._parts(cache)
        _check_range("position", positions, tables.shape[1] * self.slots)
        for (sequence, token), position in np.ndenumerate(positions):
            seen = np.arange(position + 1)[-(self.window or position + 1) :]
            places = self._places(cache, tables[sequence], seen)
            key, value = (part[places].astype(np.float64).repeat(self.group, 1) for part in parts)
            scores = np.einsum("hd,khd->hk", query[sequence, token], key) * self.scale
            if self.soft_cap > 0:
                scores = np.tanh(scores / self.soft_cap) * self.soft_cap
            weights = np.exp(scores - scores.max(1, keepdims=True))
            result[sequence, token] = np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), value)
        return result


def _static(size: object) -> int:
    require(isinstance(size, int), f"only the pages, sequences and tokens of a paged cache may vary, not {size}")
    assert isinstance(size, int)
    return size


def _check_range(name: str, indices: np.ndarray, size: int) -> None:
    for index in indices[(indices < 0) | (indices >= size)][:1]:
        raise InputError(f"the {name} {index} is not between 0 and {size - 1}")
