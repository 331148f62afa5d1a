"""Lowers trees, with ONNX's seven kinds of test and its missing values, to the one kind of split that the IR has."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tilework.core import dtypes, scalar
from tilework.core.dtypes import DType
from tilework.core.errors import ModelError, require
from tilework.graph.builder import Tensor, constant, where
from tilework.graph.guards import guard_at_most
from tilework.graph.trees import levels_of
from tilework.importer.operators.ml.keys import Splits, constant_keys, keys_of, steps_of
from tilework.system.limits import check_tensor

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)  # TreeEnsemble's codes


@dataclass(frozen=True)
class Forest:
    """Trees in a form that serves every opset. A *reference* is a branch's number, or `~leaf` if it is negative."""

    roots: np.ndarray  # references
    # For each branch:
    features: np.ndarray
    modes: np.ndarray
    thresholds: np.ndarray
    missing_is_true: np.ndarray
    children: np.ndarray  # [branch, 2]: references, for false and for true
    # For each *vote*, which is a weight that a leaf gives to a target:
    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    leaf_count: int
    members: Mapping[int, np.ndarray] = field(default_factory=dict)  # of each branch that tests membership


def predict(forest: Forest, x: Tensor, targets: int, aggregate: str) -> Tensor:
    """Combine the votes of the leaves that each row of `x` reaches, as [row, target].

    `aggregate` is "SUM", "AVERAGE", "MIN" or "MAX". A target that gets no vote is 0.
    """
    require(len(forest.roots) > 0, "it has no trees")
    require(targets > 0, "it has no targets")
    check_tensor("its result", (targets,), 8)
    check_range("target", forest.targets, targets)
    check_range("feature", forest.features, x.shape[1] if isinstance(x.shape[1], int) else 2**31)
    highest = int(forest.features.max(initial=0))
    guard_at_most(highest + 1, x.shape[1], f"its trees read feature {highest}, but a row has only {x.shape[1]}")
    levels = levels_of(forest.children)
    if not dtypes.is_float(x.dtype):
        x = x.cast(dtypes.float64 if forest.thresholds.dtype == dtypes.float64 else dtypes.float32)

    op = {"MIN": "minimum", "MAX": "maximum"}.get(aggregate, "add")
    keys, splits = _splits(forest, x)
    weights, roots = _grouped(forest, levels, targets, op, x.dtype)
    result = splits.ensemble(op, keys, weights, roots).reshape((x.shape[0], targets))
    if op != "add":
        return where(result.equal(scalar.identity(op, x.dtype)), 0, result)
    return result / len(forest.roots) if aggregate == "AVERAGE" else result


def check_range(what: str, indices: np.ndarray, count: int) -> None:
    for index in indices[(indices < 0) | (indices >= count)][:1]:
        raise ModelError(f"it refers to {what} {index}, which is not between 0 and {count - 1}")


def _key_spans(values: np.ndarray, dtype: DType) -> tuple[np.ndarray, np.ndarray]:
    """For each value, the least key of a `dtype` number that is not below it, and the least of one that is above it.

    That is exact even where the type cannot hold the value.
    """
    with np.errstate(over="ignore"):
        nearest = values.astype(dtype)
    keys = constant_keys(nearest)
    return keys + (nearest < values), keys + (nearest <= values)


def _member_spans(members: Mapping[int, np.ndarray], dtype: DType) -> dict[int, list[tuple[int, int]]]:
    """The `_key_spans` of each set's members, distinct and in rising order."""
    starts, ends = _key_spans(np.concatenate([np.zeros(0), *members.values()]), dtype)
    spans = zip(starts.tolist(), ends.tolist(), strict=True)
    return {branch: sorted(set(itertools.islice(spans, len(values)))) for branch, values in members.items()}


def _splits(forest: Forest, x: Tensor) -> tuple[Tensor, Splits]:
    """Turn each branch into the split of the same number, and compute the keys of the columns that those read.

    A missing value has the least key, so it goes the way of the small numbers. Where it must go with the large ones,
    the split reads the negated feature instead. A test of equality or membership becomes a binary search.
    """
    modes, (starts, ends) = forest.modes, _key_spans(forest.thresholds, x.dtype)
    is_search = (modes >= EQ) | np.isnan(forest.thresholds)
    bounds, small_is_true = np.where((modes == LEQ) | (modes == GT), ends, starts), modes <= LT
    is_negated = (small_is_true != forest.missing_is_true) & ~is_search
    bounds = np.where(is_negated, ~bounds + 2, bounds)  # -x has the key 2**bits - key
    children = np.where(forest.missing_is_true[:, None], forest.children, forest.children[:, ::-1])
    read, columns = np.unique(2 * forest.features + is_negated, return_inverse=True)
    read = read if read.size else np.zeros(1, np.int64)  # even a walk that has ended loads a key

    splits = Splits(columns, bounds, children)
    sets = _member_spans(forest.members, x.dtype)
    for branch in np.flatnonzero(is_search).tolist():
        false, true = forest.children[branch].tolist()
        inside, outside = (false, true) if modes[branch] == NEQ else (true, false)
        spans = [(0, 1, true if forest.missing_is_true[branch] else false)]
        equal = sets.get(branch, [(int(starts[branch]), int(ends[branch]))])
        spans += [(start, end, inside) for start, end in equal if start < end]
        splits.search(columns[branch], *steps_of(spans, outside), replacing=branch)
    return keys_of(x.take(constant(read // 2), 1), read % 2 == 1), splits


def _grouped(
    forest: Forest, levels: list[np.ndarray], targets: int, op: str, dtype: DType
) -> tuple[np.ndarray, np.ndarray]:
    """The weights [leaf, width] and the roots [group, tree].

    If each tree votes for one target, as in boosting, each target gets a group and the width is 1. Otherwise there is
    one group, and a leaf has a weight for every target.
    """
    roots, places, width = forest.roots[None], forest.targets, targets
    own = _target_of_each_tree(forest, levels) if 1 < targets <= 2 * len(forest.roots) else None
    if own is not None and (counts := np.bincount(own, minlength=targets)).max() * targets <= 2 * len(own):
        roots = np.full((targets, counts.max()), ~forest.leaf_count)  # one more leaf, with no votes, pads the groups
        roots[np.arange(counts.max()) < counts[:, None]] = forest.roots[np.argsort(own, kind="stable")]
        places, width = np.zeros_like(places), 1
    check_tensor("its table of weights", (forest.leaf_count + 1, width), dtype.itemsize)
    weights = np.full((forest.leaf_count + 1, width), scalar.identity(op, dtype), dtype)
    with np.errstate(all="ignore"):
        scalar.REDUCTIONS[op].at(weights, (forest.leaves, places), forest.weights.astype(dtype))
    return weights, roots


def _target_of_each_tree(forest: Forest, levels: list[np.ndarray]) -> np.ndarray | None:
    """The one target that each tree votes for, or None if some tree votes for several."""
    # These are indexed by references, so the leaves come last, in reverse.
    count = len(forest.children) + forest.leaf_count
    lowest, highest = np.full(count, np.iinfo(np.int64).max), np.full(count, -1)
    np.minimum.at(lowest, ~forest.leaves, forest.targets)
    np.maximum.at(highest, ~forest.leaves, forest.targets)
    for level in reversed(levels):
        below = forest.children[level]
        lowest[level], highest[level] = lowest[below].min(1), highest[below].max(1)
    lowest, highest = lowest[forest.roots], highest[forest.roots]
    return None if (lowest < highest).any() else highest.clip(min=0)
