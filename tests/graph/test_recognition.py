"""Spelled-out composites and foldable scales, each beside look-alikes that must be left alone."""

import numpy as np
import pytest

from fault_cases import build, f32, floats, i64
from graph_checks import assert_outputs, checked, operations, optimized
from tilework.graph.evaluate import evaluate
from tilework.graph.nodes import Attention
from tilework.importer import import_model

NUMBERS = {"zero": f32(0), "half": f32(0.5), "one": f32(1), "two": f32(2), "root2": f32(2**0.5), "tiny": f32(1e-3)}


def unary(body: str, shape: str = "4,4"):
    model = build(f"(float[{shape}] x) => (float[] y) {{ {body} }}", opset=17, rows=i64([1]), **NUMBERS)
    return checked(model, x=floats(4, 4))


LAYER_NORM = """m = ReduceMean<axes = [-1]>(x) c = Sub(x, m) s = Pow(c, two) v = ReduceMean<axes = [1]>(s)
    g = Add(v, tiny) d = Sqrt(g) y = Div(c, d)"""


@pytest.mark.parametrize("shape", ["4,4", "m,n"])
@pytest.mark.parametrize("ending", ["y = Div(c, d)", "r = Reciprocal(d) again = Sub(x, m) y = Mul(r, again)"])
def test_layer_norm(shape, ending):
    graph = unary(LAYER_NORM.replace("y = Div(c, d)", ending), shape)
    assert operations(graph) == ["Normalize"]
    assert {"ReduceMean:m", "Pow:s", "Sqrt:d"} <= set(graph.outputs["y"].origin)


@pytest.mark.parametrize(
    "change", [("axes = [1]", "axes = [0]"), ("Pow(c,", "Pow(x,"), ("Mean<axes = [1]", "Max<axes = [1]")]
)
def test_not_a_layer_norm(change):
    graph = unary(LAYER_NORM.replace(*change))
    assert "Normalize" not in operations(graph)
    assert [refusal.rule for refusal in graph.refusals] == ["layer_norm"]


@pytest.mark.parametrize(
    ("divisor", "product", "found"),
    [
        ("root2", "p = Mul(x, s) y = Mul(p, half)", True),
        ("root2", "p = Mul(half, x) y = Mul(p, s)", True),
        ("root2", "p = Div(s, two) y = Mul(x, p)", True),
        ("two", "p = Mul(x, s) y = Mul(p, half)", False),
        ("root2", "p = Mul(d, s) y = Mul(p, half)", False),
    ],
)
def test_gelu(divisor, product, found):
    assert (operations(unary(f"d = Div(x, {divisor}) e = Erf(d) s = Add(one, e) {product}")) == ["gelu"]) == found


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_needs_one_axis_throughout(axis):
    graph = unary(f"m = ReduceMax<axes = [{axis}]>(x) d = Sub(x, m) e = Exp(d) t = ReduceSum(e, rows) y = Div(e, t)")
    assert (operations(graph) == ["Softmax"]) == (axis == 1)


def attend(body: str, outputs: str = "float[] y"):
    inputs = "float[b,2,n,4] q, float[b,2,n,4] k, float[b,2,n,4] v, bool[b,1,n,1] live, float[b,1,1,n] bias"
    model = build(f"({inputs}) => ({outputs}) {{ {body} }}", hidden=f32(-np.inf), free=i64([-1]), **NUMBERS)
    feeds = {name: floats(3, 2, 5, 4, seed=seed) / 2 for seed, name in enumerate("qkv")}
    return checked(model, live=floats(3, 1, 5, 1) > 0, bias=floats(3, 1, 1, 5), **feeds)


KEYS = "kt = Transpose<perm = [0, 1, 3, 2]>(k)"
TORCH_KEYS = """back = Shape<start = 2>(k) merged = Concat<axis = 0>(free, back) flat = Reshape(k, merged)
    turned = Transpose<perm = [0, 2, 1]>(flat) front = Shape<end = 2>(k) rest = Shape<start = 1>(turned)
    split = Concat<axis = 0>(front, rest) kt = Reshape(turned, split)"""


@pytest.mark.parametrize("keys", [KEYS, TORCH_KEYS])
@pytest.mark.parametrize(
    ("scores", "scale"),
    [
        ("s = MatMul(q, kt)", 1),
        ("r = MatMul(q, kt) d = Div(r, two) s = Add(bias, d)", 0.5),
        ("a = Mul(q, half) c = Mul(kt, half) s = MatMul(a, c)", 0.25),
        ("r = MatMul(q, kt) all = Shape(r) wide = Expand(bias, all) s = Add(r, wide)", 1),
    ],
)
def test_attention(keys, scores, scale):
    graph = attend(f"{keys} {scores} p = Softmax(s) y = MatMul(p, v)")
    assert operations(graph) == ["Attention"]
    assert graph.outputs["y"].scale == scale


def test_attention_whose_mask_has_other_names_for_its_sizes():
    body = "k = Transpose<perm = [0, 2, 1]>(x) r = MatMul(x, k) s = Add(r, mask) p = Softmax(s) y = MatMul(p, x)"
    model = build(f"(float[?,?,4] x, float[?,1,?] mask) => (float[] y) {{ {body} }}")
    assert isinstance(checked(model, x=floats(2, 3, 4) / 2, mask=floats(2, 1, 3)).outputs["y"], Attention)


@pytest.mark.parametrize("guard", ["safe = Identity(p)", "bad = IsNaN(p) safe = Where(bad, zero, p)"])
def test_attention_in_float16(guard):
    body = "k = Transpose(x) r = MatMul(x, k) t = Mul(r, half) s = Add(t, mask) p = Softmax(s)"
    body += f" {guard} y = MatMul(safe, x)"
    model = build(f"(float16[n,4] x, float16[n] mask) => (y) {{ {body} }}", half=np.float16(0.5), zero=np.float16(0))
    feeds, graph = {"x": np.float16(floats(6, 4) / 4), "mask": np.float16(floats(6))}, optimized(model)
    assert_outputs(graph, feeds, list(evaluate(import_model(model), feeds).values()), rtol=4e-3, atol=1e-3)
    assert set(operations(graph)) <= {"Attention", "Cast", "Reshape", "Transpose"}


def test_attention_scales_a_bias_that_is_added_first():
    graph = attend(f"{KEYS} r = MatMul(q, kt) a = Add(r, bias) s = Mul(a, half) p = Softmax(s) y = MatMul(p, v)")
    assert operations(graph) == ["mul", "Attention"]


def test_attention_keeps_the_guard_for_rows_with_no_key():
    guard = "bad = IsNaN(p) safe = Where(bad, zero, p) y = MatMul(safe, v)"
    node = attend(f"{KEYS} r = MatMul(q, kt) s = Where(live, r, hidden) p = Softmax(s) {guard}").outputs["y"]
    assert isinstance(node, Attention)
    assert node.nan_guard


@pytest.mark.parametrize(
    ("middle", "outputs", "reason"),
    [
        ("p = Softmax<axis = 2>(s)", "float[] y", "not over the keys"),
        ("p = Softmax(s)", "float[] y, float[] p", "used elsewhere"),
        ("t = Tanh(s) p = Softmax(t)", "float[] y", "not a scaled and biased product"),
        ("t = Where(live, s, one) p = Softmax(t)", "float[] y", "not a scaled and biased product"),
    ],
)
def test_not_attention(middle, outputs, reason):
    graph = attend(f"{KEYS} s = MatMul(q, kt) {middle} y = MatMul(p, v)", outputs)
    assert "Attention" not in operations(graph)
    assert reason in graph.refusals[0].reason


def test_batch_norm_folds_into_conv():
    statistics = {name: abs(floats(4, seed=seed)) + 0.5 for seed, name in enumerate(["b", "g", "h", "m", "v"])}
    model = build(
        "(float[n,2,5,5] x) => (float[] y) { c = Conv(x, w, b) y = BatchNormalization(c, g, h, m, v) }",
        w=floats(4, 2, 3, 3) / 8,
        **statistics,
    )
    graph = checked(model, x=floats(2, 2, 5, 5))
    assert operations(graph) == ["Conv", "add"]
    assert {name for node in graph.nodes() for name in node.origin} == {"Conv:c", "BatchNormalization:y"}


@pytest.mark.parametrize(("shape", "left"), [((4,), ["MatMul"]), ((4, 1), ["MatMul", "mul"])])
def test_only_a_scale_per_column_folds_into_matmul(shape, left):
    model = build("(float[4,4] x) => (float[] y) { p = MatMul(x, w) y = Mul(p, s) }", w=floats(4, 4), s=floats(*shape))
    assert operations(checked(model, x=floats(4, 4, seed=1))) == left
