import os

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from small_models import assert_matches, bound, compiled, sample
from tilework.backends.cpu.tiles import Tiles

sizes = st.integers(0, 9) | st.integers(10, 150)


@settings(max_examples=20)
@given(sizes, sizes, sizes, st.booleans())
@example(1, 1, 1, True)
@example(3, 0, 5, False)
@example(401, 700, 333, True)  # weights that are streamed, over several blocks of rows
def test_static_matmul(rows, depth, width, constant):
    a, b = sample([rows, depth]), sample([depth, width], seed=1)
    feeds, constants = ({"a": a}, {"b": b}) if constant else ({"a": a, "b": b}, {})
    model = compiled("y = MatMul(a, b)", {name: (x.dtype, x.shape) for name, x in feeds.items()}, **constants)
    assert_matches(model.run(feeds)["y"], a.astype(np.float64) @ b)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "dtype"),
    [
        (["m", "k"], ["k", "n"], np.float32),
        (["m", "k"], ["k", "n"], np.float64),
        (["m", "k"], ["k", "n"], np.int32),
        (["m", "k"], ["k", 5], np.int64),
        (["m", "k"], ["k", 5], np.float16),
        (["b", "m", "k"], ["b", "k", "n"], np.float32),
        (["b", 1, "m", "k"], [3, "k", "n"], np.float32),
        (["m", "k"], ["b", "k", "n"], np.float32),
        (["k"], ["b", "k", "n"], np.float32),
        (["b", "m", "k"], ["k"], np.float32),
    ],
)
def test_symbolic_matmul_of_run_time_operands(a_shape, b_shape, dtype):
    model = compiled("y = MatMul(a, b)", {"a": (dtype, a_shape), "b": (dtype, b_shape)})

    @settings(max_examples=30)
    @given(st.integers(0, 3), sizes, sizes, sizes)
    def check(b, m, k, n):
        x, w = (sample(bound(shape, b=b, m=m, k=k, n=n), dtype, at) for at, shape in enumerate([a_shape, b_shape]))
        wide = np.float64 if x.dtype.kind == "f" else dtype
        assert_matches(model.run({"a": x, "b": w})["y"], x.astype(wide) @ w.astype(wide), dtype)

    check()


@pytest.mark.parametrize("shape", [(37, 1), (1, 37), (64, 96), (3, 19, 70), (640, 531)])
def test_any_rows_by_constant_weights(shape):
    b = sample(shape, seed=1)
    model = compiled("y = MatMul(a, b)", {"a": (np.float32, ["batch", 1, "rows", shape[-2]])}, b=b)
    for batch, rows in [(0, 3), (2, 0), *((1, rows) for rows in range(1, 22)), (3, 173)]:
        a = sample([batch, 1, rows, shape[-2]])
        assert_matches(model.run({"a": a})["y"], a.astype(np.float64) @ b)


def test_gemm_of_transposed_operands():
    inputs = {"a": (np.float32, ["k", "m"]), "b": (np.float32, ["n", "k"]), "c": (np.float32, ["n"])}
    model = compiled("y = Gemm<transA = 1, transB = 1, alpha = 0.3, beta = -2.0>(a, b, c)", inputs)
    for m, k, n in [(1, 1, 1), (4, 0, 3), (17, 33, 70), (64, 16, 15)]:
        a, b, c = sample([k, m]), sample([n, k], seed=1), sample([n], seed=2)
        assert_matches(model.run({"a": a, "b": b, "c": c})["y"], 0.3 * a.T.astype(np.float64) @ b.T - 2 * c)


def test_an_infinity_spoils_only_its_own_row():
    a, b = sample([13, 21]), sample([21, 35], seed=1)
    a[12, 20], a[4, 0] = np.inf, np.nan
    model = compiled("y = MatMul(a, b)", {"a": (np.float32, a.shape)}, b=b)
    assert_matches(model.run({"a": a})["y"], a.astype(np.float64) @ b)


@pytest.mark.parametrize("depth", [4, 6, 132])
def test_an_unknown_number_of_rows_may_be_one(depth):
    w, bias = sample([depth, 53], seed=1), sample([53], seed=2)
    model = compiled("p = MatMul(x, w)  y = Add(p, bias)", {"x": (np.float32, ["n", depth])}, w=w, bias=bias)
    for x in (sample([rows, depth]) for rows in (0, 1, 2, 7)):
        assert_matches(model.run({"x": x})["y"], x.astype(np.float64) @ w + bias)


@pytest.mark.parametrize("rows", [97, "m"])
def test_a_polynomial_epilogue_is_computed_in_bands_with_the_bits_of_a_separate_step(rows, monkeypatch, tmp_path):
    bands, band_rows = [], Tiles.band_rows
    monkeypatch.setattr(Tiles, "band_rows", lambda *given: bands.append(band_rows(*given)) or bands[-1])
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    feeds, shapes = {"x": sample([97, 64]), "r": sample([97, 200], seed=1)}, {"x": [rows, 64], "r": [rows, 200]}
    inputs, w = {name: (np.float32, shape) for name, shape in shapes.items()}, sample([64, 200], seed=2) / 8
    fused = compiled("p = MatMul(x, w)  s = Add(p, r)  y = Gelu(s)", inputs, w=w).run(feeds)["y"]
    assert any(bands) == (os.environ.get("TILEWORK_DEVICE", "cpu") == "cpu")
    sums = compiled("p = MatMul(x, w)  y = Add(p, r)", inputs, w=w).run(feeds)["y"]
    assert_matches(sums, feeds["x"].astype(np.float64) @ w + feeds["r"])
    np.testing.assert_array_equal(fused, compiled("y = Gelu(r)", {"r": inputs["r"]}).run({"r": sums})["y"])
