"""Matmuls of two dequantized activations, which x86 multiplies as pairs of int16."""

import os

import numpy as np
import pytest

import tilework as tw
from cpu_levels import use_level
from peer_checks import by_onnxruntime, make
from small_models import sample

pytestmark = pytest.mark.skipif(os.environ.get("TILEWORK_DEVICE", "cpu") != "cpu", reason="this is the CPU's own")
PRODUCT = "p = DequantizeLinear(a, s, za)  q = DequantizeLinear(b, s, zb)  y = MatMul(p, q)"
ATTENTION = """p = DequantizeLinear(a, s, z)  q = DequantizeLinear(b, s, z)  r = DequantizeLinear(c, s, z)
    k = Transpose<perm = [0, 2, 1]>(q)  products = MatMul(p, k)  scores = Div(products, root)
    weights = Softmax<axis = -1>(scores)  codes = QuantizeLinear(weights, step, low)
    yw = DequantizeLinear(codes, step, low)  y = MatMul(yw, r)"""


@pytest.fixture(autouse=True)
def _on_x86(monkeypatch, planned):
    use_level("avx2", monkeypatch)


def products_in_pairs(planned) -> int:
    return sum(each.finishes_node and each.choice.method == "cpu.dequantized_matmul" for each in planned)


@pytest.mark.parametrize(("a_type", "b_type"), [(np.uint8, np.int8), (np.int8, np.uint8)])
@pytest.mark.parametrize(("a_batch", "b_batch", "depth"), [(3, 3, 1), (1, 3, 31), (3, 1, 64)])
def test_sums_are_exact_for_any_zero_points(planned, a_type, b_type, a_batch, b_batch, depth):
    a, b = sample([a_batch, 45, depth], a_type), sample([b_batch, depth, 21], b_type, 1)
    za, zb = a_type(np.iinfo(a_type).max), b_type(np.iinfo(b_type).min)
    model = make(PRODUCT, {"a": a, "b": b}, {"s": np.float32(0.5), "za": za, "zb": zb}, 21)
    exact = (a.astype(np.int64) - za) @ (b.astype(np.int64) - zb)
    np.testing.assert_array_equal(tw.compile(model).run({"a": a, "b": b})["y"], exact / 4)
    assert products_in_pairs(planned) == 1


@pytest.mark.parametrize(("depth", "named", "in_pairs"), [(32_000, False, 1), (34_000, False, 0), (34_000, True, 0)])
def test_sums_that_could_overflow_int32_stay_in_floats(planned, depth, named, in_pairs):
    feeds = {"a": np.full([40, depth], 255, np.uint8), "b": np.full([depth, 3], 255, np.uint8)}
    shapes = {"a": (40, "depth"), "b": ("depth", 3)} if named else None
    model = make(PRODUCT, feeds, {"s": np.float32(1), "za": np.uint8(0), "zb": np.uint8(0)}, 21, shapes)
    np.testing.assert_allclose(tw.compile(model).run(feeds)["y"], 255.0 * 255 * depth, rtol=1e-3)
    assert products_in_pairs(planned) == in_pairs


@pytest.mark.parametrize("low", [np.uint8(0), np.int8(-128)])
def test_quantized_attention_of_any_length(planned, low):
    def feeds(length: int) -> dict:
        return {name: sample([2, length, 9], np.uint8, seed) for seed, name in enumerate("abc")}

    numbers = {"s": np.float32(0.02), "z": np.uint8(120), "root": np.float32(3), "step": np.float32(1 / 255)}
    model = make(ATTENTION, feeds(5), numbers | {"low": low}, 21, dict.fromkeys("abc", (2, "length", 9)))
    compiled = tw.compile(model)
    for length in (70, 1, 33, 2):
        found, (weights, _) = compiled.run(feeds(length)), by_onnxruntime(model, feeds(length))
        np.testing.assert_allclose(found["yw"], weights, atol=1.01 / 255)
        assert (found["yw"] != weights).mean() < 0.01  # only a tie may round the other way
        np.testing.assert_allclose(found["y"], found["yw"] @ ((feeds(length)["c"] - 120.0) * 0.02), atol=1e-5)
    assert products_in_pairs(planned) == 2
