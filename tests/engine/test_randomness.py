import numpy as np
import pytest

from fault_cases import f32
from small_models import compiled

COUNT = 100_000
X = {"x": np.zeros(COUNT, np.float32)}


def drawn(body, **constants):
    return compiled(body, {"x": (np.float32, "n")}, **constants)


def test_a_seed_repeats_the_series_of_runs_and_no_seed_never_does():
    seeded, again = (drawn("y = RandomUniformLike<seed = 3.0>(x)") for _ in range(2))
    series = [seeded.run(X)["y"] for _ in range(2)]
    np.testing.assert_array_equal([again.run(X)["y"] for _ in range(2)], series)
    free = [drawn("y = RandomUniformLike(x)").run(X)["y"] for _ in range(2)]
    other = drawn("y = RandomUniformLike<seed = 4.0>(x)").run(X)["y"]
    assert abs(np.corrcoef([*series, *free, other, np.roll(other, 1)]) - np.eye(6)).max() < 0.03


def test_equal_nodes_draw_different_numbers():
    y = drawn("a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)").run(X)["y"]
    assert y.var() == pytest.approx(2, 0.05)


def test_distributions():
    uniform = drawn("y = RandomUniformLike<low = 2.0, high = 4.0, seed = 1.0>(x)").run(X)["y"]
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 0.5, 1]), [2, 2.5, 3, 4], atol=0.015)
    normal = drawn(f"y = RandomNormal<shape = [{COUNT}], mean = 1.0, scale = 2.0, seed = 1.0, dtype = 11>()").run(X)[
        "y"
    ]
    np.testing.assert_allclose(np.quantile(normal, [0.02275, 0.5, 0.84134]), [-3, 1, 3], atol=0.06)
    assert drawn("y = RandomUniformLike<dtype = 10, seed = 1.0>(x)").run(X)["y"].max() < 1
    assert drawn("y = Bernoulli<seed = 1.0>(x)").run({"x": X["x"] + 0.3})["y"].mean() == pytest.approx(0.3, abs=0.01)
    logits = f32([[np.log(0.2), -np.inf, np.log(0.8)]])
    picks = drawn(f"y = Multinomial<sample_size = {COUNT}, seed = 1.0>(p)", p=logits).run(X)["y"]
    np.testing.assert_allclose(np.bincount(picks[0]) / COUNT, [0.2, 0, 0.8], rtol=0.03)


def test_dropout_in_training_keeps_the_mean():
    y = drawn("y = Dropout<seed = 1>(x, ratio, yes)", ratio=f32(0.75), yes=True).run({"x": X["x"] + 1})["y"]
    assert (set(y), y.mean()) == ({0, 4}, pytest.approx(1, 0.03))
