"""Tree ensembles against a walk in plain Python. The weights are small integers, so any wrong branch shows exactly."""

import numpy as np
import pytest

import tilework as tw
from ml_models import AGGREGATES, TESTS, Branch, indexed, listed, model_of, node, predictions, random_tree


def awkward(dtype) -> np.ndarray:
    """Numbers at which a comparison can go wrong: the ends of the type, zeros, subnormals, and their neighbours."""
    limits = np.finfo(dtype)
    values = np.array([0, limits.smallest_subnormal, limits.tiny, 0.1, 1, 3, limits.max, np.inf], dtype)
    with np.errstate(over="ignore"):
        values = np.concatenate([values, np.nextafter(values, dtype(0)), np.nextafter(values, dtype(np.inf))])
    return np.concatenate([values, -values])


def rows_of(random, values, count, features=5) -> np.ndarray:
    return random.choice(np.append(values, np.full(4, np.nan, values.dtype)), (count, features))


@pytest.mark.parametrize(
    ("input_type", "threshold_type"),
    [(np.float32, np.float32), (np.float64, np.float64), (np.float32, np.float64), (np.float64, np.float32)],
)
def test_every_test_takes_the_specified_branch_at_every_awkward_number(input_type, threshold_type, planned):
    """One stump for each mode, threshold and way for missing values, with a target of its own."""
    values = np.concatenate([awkward(np.float32), awkward(np.float64), [np.nan]])
    with np.errstate(over="ignore"):
        x, thresholds = values.astype(input_type)[:, None], np.unique(values.astype(threshold_type)).tolist()
    cases = [(mode, each, missing) for mode in tuple(TESTS)[:6] for each in thresholds for missing in (False, True)]
    trees = [Branch(0, *case, {at: 1}, {at: 2}) for at, case in enumerate(cases)]
    regressor = node("TreeEnsembleRegressor", n_targets=len(trees), **listed(trees, dtype=threshold_type))
    found = tw.compile(model_of(regressor, x=x)).run({"x": x})["y"]
    expected = [
        [1 if (missing if v != v else TESTS[mode](v, t)) else 2 for mode, t, missing in cases]
        for v in x.ravel().tolist()
    ]
    np.testing.assert_array_equal(found, np.array(expected, np.float32), strict=True)
    assert any(each.name == "trees" for each in planned)


@pytest.mark.parametrize(
    ("count", "depth", "targets", "votes", "aggregate"),
    [
        (21, 6, 1, "all", "SUM"),
        (3, 13, 3, "all", "AVERAGE"),
        (11, 3, 4, "own", "SUM"),
        (9, 4, 300, "some", "MAX"),
        (10, 2, 3, "own", "MIN"),
        (2, 0, 2, "all", "SUM"),
    ],
)
def test_ensembles_of_any_shape_on_batches_of_any_size(count, depth, targets, votes, aggregate):
    random, values = np.random.default_rng(count), awkward(np.float32)

    def tree(number):
        def leaf():
            chosen = {"all": range(targets), "own": [number % targets], "some": random.integers(0, targets, 9).tolist()}
            return {target: int(random.integers(-99, 99)) for target in chosen[votes]}

        return random_tree(random, depth, 5, values, leaf, stops=0.25)

    trees, x = list(map(tree, range(count))), rows_of(random, values, 2100 if targets == 1 else 140)
    regressor = node("TreeEnsembleRegressor", n_targets=targets, aggregate_function=aggregate, **listed(trees))
    model, expected = tw.compile(model_of(regressor, x=x)), predictions(trees, x, targets, aggregate)
    for rows in (0, 1, 5, 67, len(x)):
        np.testing.assert_allclose(model.run({"x": x[:rows]})["y"], expected[:rows], rtol=2e-7)


@pytest.mark.parametrize(("dtype", "aggregate"), [(np.float16, "MAX"), (np.float32, "SUM"), (np.float64, "MIN")])
def test_the_indexed_form_with_sets_of_members(dtype, aggregate):
    random, values = np.random.default_rng(0), np.array([-np.inf, -0.0, 0, 0.1, 1, 2, 3, 7, np.inf], dtype)

    def leaf():
        return {int(random.integers(3)): int(random.integers(-9, 9))}

    trees = [random_tree(random, 4, 5, values, leaf, (*TESTS, "MEMBER", "MEMBER")) for _ in range(7)]
    x, code = rows_of(random, values, 200), list(AGGREGATES).index(aggregate)
    ensemble = node("TreeEnsemble", n_targets=3, aggregate_function=code, **indexed(trees, dtype))
    found = tw.compile(model_of(ensemble, 5, x=x)).run({"x": x})["y"]
    np.testing.assert_array_equal(found, predictions(trees, x, 3, aggregate).astype(dtype), strict=True)


def test_a_rows_bits_do_not_depend_on_its_batch():
    random = np.random.default_rng(1)
    trees = [random_tree(random, 4, 5, random.normal(size=9), lambda: {0: random.normal()}) for _ in range(30)]
    x = random.normal(size=(300, 5)).astype(np.float32)
    model = tw.compile(model_of(node("TreeEnsembleRegressor", n_targets=1, **listed(trees)), x=x))
    alone = np.concatenate([model.run({"x": row[None]})["y"] for row in x[::13]])
    np.testing.assert_array_equal(model.run({"x": x})["y"][::13], alone)


def test_pairwise_coupling_recovers_the_probabilities_that_agree_with_every_pair(planned):
    """If class i beats j with the probability p[i] / (p[i] + p[j]), then p is the answer."""
    p = np.random.default_rng(2).dirichlet(np.full(4, 3), 9)
    first, second = np.triu_indices(4, 1)
    # With one support vector for each class, along its own axis, a pair's decision is x[i] - x[j].
    classifier = node(
        "SVMClassifier",
        outputs="label y",
        classlabels_ints=[0, 1, 2, 3],
        vectors_per_class=[1] * 4,
        support_vectors=np.eye(4).ravel().tolist(),
        coefficients=np.where(np.arange(3)[:, None] >= np.arange(4), 1.0, -1.0).ravel().tolist(),
        rho=[0.0] * len(first),
        prob_a=[-1.0] * len(first),
        prob_b=[0.0] * len(second),
    )
    x = np.log(p).astype(np.float32)
    found = tw.compile(model_of(classifier, x=x)).run({"x": x})
    np.testing.assert_allclose(found["y"], p, atol=3e-3)  # the sweeps stop that early
    np.testing.assert_array_equal(found["label"], p.argmax(1))
    assert "couple" in [each.name for each in planned]
