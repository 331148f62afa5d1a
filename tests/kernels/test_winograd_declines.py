"""Where a float convolution must sum each window by itself, and the look-alikes where it need not."""

import os

import numpy as np
import pytest

from graph_checks import optimized
from small_models import compiled, convolve, model_of, sample
from tilework.backends.cpu.backend import CpuBackend
from tilework.backends.cpu.targets import level_target
from tilework.compiler.pipeline import compile_graph
from tilework.core.options import CompileOptions
from tilework.inspection.description import describe

pytestmark = pytest.mark.skipif(os.environ.get("TILEWORK_DEVICE", "cpu") != "cpu", reason="only the CPU uses it")
SHAPE, W = [1, 32, 24, 24], sample([32, 32, 3, 3], seed=1)
CONV = "c = Conv<pads = [1, 1, 1, 1]>(t, w)"
CONSTANTS = {
    "zero": np.float32(0),
    "one": np.float32(1),
    "tiny": np.float32(1e-8),
    "small": np.float32(1e-6),
    "odd": np.float32(1.7),
    "byte": np.uint8(0),
    "k": np.int64([2]),
    "pads": np.int64([0, 0, 1, 1] * 2),
    "row": sample([24]),
    "gains": sample([32, 1, 1], seed=2),
    "each": sample([32, 1, 1, 1], seed=4),
    "mixer": sample([32, 32, 1, 1], seed=3),
}


class Uncompiled(CpuBackend):
    def compile_all(self, kernels, *_):
        return [b""] * len(kernels)


def declined(body: str, w: np.ndarray = W, dtype: type = np.float32) -> str | None:
    """The reason that `inspect` gives, or None if the method is used."""
    graph = optimized(model_of(body, {"x": (dtype, SHAPE)}, w=w, **CONSTANTS))
    plan = describe(compile_graph(graph, Uncompiled(level_target("avx2")), CompileOptions(), run_passes=False))
    assert any("winograd" in step.kernel for step in plan.steps) != bool(plan.not_winograd)
    return plan.not_winograd[0].reason if plan.not_winograd else None


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        ("y = Sqrt(c)", "a square root (Sqrt:y)"),
        ("r = Relu(c)  s = Add(r, tiny)  y = Log(s)", "a logarithm"),
        ("y = Pow(c, odd)", "a power"),
        ("y = Div(t, c)", "a divisor"),
        ("y = Reciprocal(c)", "a divisor"),
        ("y = Acos(c)", "a square root"),
        ("y = Mod<fmod = 1>(c, odd)", "a remainder"),
        *((f"y = {op}(c)", "a rounding") for op in ("Floor", "Ceil", "Round")),
        *((f"y = {op}(c)", "a comparison") for op in ("Sign", "ArgMax", "Hardmax", "ThresholdedRelu", "Shrink")),
        ("y = Greater(c, zero)", "a comparison"),
        ("m = Less(c, zero)  y = Where(m, one, c)", "a comparison"),
        ("m = Less(c, zero)  a = Where(m, zero, c)  b = Cast<to = 1>(m)  y = Add(a, b)", "a comparison"),
        ("v, y = TopK(c, k)", "a co"),
        ("y = Cast<to = 6>(c)", "a conversion to int32"),
        ("y = Cast<to = 9>(c)", "a conversion to bool"),
        ("y = QuantizeLinear(c, odd, byte)", "a conversion to uint8"),
        ("p = MaxPool<kernel_shape = [2, 2]>(c)  f = Flatten(p)  y = Sqrt(f)", "a square root"),
        ("j = Concat<axis = 1>(t, c)  p = Pad(j, pads)  s = ReduceSum(p, k)  y = Floor(s)", "a rounding"),
        ("l = LeakyRelu(c)  h = Cast<to = 10>(l)  y = Sqrt(h)", "a square root"),
        ("s = ReduceSumSquare(c, k)  e = Add(s, tiny)  y = Log(e)", "a logarithm"),
        ("s = ReduceSumSquare(c, k)  e = Add(s, small)  r = Sqrt(e)  n = Div(c, r)  y = Add(n, r)", "a square root"),
        ("y = RMSNormalization<epsilon = 1e-12>(c, row)", "a square root"),
        ("y = LayerNormalization<epsilon = 1e-12>(c, row)", "a norm with a tiny epsilon"),
        ("a = Abs(x)  y = Pow(a, c)", "a power"),
        ("d = Conv<group = 32>(c, each)  y = Sign(d)", "a comparison"),
        ('d = Einsum<equation = "nchw,w->nchw">(c, row)  y = Sign(d)', "a comparison"),
        ("d = Conv(c, mixer)  s = Add(d, c)  y = Sqrt(s)", "a square root"),
    ],
)
def test_a_result_that_reaches_a_fragile_operator(after, reason):
    assert f"its result reaches {reason}" in declined(f"t = Tanh(x)  {CONV}  {after}")


@pytest.mark.parametrize(
    "after",
    [
        *(f"y = {op}(c)" for op in ("Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Softplus", "Softsign", "Mish")),
        *(f"y = {op}(c)" for op in ("HardSwish", "Gelu", "Softmax", "GlobalAveragePool", "LRN<size = 3>")),
        "y = PRelu(c, gains)",
        "m = Greater(c, zero)  s = Mul(c, odd)  y = Where(m, c, s)",
        "y = RMSNormalization(c, row)",
        "s = ReduceSumSquare(c, k)  e = Add(s, small)  r = Sqrt(e)  i = Reciprocal(r)  y = Mul(c, i)",
        "y = Div(c, odd)",
        "d = Conv(c, mixer)  y = Sqrt(d)",
        "n = LayerNormalization(c, row)  y = Sign(n)",
    ],
)
def test_continuous_operators_and_later_layers_keep_the_method(after):
    assert declined(f"t = Tanh(x)  {CONV}  {after}") is None


@pytest.mark.parametrize(
    ("before", "dtype"),
    [
        ("t = Identity(x)", np.float32),
        ("f = Cast<to = 1>(x)  s = Sub(f, odd)  t = Mul(s, gains)", np.uint16),
        ("p = Pad(x, pads)  t = Transpose<perm = [0, 1, 3, 2]>(p)", np.float32),
        ('p = Pad<mode = "reflect">(x, pads)  t = Relu(p)', np.float32),
        ("d = Conv(x, mixer)  t = Concat<axis = 2>(d, x)", np.float32),
        ("d = Conv(x, mixer)  t = Add(d, x)", np.float32),
        ("t = Conv<group = 32>(x, each)", np.float32),
        ("t = ConvTranspose<group = 32>(x, each)", np.float32),
    ],
)
def test_a_convolution_that_reads_an_input(before, dtype):
    assert "reads an input" in declined(f"{before}  {CONV}  y = Relu(c)", dtype=dtype)


@pytest.mark.parametrize("before", ["t = Conv(x, mixer)", "t = RMSNormalization(x, row)"])
def test_a_second_layer_keeps_the_method(before):
    assert declined(f"{before}  {CONV}  y = Relu(c)") is None


def with_filter(values: np.ndarray) -> np.ndarray:
    return np.concatenate([W[1:], np.float32(values[:1])])


@pytest.mark.parametrize(
    ("w", "reason"),
    [
        (abs(W), "one sign"),
        (with_filter(-W.clip(0)), "one sign"),
        (np.rint(W * 100), "whole numbers"),
        (with_filter(np.sign(W) / 9), "whole numbers"),
        (with_filter(np.where(abs(W) > 2, np.sign(W) * 3, 2) * (abs(W) > 1.5)), "whole numbers"),
        (with_filter(W * 1e-38), "underflow"),
    ],
)
def test_designed_weights(w, reason):
    assert reason in declined(f"t = Tanh(x)  {CONV}  y = Relu(c)", w)


def test_whole_weights_are_recognised_after_a_scale_was_folded_in():
    assert "whole numbers" in declined(f"t = Tanh(x)  {CONV}  y = Mul(c, gains)", np.rint(W * 3))


@pytest.mark.parametrize("w", [with_filter(0 * W), W * (abs(W) > 1), np.rint(W / abs(W).max() * 127) * 0.013])
def test_pruned_and_rounded_weights_keep_the_method(w):
    assert declined(f"t = Tanh(x)  {CONV}  y = Relu(c)", np.float32(w)) is None


def test_zeros_stay_zeros_for_the_next_block(planned):
    branches = "then_branch = a () => (p) { p = Sign(c) }, else_branch = b () => (q) { q = Neg(c) }"
    inputs, x = {"x": (np.float32, SHAPE), "flag": (bool, [])}, sample(SHAPE)
    x[..., 7:18, 7:18] = 0
    model = compiled(f"t = Tanh(x)  {CONV}  y = If<{branches}>(flag)", inputs, w=W)
    expected = convolve(x, W, [1, 1], [1, 1], [1] * 4)
    np.testing.assert_array_equal(model.run({"x": x, "flag": True})["y"] == 0, expected == 0)
    assert not any("P" in step.arguments for step in planned)
