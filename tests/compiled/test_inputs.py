"""Arrays as people bring them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilework as tw
from fault_cases import build, f32, floats, i64

GOOD = {"x": f32([1, 2]), "n": np.int32([3, 4]), "flags": np.array([True, False])}


@pytest.fixture(scope="module")
def echo():
    text = "(float[k] x, int32[k] n, bool[k] flags) => (float[k] a, int32[k] b, bool[k] c)"
    return tw.compile(build(f"{text} {{ a = Neg(x) b = Neg(n) c = Not(flags) }}"))


@pytest.mark.parametrize(
    "change",
    [
        {"x": [1, 2]},
        {"x": (1.0, 2)},
        {"x": range(1, 3)},
        {"x": np.float16([1, 2])},
        {"x": np.array([1, 2], ">f8")},
        {"x": np.frombuffer(f32([1, 2]).tobytes(), np.float32)},  # read-only
        {"x": memoryview(f32([1, 2]))},
        {"x": [np.float32(1), np.float32(2)]},
        {"n": [3.0, 4.0]},
        {"n": np.uint8([3, 4])},
        {"n": np.array([3, 9, 4], ">i8")[::2]},
        {"n": np.uint64([3, 4])},
        {"flags": [1, 0]},
    ],
    ids=lambda feeds: repr(feeds).partition(" at 0x")[0],
)
def test_other_forms_of_the_same_values(echo, change):
    for found, wanted in zip(echo.run(GOOD | change).values(), [-GOOD["x"], -GOOD["n"], ~GOOD["flags"]], strict=True):
        assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": [3, 2**31]}, "2147483648 does not fit"),
        ({"n": np.uint64([3, 2**64 - 1])}, "does not fit"),
        ({"n": [3, 4.5]}, "4.5 does not fit"),
        ({"n": [3, float("nan")]}, "nan does not fit"),
        ({"n": [3, 2**70]}, "input 'n' is object"),
        ({"n": f32([3, 4])}, "input 'n' is float32"),
        ({"flags": [2, 0]}, "2 does not fit"),
        ({"x": [np.uint8(1), np.uint8(2)]}, "input 'x' is uint8"),
        ({"x": ["1", "2"]}, "input 'x' is <U1"),
        ({"x": [1j, 2]}, "input 'x' is complex128"),
        ({"x": None}, "input 'x' is object"),
        ({"FLAGS": [1, 0]}, "did you mean 'flags'"),
    ],
)
def test_values_that_would_change_are_refused_and_the_next_request_succeeds(echo, change, message):
    with pytest.raises(tw.InputError, match=message):
        echo.run(GOOD | change)
    assert_array_equal(echo.run(GOOD)["a"], -GOOD["x"])


def test_an_initializer_that_is_listed_as_an_input_need_not_be_given_but_may():
    model = tw.compile(build("(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", w=f32([1, 2])))
    assert [info.name for info in model.inputs] == ["x"]
    assert_array_equal(model.run({"x": [0, 0]})["y"], [1, 2])
    assert_array_equal(model.submit({"x": [0, 0], "w": [5, 6]}).result()["y"], [5, 6])
    with pytest.raises(tw.InputError, match="no input 'v'"):
        model.run({"x": [0, 0], "v": [5, 6]})


@pytest.mark.parametrize(
    "body",
    [
        "g = Gather(table, ids) y = Relu(g)",
        "at = Abs(ids) g = Gather(table, at) y = Add(g, g)",
        "at = Cast<to = 6>(ids) t = Neg(table) g = Gather(t, at) y = Softmax(g)",
        "t = Cast<to = 1>(ids) u = Unsqueeze(t, last) g = Gather(table, ids) y = Add(u, g)",
    ],
)
def test_a_bad_token_id_names_the_gather_among_the_nodes_fused_with_it(body):
    model = tw.compile(build(f"(int64[n] ids) => (float[n,4] y) {{ {body} }}", table=floats(9, 4), last=i64([1])))
    with pytest.raises(tw.InputError, match="index 9 is out of range for an axis of size 9 in the node 'Gather:g'"):
        model.run({"ids": [0, 9]})
    assert model.run({"ids": [0, 8]})["y"].shape == (2, 4)
