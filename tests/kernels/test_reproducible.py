"""On one CPU and one compile, a row's bits do not depend on the threads, on its batch, or on masked padding."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import helper

import tilework as tw
from cpu_levels import use_level
from small_models import assert_matches, model_of, sample, trained_weights
from tilework.graph.evaluate import evaluate
from tilework.importer import import_model

pytestmark = pytest.mark.skipif(os.environ.get("TILEWORK_DEVICE", "cpu") != "cpu", reason="the promise is the CPU's")
BATCH = 29
# Single rows, and batches that end in every kind of partial register tile and put each row at another place in one.
PARTS = [slice(0, 1), slice(28, 29), *(slice(size, 2 * size) for size in range(2, 14))]
PADS = "pads = [1, 1, 1, 1]"


class Case(NamedTuple):
    """`x` has the batch on its first axis, as `y` does. Any other input serves all rows."""

    body: str
    shape: list
    constants: dict = {}  # noqa: RUF012
    others: dict = {}  # noqa: RUF012
    precision: str | None = None
    kernel: str = ""

    def model(self) -> onnx.ModelProto:
        inputs = {"x": (np.float32, self.shape)} | {name: (x.dtype, x.shape) for name, x in self.others.items()}
        model = model_of(self.body, inputs, **self.constants)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return model


def weights(*shape: int, seed: int = 1) -> np.ndarray:
    return sample(shape, seed=seed) / np.float32(8)


def recurrent(operator: str, gates: int) -> Case:
    body = f"""t = Transpose<perm = [1, 0, 2]>(x)  all = {operator}<hidden_size = 24>(t, w, r, b)
               y = Transpose<perm = [2, 0, 1, 3]>(all)"""
    constants = {"w": weights(1, gates * 24, 12), "r": weights(1, gates * 24, 24), "b": weights(1, gates * 48)}
    return Case(body, ["n", 5, 12], constants, kernel="recurrence")


def packed(blocks: int) -> Case:
    body = f"y = com.microsoft.MatMulNBits<K = {32 * blocks}, N = 40, bits = 4, block_size = 32>(x, w, s)"
    constants = {"w": sample([40, blocks, 16], np.uint8), "s": weights(40 * blocks)}
    return Case(body, ["n", 32 * blocks], constants, kernel="packed_matmul")


QUANTIZED = {"s": np.float32(0.03), "z": np.uint8(120), "ws": np.float32(0.01), "wz": np.int8(0), "t": np.float32(0.1)}
BY_COLUMN = {name: sample([203], seed=seed) for seed, name in enumerate("abc", 2)}
CASES = {
    "matmul": Case("p = MatMul(x, w)  y = Gelu(p)", ["n", 256], {"w": weights(256, 203)}, kernel="matmul"),
    "narrow matmul": Case("y = MatMul(x, w)", ["n", 67], {"w": weights(67, 3)}),
    "matmul with 16-bit weights": Case("y = MatMul(x, w)", ["n", 64], {"w": weights(64, 96)}, precision="f16"),
    "matmul of two inputs": Case("y = MatMul(x, w)", ["n", 64], others={"w": weights(64, 72)}),
    "products that all rows share": Case(
        "p = MatMul(x, w)  ab = Mul(a, b)  q = Add(p, ab)  qc = Mul(q, c)  y = Sub(a, qc)",
        ["n", 16],
        {"w": weights(16, 203)},
        BY_COLUMN,
    ),
    "element-wise": Case(
        "ab = Mul(a, b)  q = Add(x, ab)  y = Tanh(q)",
        ["n", 8],
        others={name: weights(8, seed=ord(name)) for name in "ab"},
    ),
    "conv": Case(
        f"y = Conv<{PADS}, strides = [2, 2]>(x, w)", ["n", 8, 5, 5], {"w": weights(24, 8, 3, 3)}, kernel="conv"
    ),
    "conv of one pixel": Case("y = Conv(x, w)", ["n", 32, 1, 1], {"w": weights(80, 32, 1, 1)}, kernel="matmul"),
    "winograd": Case(
        f"r = Relu(x)  p = Conv(r, v)  y = Conv<{PADS}>(p, w)",
        ["n", 16, 14, 14],
        {"v": weights(64, 16, 1, 1), "w": weights(64, 64, 3, 3)},
        kernel="winograd",
    ),
    "depthwise conv and pool": Case(
        f"p = Conv<{PADS}, group = 12>(x, w)  y = AveragePool<kernel_shape = [2, 2]>(p)",
        ["n", 12, 5, 5],
        {"w": weights(12, 1, 3, 3)},
        kernel="slide_window",
    ),
    "reductions": Case(
        "q = Mul(x, x)  a = ReduceSum(q, one)  b = ReduceMean(x, two)  y = Add(a, b)",
        ["n", 37, 45],
        {"one": [1], "two": [2]},
    ),
    "norms and softmax": Case(
        "a = LayerNormalization(x, g, g)  b = RMSNormalization(a, g)  y = Softmax(b)", ["n", 77], {"g": weights(77)}
    ),
    "attention": Case("y = Attention<is_causal = 1>(x, x, x)", ["n", 2, 19, 16], kernel="attention"),
    "lstm": recurrent("LSTM", 4),
    "gru": recurrent("GRU", 3),
    "int8 matmul": Case(
        "q = QuantizeLinear(x, s, z)  p = QLinearMatMul(q, s, z, w, ws, wz, t, z)  y = DequantizeLinear(p, t, z)",
        ["n", 64],
        QUANTIZED | {"w": trained_weights([64, 40], 30)},
    ),
    "int8 conv": Case(
        f"q = QuantizeLinear(x, s, z)  p = QLinearConv<{PADS}>(q, s, z, w, ws, wz, t, z)"
        "  y = DequantizeLinear(p, t, z)",
        ["n", 8, 5, 5],
        QUANTIZED | {"w": trained_weights([16, 8, 3, 3], 30)},
    ),
    "4-bit matmul": packed(4),
    "4-bit matmul of an odd number of blocks": packed(3),
}


def assert_same_bits(found: np.ndarray, expected: np.ndarray) -> None:
    np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32), strict=True)


def runner(case: Case, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    model = tw.compile(case.model(), threads=threads, precision=case.precision)
    return lambda x: model.run({"x": x, **case.others})["y"]


def check_batches(case: Case) -> None:
    x, alone, shared = sample([BATCH, *case.shape[1:]]), runner(case, 1), runner(case, 2)
    whole = alone(x)
    if case.precision is None:
        assert_matches(whole, evaluate(import_model(case.model()), {"x": x, **case.others})["y"])
    for part in PARTS:
        assert_same_bits(alone(x[part]), whole[part])
    # So many rows that the workers share each step.
    assert_same_bits(shared(np.concatenate([x] * 16)), np.concatenate([whole] * 16))


@pytest.mark.parametrize("name", CASES)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(name, planned):
    check_batches(CASES[name])
    assert any(CASES[name].kernel in step.name for step in planned)


@pytest.mark.parametrize("level", ["avx512", "neon"])
@pytest.mark.parametrize("name", ["products that all rows share", "4-bit matmul of an odd number of blocks"])
def test_that_holds_with_other_register_tiles(name, level, monkeypatch):
    use_level(level, monkeypatch)
    check_batches(CASES[name])


# `x` is [batch, length, 24], and `keep` is [batch, length, 1]. Each case gives `y` by position, or one row for all.
MASKED = {
    "mean over positions": "m = Where(keep, x, zero)  s = ReduceSum(m, one)  k = Cast<to = 1>(keep)"
    "  n = ReduceSum(k, one)  y = Div(s, n)",
    "sum along a row": "p = MatMul(x, column)  m = Where(keep, p, zero)  y = ReduceSum(m, one)",
    "softmax and weighted sum": "p = MatMul(x, column)  m = Where(keep, p, low)  s = Softmax<axis = 1>(m)"
    "  t = Transpose<perm = [0, 2, 1]>(s)  y = MatMul(t, x)",
    "product and norm": "p = MatMul(x, square)  y = LayerNormalization(p, gain)",
    "conv over zeroed padding": "m = Where(keep, x, zero)  t = Transpose<perm = [0, 2, 1]>(m)"
    "  c = Conv<pads = [1, 1]>(t, filters)  y = Transpose<perm = [0, 2, 1]>(c)",
    "recurrent layer with lengths": "k = Cast<to = 6>(keep)  n = ReduceSum<keepdims = 0>(k, both)"
    '  t = Transpose<perm = [1, 0, 2]>(x)  all, last = RNN<hidden_size = 24, direction = "reverse">(t, w, w, , n)'
    "  y = Transpose<perm = [1, 0, 2]>(last)",
    "attention": "t = Transpose<perm = [0, 2, 1]>(keep)  rows = Or(keep, yes)  both_ways = And(t, rows)"
    "  mask = Unsqueeze(both_ways, one)  y = Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x, mask)",
    "causal attention": "y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1, softcap = 20.0>(x, x, x)",
    "spelled-out attention": "m = Where(keep, zero, low)  bias = Transpose<perm = [0, 2, 1]>(m)"
    "  t = Transpose<perm = [0, 2, 1]>(x)  p = MatMul(x, t)  a = Add(p, bias)  s = Softmax(a)  y = MatMul(s, x)",
}


@pytest.mark.parametrize("name", MASKED)
def test_masked_padding_changes_no_bit(name):
    constants = {"zero": np.float32(0), "low": np.float32(-1e9), "one": [1], "both": [1, 2], "yes": True}
    shapes = {"column": (24, 1), "square": (24, 24), "gain": (24,), "filters": (16, 24, 3), "w": (1, 24, 24)}
    constants |= {key: weights(*shape) for key, shape in shapes.items()}
    inputs = {"x": (np.float32, ["n", "length", 24]), "keep": (bool, ["n", "length", 1])}
    model, x = tw.compile(model_of(MASKED[name], inputs, **constants)), sample([3, 700, 24])
    for length in (1, 2, 7, 33, 150):
        alone = model.run({"x": x[:1, :length], "keep": np.ones((1, length, 1), bool)})["y"]
        assert np.isfinite(alone).all()
        for total in (length + 1, length + 30, 700):
            keep = np.arange(total)[:, None] < np.array([length, total, 1])[:, None, None]
            assert_same_bits(model.run({"x": x[:, :total], "keep": keep})["y"][:1, : alone.shape[1]], alone)
