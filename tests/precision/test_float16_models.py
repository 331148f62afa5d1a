"""Models that are themselves float16: what stays in float32, what is rounded, and what is stored in 16 bits."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilework as tw
from fault_cases import i64
from gpu_code import target_for
from graph_checks import operations
from peer_checks import make
from planned_steps import scheduled
from small_models import assert_matches, model_of, sample, softmax
from tilework.api.compile import compile_model
from tilework.core.options import Precision
from tilework.graph import nodes
from tilework.graph.evaluate import evaluate
from tilework.graph.passes import optimize
from tilework.importer import import_model
from tilework.inspection.observed import Observer
from tilework.inspection.verification import verify

f16 = np.float16
ON_CPU, ON_GPU = Precision(), Precision(device_multiplies_halves=True)
LARGE = f16([1000, -300, 3])
NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "tiny": 1e-5, "root2": 2**0.5, "root_half": 0.5**0.5}
CONSTANTS = {name: f16(value) for name, value in NUMBERS.items()} | {"first": i64([0]), "last": i64([-1])}


def half_model(body, shape, dtype=f16, **constants):
    return model_of(body, {"x": (dtype, shape)}, **CONSTANTS | constants)


def optimized_for(device, model):
    return optimize(replace(import_model(model), precision=device), activations=np.dtype(np.uint8))


def evaluated(graph, x):
    return evaluate(graph, {"x": x})["y"]


# On a CPU


@pytest.mark.parametrize(
    "between",
    [
        "t = Identity(s)",
        "u = Unsqueeze(s, first) v = Transpose(u) t = Reshape(v, last)",
        "u = Concat<axis = 0>(s, x, large) t = Gather(u, each)",
        "u = Less(x, x) t = Where(u, x, s)",
        "u = Max(s, x) v = Relu(u) t = Clip(v, zero)",
        "t = Mul(large, large)",
        "u = SequenceConstruct(s, x) v = ConcatFromSequence<axis = 0>(u) t = Gather(v, each)",
        "u = SplitToSequence(s) t = ConcatFromSequence<axis = 0>(u)",
        "t = ScatterElements(x, each, s)",
        "u = Cast<to = 5>(x) t = DequantizeLinear<axis = 0>(u, large)",
        "u = Cast<to = 1>(s) v = Sqrt(u) w = Cast<to = 10>(v) t = Mul(w, w)",
    ],
)
def test_intermediates_do_not_overflow(between):
    model = half_model(f"s = Mul(x, x) {between} y = Div(t, x)", [3], large=LARGE, each=i64([0, 1, 2]))
    for graph in (import_model(model), optimized_for(ON_CPU, model)):
        assert_array_equal(evaluated(graph, LARGE), LARGE, strict=True)


@pytest.mark.parametrize(
    "body",
    [
        "k = Cast<to = 9>(x) t = Compress(s, k) y = Div(t, x)",
        "k = Cast<to = 9>(x) t = Compress(s, k) m = Cast<to = 9>(t) u = Compress(s, m) y = Div(u, x)",
        """m = ReduceMax(x) k = Greater(m, zero) y = If<then_branch = a () => (p) { p = Div(s, x) },
            else_branch = b () => (q) { q = Identity(s) }>(k)""",
    ],
)
def test_intermediates_do_not_overflow_between_blocks(cpu, body):
    model = compile_model(half_model(f"s = Mul(x, x) {body}", ["n"]), outputs=["y", "s"])
    assert not model.is_one_plan
    y, squares = model.run({"x": LARGE}).values()
    assert_array_equal(y, LARGE, strict=True)
    assert_array_equal(squares, f16([np.inf, np.inf, 9]), strict=True)


def test_a_host_operator_is_given_float16(cpu):
    model = half_model("s = Mul(x, x) k = Cast<to = 9>(x) t = Compress(s, k) y = Unique(t)", ["n"])
    assert_array_equal(tw.compile(model).run({"x": LARGE})["y"], f16([9, np.inf]), strict=True)


@pytest.mark.parametrize(
    "rounding",
    [
        "t = Cast<to = 10>(s)",
        "t = CastLike(s, x)",
        "t = CastLike(s, s)",
        "u = Cast<to = 1>(s) t = Cast<to = 10>(u)",
        "u = Cast<to = 10>(s) v = Cast<to = 1>(u) t = Cast<to = 10>(v)",
        "u = BitCast<to = 4>(s) t = BitCast<to = 10>(u)",
        "t = BitCast<to = 10>(s)",
    ],
)
@pytest.mark.parametrize("device", [ON_CPU, ON_GPU])
def test_an_explicit_cast_rounds(device, rounding):
    model, x = half_model(f"s = Mul(x, x) {rounding} y = Sub(t, x)", [2]), f16([256, 1 + 2**-10])
    model.opset_import[0].version = 26
    assert_array_equal(evaluated(optimized_for(device, model), x), f16([np.inf, 2**-10]), strict=True)


@pytest.mark.parametrize(
    ("reader", "expected"),
    [("IsInf(s)", [True, True, False]), ("Cast<to = 6>(s)", [10**6, 90000, 9]), ("Equal(s, t)", [True, False, False])],
)
def test_what_leaves_the_floats_sees_what_it_does_in_onnxruntime(reader, expected):
    model = half_model(f"s = Mul(x, x) a = Abs(x) m = ReduceMax(a) t = Mul(m, a) y = {reader}", [3])
    assert evaluated(optimized_for(ON_CPU, model), LARGE).tolist() == expected


@pytest.mark.parametrize(
    ("table", "rows"),
    [
        ("t = Identity(w)", lambda w: w),
        ("t = Transpose(w)", np.transpose),
        ("t = Mul(w, two)", lambda w: w * 2),
        ("q = Cast<to = 3>(w) t = DequantizeLinear(q, root2)", lambda w: w.astype(np.int8) * f16(2**0.5)),
    ],
)
def test_tables_and_large_constants_take_16_bits(cpu, table, rows):
    w, places, ids = sample([64, 64], f16), sample([64, 64], f16, 1), np.arange(64)[::-1]
    body = f"{table} e = Gather(t, ids) y = Add(e, places)"
    compiled = compile_model(model_of(body, {"ids": (np.int64, [64])}, w=w, places=places, **CONSTANTS))
    assert compiled.weight_bytes < 1.1 * (w.nbytes + places.nbytes)
    assert_matches(compiled.run({"ids": ids})["y"], rows(w)[ids] + places, f16)


def test_a_computed_table_is_not_rounded():
    w = sample([64, 64], f16) / 100
    model = model_of("t = Mul(w, w) e = Gather(t, x) y = Log(e)", {"x": (np.int64, [64])}, w=w)
    assert_matches(evaluated(optimized_for(ON_CPU, model), np.arange(64)), np.log(np.float64(w) ** 2), f16)


# Norms

CENTRED = "m = ReduceMean(x, last) c = Sub(x, m)"
DEVIATION = "g = Add(v, tiny) d = Sqrt(g)"
# A pool with several windows, as in a local response norm, of which the first is taken.
POOLED = """t = Unsqueeze(s, first) u = AveragePool<kernel_shape = [48], pads = [0, 2]>(t) q = Squeeze(u, first)
    v = Gather<axis = 1>(q, first)"""
NORMS = {
    "layer": f"{CENTRED} s = Pow(c, two) v = ReduceMean(s, last) {DEVIATION} y = Div(c, d)",
    "layer as torch exports it": f"""{CENTRED} w = Cast<to = 11>(c) s = Pow(w, two) v = ReduceMean(s, last)
        e = Cast<to = 11>(tiny) g = Add(v, e) d = Sqrt(g) q = Div(w, d) y = Cast<to = 10>(q)""",
    "layer by sums": f"""t = ReduceSum(x, last) m = Mul(t, share) c = Sub(x, m) s = Mul(c, c) u = ReduceSum(s, last)
        v = Mul(u, share) {DEVIATION} r = Reciprocal(d) y = Mul(c, r)""",
    "layer by moments": f"""{CENTRED} s = Mul(x, x) q = ReduceMean(s, last) p = Mul(m, m) v = Sub(q, p) {DEVIATION}
        y = Div(c, d)""",
    "layer as a scale and a shift": f"""{CENTRED} s = Mul(c, c) v = ReduceMean(s, last) {DEVIATION} r = Reciprocal(d)
        a = Mul(x, r) b = Mul(m, r) y = Sub(a, b)""",
    "layer without kept axes": f"""{CENTRED} s = Mul(c, c) t = Transpose(s) u = ReduceMean<keepdims = 0>(t, first)
        v = Unsqueeze(u, last) {DEVIATION} y = Div(c, d)""",
    "rms": f"s = Pow(x, two) v = ReduceMean(s, last) {DEVIATION} r = Div(one, d) y = Mul(x, r)",
    "rms by one reduction": f"u = ReduceSumSquare(x, last) v = Mul(u, share) {DEVIATION} y = Div(x, d)",
    "rms by a pool": f"""s = Mul(x, x) t = Unsqueeze(s, first) u = AveragePool<kernel_shape = [48]>(t)
        v = Squeeze(u, first) {DEVIATION} y = Div(x, d)""",
    "rms by a dot product": f"""t = Einsum<equation = "nd,nd->n">(x, x) u = Unsqueeze(t, last) v = Mul(u, share)
        {DEVIATION} y = Div(x, d)""",
    "rms by a product": f"s = Mul(x, x) v = MatMul(s, shares) {DEVIATION} y = Div(x, d)",
    "rms by a running sum": f"""s = Mul(x, x) t = CumSum(s, axis) u = Gather<axis = 1>(t, last) v = Mul(u, share)
        {DEVIATION} y = Div(x, d)""",
    "rms of a concat": f"s = Mul(x, x) t = Concat<axis = 1>(s, s) v = ReduceMean(t, last) {DEVIATION} y = Div(x, d)",
    "rms by a logarithm": f"""s = Mul(x, x) {POOLED} l = Log(v) h = Mul(l, half) d = Exp(h) y = Div(x, d)""",
    "rms by powers": f"""s = Mul(x, x) {POOLED} r = Pow(v, quarter) d = Mul(r, r) y = Div(x, d)""",
    "l2": """a = Abs(x) s = Pow(a, two) u = ReduceSum(s, last) n = Pow(u, half) k = Clip(n, tiny) all = Shape(x)
        d = Expand(k, all) y = Div(x, d)""",
}


def with_outliers():
    x = sample([3, 48]) * 20
    x[:, 5] = [800, -3000, 60000]
    return f16(x)


def normalized(name, x):
    wide = x.astype(np.float64)
    centred = wide - wide.mean(-1, keepdims=True) * name.startswith("layer")
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) * (48 if name == "l2" else 1))


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("device", [ON_CPU, ON_GPU])
def test_a_spelled_out_norm_is_computed_in_float32(device, name):
    constants = {"share": f16(1 / 48), "shares": np.full([48, 1], 1 / 48, f16), "axis": i64(1), "quarter": f16(0.25)}
    model, x = half_model(NORMS[name], ["n", 48], **constants), with_outliers()
    assert_matches(evaluated(optimized_for(device, model), x), normalized(name, x), f16)


@pytest.mark.parametrize("device", [ON_CPU, ON_GPU])
def test_terms_that_are_divided_by_their_sum_do_not_overflow(device):
    model, x = half_model("s = Mul(x, x) t = ReduceSum(s, last) y = Div(s, t)", ["n", 48]), with_outliers()
    squares = np.float64(x) ** 2
    assert_matches(evaluated(optimized_for(device, model), x), squares / squares.sum(-1, keepdims=True), f16)


@pytest.mark.parametrize("outputs", ["y", 'y, "", "", y2'])
@pytest.mark.parametrize("name", ["layer", "rms"])
@pytest.mark.parametrize("device", [ON_CPU, ON_GPU])
def test_a_skip_norm_does_not_round_its_sum(device, name, outputs):
    x, kind = with_outliers(), "Simplified" * (name == "rms")
    body = f"{outputs} = com.microsoft.Skip{kind}LayerNormalization(x, x, gain)"
    model = make(body, {"x": x}, {"gain": np.ones(48, f16)}, 17)
    assert_matches(evaluated(optimized_for(device, model), x), normalized(name, x), f16)


@pytest.mark.parametrize("precision", [None, "f16"])
def test_norms_between_matmuls(device, precision):
    w, x = sample([48, 48], f16, 1), with_outliers()
    body = f"x = MatMul(data, same) {NORMS['rms'].replace('y =', 'z =')} y = MatMul(z, w)"
    model = model_of(body, {"data": (f16, [3, 48])}, w=w, same=np.eye(48, dtype=f16), **CONSTANTS)
    assert_matches(tw.compile(model, precision=precision).run({"data": x})["y"], normalized("rms", x) @ w, f16)


@pytest.mark.parametrize(
    ("body", "kernel"),
    [
        (NORMS["layer"], "Normalize"),
        (NORMS["layer as torch exports it"], "Normalize"),
        ("d = Div(x, root2) e = Erf(d) s = Add(e, one) p = Mul(x, s) y = Mul(p, half)", "gelu"),
        ("d = Mul(x, root_half) e = Erf(d) s = Add(e, one) p = Mul(x, half) y = Mul(p, s)", "gelu"),
        ("m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) t = ReduceSum(e, last) y = Div(e, t)", "Softmax"),
    ],
)
@pytest.mark.parametrize("device", [ON_CPU, ON_GPU])
def test_composites_are_recognised(device, body, kernel):
    model, x = half_model(body, ["n", 48]), sample([3, 48], f16)
    graph = optimized_for(device, model)
    assert operations(graph) == ["Cast", kernel, "Cast"]
    assert_matches(evaluated(graph, x), evaluated(import_model(model), x), f16)


def test_a_gelu_needs_the_nearest_float16_to_its_divisor():
    body = "d = Div(x, near) e = Erf(d) s = Add(e, one) p = Mul(x, s) y = Mul(p, half)"
    assert "gelu" not in operations(optimized_for(ON_CPU, half_model(body, [4], near=f16(1.415))))


# Attention

ATTENTION = "k = Transpose(x) r = MatMul(x, k) t = Mul(r, half) {} y = MatMul(p, x)"


@pytest.mark.parametrize(
    "weights",
    [
        "s = Where(seen, t, hidden) p = Softmax(s)",
        "b = Where(seen, zero, hidden) s = Add(t, b) p = Softmax(s)",
        "h = Cast<to = 10>(t) s = Where(seen, h, hidden) w = Cast<to = 1>(s) e = Softmax(w) p = Cast<to = 10>(e)",
        "s = Where(seen, t, hidden) e = Softmax(s) h = Cast<to = 10>(e) n = IsNaN(h) p = Where(n, zero, h)",
        "s = Where(seen, t, hidden) e = Softmax(s) n = IsNaN(e) p = Where(n, zero, e)",
    ],
)
@pytest.mark.parametrize("hidden", [-65504, -np.inf])
@pytest.mark.parametrize("device", [ON_CPU, ON_GPU])
def test_attention_is_recognised(device, hidden, weights):
    x, seen = sample([6, 16], f16) / 2, np.tri(6, dtype=bool)
    graph = optimized_for(device, half_model(ATTENTION.format(weights), [6, 16], seen=seen, hidden=f16(hidden)))
    assert "Attention" in operations(graph)
    assert_matches(evaluated(graph, x), softmax(np.where(seen, np.float64(x) @ x.T / 2, -np.inf)) @ x, f16)


def test_two_masks_on_a_gpu_add_up_to_a_finite_bias():
    body = ATTENTION.format("m = Mul(x, zero) n = Add(m, lowest) b = Add(n, lowest) s = Add(t, b) p = Softmax(s)")
    graph = optimized_for(ON_GPU, half_model(body, [16, 16], lowest=f16(-65504)))
    assert np.isfinite(evaluated(graph, sample([16, 16], f16))).all()


@pytest.mark.parametrize(
    "sums",
    [
        "s = Cast<to = 1>(h)",
        "z = Cast<to = 10>(x) u = Sub(z, z) w = Cast<to = 1>(u) o = ReduceSum(w) c = Cast<to = 1>(h) s = Add(c, o)",
    ],
    ids=["alone", "beside float16"],
)
def test_a_float32_model_keeps_its_rounding_of_the_scores(sums):
    body = ATTENTION.format(f"h = Cast<to = 10>(t) {sums} p = Softmax(s)")
    x = 8 + sample([6, 16]) / 8
    graph = optimized_for(ON_CPU, half_model(body, [6, 16], np.float32, half=np.float32(0.5)))
    assert_matches(evaluated(graph, x), softmax(f16(x @ x.T / 2)) @ x)


# On a GPU


@pytest.mark.parametrize(
    "body",
    [
        "p = MatMul(x, w) a = Mul(p, row) r = Relu(a) y = MatMul(r, w)",
        "v = Mul(w, row) y = MatMul(x, v)",
        "m = ReduceMean(x, first) t = Identity(m) y = MatMul(t, w)",
        "a = Tanh(x) b = Concat<axis = 0>(a, x) y = MatMul(b, w)",
        "q = MatMul(x, w) k = Transpose(q) r = MatMul(q, k) s = Mul(r, half) p = Softmax(s) y = MatMul(p, q)",
    ],
)
def test_a_gpu_multiplies_and_joins_float16(body):
    model = half_model(body, [4, 16], w=sample([16, 16], f16, 1) / 4, row=sample([16], f16, 2))
    graph, x = optimized_for(ON_GPU, model), sample([4, 16], f16)
    products = [node for node in graph.nodes() if isinstance(node, nodes.MatMul | nodes.Attention)]
    assert products
    assert all(factor.dtype == f16 for node in products for factor in node.operands)
    assert all(node.dtype == f16 for node in graph.nodes() if isinstance(node, nodes.Concat))
    assert_matches(evaluated(graph, x), evaluated(import_model(model), x), f16)


def test_a_gpu_does_not_round_what_the_model_also_computes_in_float32():
    body = "h = Mul(x, x) k = Concat<axis = 0>(h, h) w = Cast<to = 1>(x) s = Mul(w, w) f = Cast<to = 1>(k)"
    graph = optimized_for(ON_GPU, half_model(f"{body} y = Concat<axis = 0>(s, f)", [3]))
    assert evaluated(graph, LARGE)[:3].tolist() == [10**6, 90000, 9]


@pytest.mark.parametrize(
    "body",
    [
        f"x = MatMul(data, w) {NORMS['rms'].replace('y =', 'z =')} a = MatMul(z, w) b = Add(a, x) y = MatMul(b, w)",
        """x = MatMul(data, w) r = Add(x, data) n = LayerNormalization(r, one) p = MatMul(n, w) s = Add(r, p)
        m = LayerNormalization(s, one) q = MatMul(m, w) t = Add(s, data) u = LayerNormalization(t, one)
        y = Add(u, q)""",
        "p = MatMul(data, w) t = Transpose(p) a, b = Split<num_outputs = 2>(t) c = Transpose(b) y = MatMul(a, c)",
        "p = MatMul(data, w) g = Relu(p) t = Neg(w) u = MatMul(data, t) h = Mul(g, u) y = MatMul(h, w)",
    ],
)
def test_a_gpu_stores_half_as_much_as_for_float32(body):
    def stored(dtype):
        numbers = {name: x.astype(dtype) if x.dtype == f16 else x for name, x in CONSTANTS.items()}
        model = model_of(body, {"data": (dtype, [256, 64])}, w=sample([64, 64], dtype), **numbers)
        steps = scheduled(optimized_for(ON_GPU, model), target_for("cuda", "sm_80", 32)).launches
        uses = {storage for step in steps for storage in step.storages}
        return sum(storage.size for storage in uses if storage.kind == "temporary")

    assert stored(f16) < 0.52 * stored(np.float32)


def test_verify_agrees_in_every_block(device):
    body = """s = Mul(x, x) k = Cast<to = 9>(x) t = Compress(s, k) a = Sin(t) b = Mul(a, t) m = Cast<to = 9>(b)
        u = Compress(b, m) y = Cast<to = 1>(u)"""
    observer = Observer()
    compile_model(half_model(body, ["n"]), observer=observer).run({"x": sample([40], f16)})
    assert len(observer.visits) == 3
    for verdict in map(verify, observer.visits):
        assert max(verdict.distances.values()) <= verdict.tolerance


# Declared types

CHANGE_NOTHING = [
    'Resize<mode = "linear">(x, , , sizes)',
    "Resize(x, , scales)",
    "Pow(x, unit)",
    "ReduceSum<noop_with_empty_axes = 1>(x)",
    "ReduceMean<noop_with_empty_axes = 1>(x)",
    "ReduceMax<noop_with_empty_axes = 1>(x)",
    "Dropout(x)",
    "Mean(x)",
    "Sum(x)",
    "Max(x)",
    "Clip(x)",
    "Pad(x, zeros)",
    "Tile(x, ones)",
    "Expand(x, sizes)",
    "Split<num_outputs = 1>(x)",
    'Einsum<equation = "...->...">(x)',
    "MaxPool<kernel_shape = [1, 1]>(x)",
    "AveragePool<kernel_shape = [1, 1]>(x)",
    "CumSum(x, axis)",
    "CastLike(x, x)",
]


@pytest.mark.parametrize("dtype", [f16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("call", CHANGE_NOTHING)
def test_an_operator_that_changes_nothing_gives_its_declared_type(call, dtype):
    x = sample([1, 2, 3, 4]).astype(dtype)
    shapes = {"sizes": i64(x.shape), "scales": np.ones(4, np.float32), "zeros": i64([0] * 8), "ones": i64([1] * 4)}
    body = f"same = {call} y = Concat<axis = 0>(same, x)"
    model = half_model(body, x.shape, dtype, unit=dtype(1), axis=i64(0), **shapes)
    same, joined = evaluate(import_model(model, outputs=["same", "y"]), {"x": x}).values()
    assert_array_equal(same, x, strict=True)
    assert_array_equal(joined, np.concatenate([x, x]), strict=True)
