"""Pools over too short an axis, backward slices to INT_MAX and sequence lengths, beside ONNX Runtime."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime.capi import onnxruntime_pybind11_state as their

import tilework as tw
from peer_checks import assert_agrees, by_onnxruntime, make
from small_models import attributes, sample
from tilework.graph.evaluate import evaluate
from tilework.importer import import_model

POOLS = [("MaxPool", 12, {}), ("LpPool", 18, {})]
POOLS += [("AveragePool", opset, {"count_include_pad": flag}) for opset in (11, 19) for flag in (0, 1)]
WINDOWS = [
    {"kernel_shape": [4], "strides": [3]},
    {"kernel_shape": [4], "strides": [1], "auto_pad": '"VALID"'},
    {"kernel_shape": [5], "strides": [2], "pads": [1, 1]},
    {"kernel_shape": [3], "strides": [5], "pads": [1, 0], "dilations": [2]},
]


@pytest.mark.parametrize(("op", "opset", "options"), POOLS)
def test_a_pool_over_too_short_an_axis(op, opset, options):
    for window, ceil_mode, size in itertools.product(WINDOWS, (0, 1), range(1, 5)):
        if opset == 11 and "dilations" in window:
            continue
        body, feeds = f"y = {op}{attributes(**window, **options, ceil_mode=ceil_mode)}(x)", {"x": sample([1, 2, size])}
        model = make(body, feeds, {}, opset, {"x": [1, 2, "n"]})
        try:
            (expected,) = by_onnxruntime(model, feeds)
        except (their.Fail, their.InvalidArgument, their.RuntimeException):
            with pytest.raises(tw.ModelError, match="does not fit"):
                import_model(model, shapes={"n": size})
            continue
        for graph in (import_model(model, shapes={"n": size}), import_model(model, example={"n": size})):
            assert all(each.holds({"n": size}) for each in graph.guards)
            assert_allclose(evaluate(graph, feeds)["y"], expected, atol=1e-6, err_msg=body, strict=True)


def test_one_compiled_model_pools_long_and_short_axes():
    window = attributes(kernel_shape=[3, 3], strides=[2, 3])
    body = f"y, y2 = MaxPool{window}(x)  y3 = AveragePool{window}(x)"
    source = make(body, {"x": sample([1, 2, 1, 1])}, {}, 19, {"x": [1, 2, "h", "w"]})
    model = tw.compile(source)
    for sizes in [(7, 8), (2, 7), (5, 1), (5, 2), (1, 4), (3, 3)]:
        feeds = {"x": sample([1, 2, *sizes])}
        for found, expected in zip(model.run(feeds).values(), by_onnxruntime(source, feeds), strict=True):
            assert_allclose(found, expected, atol=1e-6, strict=True)


def test_a_quantized_pool_counts_its_overhang_as_padding():
    window = attributes(kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1)
    body = f"y = com.microsoft.QLinearAveragePool{window}(x, s, z, s, z)"
    assert_agrees(body, {"x": sample([1, 2, 1, 5], np.uint8) // 4 * 4}, s=np.float32(1), z=np.uint8(0))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_backward_slice_to_int_max(dtype):
    ends = [2**31 - 1, 2**31 - 2] + [2**63 - 1, 2**63 - 2, 2**31] * (dtype == np.int64)
    for start, end, step, size in itertools.product((-1, 2, 2**31 - 1), ends, (-1, -2), (1, 5)):
        bounds, feeds = {"a": dtype([start]), "b": dtype([end]), "s": dtype([step])}, {"x": sample([size])}
        model = make("y = Slice(x, a, b, , s)", feeds, bounds, 19, {"x": ["n"]})
        for graph in (import_model(model, shapes={"n": size}), import_model(model, example={"n": size})):
            assert_array_equal(evaluate(graph, feeds)["y"], by_onnxruntime(model, feeds)[0], strict=True)
    feeds, constants = {"x": sample([5]), "b": dtype([0])}, {"a": dtype([-1])}
    source = make("y = Slice(x, a, b, , a)", feeds, constants, 19, {"x": ["n"]})
    model = tw.compile(source)
    for end in [1, *ends, 2]:
        feeds["b"] = dtype([end])
        assert_array_equal(model.run(feeds)["y"], by_onnxruntime(source, feeds)[0], strict=True)


def test_a_computed_end_that_turns_out_to_be_int_max():
    constants = {"back": np.int64([-1]), "most": np.int64([2**31 - 6])}
    body = "n = Shape(x)  end = Add(n, most)  y = Slice(x, back, end, , back)"
    model = tw.compile(make(body, {"x": sample([5])}, constants, 19, {"x": ["n"]}))
    for size in (4, 5, 6):
        assert_array_equal(model.run({"x": sample([size])})["y"], sample([size])[::-1] if size == 5 else [])


@pytest.mark.parametrize("use", ["Expand(t, shape)", "Add(t, row)", "MatMul(t, stack)"])
def test_a_slice_of_at_most_one_element_broadcasts(use):
    bounds = {"first": np.int64([0]), "far": np.int64([-(10**6)]), "back": np.int64([-1])}
    others = {"shape": np.int64([4, 2, 2]), "row": sample([4, 1, 2]), "stack": sample([4, 2, 3])}
    body = f"t = Slice(x, first, far, first, back)  y = {use}"
    source = make(body, {"x": sample([3, 2, 2])}, bounds | others, 19, {"x": ["n", 2, 2]})
    model = tw.compile(source)
    for size in (3, 1):
        feeds = {"x": sample([size, 2, 2])}
        assert_allclose(model.run(feeds)["y"], by_onnxruntime(source, feeds)[0], atol=1e-6, strict=True)


def test_ceil_mode_adds_no_window_to_a_valid_pool():
    x, window = sample([1, 1, 6]), attributes(kernel_shape=[3], strides=[2], auto_pad='"VALID"', ceil_mode=1)
    found = tw.compile(make(f"y = MaxPool{window}(x)", {"x": x}, {}, 22)).run({"x": x})["y"]
    assert_array_equal(found, np.stack([x[..., :3].max(-1), x[..., 2:5].max(-1)], -1))


LAYERS = {
    "RNN": ("y = RNN<hidden_size = 2>(x, w, w, , lengths)", {"w": sample([1, 2, 2])}),
    "GRU": ('u, y = GRU<hidden_size = 2, direction = "reverse">(x, w, w, , lengths)', {"w": sample([1, 6, 2])}),
    "LSTM": ("y = LSTM<hidden_size = 2>(x, w, w, , lengths)", {"w": sample([1, 8, 2])}),
    "DynamicQuantizeLSTM": (
        "y = com.microsoft.DynamicQuantizeLSTM<hidden_size = 2>(x, w, w, , lengths, , , , s, z, s, z)",
        {"w": sample([1, 2, 8], np.int8) // 2, "s": np.float32([0.002]), "z": np.int8([0])},
    ),
    "ReverseSequence": ("wide = Cast<to = 7>(lengths)  y = ReverseSequence(x, wide)", {}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_sequence_lengths_outside_the_steps(name):
    (body, constants), feeds = LAYERS[name], {"x": sample([3, 2, 2]), "lengths": np.int32([3, 1])}
    source = make(body, feeds, constants, 19, {"x": ["time", 2, 2]})
    model = tw.compile(source)
    for length in (4, -1, -4, 2**31 - 1):
        with pytest.raises(tw.InputError, match=f"length {length} is not between 0 and 3 in the node '{name}:"):
            model.run(feeds | {"lengths": np.int32([2, length])})
    tolerance = 0.01 if "Quantize" in name else 1e-5  # ONNX Runtime also rounds the activations
    assert_allclose(model.run(feeds)["y"], by_onnxruntime(source, feeds)[0], atol=tolerance)


def test_lengths_are_checked_when_there_are_no_steps_and_must_fit_the_batch():
    feeds = {"x": sample([0, 2, 2]), "lengths": np.int32([0, 0])}
    body, named = 'all, y = RNN<hidden_size = 2>(x, w, w, "", lengths)', {"x": ["time", 2, 2], "lengths": ["n"]}
    model = tw.compile(make(body, feeds, {"w": sample([1, 2, 2])}, 19, named))
    assert_array_equal(model.run(feeds)["y"], np.zeros([1, 2, 2]))
    with pytest.raises(tw.InputError, match="length 5 is not between 0 and 0"):
        model.run(feeds | {"lengths": np.int32([0, 5])})
    with pytest.raises(tw.InputError, match="expected 2 lengths"):
        model.run({"x": sample([3, 2, 2]), "lengths": np.int32([2])})


def test_constant_lengths_are_checked_against_each_request():
    body, constants = LAYERS["RNN"]
    source = make(body, {"x": sample([3, 2, 2])}, constants | {"lengths": np.int32([3, 1])}, 19, {"x": ["time", 2, 2]})
    with pytest.raises(tw.InputError, match="length 3 is not between 0 and 2"):
        tw.compile(source).run({"x": sample([2, 2, 2])})
