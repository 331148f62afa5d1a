"""A costly function of one quantized tensor becomes a lookup in a table."""

import numpy as np
import pytest

from small_models import assert_matches, compiled, sample

SCALE, STEP = np.float32(1 / 16), np.float32(101 / 4096)


def quantized(x, scale, zero):
    return np.clip(np.rint(x / scale) + zero, np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max).astype(zero.dtype)


def rounded(x, zero):
    return (quantized(x, STEP, zero).astype(np.float64) - zero) * STEP


GATED = "q = QuantizeLinear(g, step, zero)  gate = DequantizeLinear(q, step, zero)  r = Mul(d, gate)"
FUNCTIONS = {
    "tanh": ("r = Tanh(d)", lambda d, zero: np.tanh(d)),
    "swish": (f"g = Sigmoid(d)  {GATED}", lambda d, zero: d * rounded(1 / (1 + np.exp(-d)), zero)),
    "hard swish": (f"g = HardSigmoid(d)  {GATED}", lambda d, zero: d * rounded(np.clip(0.2 * d + 0.5, 0, 1), zero)),
}


def model_of(body, zero, shape, **constants):
    text = f"d = DequantizeLinear(x, scale, zero)  {body}  y = QuantizeLinear(r, step, zero)"
    return compiled(text, {"x": (zero.dtype.type, shape)}, scale=SCALE, step=STEP, zero=zero, **constants)


def lookups(planned):
    return [step.arguments["x"].operations.count("lookup") for step in planned]


@pytest.mark.parametrize("zero", [np.uint8(120), np.int8(-9)], ids=lambda zero: zero.dtype.name)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_byte_gets_its_value(planned, name, zero):
    body, function = FUNCTIONS[name]
    model = model_of(body, zero, ["n"])
    assert lookups(planned) == [1]
    for length in (1, 7, 256, 1001):
        x = np.arange(length).astype(zero.dtype)[::-1]
        expected = quantized(function((x.astype(np.float64) - zero) * SCALE, zero), STEP, zero)
        assert_matches(model.run({"x": x})["y"], expected, zero.dtype)


def test_a_function_that_differs_by_channel_is_computed(planned):
    zero, gains, x = np.uint8(120), np.float32([0.5, 1, 3]), sample([50, 3], np.uint8)
    model = model_of("t = Mul(d, gains)  r = Tanh(t)", zero, x.shape, gains=gains)
    assert lookups(planned) == [0]
    expected = quantized(np.tanh((x.astype(np.float64) - zero) * SCALE * gains), STEP, zero)
    assert_matches(model.run({"x": x})["y"], expected, np.uint8)


def test_a_table_can_follow_a_matmul_and_precede_a_transpose(planned):
    zero, w, x = np.uint8(120), sample([40, 21], np.int8), sample([9, 40], np.uint8)
    body = """sums = MatMulInteger(x, w, zero)  f = Cast<to = 1>(sums)  q = QuantizeLinear(f, coarse, zero)
        d = DequantizeLinear(q, scale, zero)  r = Tanh(d)  t = QuantizeLinear(r, step, zero)  y = Transpose(t)"""
    coarse = np.float32(1024)
    model = compiled(body, {"x": (np.uint8, x.shape)}, w=w, coarse=coarse, scale=SCALE, step=STEP, zero=zero)
    d = (quantized((x.astype(np.int64) - zero) @ w, coarse, zero).astype(np.float64) - zero) * SCALE
    assert_matches(model.run({"x": x})["y"], quantized(np.tanh(d), STEP, zero).T, np.uint8)
