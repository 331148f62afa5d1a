"""Quantized models become raw 8-bit products with short epilogues. Scales are chosen so that no result is a tie."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fault_cases import build, conv2d, f32, floats, i8, i32, i64, integers, u8
from graph_checks import assert_outputs, checked, operations, optimized
from tilework.core import dtypes
from tilework.graph.nodes import Conv, MatMul

BYTE_TYPES = st.sampled_from([dtypes.uint8, dtypes.int8])
each_target = pytest.mark.parametrize("activations", [dtypes.uint8, dtypes.int8], ids=str)


def full_range(dtype, *shape, seed):
    return integers(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, seed=seed).astype(dtype)


def product_types(graph):
    return {
        (node.operands[0].dtype, node.operands[1].dtype) for node in graph.nodes() if isinstance(node, Conv | MatMul)
    }


def with_inputs(call, feeds, constants):
    inputs = ", ".join(f"{value.dtype}{list(value.shape) or ''} {name}" for name, value in feeds.items())
    return build(f"({inputs}) => (int32[] y) {{ y = {call} }}", **constants)


@given(BYTE_TYPES, BYTE_TYPES, BYTE_TYPES, st.sets(st.sampled_from(["w", "xz", "wz"])), st.integers(0, 999))
def test_matmul_integer_is_exact(x_type, w_type, activations, variable, seed):
    values = {"w": full_range(w_type, 40, 5, seed=seed), "xz": full_range(x_type, 3, seed=seed + 1)}
    values |= {"x": full_range(x_type, 2, 3, 40, seed=seed + 2), "wz": full_range(w_type, 5, seed=seed + 3)}
    expected = (i32(values["x"]) - values["xz"][:, None]) @ (i32(values["w"]) - values["wz"])
    feeds = {name: values.pop(name) for name in ["x", *sorted(variable)]}
    graph = optimized(with_inputs("MatMulInteger(x, w, xz, wz)", feeds, values), activations)
    assert_outputs(graph, feeds, [expected])
    assert product_types(graph) == {(activations, dtypes.int8)}


@given(BYTE_TYPES, BYTE_TYPES, BYTE_TYPES, st.sets(st.sampled_from(["w", "xz", "wz"])), st.sampled_from([1, 2, 4]))
def test_conv_integer_is_exact(x_type, w_type, activations, variable, groups):
    values = {"w": full_range(w_type, 8, 4 // groups, 3, 3, seed=0), "xz": full_range(x_type, seed=1)}
    values |= {"x": full_range(x_type, 2, 4, 5, 4, seed=2), "wz": full_range(w_type, 8, seed=3)}
    weights = i32(values["w"]) - values["wz"].reshape(8, 1, 1, 1)
    expected = conv2d(i32(values["x"]) - values["xz"], weights, groups, pads=(1, 0, 2, 1))
    feeds = {name: values.pop(name) for name in ["x", *sorted(variable)]}
    call = f"ConvInteger<group = {groups}, pads = [1, 0, 2, 1]>(x, w, xz, wz)"
    graph = optimized(with_inputs(call, feeds, values), activations)
    assert_outputs(graph, feeds, [expected])
    assert product_types(graph) == {(activations, dtypes.int8)}


def qdq(body, activations=dtypes.uint8, shape=(2, 4, 5, 5), **changes):
    """`body` computes `r` from the dequantized data `d`, weights `w` and bias `b`."""
    constants = {"xs": f32(1 / 16), "xz": u8(100), "ys": f32(101 / 512), "yz": u8(0), "six": f32(6), "zero": f32(0)}
    constants |= {"wq": i8(integers(-127, 127, 4, 4, 3, 3)), "ws": f32([1, 2, 3, 4]) / 32, "bq": i32([9, -800, 0, 77])}
    constants |= {"bs": constants["ws"] / 16, **changes}
    graph = f"""(float{list(shape)} x) => (float[] y) {{
        q = QuantizeLinear(x, xs, xz) d = DequantizeLinear(q, xs, xz)
        w = DequantizeLinear<axis = 0>(wq, ws) b = DequantizeLinear<axis = 0>(bq, bs)
        {body}
        out = QuantizeLinear(r, ys, yz) y = DequantizeLinear(out, ys, yz)
    }}"""
    return checked(build(graph, **constants), activations, x=floats(*shape))


@each_target
def test_conv_keeps_one_add_and_one_multiply(activations):
    graph = qdq("c = Conv<pads = [1, 1, 1, 1]>(d, w, b) r = Relu(c)", activations)
    assert operations(graph) == ["Quantize", "Conv", "add", "Cast", "mul", "Quantize", "Dequantize"]
    assert product_types(graph) == {(activations, dtypes.int8)}
    assert graph.outputs["y"].x.scale.value == 1


@each_target
def test_gemm_with_transposed_weights_after_a_view(activations):
    graph = qdq("f = Flatten(d) r = Gemm<transB = 1>(f, w, b)", activations, wq=i8(integers(-9, 9, 4, 100)))
    assert operations(graph) == ["Quantize", "Reshape", "MatMul", "add", "Cast", "mul", "Quantize", "Dequantize"]
    assert product_types(graph) == {(activations, dtypes.int8)}


def test_bounds_inside_the_quantized_range_stay():
    graph = qdq("c = Conv(d, w, b) r = Clip(c, zero, six)", yz=u8(30))
    assert operations(graph)[-5:] == ["mul", "maximum", "minimum", "Quantize", "Dequantize"]


@pytest.mark.parametrize("bias", [{"bs": f32([1, 1, 1, 1]) / 256}, {"bq": i32([2**31 - 1, 0, 0, -(2**31) + 1])}])
def test_a_bias_with_another_scale_or_no_headroom_is_added_in_floats(bias):
    assert operations(qdq("r = Conv(d, w, b)", **bias))[1:6] == ["Conv", "add", "Cast", "mul", "add"]


def test_weights_scaled_along_the_sum_are_multiplied_in_floats():
    graph = qdq("r = MatMul(d, w)", shape=(3, 4), wq=i8(integers(-9, 9, 4, 4)))
    assert product_types(graph) == {(dtypes.float32, dtypes.float32)}
    assert "varies along the sum" in graph.refusals[0].reason


@each_target
@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("r = MaxPool<kernel_shape = [2, 2]>(d)", "Pool"),
        ("r = Transpose(d)", "Transpose"),
        ("r = Concat<axis = 1>(d, d)", "Concat"),
        ("r = Pad(d, pads)", "Pad"),
    ],
)
def test_movement_runs_on_bytes_between_equal_parameters(activations, body, name):
    pads = i64([0, 0, 1, 2] * 2)
    assert operations(qdq(body, activations, ys=f32(1 / 16), yz=u8(100), pads=pads)) == ["Quantize", name, "Dequantize"]
    assert operations(qdq(body, activations, pads=pads)).count("Quantize") == 2


def test_a_residual_sum_needs_no_division():
    graph = qdq("t = Transpose<perm = [0, 1, 3, 2]>(d) r = Add(d, t)")
    assert graph.outputs["y"].x.scale.value == 1


@each_target
def test_dynamic_quantization_chain(activations):
    model = build(
        """(float[b,n,8] x) => (float[] y) {
            q, s, z = DynamicQuantizeLinear(x)
            sums = MatMulInteger(q, w, z)
            real = Cast<to = 1>(sums)
            scale = Mul(s, ws)
            y = Mul(real, scale)
        }""",
        w=i8(integers(-127, 127, 8, 3)),
        ws=f32([0.1, 0.2, 0.3]),
    )
    graph = checked(model, activations, x=floats(2, 5, 8))
    assert product_types(graph) == {(activations, dtypes.int8)}
    assert "xor" not in operations(graph)


def test_an_embedding_table_stays_quantized():
    graph = "(int64[n] ids) => (float[] y) { table = DequantizeLinear(q, s, z) y = Gather(table, ids) }"
    model = build(graph, q=u8(integers(0, 255, 9, 4)), s=f32(0.5), z=u8(128))
    assert operations(checked(model, ids=i64([8, 0, -2]))) == ["Gather", "Dequantize"]


def test_requantizing_behind_a_view_breaks_ties_as_a_division_does():
    x, scales = np.tile(np.arange(256, dtype=np.uint8), (2, 1)), f32([0.05, 0.15])
    body = "d = DequantizeLinear<axis = 0>(x, scales) r = Reshape(d, flat) y = QuantizeLinear(r, step)"
    model = build(f"(uint8[2, 256] x) => (uint8[] y) {{ {body} }}", scales=scales, flat=i64([-1]), step=f32(0.1))
    assert_outputs(optimized(model), {"x": x}, [u8(np.rint(x * scales[:, None] / f32(0.1)).clip(0, 255).ravel())])
