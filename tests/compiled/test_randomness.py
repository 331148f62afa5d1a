import numpy as np
import pytest

import tilework as tw
from fault_cases import build, f32, i64
from small_models import compiled
from tilework.backends.cpu.backend import CpuBackend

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


@pytest.mark.parametrize("form", [np.asarray, list])
def test_a_run_that_compiles_a_new_case_keeps_its_place_in_the_series(form, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    text = """(float[2,3] x, int64[1] axis) => (y, sums) {
        y = RandomUniformLike<seed = 1.0>(x)
        places = NonZero(y)
        sums = ReduceSum<keepdims = 0>(places, axis)
    }"""
    x, plain = np.zeros((2, 3), np.float32), drawn("y = RandomUniformLike<seed = 1.0>(x)")
    expected = [plain.run({"x": x.ravel()})["y"] for _ in range(4)]
    for _ in ("cold", "from the cache"):
        model = tw.compile(build(text, 19))
        found = [model.run({"x": x, "axis": form(i64([axis]))})["y"].ravel() for axis in (0, 0, 1, 1)]
        np.testing.assert_array_equal(found, expected)


def test_every_iteration_draws_new_numbers_and_the_interpreter_draws_the_same(monkeypatch):
    text = """(float[4] x, int64 count) => (y) {
        y = Loop(count, "") <body = body (int64 i, bool going) => (bool still, float[4] row) {
            still = Identity(going)
            row = RandomUniformLike<seed = 1.0>(x)
        }>
    }"""
    feeds, model = {"x": np.zeros(4, np.float32), "count": i64(3)}, tw.compile(build(text, 19))
    series = [model.run(feeds)["y"] for _ in range(2)]
    assert len(np.unique(series)) == 2 * 3 * 4
    monkeypatch.setattr(CpuBackend, "driver", lambda *_: None)
    interpreted = tw.compile(build(text, 19))
    np.testing.assert_array_equal([interpreted.run(feeds)["y"] for _ in range(2)], series)


def test_the_series_goes_on_in_a_variant():
    text = "y = RandomUniformLike<seed = 1.0>(x) z = Add(x, e)"
    model = tw.compile(build(f"(float[n] x, float[k] e) => (y, z) {{ {text} }}", 19))
    x, plain = np.zeros(4, np.float32), drawn("y = RandomUniformLike<seed = 1.0>(x)")
    for size in (4, 1, 4, 1):  # a size of 1 broadcasts, which takes another plan
        np.testing.assert_array_equal(model.run({"x": x, "e": x[:size]})["y"], plain.run({"x": x})["y"])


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
