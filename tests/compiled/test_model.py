"""`compile` and `run`: options, shapes, and what a caller is told about wrong input."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from fault_cases import build, f32, floats, i32, i64

W = floats(3, 5, seed=1)
LAYER = build(
    "(float[n,m,3] x, float[n,m,5] r) => (float[n,m,5] y) { p = MatMul(x, w) s = Add(p, r) y = Relu(s) }", w=W
)


def layer_feeds(n, m):
    return {"x": floats(n, m, 3), "r": floats(n, m, 5, seed=2)}


@pytest.fixture(scope="module")
def layer():
    return tw.compile(LAYER)


def test_the_signature_names_the_dimensions(layer):
    assert [(x.name, x.dtype, x.shape) for x in layer.inputs] == [
        ("x", np.float32, ("n", "m", 3)),
        ("r", np.float32, ("n", "m", 5)),
    ]
    assert [(y.name, y.dtype, y.shape) for y in layer.outputs] == [("y", np.float32, ("n", "m", 5))]


def test_new_shapes_compile_nothing(layer, forbid_compiling):
    forbid_compiling()
    for n, m in [(2, 7), (1, 1), (0, 3), (40, 130), (3, 0), (2, 7)]:
        feeds = layer_feeds(n, m)
        assert_array_equal(layer.run(feeds)["y"], (feeds["x"] @ W + feeds["r"]).clip(0), strict=True)


def test_a_dimension_that_turns_out_to_be_one_broadcasts():
    model = tw.compile(build("(float[a] x, float[b] z) => (float[] y) { y = Add(x, z) }"))
    for a, b in [(4, 4), (1, 4), (4, 1), (1, 0), (1, 1)]:
        assert_array_equal(model.run({"x": floats(a), "z": floats(b)})["y"], floats(a) + floats(b), strict=True)
    with pytest.raises(tw.InputError, match=r"'x' of shape \(3,\), 'z' of shape \(4,\)(.|\n)*do not broadcast"):
        model.run({"x": floats(3), "z": floats(4)})


def test_results_belong_to_the_caller():
    model = tw.compile(
        build("(float[3] x) => (float[3] x, float[3] y, float[3] c) { y = Identity(x) }", c=f32([1, 2, 3]))
    )
    x = floats(3)
    for result in model.run({"x": x}).values():
        result[:] = 99
    assert_array_equal(list(model.run({"x": x}).values()), [floats(3), floats(3), [1, 2, 3]])


def test_inputs_may_be_strided_unaligned_or_of_another_width(layer):
    feeds = layer_feeds(2, 4)
    expected, x = layer.run(feeds)["y"], feeds["x"]
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for same in (np.asfortranarray(x), x[::-1].copy()[::-1], unaligned, x.astype(">f4"), np.float64(x), x.tolist()):
        assert_array_equal(layer.run(feeds | {"x": same})["y"], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": floats(2, 4, 2)}, r"input 'x' has shape \(2, 4, 2\), but the model takes \(n, m, 3\)"),
        ({"x": floats(4, 3)}, "batch axis seems to be missing"),
        ({"r": floats(2, 9, 5)}, "input 'x' has made m 4"),
        ({"x": i32(floats(2, 4, 3))}, "input 'x' is int32, but the model takes float32"),
        ({"x": np.full((2, 4, 3), 1e300)}, r"its value 1e\+300 does not fit"),
        ({"x": [[1.0], []]}, "input 'x' is not an array"),
        ({"xx": floats(1)}, "no input 'xx'(.|\n)*did you mean 'x'"),
    ],
)
def test_wrong_inputs(layer, change, message):
    with pytest.raises(tw.InputError, match=message):
        layer.run(layer_feeds(2, 4) | change)


def test_missing_inputs(layer):
    with pytest.raises(tw.InputError, match="no value was given for 'r'"):
        layer.run({"x": floats(2, 4, 3)})
    with pytest.raises(tw.InputError, match="dict of arrays by name"):
        layer.run([floats(2, 4, 3)])


def test_outputs_picks_any_tensors_in_the_given_order():
    feeds = layer_feeds(2, 3)
    results = tw.compile(LAYER, outputs=["s", "w", "p"]).run(feeds)
    assert list(results) == ["s", "w", "p"]
    for found, wanted in zip(results.values(), [feeds["x"] @ W + feeds["r"], W, feeds["x"] @ W], strict=True):
        assert_array_equal(found, wanted, strict=True)


def test_shapes_fixes_a_dimension(layer):
    model = tw.compile(LAYER, shapes={"m": 4})
    assert model.inputs[0].shape == ("n", 4, 3)
    assert_array_equal(model.run(layer_feeds(2, 4))["y"], layer.run(layer_feeds(2, 4))["y"])
    with pytest.raises(tw.InputError, match=r"takes \(n, 4, 3\)"):
        model.run(layer_feeds(2, 5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "positive integer"),
        ({"shapes": [1]}, "dict of sizes"),
        ({"shapes": {"k": 1}}, "no dimension named 'k'"),
        ({"outputs": "y"}, "list of names"),
        ({"outputs": ["q"]}, "no tensor named 'q'"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(LAYER, **options)


@pytest.mark.parametrize("operator", ["Gather", "GatherElements", "GatherND"])
@pytest.mark.parametrize("index", [3, -4, 2**32, -(2**63)])
def test_an_index_out_of_range_fails_the_run_and_harms_nothing(operator, index):
    model = tw.compile(build(f"(float[3,3] x, int64[1,2] at) => (float[] y) {{ y = {operator}(x, at) }}"))
    good = {"x": floats(3, 3), "at": i64([[0, -3]])}
    before = model.run(good)["y"]
    with pytest.raises(tw.InputError, match=f"index {index} is out of range for an axis of size 3 in the node"):
        model.run(good | {"at": i64([[0, index]])})
    assert_array_equal(model.run(good)["y"], before)


def test_threads_may_share_a_model(layer):
    def check(size):
        feeds = layer_feeds(size % 5, size)
        assert_allclose(layer.run(feeds)["y"], (feeds["x"] @ W + feeds["r"]).clip(0))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(200)))
