"""Small ONNX models of the kinds that published files hold, with their right answers, in the form of fault_cases.py.

Answers come from NumPy, by the specification unless a docstring says "ONNX Runtime decides". Shapes, types and integers
must match exactly, and floats within rtol=1e-4 and atol=1e-5 (float16: 1e-2 for both), with NaNs in the same places.
"""

from collections.abc import Callable

import numpy as np
import onnx
import onnx.numpy_helper
import onnx.parser

from fault_cases import Case, conv2d, f32, floats, i32, i64

CASES: dict[str, Callable[[], Case]] = {}


def case(function: Callable[[], Case]) -> Callable[[], Case]:
    CASES[function.__name__] = function
    return function


def build(graph: str, opset: int = 19, **constants: np.ndarray) -> onnx.ModelProto:
    domains = "".join(f', "{name}" : 1' for name in ("com.microsoft", "ai.onnx.ml") if name in graph)
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{domains}]> main {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    return model


def f16(values) -> np.ndarray:
    return np.array(values, np.float16)


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return f32(np.random.RandomState(seed).standard_normal(shape))


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x.astype(np.float64) - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def attend(q, k, v, visible=True) -> np.ndarray:
    """Hidden keys take no part, and a row that sees none gives zeros."""
    scores = np.where(visible, q.astype(np.float64) @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]), -np.inf)
    seen = np.broadcast_to(visible, scores.shape).any(-1, keepdims=True)
    return f32(np.where(seen, softmax(np.where(seen, scores, 0)), 0) @ v)


def qkv(batch=1, heads=2, queries=4, keys=6, depth=8):
    return (normal(batch, heads, n, depth, seed=at) for at, n in enumerate((queries, keys, keys)))


def _merged(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


GROUPED = """(float[b,s,32] q, float[b,n,16] k, float[b,n,16] v, float[b,2,p,8] pk, float[b,2,p,8] pv,
    int32[b] last, int32 total) => (float[b,s,32] y) {
    y, nk, nv = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2%s>(q, k, v, pk, pv, last, total)
}"""


CONV = "(float[1,64,32,32] x) => (float[1,64,32,32] y) { c = Conv<pads = [1, 1, 1, 1]>(x, w) y = %s }"


def _conv(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    return f32(conv2d(x.astype(np.float64), w.astype(np.float64), pads=(1, 1, 1, 1)))


def _with_outlier() -> np.ndarray:
    x = normal(2, 64)
    x[0, 5] = 800
    return f16(x)


def _normalized(x: np.ndarray, centre: bool = True) -> np.ndarray:
    centred = x.astype(np.float64) - centre * x.astype(np.float64).mean(-1, keepdims=True)
    return (centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)


@case
def first_element_expanded_to_its_tensors_shape() -> Case:
    """t[0].expand_as(t) repeats one element, and is not t."""
    x = floats(6)
    graph = """(float[n] x) => (float[n] y) {
        t = CumSum(x, axis)
        first = Slice(t, zero, one)
        shape = Shape(t)
        y = Expand(first, shape)
    }"""
    return Case(build(graph, axis=i64(0), zero=i64([0]), one=i64([1])), {"x": x}, [np.full(6, x[0])])


@case
def float16_resize_to_the_same_size_then_concat() -> Case:
    """A decoder that resizes every feature map to the largest also resizes that one."""
    x = floats(1, 2, 3, 4).astype(np.float16)
    graph = """(float16[1,2,3,4] x) => (float16[1,4,3,4] y) {
        same = Resize<mode = "linear">(x, , , sizes)
        y = Concat<axis = 1>(same, x)
    }"""
    return Case(build(graph, sizes=i64([1, 2, 3, 4])), {"x": x}, [np.concatenate([x, x], 1)])


@case
def nan_guard_after_unmasked_softmax() -> Case:
    """A model's own guard against NaN holds when there is no mask too."""
    q, k, v = floats(1, 1, 8), floats(1, 8, 3, seed=1), floats(1, 3, 8, seed=2)
    q[0, 0, 0] = np.nan
    graph = """(float[1,1,8] q, float[1,8,3] k, float[1,3,8] v) => (float[1,1,8] y) {
        scores = MatMul(q, k)
        weights = Softmax(scores)
        spoiled = IsNaN(weights)
        guarded = Where(spoiled, zero, weights)
        y = MatMul(guarded, v)
    }"""
    return Case(build(graph, zero=f32(0)), {"q": q, "k": k, "v": v}, [np.zeros_like(q)])


@case
def scale_folded_into_weights_underflows() -> Case:
    """Folding a scale into weights must not turn them into zeros."""
    x, w = floats(4, 8) * f32(2.0**120), floats(8, 4, seed=1) * f32(2.0**-60)
    graph = """(float[4,8] x) => (float[4,4] y) {
        product = MatMul(x, w)
        small = Mul(product, down)
        positive = Abs(small)
        y = Mul(positive, up)
    }"""
    return Case(build(graph, w=w, down=f32(2.0**-100), up=f32(2.0**40)), {"x": x}, [abs(x @ w) * f32(2.0**-60)])


@case
def attention_operator_keeps_nan() -> Case:
    """Only a fully masked row becomes zeros. A NaN query under a mask that hides nothing stays NaN."""
    q, k, v = qkv()
    q[0, 0, 1, 0] = np.nan
    graph = """(float[1,2,4,8] q, float[1,2,6,8] k, float[1,2,6,8] v, bool[4,6] m) => (float[1,2,4,8] y) {
        y = Attention(q, k, v, m)
    }"""
    return Case(build(graph, opset=23), {"q": q, "k": k, "v": v, "m": np.ones((4, 6), bool)}, [attend(q, k, v)])


@case
def where_mask_hides_nan_key() -> Case:
    """Where replaces a score, so a NaN in a hidden key does not reach the softmax."""
    q, k, v = qkv()
    visible = np.arange(6) < 4
    y = attend(q, k, v, visible)
    k[..., 4:, :] = np.nan
    graph = """(float[1,2,4,8] q, float[1,2,6,8] k, float[1,2,6,8] v, bool[6] m) => (float[1,2,4,8] y) {
        kt = Transpose<perm = [0, 1, 3, 2]>(k)
        raw = MatMul(q, kt)
        scores = Mul(raw, scale)
        masked = Where(m, scores, hidden)
        p = Softmax<axis = -1>(masked)
        y = MatMul(p, v)
    }"""
    return Case(build(graph, scale=f32(8**-0.5), hidden=f32(-np.inf)), {"q": q, "k": k, "v": v, "m": visible}, [y])


@case
def grouped_attention_on_borrowed_cache() -> Case:
    """A layer that shares another's cache brings no keys of its own. ONNX Runtime decides."""
    q, k, v = normal(1, 4, 2, 8), normal(1, 2, 7, 8, seed=1), normal(1, 2, 7, 8, seed=2)
    y = attend(q, k.repeat(2, 1), v.repeat(2, 1), np.arange(5, 7)[:, None] >= np.arange(7))
    nothing = np.zeros((1, 0, 16), np.float32)
    feeds = {"q": _merged(q), "k": nothing, "v": nothing, "pk": k, "pv": v, "last": i32([6]), "total": i32(7)}
    return Case(build(GROUPED % ""), feeds, [_merged(y)])


@case
def spelled_out_layernorm_in_float16() -> Case:
    """Published float16 speech models square values near 800. ONNX Runtime decides: its CPU does that in float32."""
    x = _with_outlier()
    graph = """(float16[n,64] x) => (float16[n,64] y) {
        mean = ReduceMean<axes = [-1]>(x)
        centred = Sub(x, mean)
        squared = Pow(centred, two)
        variance = ReduceMean<axes = [-1]>(squared)
        guarded = Add(variance, epsilon)
        deviation = Sqrt(guarded)
        y = Div(centred, deviation)
    }"""
    return Case(build(graph, opset=14, two=f16(2), epsilon=f16(1e-5)), {"x": x}, [_normalized(x)])


@case
def conv_of_nonnegatives_then_sqrt() -> Case:
    """Sums of products of numbers that are not negative are not negative, in any order."""
    x, w = abs(normal(1, 64, 32, 32)), abs(normal(64, 64, 3, 3, seed=1))
    x[..., 9:22, 9:22] = 0
    return Case(build(CONV % "Sqrt(c)", w=w), {"x": x}, [np.sqrt(_conv(x, w))])


@case
def conv_beside_a_large_pixel() -> Case:
    """A pixel of 1e9, such as a no-data marker, changes only the outputs whose window holds it."""
    x, w = normal(1, 64, 32, 32), normal(64, 64, 3, 3, seed=1) / 24
    x[0, 0, 13, 13] = 1e9
    return Case(build(CONV % "Tanh(c)", w=w), {"x": x}, [np.tanh(_conv(x, w))])


@case
def one_name_for_two_input_lengths() -> Case:
    """Exporters give the decoder's and the encoder's lengths one name. ONNX Runtime decides."""
    q, k = floats(1, 1, 8), floats(1, 7, 8, seed=1)
    graph = """(float[batch,sequence,8] q, float[batch,sequence,8] k) => (float[batch,?,?] y) {
        kt = Transpose<perm = [0, 2, 1]>(k)
        y = MatMul(q, kt)
    }"""
    return Case(build(graph), {"q": q, "k": k}, [q @ k.swapaxes(1, 2)])


@case
def scalar_input_given_one_element() -> Case:
    """Callers pass a declared scalar, such as a sample rate, as an array of one element. ONNX Runtime decides."""
    x = floats(2, 3)
    return Case(build("(float[2,3] x, float r) => (float[2,3] y) { y = Mul(x, r) }"), {"x": x, "r": f32([2])}, [x * 2])


@case
def pool_on_a_row_too_short() -> Case:
    """A text model's pool meets fewer rows than its window, and still gives one. ONNX Runtime decides."""
    x = floats(1, 2, 1, 6)
    graph = "(float[n,2,h,w] x) => (float[n,2,?,?] y) { y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) }"
    return Case(build(graph, opset=11), {"x": x}, [x.reshape(1, 2, 1, 3, 2).max(-1)])


@case
def slice_backward_to_int_max() -> Case:
    """Some files reverse an axis with an end of INT_MAX. ONNX Runtime decides; the specification gives nothing."""
    x = floats(2, 5)
    graph = "(float[2,n] x) => (float[2,?] y) { y = Slice(x, back, end, back, back) }"
    return Case(build(graph, back=i64([-1]), end=i64([2**63 - 1])), {"x": x}, [x[:, ::-1]])
