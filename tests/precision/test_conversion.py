"""`precision=`: what is narrowed, what never is, and what a device without float64 does."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

import tilework as tw
from command_line import invoke
from small_models import assert_matches, convolve, model_of, sample, softmax
from tilework.api.compile import compile_model
from tilework.core.options import Precision
from tilework.graph.builder import constant
from tilework.graph.distance import distance
from tilework.graph.evaluate import evaluate
from tilework.graph.float_bits import LARGEST, SMALLEST, from_double_bits, to_double_bits
from tilework.graph.passes import optimize
from tilework.importer import import_model
from tilework.runtime.backend import find_backend

TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
NARROW = ["f16", "bf16"]
W = sample([48, 40], seed=1)


def rounded(x, precision):
    return x.astype(TYPES[precision]).astype(np.float64)


def as_multiplied(x, precision, device):
    """A GPU takes both operands of a product in float16."""
    return rounded(x, precision if device != "cpu" and precision == "f16" else "f32")


def run(model, precision, /, keep=(), **feeds):
    return tw.compile(model, precision=precision, keep_float32=keep).run(feeds)["y"]


@pytest.mark.parametrize("precision", NARROW)
def test_a_matmul_has_rounded_weights_and_float32_sums(every_device, precision):
    x, bias = sample([7, 48]), sample([40], seed=2)
    model = model_of("y = Gemm<transB = 1>(x, w, b)", {"x": (np.float32, ["n", 48])}, w=W.T.copy(), b=bias)
    assert_matches(run(model, precision, x=x), as_multiplied(x, precision, every_device) @ rounded(W, precision) + bias)


@pytest.mark.parametrize("precision", NARROW)
@pytest.mark.parametrize(("shape", "group"), [([20, 3, 3, 3], 1), ([12, 1, 3, 3], 12), ([10, 6, 2, 2], 2)])
def test_convolutions_have_rounded_weights(device, precision, shape, group):
    x, w = sample([2, shape[1] * group, 9, 7]), sample(shape, seed=1)
    body = f"y = Conv<group = {group}, pads = [1, 1, 1, 1], strides = [2, 1]>(x, w)"
    seen = x if shape[1] == 1 else as_multiplied(x, precision, device)
    expected = convolve(seen, rounded(w, precision), [2, 1], [1, 1], [1] * 4, group)
    assert_matches(run(model_of(body, {"x": (np.float32, x.shape)}, w=w), precision, x=x), expected)


@pytest.mark.parametrize("precision", NARROW)
def test_a_constant_is_rounded_as_the_first_operand_too(device, precision):
    x = sample([40, 5])
    model = model_of("y = MatMul(w, x)", {"x": (np.float32, x.shape)}, w=W)
    assert_matches(run(model, precision, x=x), rounded(W, precision) @ as_multiplied(x, precision, device))
    for shape, group in (([6, 2, 3, 3], 1), ([6, 8, 3, 3], 1), ([8, 1, 3, 3], 8)):
        image, x = sample([1, shape[1] * group, 6, 5], seed=2), sample(shape)
        body = f"y = Conv<group = {group}, pads = [1, 1, 1, 1]>(image, x)"
        seen = x if group > 1 else as_multiplied(x, precision, device)
        expected = convolve(rounded(image, precision), seen, [1, 1], [1, 1], [1] * 4, group)
        assert_matches(run(model_of(body, {"x": (np.float32, shape)}, image=image), precision, x=x), expected)


@pytest.mark.parametrize("precision", NARROW)
def test_weights_take_half_the_memory_and_no_float32_copy_is_made(device, precision):
    body = """e = Gather(table, ids)  t = Transpose<perm = [0, 3, 1, 2]>(e)  c = Conv<pads = [1, 1, 1, 1]>(t, k)
        u = Transpose<perm = [0, 2, 3, 1]>(c)  y = MatMul(u, w)"""
    weights = {"table": sample([900, 64]), "k": sample([64, 64, 3, 3]), "w": sample([64, 512])}
    source, ids = model_of(body, {"ids": (np.int64, [1, 4, 4])}, **weights), np.arange(16).reshape(1, 4, 4)
    wide, narrow = (compile_model(source, precision=each) for each in (None, precision))
    assert distance(narrow.run({"ids": ids})["y"], wide.run({"ids": ids})["y"]) < 1e-2
    assert narrow.arena_bytes < 2 * 64 * 512
    assert narrow.weight_bytes < 0.51 * wide.weight_bytes


@pytest.mark.parametrize(("precision", "spread"), [("f16", 2), ("bf16", 15)])
def test_winograd_keeps_its_accuracy_in_filters_of_any_size(cpu, precision, spread):
    x, sizes = sample([1, 32, 24, 24]), np.float32(10) ** np.linspace(-spread, spread, 32, dtype=np.float32)
    w = sample([32, 32, 3, 3], seed=1) * sizes[:, None, None, None]
    source = model_of("t = Tanh(x)  y = Conv<pads = [1, 1, 1, 1]>(t, w)", {"x": (np.float32, x.shape)}, w=w)
    wide, narrow = (compile_model(source, precision=each) for each in (None, precision))
    assert w.nbytes < wide.weight_bytes > 1.9 * narrow.weight_bytes
    found = narrow.run({"x": x})["y"]
    expected = convolve(np.tanh(x), rounded(w, precision), [1, 1], [1, 1], [1] * 4)
    assert max(distance(found[0, at], expected[0, at]) for at in range(32)) < 3e-3


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize("dtype", [np.float16, np.float64, ml_dtypes.bfloat16])
def test_inputs_and_outputs_keep_their_types(cpu, precision, dtype):
    x, w = sample([3, 48]).astype(dtype), W.astype(dtype)
    model = tw.compile(model_of("p = MatMul(x, w)  y = Tanh(p)", {"x": (dtype, [3, 48])}, w=w), precision=precision)
    found = model.run({"x": x})["y"]
    assert model.inputs[0].dtype == model.outputs[0].dtype == found.dtype == dtype
    assert distance(found, np.tanh(x.astype(np.float64) @ w.astype(np.float64))) < 1e-2


def test_f32_lifts_a_float16_model_out_of_overflow(cpu):
    model = model_of("s = Mul(x, x)  h = Cast<to = 10>(s)  y = Div(h, x)", {"x": (np.float16, [2])})
    assert run(model, None, x=np.float16([1000, 3])).tolist() == [np.inf, 3]
    assert run(model, "f32", x=np.float16([1000, 3])).tolist() == [1000, 3]


@pytest.mark.parametrize(("precision", "largest"), [("f16", 65504), ("bf16", ml_dtypes.finfo(TYPES["bf16"]).max)])
def test_weights_saturate_and_say_so(cpu, precision, largest):
    table = np.float32([[LARGEST, -LARGEST, 1], [np.inf, -np.inf, np.nan]])
    model = model_of("y = Gather(table, ids)", {"ids": (np.int64, [2])}, table=table)
    np.testing.assert_array_equal(
        run(model, precision, ids=np.arange(2)), np.float32([[largest, -largest, 1], table[1]])
    )
    graph = optimize(replace(import_model(model), precision=Precision(precision)), activations=np.uint8)
    assert [(each.origin, "saturate" in each.reason) for each in graph.refusals] == [(("Gather:y",), True)]


@pytest.mark.parametrize("precision", NARROW)
def test_a_row_that_is_masked_entirely_stays_finite(device, precision):
    body = """k = Transpose<perm = [0, 2, 1]>(x)  raw = MatMul(x, k)  mask = Mul(hidden, lowest)
        scores = Add(raw, mask)  p = Softmax(scores)  y = MatMul(p, x)"""
    x, hidden = sample([2, 5, 16]) / 2, np.float32([[[0, 0, 0, 1, 1]], [[1] * 5]])
    model = model_of(body, {"x": (np.float32, x.shape), "hidden": (np.float32, [2, 1, 5])}, lowest=np.float32(-LARGEST))
    assert (
        distance(run(model, precision, x=x, hidden=hidden), softmax(x @ x.swapaxes(1, 2) - LARGEST * hidden) @ x) < 2e-3
    )


SENSITIVE = {
    "exponentials": ("e = Exp(x)  y = MatMul(e, w)", np.full([2, 48], 15, np.float32)),
    "a sum": ("y = ReduceSum(x)", np.full([70, 48], 1000, np.float32)),
    "a norm": ("y = LayerNormalization<epsilon = 1e-12>(x, ones)", sample([2, 48]) * np.float32([[1e-6], [1e5]])),
    "a constant range": ("r = Range(first, last, one)  y = MatMul(x, r)", np.ones([2, 48], np.float32)),
    "a range": (
        "n = Size(x)  l = Cast<to = 1>(n)  f = Sub(l, depth)  r = Range(f, l, one)  y = MatMul(r, w)",
        np.zeros(70001, np.float32),
    ),
    "sizes": ("s = Size(x)  f = Cast<to = 1>(s)  u = Mul(f, row)  y = MatMul(u, w)", np.zeros(70001, np.float32)),
    "a phase": ("p = MatMul(x, w)  y = Sin(p)", 100 * sample([2, 48])),
}


@pytest.mark.parametrize("case", SENSITIVE)
def test_sensitive_parts_stay_in_float32(case):
    """Judged on the graph for a GPU, where the most is narrowed."""
    body, x = SENSITIVE[case]
    numbers = {"first": np.float32(4001), "last": np.float32(4049), "one": np.float32(1), "depth": np.float32(48)}
    constants = numbers | {"w": W, "ones": np.ones(48, np.float32), "row": np.ones([1, 48], np.float32)}
    graph = import_model(model_of(body, {"x": (np.float32, ["n", *x.shape[1:]])}, **constants))
    converted = optimize(replace(graph, precision=Precision("f16", device_multiplies_halves=True)), activations=np.int8)

    assert distance(evaluate(converted, {"x": x})["y"], evaluate(graph, {"x": x})["y"]) < 1e-6


def test_a_matmul_after_softplus_is_narrowed(cpu):
    model, x = (
        model_of(
            "e = Exp(x)  s = Add(e, one)  l = Log(s)  y = MatMul(l, w)",
            {"x": (np.float32, [2, 48])},
            w=W,
            one=np.float32(1),
        ),
        sample([2, 48]),
    )
    assert_matches(run(model, "bf16", x=x), np.log1p(np.exp(x)) @ rounded(W, "bf16"))


def test_named_nodes_are_kept(cpu):
    model = model_of("p = MatMul(x, w)  y = MatMul(p, v)", {"x": (np.float32, [3, 48])}, w=W, v=W.T.copy())
    model.graph.node[0].name, x = "first", sample([3, 48])
    assert_matches(run(model, "bf16", ["first"], x=x), x @ rounded(W, "f32") @ rounded(W.T, "bf16"))
    assert_matches(run(model, "bf16", ["MatMul:y"], x=x), x @ rounded(W, "bf16") @ W.T)
    with pytest.raises(tw.InputError, match=r"no node named 'frist'\nhint: did you mean 'first'"):
        run(model, "bf16", ["frist"], x=x)


def test_subgraphs_are_converted_and_their_nodes_can_be_kept(cpu):
    body = """y = If<then_branch = a () => (float[3, 40] p) { p = MatMul(x, w) },
                     else_branch = b () => (float[3, 40] q) { n = Neg(x)  q = MatMul(n, w) }>(c)"""
    x = sample([3, 48])
    model = tw.compile(
        model_of(body, {"x": (np.float32, [3, 48]), "c": (np.bool_, [])}, w=W),
        None,
        None,
        "bf16",
        keep_float32=["MatMul:q"],
    )
    assert_matches(model.run({"x": x, "c": True})["y"], x @ rounded(W, "bf16"))
    assert_matches(model.run({"x": x, "c": False})["y"], -x @ rounded(W, "f32"))


@pytest.mark.parametrize(("largest", "share"), [(2**31 - 1, 0.5), (2**31, 1)])
def test_int64_tables_narrow_only_if_every_value_fits(cpu, largest, share):
    table = largest - np.arange(1024).reshape(32, 32)
    model = compile_model(model_of("y = Gather(table, i)", {"i": (np.int64, [2])}, table=table), precision="f16")
    assert_matches(model.run({"i": [0, 31]})["y"], table[[0, 31]], np.int64)
    assert model.weight_bytes == share * table.nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "precision must be 'f32', 'f16', 'bf16' or None, not 'fp16'"),
        ({"precision": np.float16}, "precision must be"),
        ({"precision": "f16", "keep_float32": "Relu:y"}, "must be a list"),
        ({"keep_float32": ["Relu:y"]}, "needs a precision"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(model_of("y = Relu(x)", {"x": (np.float32, [1])}), **options)


def test_float64_bits_convert_as_numpy_does_but_saturate():
    singles = np.concatenate([sample([5000], np.uint32), np.uint32([0, 1, 2**31, 2**23 - 1, 0x7F800000])]).view("f4")
    with np.errstate(invalid="ignore"):
        wide = singles.astype(np.float64)
    np.testing.assert_array_equal(to_double_bits(constant(singles)).value.view(np.float64), wide)
    ties = (wide[np.isfinite(wide)].view(np.int64) + 2**28).view(np.float64)
    doubles = np.concatenate([wide, ties, sample([5000], np.int64).view(np.float64), sample([5000], np.float64)])
    with np.errstate(invalid="ignore"):
        limited = np.copysign(abs(doubles).clip(SMALLEST, LARGEST), doubles)
        expected = np.where(np.isinf(doubles) | (doubles == 0), doubles, limited).astype(np.float32)
    np.testing.assert_array_equal(from_double_bits(constant(doubles.view(np.int64))).value, expected)


@pytest.mark.toolchain
def test_a_device_without_float64_refuses_it_unless_a_precision_is_asked_for(open_device, monkeypatch):
    backend = find_backend(open_device("opencl"))
    monkeypatch.setattr(
        backend, "target", replace(backend.target, features=tuple(sorted(set(backend.target.features) - {"float64"})))
    )
    x = sample([3, 48], np.float64)
    model = model_of("p = MatMul(x, w)  y, places = TopK(p, k)", {"x": (np.float64, [3, 48])}, w=np.float64(W), k=[4])
    with pytest.raises(tw.ModelError, match=r"no float64, which the input 'x' needs\nhint: ask for precision='f32'"):
        tw.compile(model)
    found = run(model, "f32", x=x)
    assert found.dtype == np.float64
    assert distance(found, -np.sort(-(x @ W))[:, :4]) < 1e-6


def test_the_commands_take_a_precision_and_inspect_explains_it(cpu, tmp_path):
    body = "e = Exp(x)  p = MatMul(e, w)  y = MatMul(p, v)"
    onnx.save(model_of(body, {"x": (np.float32, [3, 48])}, w=W, v=1e5 * W.T), path := tmp_path / "model.onnx")

    def command(name, precision):
        return invoke(name, str(path), "--precision", precision)

    text = command("inspect", "f16").stdout
    assert "MatMul:p: it stays in float32: it sums exponentials" in text
    assert "MatMul:y: its weights saturate at 65504" in text
    assert "MatMul:y, in the pass convert_precision" in command("verify", "f16").stdout
    assert command("verify", "bf16").exit_code == 0
    assert command("run", "bf16").stdout != command("run", "f32").stdout
