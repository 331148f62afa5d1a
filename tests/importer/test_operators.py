"""Behaviour of operators that the onnx package's own cases leave out."""

import numpy as np
import pytest

import tilework as tw
from fault_cases import CASES, build, f32, floats, i8, i32, i64, integers, u8
from graph_checks import assert_outputs, checked, operations, optimized
from peer_checks import by_onnxruntime, make
from small_models import softmax
from tilework import InputError, TileworkError
from tilework.core import dtypes
from tilework.graph.evaluate import evaluate
from tilework.importer import import_model

WITH_REGIONS = {"if_with_constant_branches", "loop_stacks_scan_outputs", "scan_reads_input_backward"}


@pytest.mark.parametrize("name", sorted(CASES.keys() - WITH_REGIONS))
def test_case_that_optimizers_tend_to_break(name):
    model, feeds, expected = CASES[name]()
    for graph in (import_model(model), optimized(model, dtypes.uint8), optimized(model, dtypes.int8)):
        assert_outputs(graph, feeds, expected)


def test_softmax_before_opset_13_covers_the_trailing_axes():
    x = floats(2, 3, 4)
    model = build("(float[2,3,4] x) => (float[2,3,4] y) { y = Softmax(x) }", opset=11)
    assert_outputs(optimized(model), {"x": x}, [np.exp(x) / np.exp(x).sum((1, 2), keepdims=True)])


def test_average_counts_no_tap_beyond_the_padding():
    model = build("""(float[1,1,6] x) => (float[1,1,3] y) {
        y = AveragePool<kernel_shape = [2], strides = [2], dilations = [2], ceil_mode = 1, count_include_pad = 1>(x)
    }""")
    assert_outputs(optimized(model), {"x": f32([[[1, 2, 3, 4, 5, 6]]])}, [f32([[[2, 4, 5]]])])


@pytest.mark.parametrize(
    ("opset", "call"),
    [(9, 'y, "", "", "", "" = BatchNormalization'), (6, "y = BatchNormalization<spatial = 0, is_test = 1>")],
)
def test_old_batch_norms_that_only_infer(opset, call):
    x, c = floats(2, 3, 3), f32([1, 4, 9])
    model = build(f"(float[2,3,3] x) => (y) {{ {call}(x, c, c, c, c) }}", opset, c=c)
    each = c[:, None]
    assert_outputs(optimized(model), {"x": x}, [(x - each) / np.sqrt(each + 1e-5) * each + each], atol=1e-4)


def test_before_opset_24_an_attention_mask_broadcasts_along_the_keys():
    x = floats(1, 2, 3, 4) / 4
    model = build("(float[1,2,n,4] x) => (y) { y = Attention(x, x, x, mask) }", 23, mask=floats(1, 1))
    assert_outputs(optimized(model), {"x": x}, [f32(softmax(x @ x.swapaxes(2, 3) / 2) @ x)])


HALVES = np.float16(floats(2, 3) / 4)


@pytest.mark.parametrize(
    ("opset", "body", "x", "constants"),
    [
        (22, "y = Range(x, one, step)", None, {"x": f32(0), "one": f32(1), "step": f32(0.02)}),
        (22, "y = ReduceMean(x)", i32([2e9, 2e9, 2e9 - 3]), {}),
        (22, "y = Shrink<bias = 1.5, lambd = 1.5>(x)", u8([3, 1, 4]), {}),
        (17, "y = SimplifiedLayerNormalization(x, g)", HALVES, {"g": f32([1, 2, 3])}),
        (14, "t, y, y2 = LayerNormalization(x, g)", HALVES, {"g": HALVES[0]}),
        (22, "t = Expand(x, a) y = Reshape<allowzero = 1>(t, b)", floats(1, 3), {"a": i64([0, 3]), "b": i64([0, 5])}),
        (
            22,
            'y = GridSample<mode = "nearest", padding_mode = "reflection">(x, grid)',
            f32([[[[1, 2, 3, 4]]]]),
            {"grid": f32([[[[at / 2, 0] for at in range(-7, 8)]]])},
        ),
    ],
)
def test_corners_in_which_onnx_runtime_is_the_judge(opset, body, x, constants):
    feeds = {} if x is None else {"x": x}
    model = make(body, feeds, constants, opset)
    assert_outputs(optimized(model), feeds, by_onnxruntime(model, feeds), rtol=1e-3)


@pytest.mark.parametrize("scale", [0.7, 0.9, 1.1, 1 / 3, 33 / 17, 13 / 11])
@pytest.mark.parametrize(("transform", "rounding"), [("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")])
def test_a_scale_that_float32_cannot_hold_resizes_as_in_onnx_runtime(scale, transform, rounding):
    body = f'y = Resize<coordinate_transformation_mode = "{transform}", nearest_mode = "{rounding}">(x, "", s)'
    model = make(body, {"x": f32([0])}, {"s": f32([scale])}, 19, {"x": "n"})
    general = optimized(model)
    for size in (10, 11, 17, 30, 33, 170):
        feeds = {"x": f32(range(size))}
        serves = all(each.holds({"n": size}) for each in general.guards)
        for graph in [import_model(model, shapes={"n": size}), *[general] * serves]:
            assert_outputs(graph, feeds, by_onnxruntime(model, feeds))


@pytest.mark.parametrize("shape", ["2,3", "2,n"])
@pytest.mark.parametrize(
    "call", ["RoiAlign<sampling_ratio = 1>(x, short, at)", "MaxRoiPool<pooled_shape = [1, 1]>(x, short)"]
)
def test_an_operand_that_is_too_short_is_not_read_beyond_its_end(call, shape):
    model = build(f"(float[1,1,4,4] x, float[{shape}] short) => (y) {{ y = {call} }}", at=i64([0, 0]))
    with pytest.raises(TileworkError, match=r"\(2, 3\)"):
        tw.compile(model).run({"x": floats(1, 1, 4, 4), "short": f32([[0, 1, 2]] * 2)})


def test_a_pattern_that_python_would_misread_is_refused():
    model = tw.compile(build('(string[1] x) => (y) { y = RegexFullMatch<pattern = "[[:alpha:]]+">(x) }'))
    with pytest.raises(InputError, match="not supported in its pattern"):
        model.run({"x": ["abc"]})


def test_global_lp_pool():
    x = floats(2, 3, 5)
    model = build("(float[2,3,5] x) => (float[2,3,1] y) { y = GlobalLpPool<p = 3>(x) }")
    assert_outputs(optimized(model), {"x": x}, [np.cbrt((abs(x) ** 3).sum(2, keepdims=True))])


@pytest.mark.parametrize("name", ["Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Atan", "Asin", "Acos"])
def test_derived_functions_keep_their_digits_at_the_extremes(name):
    sizes = f32([0, 1e-30, 1e-6, 0.01, 0.3, 0.9999, 1, 1.0001, 7, 89, 1e9, 1e30, np.inf, np.nan])
    x = np.concatenate([sizes, -sizes])
    with np.errstate(all="ignore"):
        expected = f32(getattr(np, name.replace("A", "arc").lower())(x.astype(np.float64)))
    graph = optimized(build(f"(float[n] x) => (float[n] y) {{ y = {name}(x) }}"))
    assert_outputs(graph, {"x": x}, [expected], rtol=2e-6, atol=0)


def test_small_powers_need_no_pow():
    model = build("(float[5] x) => (float[5] y) { y = Pow(x, three) }", three=i64(3))
    assert operations(checked(model, x=floats(5))) == ["mul", "mul"]


def test_float16_sums_in_float32():
    model = build("(float16[4096] x) => (float16[1] y) { y = ReduceMean(x) }")
    assert_outputs(optimized(model), {"x": np.full(4096, 100, np.float16)}, [np.float16([100])])


@pytest.mark.parametrize("operator", ["Gather", "GatherElements", "GatherND"])
def test_an_index_beyond_its_own_axis_fails_the_run(operator):
    graph = optimized(build(f"(float[3,3] x, int64[1,2] at) => (float[] y) {{ y = {operator}(x, at) }}"))
    with pytest.raises(InputError, match="index 3 is out of range"):
        evaluate(graph, {"x": floats(3, 3), "at": i64([[0, 3]])})


@pytest.mark.parametrize("count", [0, 3])
def test_dynamic_quantization_of_zeros_and_of_nothing(count):
    model = build("(float[n] x) => (uint8[n] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }")
    assert_outputs(optimized(model), {"x": f32([0] * count)}, [u8([0] * count), f32(1), u8(0)])


@pytest.mark.parametrize(
    "call",
    [
        "QLinearAdd(x, s, z, x, t, z, out, z)",
        "QLinearMul(x, s, z, x, t, z, out, z)",
        "QLinearSigmoid(x, s, z, t, z)",
        "QLinearLeakyRelu<alpha = 0.25>(x, s, z, out, z)",
        "QLinearGlobalAveragePool<channels_last = 0>(x, s, z, out, z)",
        "QLinearAveragePool<kernel_shape = [3, 3]>(x, s, z, out, z)",
        "QLinearConcat<axis = 1>(out, z, x, s, z, x, t, z)",
        "QGemm<transB = 1>(rows, s, z, w, t, wz, bias, out, z)",
    ],
)
def test_onnx_runtimes_quantized_operators(call):
    constants = {"s": f32(1 / 16), "t": f32(1 / 64), "out": f32(13 / 64), "z": u8(120), "wz": i8(0)}
    constants |= {"w": i8(integers(-20, 20, 4, 18)), "bias": i32([5, -70, 0, 300])}
    feeds = {"x": u8(integers(0, 255, 1, 2, 3, 3))}
    model = make(f"rows = Flatten(x) y = com.microsoft.{call}", feeds, constants, 22)
    assert_outputs(optimized(model), feeds, by_onnxruntime(model, feeds))
