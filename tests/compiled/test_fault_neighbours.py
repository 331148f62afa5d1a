"""Other faults of the kinds in fault_cases.py, against onnx.reference. Every `y...` is an output."""

import itertools
import re

import numpy as np
import pytest

from fault_cases import f32, floats, i8, i64, integers, u8
from peer_checks import assert_agrees, by_reference
from small_models import compiled, sample

FEEDS = {
    "x": floats(4, 4),
    "z": floats(4, 4, seed=1),
    "image": floats(1, 4, 5, 4),
    "plane": floats(1, 1, 5, 4),
    "empty": floats(3, 0),
    "odd": f32([0.0, -0.0, np.nan, np.inf, -np.inf, 1e-40, -0.5, 3e38, 70000, -200]),
    "small": f32([0.4, -0.6, 1.5, 2.5, 100.99, -127.9, 2049, 1e-8]),
    "long": i64([2**62 + 1, -(2**53) - 1, 2**32 + 3, -7]),
    "bytes": u8(integers(0, 255, 1, 4, 5, 4)),
    "signed": i8(integers(-128, 127, 1, 4, 5, 4)),
    "at": i64([[-4, 3], [-1, 0]]),
}
CONSTANTS = {
    **{name: f32(value) for name, value in {"zero": 0, "one": 1, "minus": -1.5, "s": 0.5, "out": 151 / 8}.items()},
    **{"w": floats(4, 4, seed=2), "row": floats(4, seed=3), "column": floats(4, 1, seed=4), "deep": floats(2, 1, 4)},
    **{"taps": floats(4, 4, 3, 3), "own": floats(4, 1, 3, 3), "gain": floats(4, 1, 1), "map": floats(1, 1, 3, 2)},
    **{"pads": i64([0, 0, 1, 1, 0, 0, 1, 1]), "first": i64([0]), "last": i64([-1]), "none": i64([]), "n97": i64(-97)},
    "axis": i64(0),
    **{"huge": i64([2**63 - 1]), "least": i64([-(2**63)]), "back": i64([-3]), "shape": i64([0, 2, -1])},
    **{"wq": i8(integers(-128, 127, 4, 4, 3, 3)), "dq": i8(integers(-128, 127, 4, 1, 3, 3)), "mq": i8([[127] * 3] * 4)},
    **{"uz": u8(173), "iz": i8(-77), "ws": f32([0.25, 0.5, 0.125, 1]) / 8, "wz": i8([0, 5, -9, 127])},
}
DEQUANTIZED = "d = DequantizeLinear(bytes, s, uz) e = DequantizeLinear(signed, s, iz)"
NEIGHBOURS = {
    "transposed operands": """t = Transpose(x) y = Gemm<transA = 1>(t, w) u = Transpose(z) y2 = Gemm<transB = 1>(x, u)
        v = Transpose<perm = [1, 0, 3, 2]>(image) y3 = MatMul(image, w) y4 = MatMul(v, image)""",
    "gemm factors": "y = Gemm<alpha = 0.5, beta = -2.0>(x, w, column) p = Gemm<beta = 0.5>(x, w, row) y2 = Mul(p, row)",
    "norms over other axes": """m = ReduceMean(x, first) c = Sub(x, m) q = Mul(c, c) v = ReduceMean(q, first)
        g = Add(v, s) d = Sqrt(g) y = Div(c, d) r = Sqrt(v) late = Add(r, s) y2 = Div(c, late) y3 = Identity(m)""",
    "idle arithmetic that broadcasts": """ones = Div(deep, deep) y = Mul(x, ones) y2 = Sub(zero, x) y3 = Div(one, x)
        y4 = Pow(one, x) y5 = Mul(odd, zero) y6 = Sub(odd, odd)""",
    "pads before windows": """p = Pad(image, pads) y = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(p)
        q = Pad(image, pads, one) y2 = Conv(q, taps) r = Pad<mode = "reflect">(image, pads) y3 = Conv(r, taps)""",
    "widening biases": """p = MatMul(x, w) y = Add(p, deep) q = MatMul(z, column) y2 = Mul(q, row)
        c = Conv(image, taps) y3 = Add(c, map) y4 = MatMul(row, x)""",
    "scales around convolutions": """a = Add(image, gain) y = Conv<pads = [1, 1, 1, 1]>(a, taps) b = Mul(plane, gain)
        y2 = Conv<group = 4>(b, own) c = Conv(image, taps) r = Relu(c) y3 = Mul(r, minus)""",
    "intermediates as outputs": """y = MatMul(x, z) y2 = Softmax(y) y3 = MatMul(y2, x) y4 = Identity(y3)
        y5 = Transpose(y) y6 = Identity(x)""",
    "signs and order": """a = Sub(minus, x) y = Sub(x, a) b = Neg(x) y2 = Sub(b, minus) c = Clip(x, minus, s)
        y3 = Relu(c) y4 = Clip(x, one, zero) d = Max(x, one) y5 = Min(d, s)""",
    "chains of casts": """a = Cast<to = 6>(small) b = Cast<to = 3>(a) y = Cast<to = 1>(b) c = Cast<to = 9>(small)
        y2 = Cast<to = 1>(c) d = Cast<to = 16>(small) y3 = Cast<to = 1>(d) e = Cast<to = 2>(signed) y4 = Cast<to = 7>(e)
        f = Cast<to = 1>(long) y5 = Cast<to = 7>(f) y6 = Cast<to = 9>(long)
        h = Cast<to = 10>(odd) y7 = Cast<to = 9>(h)""",
    "all 64 bits": """y = Mod(long, n97) y2 = Neg(long) y3 = Sign(long) y4 = ReduceSum(long) y5 = ReduceMax(long)
        m = Add(long, last) y6 = Less(m, long) y7 = Max(long, m) y8 = ArgMax(long) y9 = CumSum(long, axis)""",
    "full-range bytes": """y = MatMulInteger(bytes, mq) y2 = MatMulInteger(signed, mq, iz) y3 = ConvInteger(bytes, wq)
        y4 = ConvInteger<group = 4, pads = [1, 1, 1, 1]>(bytes, dq, uz)""",
    "quantized windows": DEQUANTIZED + """ v = DequantizeLinear<axis = 0>(wq, ws, wz)
        c = Conv<pads = [2, 0, 1, 1]>(e, v) y = QuantizeLinear(c, out, iz) u = DequantizeLinear<axis = 0>(dq, ws, wz)
        g = Conv<group = 4, pads = [1, 1, 1, 1], strides = [2, 1]>(d, u) r = Clip(g, minus)
        y2 = QuantizeLinear(r, out, uz)""",
    "requantizing": DEQUANTIZED + """ y = QuantizeLinear(d, s, iz) y2 = QuantizeLinear(e, one, uz) p = Pad(d, pads)
        y3 = QuantizeLinear(p, s, uz) n = DequantizeLinear(bytes, minus, uz) m = MaxPool<kernel_shape = [2, 2]>(n)
        y4 = QuantizeLinear(m, minus, uz)""",
    "automatic padding": """y = Conv<auto_pad = "SAME_LOWER", dilations = [2, 1], strides = [2, 3]>(image, taps)
        y2 = AveragePool<auto_pad = "SAME_LOWER", kernel_shape = [2, 3], count_include_pad = 1>(image)
        y3 = AveragePool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1>(image)""",
    "negative indices": "y = GatherND(x, at) y2 = GatherElements(x, at) y3 = Gather<axis = -1>(image, at)",
    "extreme bounds": """y = Slice(x, least, huge) y2 = Slice(x, huge, least, last, last) y3 = Slice(x, huge, first)
        y4 = Slice(x, last, least, first, back) y5 = Slice(x, first, huge, last, huge) y6 = Reshape(x, shape)""",
    "empty tensors": """y = ReduceMax(empty, last) y2 = ReduceProd(empty) t = Transpose(empty) y3 = MatMul(t, empty)
        y4 = Concat<axis = 1>(empty, empty) y5 = Gather(x, none) y6 = NonZero(empty) y7 = Gemm(empty, t, s)
        y8 = ReduceSum<noop_with_empty_axes = 1>(x, none)""",
}  # fmt: skip


@pytest.mark.parametrize("kind", NEIGHBOURS)
def test_neighbours(kind):
    words = set(re.findall(r"\w+", NEIGHBOURS[kind]))
    feeds, constants = ({name: x for name, x in table.items() if name in words} for table in (FEEDS, CONSTANTS))
    assert_agrees(NEIGHBOURS[kind], feeds, opset=22, peer=by_reference, **constants)


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("Sigmoid", lambda x: np.exp(-np.logaddexp(0, -x))),
        ("Mish", lambda x: x * np.tanh(np.logaddexp(0, x))),
        ("Elu", lambda x: np.where(x < 0, np.expm1(x.clip(max=0)), x)),
        ("Softsign", lambda x: x / (1 + abs(x))),
        ("Tanh", np.tanh),
        ("LogSoftmax", lambda x: x - np.logaddexp.reduce(x)),
        ("ReduceLogSumExp", lambda x: np.logaddexp.reduce(x, keepdims=True)),
    ],
)
def test_functions_are_finite_where_exp_overflows(name, exact):
    x = f32([-1e30, -500, -90, -3, 0, 30, 95, 4e6])
    found = compiled(f"y = {name}(x)", {"x": (x.dtype, x.shape)}).run({"x": x})["y"]
    np.testing.assert_allclose(found, exact(x.astype(np.float64)), 1e-5, 1e-30)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.uint64])
def test_integer_division_is_exact_over_the_whole_range(dtype):
    a, b = sample([200], dtype), (sample([200], dtype, 1) >> np.arange(200).astype(dtype) % 7) | 1
    model = compiled("q = Div(a, b) r = Mod(a, b) y = Concat<axis = 0>(q, r)", dict.fromkeys("ab", (dtype, "n")))
    pairs = list(zip(a.tolist(), b.tolist(), strict=True))
    quotients = [abs(p) // abs(q) * (-1 if (p < 0) != (q < 0) else 1) for p, q in pairs]
    assert model.run({"a": a, "b": b})["y"].tolist() == quotients + [p % q for p, q in pairs]


@pytest.mark.parametrize(
    ("rounding", "transform"),
    [*itertools.product(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"], ["half_pixel", "asymmetric"])],
)
def test_nearest_resize_at_ties(rounding, transform):
    options = f'nearest_mode = "{rounding}", coordinate_transformation_mode = "{transform}"'
    x = np.arange(96, dtype=np.float32).reshape(4, 6, 4)
    assert_agrees(f'y = Resize<{options}>(x, "", s)', {"x": x}, peer=by_reference, s=f32([2, 0.5, 1.5]))


def test_the_remainder_of_a_negative_size_takes_the_divisors_sign():
    body = "s = Shape(x) k = Constant<value = int64 {4}>() d = Sub(k, s) r = Mod(d, k) y = ConstantOfShape(r)"
    model = compiled(body, {"x": (np.float32, "nm")})
    for shape in [(1, 6), (7, 2), (8, 13)]:
        assert model.run({"x": np.zeros(shape, np.float32)})["y"].shape == tuple((4 - size) % 4 for size in shape)
