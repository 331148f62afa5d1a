"""A scale is not folded into constants that it would take out of their type's range."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilework as tw
from graph_checks import optimized
from small_models import model_of, sample
from tilework.core.options import Precision
from tilework.graph.evaluate import evaluate
from tilework.graph.passes import optimize
from tilework.importer import import_model
from tilework.quantization.batch_norms import fold_batch_norms
from tilework.quantization.draft import Draft

X, W = abs(sample([4, 8])), abs(sample([8, 4], seed=1))
NORM = "y = BatchNormalization<epsilon = 0.0>(c, gain, zero, zero, variance)"


def result(body: str, x: np.ndarray, **constants) -> np.ndarray:
    return evaluate(optimized(model_of(body, {"x": (x.dtype, x.shape)}, **constants)), {"x": x})["y"]


@pytest.mark.parametrize("shift", [80, 100], ids=["denormal", "zero"])
@pytest.mark.parametrize(
    "body", ["p = MatMul(x, w)  y = Mul(p, down)", "p = MatMul(x, w)  y = Div(p, up)", "y = Gemm<alpha = {}>(x, w)"]
)
def test_a_scale_after_a_matmul(body, shift):
    down, up = np.float32(0.7 * 2.0**-shift), np.float32(2.0**shift / 0.7)
    found = result(body.format(down), np.ldexp(X, 120), w=np.ldexp(W, -60), down=down, up=up)
    assert_allclose(found, np.float64(X) @ W * 2.0**60 * down, rtol=1e-5)


def test_a_bias_that_would_overflow():
    bias, body = np.float32([2.0**100]), "p = MatMul(x, w)  b = Add(p, bias)  y = Mul(b, up)"
    assert result(body, -bias[None], w=np.float32([[1]]), bias=bias, up=np.float32(2.0**40)) == 0


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ("a = Add(p, magic)  y = Sub(a, magic)", np.rint),
        ("h = Add(p, half)  a = Add(h, magic)  y = Sub(a, magic)", lambda p: np.rint(p + 0.5)),
        ("a = Add(p, magic)  t = Mul(a, three)  d = Div(t, three)  y = Sub(d, magic)", None),
    ],
)
def test_a_bias_that_rounds_on_purpose(after, expected):
    magic, three = np.float32(1.5 * 2**23), np.float32(3)
    found = result(f"p = MatMul(x, w)  {after}", X, w=W, magic=magic, half=np.float32(0.5), three=three)
    assert_allclose(found, expected(X @ W) if expected else (X @ W + magic) * three / three - magic, rtol=0)


def test_the_factor_of_a_batch_norm():
    constants = {"gain": np.float32([1e-30] * 8), "variance": np.float32([1e30] * 8), "zero": np.zeros(8, np.float32)}
    assert_allclose(result(f"c = Neg(x)  {NORM}", X * np.float32(1e30), **constants), -1e-15 * X, rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-21, 1e20])
def test_the_two_scales_of_an_integer_matmul(scale):
    x, w = np.full([2, 64], 200, np.uint8), np.full([64, 3], 100 * (scale < 1), np.int8)
    body = "a = DequantizeLinear(x, s)  b = DequantizeLinear(w, s)  y = MatMul(a, b)"
    assert_allclose(result(body, x, w=w, s=np.float32(scale)), np.float64(x) @ w * scale**2, rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-8, 1e6])
def test_weights_that_will_be_stored_in_float16(scale):
    constants = {"w": W, "s": np.float32(scale)}
    source = model_of("p = MatMul(x, w)  y = Mul(p, s)", {"x": (np.float32, X.shape)}, **constants)
    assert_allclose(tw.compile(source, precision="f16").run({"x": X})["y"], X @ W * scale, rtol=2e-3)


@pytest.mark.parametrize(("first", "second", "factor"), [(1e-3, 1, 1000), (10, 1e-3, 1e-7)])
def test_dequantized_factors_that_a_device_will_round_to_float16(first, second, factor):
    feeds = {"a": sample([4, 8], np.uint8), "b": sample([8, 4], np.uint8, 1)}
    body = "p = DequantizeLinear(a, s)  q = DequantizeLinear(b, t)  r = MatMul(p, q)  y = Mul(r, c)"
    constants = {"s": np.float32(first), "t": np.float32(second), "c": np.float32(factor)}
    graph = import_model(model_of(body, {name: (x.dtype, x.shape) for name, x in feeds.items()}, **constants))
    graph = replace(graph, precision=Precision("f16", device_multiplies_halves=True))
    found = evaluate(optimize(graph, activations=np.dtype(np.int8)), feeds)["y"]
    assert_allclose(found, np.float64(feeds["a"]) @ feeds["b"] * first * second * factor, rtol=2e-3)


@pytest.mark.parametrize(("gain", "folds"), [(1e-30, False), (0.5, True), (0, True)])
def test_the_quantizer_keeps_a_batch_norm_that_would_underflow(gain, folds):
    constants = {"gain": np.float32([gain]), "variance": np.float32([1]), "zero": np.float32([0])}
    inputs, w = {"x": (np.float32, [1, 1, 2, 2])}, np.full([1, 1, 1, 1], 1e-20, np.float32)
    fold_batch_norms(draft := Draft(model_of(f"c = Conv(x, w)  {NORM}", inputs, w=w, **constants)), ())
    assert ("BatchNormalization" not in [node.op_type for node in draft.graph.node]) == folds
