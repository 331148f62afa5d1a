"""Reductions, softmax and the norms."""

import numpy as np
import pytest

from small_models import assert_matches, compiled, sample, softmax

SHAPES = [(1, 1, 1), (2, 3, 5), (3, 17, 64), (2, 65, 33), (1, 2, 1031), (70, 1, 7), (0, 3, 4), (2, 0, 4), (2, 3, 0)]


def cases(body: str, dtype: type = np.float32, **constants):
    """Inputs with their results: all the shapes from one symbolic model, then two from static ones."""
    for declared, shapes in [("abc", SHAPES), (SHAPES[1], SHAPES[1:2]), (SHAPES[3], SHAPES[3:4])]:
        model = compiled(body, {"x": (dtype, declared)}, **constants)
        for shape in shapes:
            x = sample(shape, dtype)
            yield x, model.run({"x": x})["y"]


def normalized(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    if not x.size:
        return x
    wide = x.astype(np.float64)
    return (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + 1e-5)


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)], ids=str)
def test_sum(axes):
    for x, y in cases("y = ReduceSum<keepdims = 0>(x, axes)", axes=axes):
        assert_matches(y, x.sum(axes, np.float64))


@pytest.mark.parametrize(
    ("op", "function", "nothing", "dtype", "axis"),
    [
        ("ReduceMax", np.max, -np.inf, np.float32, 2),
        ("ReduceMin", np.min, np.inf, np.float64, 1),
        ("ReduceMax", np.max, -128, np.int8, 1),
        ("ReduceMin", np.min, 255, np.uint8, 2),
        ("ReduceMax", np.max, False, bool, 2),
        ("ReduceProd", np.prod, 1, np.int64, 2),
        ("ReduceSum", np.sum, 0, np.int32, 0),
    ],
)
def test_other_reductions_are_exact(op, function, nothing, dtype, axis):
    for x, y in cases(f"y = {op}(x, axes)", dtype, axes=[axis]):
        np.testing.assert_array_equal(y, function(x, axis, keepdims=True, initial=nothing).astype(dtype), strict=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_maximum_passes_a_nan_on(axis):
    x = sample([70, 70])
    x[69, 3] = x[5, 69] = np.nan
    model = compiled("y = ReduceMax<keepdims = 0>(x, axes)", {"x": (np.float32, x.shape)}, axes=[axis])
    assert_matches(model.run({"x": x})["y"], x.max(axis))


@pytest.mark.parametrize(("axis", "dtype"), [(0, np.float32), (1, np.float32), (2, np.float32), (2, np.float64)])
def test_softmax(axis, dtype):
    for x, y in cases(f"y = Softmax<axis = {axis}>(x)", dtype):
        assert_matches(y, softmax(x, axis), dtype)


def test_softmax_of_extreme_values():
    x = sample([6, 37]) * 1e4
    x[0], x[1], x[2, 1:], x[3, 5], x[4, 36] = -np.inf, -3.4e38, -np.inf, np.nan, np.inf
    model = compiled("y = Softmax(x)", {"x": (np.float32, x.shape)})
    assert_matches(model.run({"x": x})["y"], softmax(x))


@pytest.mark.parametrize(("axis", "dtype"), [(2, np.float32), (1, np.float32), (2, np.float64), (2, np.float16)])
def test_layer_norm(axis, dtype):
    for x, y in cases(f"y = LayerNormalization<axis = {axis}>(x, gain)", dtype, gain=np.array([3], dtype)):
        assert_matches(y, 3 * normalized(x, tuple(range(axis, 3))), dtype)


def test_layer_norm_keeps_its_accuracy_beside_a_large_mean():
    x = (1024 + np.rint(sample([3, 256]) * 8) / 8).astype(np.float32)
    model = compiled("y = LayerNormalization(x, gain)", {"x": (np.float32, x.shape)}, gain=np.ones(256, np.float32))
    assert_matches(model.run({"x": x})["y"], normalized(x, (1,)))


@pytest.mark.parametrize(("op", "groups"), [("InstanceNormalization", 6), ("GroupNormalization<num_groups = 2>", 2)])
def test_norms_over_channels_that_are_stored_last(op, groups):
    gain, shift = sample([6], seed=1), sample([6], seed=2)
    body = f"t = Transpose<perm = [0, 3, 1, 2]>(x)  y = {op}(t, gain, shift)"
    model = compiled(body, {"x": (np.float32, ["n", "h", "w", 6])}, gain=gain, shift=shift)
    for n, h, w in [(1, 1, 1), (2, 5, 7), (1, 33, 20), (0, 2, 2)]:
        x = sample([n, h, w, 6])
        unit = normalized(x.transpose(0, 3, 1, 2).reshape(n, groups, 6 // groups * h * w), (2,)).reshape(n, 6, h, w)
        assert_matches(model.run({"x": x})["y"], unit * gain[:, None, None] + shift[:, None, None])


def test_layer_norm_keeps_its_accuracy_over_millions_of_elements():
    x = np.tile(sample([1, 480]) / 10 + np.float32(0.7), 8000)
    model = compiled("y = LayerNormalization(x, gain)", {"x": (np.float32, [1, "n"])}, gain=np.ones(1, np.float32))
    assert_matches(model.run({"x": x})["y"], normalized(x, (1,)))


def test_a_sum_down_columns_keeps_its_accuracy_over_a_million_rows():
    x = np.tile(sample([16, 3]) / 10 + np.float32(0.7), (1 << 16, 1))
    model = compiled("y = ReduceMean<axes = [0]>(x)", {"x": (np.float32, ["n", 3])})
    assert_matches(model.run({"x": x})["y"], x.mean(0, np.float64, keepdims=True))


def test_softmax_keeps_its_accuracy_over_millions_of_elements():
    x = np.tile(sample([1, 32]), 1 << 17)
    y = compiled("y = Softmax(x)", {"x": (np.float32, [1, "n"])}).run({"x": x})["y"]
    assert_matches(y * x.size, softmax(x) * x.size)


@pytest.mark.parametrize("length", [5, 300])
def test_a_fused_scale_is_the_same_in_each_pass_over_a_row(length):
    """A fused multiply-add would leave the product's rounding error where the row's highest or mean is subtracted."""
    x, types = np.float32([[-1e9], [-1e12], [-3e38], [1234.567]]).repeat(length, 1), {"x": (np.float32, ("n", length))}
    found = compiled("s = Mul(x, k)  y = Softmax(s)", types, k=np.float32(128**-0.5)).run({"x": x})["y"]
    assert_matches(found, np.full(x.shape, 1 / length))


def test_a_fused_scale_leaves_a_constant_row_constant():
    constants = {"k": np.float32(0.37), "gain": np.ones(2, np.float32)}
    body, x = "s = Mul(x, k)  y = LayerNormalization<epsilon = 1e-12>(s, gain)", np.full([3, 2], 1234.567, np.float32)
    np.testing.assert_array_equal(compiled(body, {"x": (np.float32, x.shape)}, **constants).run({"x": x})["y"], 0)


@pytest.mark.parametrize("term", ["Mul({0}, {0})", "Softmax({0})"])
def test_equal_terms_cancel(term):
    x, body = sample([3, 70]), f"a = {term.format('x')}  b = {term.format('z')}  y = Sub(a, b)"
    model = compiled(body, dict.fromkeys("xz", (np.float32, x.shape)))
    np.testing.assert_array_equal(model.run({"x": x, "z": x})["y"], 0)
