"""Tree ensembles: reads and checks the two forms in which ONNX lists trees."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import ModelError, require, supported
from tilework.graph.builder import Tensor, constant
from tilework.importer.operators.ml import scores
from tilework.importer.operators.ml.forest import MEMBER, Forest, check_range, predict
from tilework.importer.registry import ML, operator

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # in the order of TreeEnsemble's codes
_LEAF = -1
_MODES = {f"BRANCH_{name}": code for code, name in enumerate(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])} | {"LEAF": _LEAF}


def _integers(prefix: str, count: int, *lists: Sequence[int]) -> list[np.ndarray]:
    """Parallel attributes as arrays. Each must have `count` elements."""
    require(all(len(each) == count for each in lists), f"its {prefix}_* attributes differ in length")
    return [np.array(each, np.int64) for each in lists]


def _floats(name: str, listed: Sequence[float], tensor: np.ndarray | None) -> np.ndarray:
    """An attribute that is either a list of float32 or, for float64's sake, a tensor."""
    require(tensor is None or not listed, f"it has both {name} and {name}_as_tensor")
    return np.array(listed, np.float32) if tensor is None else _wide(name, tensor)


def _wide(name: str, tensor: np.ndarray) -> np.ndarray:
    """A tensor attribute as a vector of float32 or float64."""
    require(dtypes.is_float(tensor.dtype), f"its {name} must be floats, not {tensor.dtype}")
    return tensor.ravel() if tensor.dtype == dtypes.float64 else tensor.ravel().astype(np.float32)


@operator("TreeEnsemble", domain=ML, widens=True)
def tree_ensemble(
    x: Tensor,
    *,
    leaf_targetids: Sequence[int],
    leaf_weights: np.ndarray,
    nodes_falseleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: np.ndarray,
    nodes_splits: np.ndarray,
    nodes_trueleafs: Sequence[int],
    nodes_truenodeids: Sequence[int],
    tree_roots: Sequence[int],
    aggregate_function: int = 1,
    membership_values: np.ndarray | None = None,
    n_targets: int | None = None,
    nodes_hitrates: np.ndarray | None = None,  # only a hint
    nodes_missing_value_tracks_true: Sequence[int] = (),
    post_transform: int = 0,
) -> Tensor:
    supported("aggregate_function", aggregate_function, *range(len(_AGGREGATES)))
    supported("post_transform", post_transform, *range(len(scores.TRANSFORMS)))
    thresholds, weights = _wide("nodes_splits", nodes_splits), _wide("leaf_weights", leaf_weights)
    count, roots = len(thresholds), np.array(tree_roots, np.int64)
    features, modes, missing = _integers(
        "nodes", count, nodes_featureids, nodes_modes.ravel().tolist(), nodes_missing_value_tracks_true or [0] * count
    )
    numbers = np.stack(_integers("nodes", count, nodes_falsenodeids, nodes_truenodeids), 1)
    is_leaf = np.stack(_integers("nodes", count, nodes_falseleafs, nodes_trueleafs), 1) != 0
    (targets,) = _integers("leaf", len(weights), leaf_targetids)
    check_range("mode", modes, MEMBER + 1)
    check_range("node", np.concatenate([roots, numbers[~is_leaf]]), count)
    check_range("leaf", numbers[is_leaf], len(weights))
    children, members = np.where(is_leaf, ~numbers, numbers), _member_sets(modes, membership_values)
    votes = np.arange(len(weights)), targets, weights
    forest = Forest(roots, features, modes, thresholds, missing != 0, children, *votes, len(weights), members)
    width = int(targets.max(initial=0)) + 1 if n_targets is None else n_targets
    result = predict(forest, scores.as_rows(x), width, _AGGREGATES[aggregate_function])
    return scores.transformed(result, scores.TRANSFORMS[post_transform])


def _member_sets(modes: np.ndarray, listed: np.ndarray | None) -> dict[int, np.ndarray]:
    """The set of each branch that tests membership. They are listed in order, with a NaN after each."""
    branches = np.flatnonzero(modes == MEMBER).tolist()
    values = np.zeros(0) if listed is None else _wide("membership_values", listed)
    sets = [each[~np.isnan(each)] for each in np.split(values, np.flatnonzero(np.isnan(values)) + 1) if each.size]
    require(len(sets) == len(branches), f"it has {len(sets)} set(s) of members for {len(branches)} node(s)")
    return dict(zip(branches, sets, strict=True))


class _NodeNumbers:
    """Finds a node's position in the lists of the older operators, from its tree's id and its own."""

    def __init__(self, trees: np.ndarray, ids: np.ndarray) -> None:
        require(len(ids) > 0, "it has no trees")
        self._trees, self._ids = trees, ids
        self._distinct = np.unique(trees), np.unique(ids)
        codes = self._codes(trees, ids)
        self._order = np.argsort(codes, kind="stable")
        self._sorted = codes[self._order]
        for at in self._order[1:][np.diff(self._sorted) == 0][:1]:
            raise ModelError(f"tree {trees[at]} has two nodes with the id {ids[at]}")

    def _codes(self, trees: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """One integer for each pair. The ids are ranked first, since they may be any int64."""
        return np.asarray(self._distinct[0].searchsorted(trees) * len(self._ids) + self._distinct[1].searchsorted(ids))

    def find(self, trees: np.ndarray, ids: np.ndarray) -> np.ndarray:
        found = self._order.take(self._sorted.searchsorted(self._codes(trees, ids)), mode="clip")
        for at in np.flatnonzero((self._trees[found] != trees) | (self._ids[found] != ids))[:1]:
            raise ModelError(f"it refers to node {ids[at]} of tree {trees[at]}, which does not exist")
        return found


def _listed_forest(
    votes: Sequence[np.ndarray],
    weights: np.ndarray,
    *,
    nodes_falsenodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Sequence[str],
    nodes_nodeids: Sequence[int],
    nodes_treeids: Sequence[int],
    nodes_truenodeids: Sequence[int],
    nodes_hitrates: Sequence[float] = (),  # only a hint
    nodes_hitrates_as_tensor: np.ndarray | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_values: Sequence[float] = (),
    nodes_values_as_tensor: np.ndarray | None = None,
) -> Forest:
    """Read the older operators' nodes, among which are the leaves. `votes` has each weight's tree, node and target."""
    for mode in set(nodes_modes):
        supported("nodes_modes", mode, *_MODES)
    thresholds = _floats("nodes_values", nodes_values, nodes_values_as_tensor)
    count, codes = len(thresholds), [_MODES[mode] for mode in nodes_modes]
    trees, ids, *sides = _integers("nodes", count, nodes_treeids, nodes_nodeids, nodes_falsenodeids, nodes_truenodeids)
    features, modes, missing = _integers(
        "nodes", count, nodes_featureids, codes, nodes_missing_value_tracks_true or [0] * count
    )
    numbers, is_branch = _NodeNumbers(trees, ids), modes != _LEAF
    references = np.where(is_branch, is_branch.cumsum() - 1, -(~is_branch).cumsum())
    children = np.stack([numbers.find(trees[is_branch], side[is_branch]) for side in sides], 1)
    # A tree's root is the first of its nodes that has no parent. If there is none, `predict` finds the cycle.
    candidates = np.argsort(np.bincount(children.ravel(), minlength=count) > 0, kind="stable")
    roots = candidates[np.unique(trees[candidates], return_index=True)[1]]
    voters = references[numbers.find(votes[0], votes[1])]
    counts = voters < 0  # some converters also give weights to branches
    return Forest(
        references[roots],
        features[is_branch],
        modes[is_branch],
        thresholds[is_branch],
        missing[is_branch] != 0,
        references[children],
        ~voters[counts],
        votes[2][counts],
        weights[counts],
        count - len(children),
    )


def _plus_base(raw: Tensor, base: np.ndarray) -> Tensor:
    require(len(base) in (0, raw.shape[1]), f"it has {len(base)} base values for {raw.shape[1]} score(s)")
    return raw + constant(base, raw.dtype) if len(base) else raw


@operator("TreeEnsembleRegressor", domain=ML, forwards_to=_listed_forest)
def tree_regressor(
    x: Tensor,
    *,
    target_ids: Sequence[int],
    target_nodeids: Sequence[int],
    target_treeids: Sequence[int],
    aggregate_function: str = "SUM",
    base_values: Sequence[float] = (),
    base_values_as_tensor: np.ndarray | None = None,
    n_targets: int | None = None,
    post_transform: str = "NONE",
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: np.ndarray | None = None,
    **nodes: Any,
) -> Tensor:
    supported("aggregate_function", aggregate_function, *_AGGREGATES)
    weights = _floats("target_weights", target_weights, target_weights_as_tensor)
    votes = _integers("target", len(weights), target_treeids, target_nodeids, target_ids)
    width = max(target_ids, default=0) + 1 if n_targets is None else n_targets
    raw = predict(_listed_forest(votes, weights, **nodes), scores.as_rows(x), width, aggregate_function)
    raw = _plus_base(raw, _floats("base_values", base_values, base_values_as_tensor))
    return scores.transformed(raw, post_transform).cast(dtypes.float32)


def _class_scores(forest: Forest, x: Tensor, classes: int) -> Tensor:
    """Sum each class's weights, so that classes with equally many votes have equal scores.

    A pure leaf of a random forest of `n` trees weighs `1 / n`, and a sum of those rounds differently in each order.
    That would break ties at random, and they are common. So such votes are counted as ones, and divided afterwards.
    """
    trees, vote = len(forest.roots), forest.weights.max(initial=0)
    if (forest.weights >= 0).all() and vote in (1 / trees, np.float32(1 / trees)):
        return predict(replace(forest, weights=forest.weights / vote), scores.as_rows(x), classes, "AVERAGE")
    return predict(forest, scores.as_rows(x), classes, "SUM")


@operator("TreeEnsembleClassifier", domain=ML, forwards_to=_listed_forest)
def tree_classifier(
    x: Tensor,
    *,
    class_ids: Sequence[int],
    class_nodeids: Sequence[int],
    class_treeids: Sequence[int],
    classlabels_int64s: Sequence[int],
    base_values: Sequence[float] = (),
    base_values_as_tensor: np.ndarray | None = None,
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: np.ndarray | None = None,
    post_transform: str = "NONE",
    **nodes: Any,
) -> tuple[Tensor, Tensor]:
    """Converters write a model of two classes with one score, that of the second class, as the weights of class 0."""
    labels, base = classlabels_int64s, _floats("base_values", base_values, base_values_as_tensor)
    weights = _floats("class_weights", class_weights, class_weights_as_tensor)
    votes = _integers("class", len(weights), class_treeids, class_nodeids, class_ids)
    forest, voted = _listed_forest(votes, weights, **nodes), np.unique(votes[2]).tolist()
    require(len(base) <= len(labels), f"it has {len(base)} base values for {len(labels)} classes")
    is_probability = post_transform != "LOGISTIC" and not (weights < 0).any()
    boundary = 0.5 if is_probability else 0
    if len(labels) == 2 and voted == [0]:
        score = _plus_base(_class_scores(forest, x, 1), base[:1])
        return scores.labelled(score > boundary, labels, scores.both_classes(score, post_transform, is_probability))
    raw = _class_scores(forest, x, len(labels))
    raw = _plus_base(raw, np.pad(base, (0, len(labels) - len(base))) if len(base) else base)
    classes = raw.at(1, 1) > boundary if len(labels) == 2 and voted == [1] else scores.best_class(raw)
    return scores.labelled(classes, labels, scores.transformed(raw, post_transform))
