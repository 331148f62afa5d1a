"""Builds models of `ai.onnx.ml` nodes, and random trees with their answers by the specification's own words."""

import operator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

TESTS = {
    "LEQ": operator.le,
    "LT": operator.lt,
    "GTE": operator.ge,
    "GT": operator.gt,
    "EQ": operator.eq,
    "NEQ": operator.ne,
    "MEMBER": lambda value, members: value in members,
}
AGGREGATES = {"AVERAGE": sum, "SUM": sum, "MIN": min, "MAX": max}


def node(name: str, inputs: str = "x", outputs: str = "y", domain: str = "ai.onnx.ml", **attributes) -> onnx.NodeProto:
    given = {key: numpy_helper.from_array(x) if isinstance(x, np.ndarray) else x for key, x in attributes.items()}
    return helper.make_node(name, inputs.split(), outputs.split(), domain=domain, **given)


def model_of(nodes, opset: int = 3, **inputs) -> onnx.ModelProto:
    """Every node's outputs are the model's. An input is a `TypeProto`, or an array with an open first axis."""

    def declared(name, x):
        if isinstance(x, onnx.TypeProto):
            return helper.make_value_info(name, x)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None, *x.shape[1:]])

    nodes = nodes if isinstance(nodes, list) else [nodes]
    outputs = [onnx.ValueInfoProto(name=name) for each in nodes for name in each.output]
    graph = helper.make_graph(nodes, "main", [declared(*each) for each in inputs.items()], outputs)
    opsets = [helper.make_opsetid(*each) for each in {"": 21, "ai.onnx.ml": opset, "com.microsoft": 1}.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


@dataclass(eq=False)
class Branch:
    feature: int
    mode: str
    threshold: float | list[float]
    missing_is_true: bool
    true: "Branch | dict[int, float]"  # a leaf is its weights, by target
    false: "Branch | dict[int, float]"


def random_tree(random, depth, features, thresholds, leaf, modes=tuple(TESTS)[:6], stops=0.15):
    """`leaf` makes each leaf. A child is one too early with the probability `stops`."""
    if depth == 0:
        return leaf()
    mode = str(random.choice(modes))
    threshold = random.choice(thresholds, 5).tolist() if mode == "MEMBER" else float(random.choice(thresholds))
    depths = [0 if random.random() < stops else depth - 1 for _ in range(2)]
    children = [random_tree(random, each, features, thresholds, leaf, modes, stops) for each in depths]
    return Branch(int(random.integers(features)), mode, threshold, bool(random.integers(2)), *children)


def predictions(trees, x: np.ndarray, targets: int, aggregate: str = "SUM") -> np.ndarray:
    """Python compares its numbers exactly, whatever types they came from."""
    result = np.zeros((len(x), targets))
    for row, scores in zip(x.tolist(), result, strict=True):
        leaves = []
        for at in trees:
            while isinstance(at, Branch):
                value = row[at.feature]
                holds = at.missing_is_true if value != value else TESTS[at.mode](value, at.threshold)
                at = at.true if holds else at.false
            leaves.append(at)
        for target in range(targets):
            scores[target] = AGGREGATES[aggregate]([each[target] for each in leaves if target in each] or [0])
    return result / len(trees) if aggregate == "AVERAGE" else result


def listed(trees, prefix: str = "target", dtype=np.float32) -> dict:
    """The attributes of TreeEnsembleRegressor, or with the prefix "class" of TreeEnsembleClassifier."""
    nodes, votes = [], []
    for number, tree in enumerate(trees):
        queue = [tree]
        for at, each in enumerate(queue):
            if isinstance(each, Branch):
                fields = each.feature, f"BRANCH_{each.mode}", each.threshold, int(each.missing_is_true)
                nodes.append((number, at, *fields, len(queue), len(queue) + 1))
                queue += [each.true, each.false]
            else:
                nodes.append((number, at, 0, "LEAF", 0.0, 0, 0, 0))
                votes += [(number, at, target, float(weight)) for target, weight in each.items()]
    names = "treeids nodeids featureids modes values missing_value_tracks_true truenodeids falsenodeids"
    names = [f"nodes_{x}" for x in names.split()] + [f"{prefix}_{x}" for x in ("treeids", "nodeids", "ids", "weights")]
    attributes = dict(zip(names, map(list, [*zip(*nodes, strict=True), *zip(*votes, strict=True)]), strict=True))
    for name in ("nodes_values", f"{prefix}_weights") if dtype == np.float64 else ():
        attributes[f"{name}_as_tensor"] = np.array(attributes.pop(name))
    return attributes


def indexed(trees, dtype=np.float32) -> dict:
    """The attributes of TreeEnsemble, for trees that have a branch, and whose leaves have one weight each."""
    branches, leaves = list(trees), []

    def reference(child):
        kind = branches if isinstance(child, Branch) else leaves
        kind.append(child)
        return len(kind) - 1, int(kind is leaves)

    children = np.array([[*reference(each.true), *reference(each.false)] for each in branches]).T.tolist()
    members = [value for each in branches if each.mode == "MEMBER" for value in (*each.threshold, np.nan)]
    return {
        **dict(zip(["nodes_truenodeids", "nodes_trueleafs"], children[:2], strict=True)),
        **dict(zip(["nodes_falsenodeids", "nodes_falseleafs"], children[2:], strict=True)),
        **({"membership_values": np.array(members, dtype)} if members else {}),
        "tree_roots": list(range(len(trees))),
        "nodes_featureids": [each.feature for each in branches],
        "nodes_modes": np.array([list(TESTS).index(each.mode) for each in branches], np.uint8),
        "nodes_splits": np.array([0 if each.mode == "MEMBER" else each.threshold for each in branches], dtype),
        "nodes_missing_value_tracks_true": [int(each.missing_is_true) for each in branches],
        "leaf_targetids": [target for each in leaves for target in each],
        "leaf_weights": np.array([weight for each in leaves for weight in each.values()], dtype),
    }


def model_of_each_operator() -> list[tuple[onnx.ModelProto, dict]]:
    """A small valid model of each operator that is compiled, with its feeds."""
    x, three = np.float32([[0, 1, 2], [2, 0, 1]]), [0.5, -1.0, 2.0]
    trees = [Branch(1, "LEQ", 0.5, True, {0: 1.0}, Branch(2, "GT", 1.5, False, {1: 0.5}, {0: 0.25}))] * 2
    machine = {"kernel_type": "RBF", "kernel_params": [0.5, 0.0, 0.0], "support_vectors": three * 2, "rho": [0.1]}
    machine["coefficients"] = [1.0, -1.0]
    classes = {"outputs": "label y", "classlabels_ints": [3, 7]}
    nodes = [
        node("Binarizer", threshold=0.5),
        node("FeatureVectorizer", "x x", inputdimensions=[3, 2]),
        node("Imputer", imputed_value_floats=three, replaced_value_float=1.0),
        node("LabelEncoder", keys_floats=[0.0, 2.0], values_int64s=[5, 6]),
        node("LinearClassifier", coefficients=three * 2, intercepts=[0.0, 1.0], post_transform="SOFTMAX", **classes),
        node("LinearRegressor", coefficients=three, intercepts=[1.0]),
        node("Normalizer", norm="L2"),
        node("OneHotEncoder", cats_int64s=[0, 2]),
        node("SVMClassifier", vectors_per_class=[1, 1], prob_a=[-1.0], prob_b=[0.0], **machine, **classes),
        node("SVMRegressor", n_supports=2, **machine),
        node("Scaler", offset=three, scale=three),
        node("TreeEnsembleClassifier", outputs="label y", classlabels_int64s=[3, 7], **listed(trees, "class")),
        node("TreeEnsembleRegressor", n_targets=2, **listed(trees)),
    ]
    picks = {"x": x, "at": np.array([2, 0])}
    return [
        *((model_of(each, x=x), {"x": x}) for each in nodes),
        (model_of(node("ArrayFeatureExtractor", "x at"), **picks), picks),
        (model_of(node("TreeEnsemble", n_targets=2, **indexed(trees)), 5, x=x), {"x": x}),
    ]
