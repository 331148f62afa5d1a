"""The types that kernels lack, against ml_dtypes, on every code and on both sides of every tie."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx.helper import np_dtype_to_tensor_dtype as code_of

import tilework as tw
from fault_cases import build, f32, floats, i64
from small_models import compiled, model_of

EIGHT_BITS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
FLOATS = ["bfloat16", *EIGHT_BITS, "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
INTEGERS = ["int4", "uint4", "int2", "uint2"]
bfloat16 = np.dtype(ml_dtypes.bfloat16)


def every_value(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    bits = (ml_dtypes.iinfo if name in INTEGERS else ml_dtypes.finfo)(dtype).bits
    return np.arange(2**bits).astype(f"u{dtype.itemsize}").view(dtype)


def cast(x, dtype, options=""):
    return compiled(f"y = Cast<to = {code_of(np.dtype(dtype))}{options}>(x)", {"x": (x.dtype, "n")}).run({"x": x})["y"]


def assert_identical(found, wanted):
    assert found.dtype == wanted.dtype
    with np.errstate(invalid="ignore"):
        a, b = found.astype(np.float32), wanted.astype(np.float32)
    assert_array_equal(a, b)
    assert_array_equal(np.signbit(a[a == 0]), np.signbit(b[a == 0]))


@pytest.mark.parametrize("name", [*FLOATS, "float8_e8m0fnu", *INTEGERS])
def test_every_code_widens_exactly_and_comes_back(name):
    x = every_value(name)
    assert_identical(wide := cast(x, np.float32), x.astype(np.float32))
    assert_identical(cast(wide, x.dtype, ", saturate = 0"), x)


@pytest.mark.parametrize(("name", "saturate"), [*((name, 0) for name in FLOATS), *((name, 1) for name in EIGHT_BITS)])
def test_floats_round_to_nearest_even(name, saturate):
    codes = every_value(name)
    with np.errstate(all="ignore"):
        values = np.unique(codes.astype(np.float32))
        ties = values[:-1] / 2 + values[1:] / 2
        x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), values * 1.07, values * 3])
        x = np.concatenate([x, f32([np.inf, -np.inf, np.nan, 3e38, 1e-44, -1e-44, -0.0])])
        expected = onnx.numpy_helper.saturate_cast(x, codes.dtype) if saturate else x.astype(codes.dtype)
    keeps_nan = name == "bfloat16" or name in EIGHT_BITS
    chosen = keeps_nan | ~np.isnan(x)
    assert_identical(cast(x, codes.dtype, f", saturate = {saturate}")[chosen], expected[chosen])


def test_a_double_is_rounded_once():
    assert cast(np.array([1 + 2**-8 + 2**-40, 1 + 2**-8, 1e300]), bfloat16).tolist() == [1 + 2**-7, 1, np.inf]


def test_each_operator_rounds_its_result():
    x, z = (floats(50, seed=seed).astype(bfloat16) for seed in (0, 1))
    model = compiled("t = Div(x, c) y = Mul(t, z)", {"x": (bfloat16, "n"), "z": (bfloat16, "n")}, c=bfloat16.type(3))
    assert (model.inputs[0].dtype, model.outputs[0].dtype) == (bfloat16, bfloat16)
    assert_identical(model.run({"x": x, "z": z})["y"], x / bfloat16.type(3) * z)
    with pytest.raises(tw.InputError, match=r"astype\(ml_dtypes.bfloat16\)"):
        model.run({"x": floats(50), "z": z})


@pytest.mark.parametrize("name", ["int4", "uint2", "float4_e2m1fn", "bfloat16"])
def test_packed_weights_in_external_data(name, tmp_path):
    w = np.resize(every_value(name)[1:8], 11)
    model = model_of("t = Cast<to = 1>(w) y = Add(x, t)", {"x": (np.float32, [11])}, w=w)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    assert_array_equal(tw.compile(tmp_path / "m.onnx").run({"x": np.zeros(11)})["y"], w.astype(np.float32))


def test_strings_are_moved_and_compared_by_kernels():
    model = tw.compile(
        build("""(string[n] words, int64[2] at) => (string[?] y, bool[n] found, float[2] numbers) {
            two = Constant<value_string = "2.5">()
            found = Equal(words, two)
            picked = Gather(words, at)
            y = Concat<axis = 0>(picked, words)
            numbers = Cast<to = 1>(picked)
        }""")
    )
    results = model.run({"words": ["-INF", "é", b"2.5"], "at": i64([2, 0])})
    assert [x.tolist() for x in results.values()] == [
        ["2.5", "-INF", "-INF", "é", "2.5"],
        [False, False, True],
        [2.5, -np.inf],
    ]
    with pytest.raises(tw.InputError, match="holds 3, but the model takes strings"):
        model.run({"words": ["a", 3], "at": i64([0, 0])})
    with pytest.raises(tw.InputError, match=r"Cast .* could not convert"):
        model.run({"words": ["a"], "at": i64([0, 0])})


def test_numbers_become_strings_that_read_back():
    for x in (f32([0.1, -np.inf, np.nan, 3e20]), i64([2**62 + 1, -7])):
        assert_array_equal(cast(cast(x, object), x.dtype), x, strict=True)


def test_a_whole_number_in_a_string_is_exact_whatever_its_neighbours():
    words = np.array([str(2**53 + 1), "-1.5", "2e3"], object)
    assert_array_equal(cast(words, np.int64), i64([2**53 + 1, -1, 2000]), strict=True)
    one = tw.compile(build("(string x) => (y) { y = Cast<to = 7>(x) }", 20)).run({"x": words[0]})
    assert_array_equal(one["y"], i64(2**53 + 1), strict=True)


def test_splitting_at_whitespace_drops_it_from_both_ends():
    model = tw.compile(build("(string[n] x) => (y, counts) { y, counts = StringSplit<maxsplit = 1>(x) }", 20))
    assert model.run({"x": [" a b  c ", "d "]})["y"].tolist() == [["a", "b  c"], ["d", ""]]


def test_strings_cannot_be_added():
    with pytest.raises(tw.ModelError, match="does not take strings"):
        compiled("y = Add(x, x)", {"x": (object, [2])})
