"""The 8-bit kernels, bit for bit."""

import numpy as np
import pytest

from integer_cases import WEIGHTS, check_conv, check_matmul
from small_models import assert_matches, attributes, bound, compiled, convolve, sample


@pytest.mark.parametrize("kind", WEIGHTS)
def test_matmul(kind):
    check_matmul(WEIGHTS[kind]([131, 70]), zero=3)


@pytest.mark.parametrize("shape", [(1, 1), (2, 5), (4, 16), (0, 3), (3, 9, 20)], ids=str)
def test_matmul_of_tiny_or_batched_weights(shape):
    check_matmul(sample(shape, np.int8, 1))


@pytest.mark.parametrize(("x_type", "w_type"), [(np.int8, np.int8), (np.int8, np.uint8), (np.uint8, np.uint8)])
def test_every_pair_of_signs(x_type, w_type):
    check_matmul(sample([37, 21], w_type, 1), x_type, zero=9)
    check_conv(sample([5, 6, 2, 3], w_type, 1), dtype=x_type)


@pytest.mark.parametrize(("x_type", "w_type"), [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_matmul_of_run_time_weights_and_zero_points(x_type, w_type):
    inputs = {"x": (x_type, "bmk"), "w": (w_type, "bkn"), "xz": (x_type, []), "wz": (w_type, "n")}
    model = compiled("y = MatMulInteger(x, w, xz, wz)", inputs)
    for b, m, k, n in [(1, 1, 1, 1), (2, 7, 13, 35), (3, 20, 64, 80), (1, 3, 0, 2), (0, 2, 2, 2), (1, 2, 5, 0)]:
        feeds = {name: sample(bound(shape, b=b, m=m, k=k, n=n), dtype, 1) for name, (dtype, shape) in inputs.items()}
        x, w, xz, wz = (value.astype(np.int64) for value in feeds.values())
        assert_matches(model.run(feeds)["y"], (x - xz) @ (w - wz), np.int32)


def test_matmul_of_bytes_that_start_between_words():
    w, x = sample([8, 5], np.int8, 1), sample([25], np.uint8)
    body = "cut = Slice(x, start, stop)  rows = Reshape(cut, shape)  y = MatMulInteger(rows, w)"
    model = compiled(body, {"x": (np.uint8, [25])}, start=[1], stop=[25], shape=[3, 8], w=w)
    assert_matches(model.run({"x": x})["y"], x[1:].reshape(3, 8).astype(np.int64) @ w, np.int32)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_conv(kind):
    check_conv(WEIGHTS[kind]([35, 22, 3, 3]), stride=2)


@pytest.mark.parametrize(
    ("groups", "depth", "width"), [(1, 1, 4), (1, 3, 17), (2, 2, 3), (3, 5, 9), (2, 16, 24), (21, 1, 1), (5, 1, 3)]
)
@pytest.mark.parametrize("kind", ["trained", "full range"])
def test_conv_in_groups_or_of_few_channels(kind, groups, depth, width):
    check_conv(WEIGHTS[kind]([groups * width, depth, 3, 2]), groups)


@pytest.mark.parametrize(("groups", "depth"), [(1, 3), (1, 10), (6, 1)])
def test_conv_of_run_time_weights_and_zero_points(groups, depth):
    shapes = {"x": [2, groups * depth, 5, 9], "w": [6, depth, 3, 3], "xz": [], "wz": []}
    window = {"strides": [1, 2], "dilations": [1, 1], "pads": [1, 1, 1, 1]}
    body = f"y = ConvInteger{attributes(group=groups, **window)}(x, w, xz, wz)"
    model = compiled(body, {name: (np.uint8, shape) for name, shape in shapes.items()})
    feeds = {name: sample(shape, np.uint8, seed) for seed, (name, shape) in enumerate(shapes.items())}
    x, w, xz, wz = (value.astype(np.int64) for value in feeds.values())
    assert_matches(model.run(feeds)["y"], convolve(x - xz, w - wz, group=groups, **window), np.int32)
