"""The `ai.onnx.ml` domain against ONNX Runtime, and against its specification where the two differ.

The sweeps over attributes run in the evaluator. One model of each operator is also compiled.
"""

import itertools
import pickle
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import tilework as tw
from ml_models import Branch, indexed, listed, model_of, node, random_tree
from tilework.compat import onnxruntime as drop_in
from tilework.graph.evaluate import evaluate
from tilework.importer import import_model

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
X = np.random.default_rng(0).standard_normal((40, 3), np.float32)
WORDS = np.array([["b", "", "z"], ["é", "a", "b"]], object)


def numbers(count, seed=0, low=-1.0, high=1.0):
    return np.random.default_rng([count, seed]).uniform(low, high, count).tolist()


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, list):
        assert [list(each) for each in found] == [list(each) for each in expected]
        found, expected = (np.array([list(each.values()) for each in side]) for side in (found, expected))
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=2e-4, atol=2e-5, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def check(nodes, opset=3, *, compiled=False, declared=None, **feeds):
    model = model_of(nodes, opset, **(declared or feeds))
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    found = tw.compile(model).run(feeds) if compiled else evaluate(import_model(model), feeds)
    for pair in zip(found.values(), expected, strict=True):
        assert_same(*pair)


def evaluated(nodes, opset=3, **feeds):
    return list(evaluate(import_model(model_of(nodes, opset, **feeds)), feeds).values())


def forest(targets, low=-1.0, high=1.0, count=4):
    random = np.random.default_rng(len(targets))

    def leaf():
        return {target: random.uniform(low, high) for target in targets}

    return [random_tree(random, 3, 3, X[:, 0], leaf, ("LEQ", "GT")) for _ in range(count)]


def tree_classifier(trees, **attributes):
    return node("TreeEnsembleClassifier", outputs="label y", **attributes, **listed(trees, "class"))


def svc(classes, kernel="RBF", probabilities=False, **attributes):
    counts, pairs = [2, 3, 1, 2][:classes], classes * (classes - 1) // 2
    attributes |= {"prob_a": numbers(pairs, 3, -3, -1), "prob_b": numbers(pairs, 4)} if probabilities else {}
    attributes |= {} if "classlabels_strings" in attributes else {"classlabels_ints": [7, 3, 9, 5][:classes]}
    return node(
        "SVMClassifier",
        outputs="label y",
        kernel_type=kernel,
        kernel_params=[0.4, 0.2, 3.0],
        vectors_per_class=counts,
        support_vectors=numbers(3 * sum(counts)),
        coefficients=numbers((classes - 1) * sum(counts), 1),
        rho=numbers(pairs, 2, -0.1, 0.1),
        **attributes,
    )


# Models


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_post_transforms(transform):
    small = {"coefficients": numbers(9, 0, -0.04, 0.04), "intercepts": [0.45, 0.5, 0.47], "post_transform": transform}
    check(node("LinearRegressor", targets=3, **small), x=X)
    check(node("LinearClassifier", outputs="label y", classlabels_ints=[4, 2, 8], **small), x=X)
    trees, options = forest([0, 2], 0, 0.2), {"post_transform": transform}
    check(tree_classifier(trees, classlabels_int64s=[4, 2, 8], **options), x=X)
    check(node("TreeEnsembleRegressor", n_targets=3, **options, **listed(trees)), x=X)
    # ONNX Runtime swaps two of TreeEnsemble's codes, so that is compared with the older operator.
    trees = forest([0], 0, 0.2) + forest([2], 0, 0.2)
    newer = node("TreeEnsemble", n_targets=3, post_transform=TRANSFORMS.index(transform), **indexed(trees))
    older = node("TreeEnsembleRegressor", n_targets=3, **options, **listed(trees))
    assert_same(*evaluated(newer, 5, x=X), *evaluated(older, x=X))


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
def test_two_classes_with_one_score(transform):
    options = {"post_transform": transform}
    for (low, high), base in itertools.product([(0, 0.25), (-1, 1)], [{}, {"base_values": [0.05]}]):
        if low < 0 or transform != "LOGISTIC":
            check(tree_classifier(forest([0], low, high), classlabels_int64s=[5, 7], **options, **base), x=X)
    check(tree_classifier(forest([1]), classlabels_int64s=[5, 7], **options), x=X)
    line = {"coefficients": numbers(3), "intercepts": [0.1], "classlabels_ints": [5, 7]}
    check(node("LinearClassifier", outputs="label y", **line, **options), x=X)
    check(svc(2, **options), x=X)


@pytest.mark.parametrize(("classes", "dtype"), [(3, np.float32), (2, np.float32), (2, np.float64)])
@pytest.mark.parametrize("count", [10, 100])
def test_a_forest_gives_a_tied_vote_to_the_first_class(classes, dtype, count):
    x = np.random.default_rng(0).integers(classes, size=(300, count))  # the vote of each tree

    def leaf(winner):
        return {0: (winner == 1) / count} if classes == 2 else {winner: 1 / count}

    trees = [
        Branch(at, "LT", 1.0, False, leaf(0), Branch(at, "LT", 2.0, False, leaf(1), leaf(2))) for at in range(count)
    ]
    feeds = {"x": x.astype(dtype)}
    model = model_of(tree_classifier(trees, classlabels_int64s=list(range(classes))), **feeds)
    label, y = tw.compile(model).run(feeds).values()
    votes = (x[:, :, None] == np.arange(classes)).sum(1)
    assert ((votes == votes.max(1, keepdims=True)).sum(1) > 1).any()
    assert label.tolist() == votes.argmax(1).tolist()
    np.testing.assert_allclose(y, votes / count, atol=1e-7)


def test_a_linear_classifier_with_one_score_gives_only_its_own_labels():
    line = {"outputs": "label y", "coefficients": numbers(3), "intercepts": [0.1]}
    label, _ = evaluated(node("LinearClassifier", classlabels_ints=[7], **line), x=X)
    assert label.tolist() == [7] * len(X)
    with pytest.raises(tw.ModelError, match="3 labels for 1 score"):
        evaluated(node("LinearClassifier", classlabels_ints=[7, 8, 9], **line), x=X)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_base_values_are_added_after_the_trees_are_combined(aggregate):
    options = {"aggregate_function": aggregate, "base_values": [1.0, 2.0, 3.0]}
    check(node("TreeEnsembleRegressor", n_targets=3, **options, **listed(forest([0, 1, 2]))), x=X)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines(kernel):
    for classes, probabilities in itertools.product([2, 3, 4], [False, True]):
        check(svc(classes, kernel, probabilities), x=X)
    vectors = {"n_supports": 4, "support_vectors": numbers(12), "coefficients": numbers(4)}
    for more in (vectors, {**vectors, "one_class": 1}, {"coefficients": numbers(3)}):
        check(node("SVMRegressor", kernel_type=kernel, kernel_params=[0.4, 0.2, 2.0], rho=[0.1], **more), x=X)
    planes = {"coefficients": numbers(9), "rho": [0.1], "kernel_params": [0.0] * 3, "classlabels_ints": [3, 1, 2]}
    check(node("SVMClassifier", outputs="label y", kernel_type=kernel, **planes), x=X)


def test_distances_keep_their_digits_far_from_the_origin():
    vectors = np.array([[1e4, 0, 1], [1e4 + 1, 1, 0], [-1e4, 0, 0]])
    machine = {"n_supports": 3, "support_vectors": vectors.ravel().tolist(), "coefficients": numbers(3), "rho": [0.0]}
    x = np.concatenate([X + np.float32([1e4, 0, 0]), np.float32([[np.inf, 0, 0]])])
    check(node("SVMRegressor", kernel_type="RBF", kernel_params=[0.5, 0.0, 0.0], **machine), compiled=True, x=x)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_other_input_types(dtype):
    x = (3 * X).astype(dtype)
    check(tree_classifier(forest([0, 1, 2]), classlabels_int64s=[1, 2, 3]), x=x)
    check(svc(3), x=x)
    check(node("Scaler", offset=numbers(3), scale=numbers(3, 1)), x=x)
    check(node("Normalizer", norm="L1"), x=x)
    check(node("FeatureVectorizer", "x x x", inputdimensions=[2, 3, 5]), x=x)
    check(node("ArrayFeatureExtractor", "x at"), x=x, at=np.array([2, 0]))


def test_a_vector_is_one_row():
    check(node("LinearRegressor", coefficients=numbers(3)), x=X[0])
    check(node("Normalizer"), x=X[0])
    check(node("ArrayFeatureExtractor", "x at"), x=X[0], at=np.array([[2], [0]]))


@pytest.mark.parametrize("labels", [["no", "yes", "maybe"], [7, 3, 9]])
def test_classifiers_with_zip_map(labels):
    are_strings = isinstance(labels[0], str)
    short, long = ({"classlabels_strings" if are_strings else f"classlabels_{x}": labels} for x in ("ints", "int64s"))
    line = node("LinearClassifier", outputs="label y", coefficients=numbers(9), intercepts=numbers(3), **short)
    for classifier in (line, svc(3, probabilities=True, **short), tree_classifier(forest([0, 1, 2]), **long)):
        check([classifier, node("ZipMap", "y", "z", **long)], compiled=True, x=X)


def test_where_the_specification_overrules_onnx_runtime():
    x, sigmoid = np.float32([[-1], [1], [np.nan]]), lambda v: 1 / (1 + np.exp(-np.float32(v)))
    stump = Branch(0, "LEQ", 0.0, False, {0: 0.9, 1: 0.1}, {0: 0.3, 1: 0.7})
    label, y = evaluated(tree_classifier([stump], classlabels_int64s=[5, 7], base_values=[0.1, 0.2]), x=x)
    assert label.tolist() == [5, 7, 7]
    assert_same(y, np.float32([[1, 0.3], [0.4, 0.9], [0.4, 0.9]]))
    stump = replace(stump, true={0: 0.2}, false={0: 0.7})
    label, y = evaluated(tree_classifier([stump], classlabels_int64s=[5, 7], post_transform="LOGISTIC"), x=x)
    assert label.tolist() == y.argmax(1).choose([5, 7]).tolist() == [7, 7, 7]
    unequal = listed([replace(stump, mode="NEQ")])
    (y,) = evaluated(node("TreeEnsembleRegressor", n_targets=1, post_transform="LOGISTIC", **unequal), x=x)
    assert_same(y, sigmoid([[0.2], [0.2], [0.7]]))
    (y,) = evaluated(node("TreeEnsembleRegressor", n_targets=2, base_values=[0.0, 4.0], **unequal), x=x)
    assert y[:, 1].tolist() == [4, 4, 4]


def test_nodes_may_have_any_ids_and_order_and_share_children():
    attributes = {
        "nodes_treeids": [2**40] * 4,
        "nodes_nodeids": [9, -4, 2**62, 1],
        "nodes_modes": ["LEAF", "BRANCH_LT", "BRANCH_LT", "LEAF"],
        "nodes_featureids": [0, 1, 0, 0],
        "nodes_values": [0.0] * 4,
        "nodes_truenodeids": [0, 9, 9, 0],
        "nodes_falsenodeids": [0, 1, -4, 0],
        "target_treeids": [2**40] * 3,
        "target_nodeids": [9, 1, 1],
        "target_ids": [0] * 3,
        "target_weights": [1.0, 2.0, 3.0],
    }
    (y,) = evaluated(node("TreeEnsembleRegressor", n_targets=1, **attributes), x=X)
    assert y.ravel().tolist() == np.where((X[:, :2] < 0).any(1), 1, 5).tolist()


TWO_LEVELS = [Branch(0, "LT", 0.0, False, Branch(1, "LT", 0.0, False, {0: 1}, {0: 2}), {0: 3})]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("TreeEnsembleRegressor", {"nodes_truenodeids": [1, 0, 0, 0, 0]}, "has a cycle"),
        ("TreeEnsembleRegressor", {"nodes_truenodeids": [1, 1, 0, 0, 0]}, "has a cycle"),
        ("TreeEnsembleRegressor", {"nodes_falsenodeids": [2, 5, 0, 0, 0]}, "node 5 of tree 0, which does not exist"),
        ("TreeEnsembleRegressor", {"nodes_falsenodeids": [-1, 4, 0, 0, 0]}, "node -1 of tree 0"),
        ("TreeEnsembleRegressor", {"nodes_nodeids": [0, 1, 2, 3, 3]}, "two nodes with the id 3"),
        ("TreeEnsembleRegressor", {"nodes_featureids": [0, 3, 0, 0, 0]}, "feature 3, which is not between 0 and 2"),
        ("TreeEnsembleRegressor", {"nodes_featureids": [-1, 0, 0, 0, 0]}, "feature -1"),
        ("TreeEnsembleRegressor", {"nodes_featureids": [0]}, "differ in length"),
        ("TreeEnsembleRegressor", {"nodes_modes": ["BRANCH_XOR"] * 5}, "BRANCH_XOR"),
        ("TreeEnsembleRegressor", {"target_ids": [0, 0, 1]}, "target 1"),
        ("TreeEnsembleRegressor", {"target_treeids": [0, 0, 1]}, "of tree 1"),
        ("TreeEnsembleRegressor", {"n_targets": 2**40}, "the limit"),
        ("TreeEnsembleRegressor", {"n_targets": 2**31 - 1}, "the limit"),
        ("TreeEnsembleRegressor", {"base_values": [1.0, 2.0]}, "2 base values"),
        ("TreeEnsemble", {"nodes_trueleafs": [0, 0], "nodes_truenodeids": [1, 0]}, "has a cycle"),
        ("TreeEnsemble", {"nodes_truenodeids": [2, 1]}, "node 2"),
        ("TreeEnsemble", {"nodes_falsenodeids": [0, 3]}, "leaf 3"),
        ("TreeEnsemble", {"tree_roots": [-1]}, "node -1"),
        ("TreeEnsemble", {"nodes_modes": np.uint8([0, 7])}, "mode 7"),
        ("TreeEnsemble", {"nodes_modes": np.uint8([0, 6])}, "0 set.s. of members for 1"),
    ],
)
def test_an_invalid_tree_is_a_model_error(name, change, message):
    valid, opset = (indexed(TWO_LEVELS), 5) if name == "TreeEnsemble" else (listed(TWO_LEVELS), 3)
    with pytest.raises(tw.ModelError, match=f"{name}.*{message}"):
        tw.compile(model_of(node(name, **{"n_targets": 1, **valid, **change}), opset, x=X))


def test_too_few_features_at_run_time_are_an_input_error():
    regressor = node("TreeEnsembleRegressor", n_targets=1, **listed(TWO_LEVELS))
    model = tw.compile(model_of(regressor, x=helper.make_tensor_type_proto(TensorProto.FLOAT, [None, None])))
    with pytest.raises(tw.InputError, match="feature 1"):
        model.run({"x": X[:, :1]})
    assert model.run({"x": np.float32([[-1, 1]])})["y"].tolist() == [[2]]


# Features


def test_numeric_features():
    holes = np.where(X > 1, np.float32(np.nan), np.where(X < -1, 0, X))
    nodes = [
        node("Imputer", "x", "a", imputed_value_floats=numbers(3), replaced_value_float=np.nan),
        node("Imputer", "x", "b", imputed_value_floats=[9.0]),
        node("Imputer", "n", "c", imputed_value_int64s=[4, 5, 6], replaced_value_int64=-1),
        node("Scaler", "x", "d", offset=[0.5], scale=[3.0]),
        node("Binarizer", "a", "e", threshold=0.25),
        node("OneHotEncoder", "n", "f", cats_int64s=[3, -1, 0]),
        node("OneHotEncoder", "a", "g", cats_int64s=[1, 0]),
        *(node("Normalizer", "a", norm, norm=norm) for norm in ("MAX", "L1", "L2")),
    ]
    check(nodes, compiled=True, x=np.append(holes, np.zeros((1, 3), np.float32), 0), n=(2 * X).astype(np.int64))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_missing_value_that_is_cast_to_an_integer_is_no_category(dtype):
    feeds = {"x": np.array([[0], [np.nan], [1.5], [-0.0], [np.inf]], dtype), "words": np.array(["a"], object)}
    nodes = [
        node("Cast", "x", "whole", "", to=TensorProto.INT64),
        node("OneHotEncoder", "words", "on_host", cats_strings=["a"]),  # must not part the cast from its readers
        node("OneHotEncoder", "whole", "hot", cats_int64s=[0, 1]),
        node("OneHotEncoder", "x", "direct", cats_int64s=[0, 1]),
        node("Flatten", "whole", "flat", "", axis=0),
        node("LabelEncoder", "flat", "codes", keys_int64s=[0, 1], values_int64s=[5, 6]),
    ]
    found = tw.compile(model_of(nodes, **feeds)).run(feeds)
    assert found["hot"][:, 0].tolist() == found["direct"][:, 0].tolist() == [[1, 0], [0, 0], [0, 1], [1, 0], [0, 0]]
    assert found["codes"].tolist() == [[5, -1, 6, 5, -1]]
    strict = tw.compile(model_of([*nodes[:2], node("OneHotEncoder", "whole", cats_int64s=[0], zeros=0)], **feeds))
    with pytest.raises(tw.InputError, match="unknown category"):
        strict.run({**feeds, "x": feeds["x"][:2]})


def test_binarizer_compares_integers_exactly():
    x = np.array([-(2**63), -2, -1, 2**24, 2**24 + 1, 2**63 - 1])
    for threshold in (-1.5, 2.0**24, 1e30, -np.inf, np.nan):
        assert evaluated(node("Binarizer", threshold=threshold), x=x)[0].tolist() == [v > threshold for v in x.tolist()]


LABELS = {
    "strings": np.array(["b", "", "é", "c"], object),
    "int64s": np.array([2**63 - 1, -(2**63), 0, 1]),
    "floats": np.float32([np.nan, 0, -np.inf, 0.1]),
}


@pytest.mark.parametrize(("keys", "values"), list(itertools.product(LABELS, LABELS)))
def test_label_encoder(keys, values):
    table = {f"keys_{keys}": LABELS[keys][:3].tolist(), f"values_{values}": LABELS[values][1:].tolist()}
    check(node("LabelEncoder", **table), 4, compiled=True, x=LABELS[keys][[[3, 2], [1, 0]]])


def test_label_encoder_with_tensors_and_a_repeated_key():
    keys = np.random.default_rng(0).integers(-300, 300, 500).astype(np.int16)
    table = {"keys_tensor": keys, "values_tensor": np.arange(500.0), "default_tensor": np.array([0.1])}
    x, last = np.arange(-310, 310, dtype=np.int16), {key: at for at, key in enumerate(keys.tolist())}
    assert evaluated(node("LabelEncoder", **table), 4, x=x)[0].tolist() == [last.get(key, 0.1) for key in x.tolist()]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"default_tensor": np.array(["a", "b"], object)}, "one element"),
        ({"default_tensor": np.array([1])}, "not of its values' type"),
        ({"keys_floats": [1.0]}, "1 keys but 2 values"),
        ({"keys_int64s": [1, 2]}, "exactly one list of keys"),
    ],
)
def test_an_invalid_table_of_labels_is_a_model_error(change, message):
    table = {"keys_floats": [1.0, 2.0], "values_strings": ["a", "b"]} | change
    with pytest.raises(tw.ModelError, match=message):
        tw.compile(model_of(node("LabelEncoder", **table), 4, x=X))


def test_strings_are_looked_up():
    categories = {"cats_strings": ["a", "b", "é"], "cats_int64s": [5, 1, 0]}
    nodes = [
        node("CategoryMapper", "x", "a", default_int64=-7, **categories),
        node("CategoryMapper", "a", "b", default_string="?", **categories),
        node("LabelEncoder", "x", "c", classes_strings=["b", "a"], default_int64=9),
        node("LabelEncoder", "a", "d", classes_strings=["b", "a"], default_string="!"),
        node("OneHotEncoder", "x", "e", cats_strings=["a", "b", "é"]),
        node("ArrayFeatureExtractor", "x at", "f"),
    ]
    check(nodes, 1, compiled=True, x=WORDS, at=np.array([2, 0]))


@pytest.mark.parametrize(
    ("operator", "x", "message"),
    [
        (node("OneHotEncoder", cats_strings=["a", "b", "é", ""], zeros=0), WORDS, "'z' is not one of its categories"),
        (node("OneHotEncoder", cats_int64s=[1, 2], zeros=0), np.array([1, 3]), "unknown category"),
        (node("ArrayFeatureExtractor", "x x"), np.array([0, -1]), "index -1"),
        (node("ZipMap", classlabels_int64s=[1, 2]), X, "2 labels"),
    ],
)
def test_a_value_that_an_operator_cannot_take_is_an_input_error(operator, x, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(model_of(operator, x=x)).run({"x": x})


@pytest.mark.parametrize(
    "how",
    [
        {"tokenexp": r"\b\w\w+\b"},
        {"tokenexp": "[a-z]*", "mincharnum": 2, "mark": 1},
        {"tokenexp": "."},
        {"separators": [""], "mark": 1},
        {"separators": ["(, )+", " ", r"\."], "mincharnum": 2},
        {"tokenexp": "#", "mark": 1},
    ],
)
def test_tokenizer(how):
    x = np.array([["A cat, , sat. On mats", ""], ["naïve x_1  b", "..."]], object)
    options = {"mark": 0, "mincharnum": 1, "pad_value": "#", **how}
    check(node("Tokenizer", domain="com.microsoft", **options), compiled=True, x=x)


# Maps


def map_type(key, value):
    return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))


BY_NAME = map_type(TensorProto.STRING, TensorProto.FLOAT)


def test_dict_vectorizer_feeds_compiled_nodes():
    nodes = [node("DictVectorizer", "x", "row", string_vocabulary=["a", "c", "b"]), node("Normalizer", "row")]
    check(nodes, compiled=True, declared={"x": BY_NAME}, x={"b": 4.0, "a": 1.5, "unknown": 2.0})
    model = pickle.loads(pickle.dumps(tw.compile(model_of(nodes, x=BY_NAME))))
    assert (model.inputs[0].kind, model.inputs[0].dtype) == ("map", np.float32)
    assert_same(model.run({"x": {}})["row"], np.zeros((1, 3), np.float32))
    assert model.submit({"x": {np.str_("c"): np.float64(2), "a": 1}}).result()["y"].tolist() == [[0.5, 1, 0]]
    for wrong, message in [
        (X, "takes a dict"),
        ({1: 2.0}, "has the key 1"),
        ({1.5: 2.0}, "strings or integers"),
        ({"a": [1.0, 2.0]}, "must be one float32"),
        ({"a": "text"}, "takes float32"),
    ]:
        with pytest.raises(tw.InputError, match=message):
            model.run({"x": wrong})


@pytest.mark.parametrize("cast_to", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
def test_cast_map(cast_to, form):
    cast = node("CastMap", cast_to=cast_to, map_form=form, max_map=5)
    check(cast, compiled=True, declared={"x": map_type(7, TensorProto.FLOAT)}, x={3: -2.75, 0: 1.5, 8: 4.0})


def test_cast_map_of_strings():
    """ONNX Runtime's Python package cannot feed such a map."""
    nodes = [node("CastMap", "x", each, cast_to=each) for each in ("TO_FLOAT", "TO_INT64", "TO_STRING")]
    found = tw.compile(model_of(nodes, x=map_type(7, TensorProto.STRING))).run({"x": {3: "-2", 0: str(2**60 + 1)}})
    assert [each.tolist() for each in found.values()] == [[[2**60, -2]], [[2**60 + 1, -2]], [[str(2**60 + 1), "-2"]]]


@pytest.mark.parametrize(("code", "values"), [(TensorProto.STRING, [str(2**60 + 1), "2.5"]), (7, [2**60 + 1, 2])])
def test_cast_map_keeps_each_whole_number_exact(code, values):
    model = model_of([node("CastMap", "x", cast_to="TO_INT64")], x=map_type(7, code))
    (found,) = tw.compile(model).run({"x": dict(enumerate(values))}).values()
    assert found.tolist() == [[2**60 + 1, 2]]


def test_the_drop_in_describes_and_returns_maps_as_onnx_runtime_does():
    labels = {"classlabels_strings": ["a", "b"]}
    nodes = [node("DictVectorizer", "x", "row", string_vocabulary=["b", "a"]), node("ZipMap", "row", **labels)]
    model = model_of(nodes, x=BY_NAME)
    del model.graph.output[0]
    model.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(BY_NAME))
    ours, theirs = (each.InferenceSession(model.SerializeToString()) for each in (drop_in, onnxruntime))
    described = (
        [(x.name, x.type, x.shape) for x in (*each.get_inputs(), *each.get_outputs())] for each in (ours, theirs)
    )
    assert next(described) == next(described)
    assert ours.run(None, {"x": {"a": 0.1}}) == theirs.run(None, {"x": {"a": 0.1}})


def test_two_outputs_of_one_zip_map_share_no_dict():
    nodes = [node("ZipMap", classlabels_int64s=[1, 2, 3]), node("Identity", "y", "z", "")]
    y, z = tw.compile(model_of(nodes, x=X)).run({"x": X}).values()
    assert y == z
    assert y[0] is not z[0]


def test_maps_pass_through_as_copies():
    nodes = [node("Identity", "x", "y", ""), node("Identity", "xs", "ys", "")]
    model = tw.compile(model_of(nodes, x=BY_NAME, xs=helper.make_sequence_type_proto(BY_NAME)))
    given = {"a": 0.5}
    found = model.run({"x": given, "xs": [given, {}]})
    assert found == {"y": given, "ys": [given, {}]}
    assert type(found["y"]) is dict
    assert found["y"] is not given
