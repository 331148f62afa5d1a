"""Compiled operators, at sizes and with options that the onnx package's own cases leave out."""

import itertools

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from fault_cases import build, f32, floats, i32, i64, integers, u8
from peer_checks import assert_agrees, by_reference, make
from small_models import attributes, compiled, convolve, sample, windows
from tilework.graph.evaluate import evaluate
from tilework.graph.nodes import Conv
from tilework.graph.passes import optimize
from tilework.importer import import_model
from tilework.importer.operators.gguf import FORMATS


@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        ((2, 20, 33), (20, 9, 16), {"strides": [8], "pads": [4, 4]}),
        ((1, 4, 5, 6), (4, 3, 3, 2), {"strides": [2, 3], "group": 2, "output_padding": [1, 2], "pads": [0, 1, 2, 0]}),
        ((2, 5, 4, 3), (5, 9, 4, 3), {"strides": [2, 3], "pads": [1, 0, 0, 2]}),
        ((1, 3, 4, 2), (3, 16, 2, 2), {"strides": [2, 2], "output_padding": [1, 0]}),
        ((1, 3, 7), (3, 1, 3), {"strides": [4], "dilations": [2], "group": 3}),
        ((1, 2, 3, 4, 2), (2, 3, 2, 3, 1), {"strides": [2, 2, 1], "auto_pad": '"SAME_LOWER"'}),
    ],
)
def test_conv_transpose(shape, weight, options):
    x, bias = sample(shape), sample([weight[1] * options.get("group", 1)])
    body, named = f"y = ConvTranspose{attributes(**options)}(x, w, b)", {"x": ("n", shape[1], "m", *shape[3:])}
    assert_agrees(body, {"x": x}, named=named, w=sample(weight, seed=1), b=bias)


@pytest.mark.parametrize("taps", [2, 4, 3])
def test_a_quantized_conv_transpose_with_a_scale_for_each_filter_multiplies_bytes(taps):
    body = """d = DequantizeLinear(x, s, z)  f = DequantizeLinear<axis = 1>(w, ws)
        c = DequantizeLinear<axis = 0>(b, bs)  y = ConvTranspose<strides = [2, 2]>(d, f, c)"""
    feeds, scales = {"x": sample([2, 6, 5, 4], np.uint8)}, f32([1, 2, 5]) / 64
    constants = {"s": f32(1 / 16), "z": u8(100), "w": sample([6, 3, taps, taps], np.int8), "ws": scales}
    constants |= {"b": i32([9, -800, 77]), "bs": scales / 16}
    assert_agrees(body, feeds, **constants)
    graph = optimize(import_model(make(body, feeds, constants, 22)), activations=np.dtype(np.uint8))
    assert [x.weight.dtype for x in graph.nodes() if isinstance(x, Conv)] == [np.int8] * (4 if taps == 3 else 1)


def test_windows_over_four_axes():
    x, w, pads = floats(2, 2, 4, 3, 3, 4), floats(3, 2, 2, 2, 1, 2, seed=1), [1, 0, 0, 1, 0, 1, 0, 0]
    geometry = {"strides": [2, 1, 1, 2], "dilations": [1] * 4, "pads": pads}
    inputs, options = {"x": (x.dtype, x.shape)}, attributes(kernel_shape=[2, 2, 1, 2], **geometry)
    assert_array_equal(compiled(f"y = Conv{options}(x, w)", inputs, w=w).run({"x": x})["y"], convolve(x, w, **geometry))
    peaks = windows(x, w.shape[2:], **geometry, fill=-np.inf).max((-4, -3, -2, -1))
    assert_array_equal(compiled(f"y = MaxPool{options}(x)", inputs).run({"x": x})["y"], peaks)


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_indices_count_the_batch_and_break_ties_early(order):
    options = attributes(kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1], storage_order=order)
    assert_agrees(f"y, y2 = MaxPool{options}(x)", {"x": f32(integers(-2, 2, 2, 3, 6, 5))})


@pytest.mark.parametrize(
    ("mode", "transform"),
    [
        *itertools.product(["nearest", "linear"], ["half_pixel", "asymmetric", "align_corners"]),
        ("cubic", "pytorch_half_pixel"),
    ],
)
@pytest.mark.parametrize("target", [{"scales": f32([1, 1, 3, 0.75])}, {"sizes": i64([2, 9, 1, 30])}], ids=str)
def test_resize_of_a_convolution_at_open_sizes(mode, transform, target):
    options = attributes(mode=f'"{mode}"', coordinate_transformation_mode=f'"{transform}"')
    body = f'c = Conv(x, w) y = Resize{options}(c, "", {"scales" if "scales" in target else chr(34) * 2 + ", sizes"})'
    named = {"x": (2, 2, "h", "w")}
    assert_agrees(body, {"x": floats(2, 2, 7, 12)}, named=named, peer=by_reference, w=floats(9, 2, 1, 1), **target)


def test_resize_by_a_rounded_scale_at_open_sizes():
    options = attributes(coordinate_transformation_mode='"asymmetric"', nearest_mode='"floor"')
    feeds, scales = {"x": sample((1, 1, 30, 3000))}, f32([1, 1, 1 / 3, 0.7])
    assert_agrees(f'y = Resize{options}(x, "", s)', feeds, named={"x": (1, 1, "h", "w")}, s=scales)


@pytest.mark.parametrize("scale", [1 / 300, 0.7])
def test_resize_of_a_long_sound_by_a_rounded_scale(scale):
    feeds = {"x": np.sin(f32(range(72_300)) / 50)[None, None]}
    assert_agrees('y = Resize<mode = "linear">(x, "", s)', feeds, named={"x": (1, 1, "n")}, s=f32([1, 1, scale]))


@pytest.mark.parametrize(
    ("opset", "call"), [(7, "Upsample<scales = [1.0, 1.0, 2.5, 2.0], {}>(x)"), (10, "Resize<{}>(x, s)")]
)
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_in_early_opsets(opset, call, mode):
    assert_agrees(
        "y = " + call.format(f'mode = "{mode}"'), {"x": floats(1, 2, 4, 5)}, opset=opset, s=f32([1, 1, 0.6, 1.5])
    )


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "corners"), [("linear", 0), ("nearest", 1), ("cubic", 1)])
def test_grid_sample_far_outside_the_image(mode, corners, padding):
    options = attributes(mode=f'"{mode}"', padding_mode=f'"{padding}"', align_corners=corners)
    feeds = {"x": sample((2, 3, 5, 4)), "grid": 2 * sample((2, 3, 7, 2), seed=1)}
    assert_agrees(f"y = GridSample{options}(x, grid)", feeds)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_samples_each_box_as_densely_as_it_needs(mode):
    feeds = {
        "x": sample((2, 3, 9, 11)),
        "boxes": f32([[0, 0, 10, 8], [2.5, 1, 4, 7.5], [-3, 6, 5, 14]]),
        "at": i64([1, 0, 1]),
    }
    assert_agrees(
        f'y = RoiAlign<mode = "{mode}", output_height = 2, output_width = 3>(x, boxes, at)', feeds, peer=by_reference
    )


def test_max_roi_pool():
    boxes = f32([[1, 0, 0, 20, 16], [0, 5, 3, 8, 13], [1, 30, 30, 40, 40], [0, -5, 2, 3, 2]])
    feeds = {"x": sample((2, 3, 9, 11)), "boxes": boxes}
    assert_agrees("y = MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(x, boxes)", feeds, opset=21)


def test_deformable_conv_in_groups():
    feeds = {"x": sample((2, 4, 5, 4)), "o": sample((2, 16, 3, 4), seed=1), "m": sample((2, 8, 3, 4), seed=2)}
    body = "y = DeformConv<group = 2, offset_group = 2, strides = [2, 1], pads = [1, 0, 0, 1]>(x, w, o, b, m)"
    assert_agrees(body, feeds, peer=by_reference, w=sample((6, 2, 2, 2)), b=sample([6]))


@pytest.mark.parametrize(
    ("kind", "gates", "width", "options"),
    [
        ("LSTM", 4, 70, ""),
        ("LSTM", 4, 5, "input_forget = 1, clip = 0.7,"),
        ("GRU", 3, 37, ""),
        ("GRU", 3, 8, 'linear_before_reset = 1, activations = ["HardSigmoid", "Softsign", "Sigmoid", "LeakyRelu"],'
            "activation_alpha = [0.3, 0.1], activation_beta = [0.4],"),
        ("RNN", 1, 3, 'activations = ["Relu", "Tanh"],'),
    ],
)  # fmt: skip
@pytest.mark.parametrize("named", [None, {"x": ("t", "n", 6), "lengths": "n"}], ids=["fixed", "open"])
def test_recurrent_layers_in_both_directions_with_ragged_lengths(kind, gates, width, options, named):
    shapes = {"w": (2, gates * width, 6), "r": (2, gates * width, width), "b": (2, 2 * gates * width)}
    shapes |= {"h": (2, 5, width), "c": (2, 5, width), "p": (2, 3 * width)}
    constants = {name: sample(shape, seed=seed) / 4 for seed, (name, shape) in enumerate(shapes.items())}
    call = f'{kind}<{options} direction = "bidirectional", hidden_size = {width}>(x, w, r, b, lengths, h'
    body = f"y, yh, yc = {call}, c, p)" if kind == "LSTM" else f"y, yh = {call})"
    assert_agrees(body, {"x": sample((7, 5, 6)), "lengths": i32([7, 1, 4, 7, 2])}, named=named, opset=14, **constants)


@pytest.mark.parametrize("width", [21, 70])
def test_a_recurrent_layer_whose_batch_turns_out_large(width):
    w, r = sample((1, 3 * width, 6), seed=1) / 4, sample((1, 3 * width, width), seed=2) / 4
    body, feeds = f"y, yh = GRU<hidden_size = {width}>(x, w, r)", {"x": sample((3, 11, 6))}
    assert_agrees(body, feeds, named={"x": ("t", "n", 6)}, opset=14, w=w, r=r)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
def test_top_k_is_stable_for_any_k(dtype, forbid_compiling):
    model = tw.compile(
        make("y, y2 = TopK<axis = 0>(x, k)", {"x": np.zeros((1, 3), dtype), "k": i64([1])}, {}, 22, {"x": ("n", 3)})
    )
    forbid_compiling()
    for length, k in [(1, 1), (2, 2), (9, 0), (9, 4), (300, 300), (5000, 33)]:
        x = integers(0, 200, length, 3).astype(dtype)
        values, indices = model.run({"x": x, "k": i64([k])}).values()
        assert_array_equal(indices, np.argsort(-x.astype(int), 0, kind="stable")[:k])
        assert_array_equal(values, np.take_along_axis(x, indices, 0))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters_with_repeated_and_negative_indices(reduction):
    x, option = floats(5, 4, 37), f'reduction = "{reduction}"'
    feeds = {"x": x, "at": integers(-4, 3, 5, 6, 37), "u": floats(5, 6, 37, seed=1), "few": integers(-5, 4, 7, 2, 3)}
    feeds |= {"v": floats(7, 2, 3), "tuples": integers(-4, 3, 5, 6, 2)}
    body = f"""y = ScatterElements<axis = 1, {option}>(x, at, u) y2 = ScatterElements<{option}>(x, few, v)
        y3 = ScatterND<{option}>(x, tuples, u) y4 = Neg(x)"""
    assert_agrees(body, feeds, peer=by_reference)


def test_running_sums_along_each_axis():
    body = "y = CumSum(x, a) y2 = CumSum<reverse = 1, exclusive = 1>(x, b)"
    assert_agrees(body, {"x": integers(-(2**40), 2**40, 9, 70)}, named={"x": "nm"}, a=i64(0), b=i64(-1))


@pytest.mark.parametrize("length", [1, 7, 131, 400, 4096])
def test_fourier_transforms_of_any_length(length):
    x = sample((2, length, 2))
    body = "y = DFT(x) y2 = DFT<inverse = 1>(y) real = Slice(x, a, b, c) y3 = DFT<onesided = 1>(real)"
    results = tw.compile(make(body, {"x": x}, {"a": [0], "b": [1], "c": [2]}, 20)).run({"x": x})
    signal = x.astype(np.float64) @ [1, 1j]
    for found, wanted in zip(results.values(), [np.fft.fft(signal), signal, np.fft.rfft(signal.real)], strict=True):
        assert_allclose(found @ [1, 1j], wanted, atol=1e-5 * abs(wanted).max())


def test_stft_of_a_signal_of_open_length():
    feeds = {"x": sample((2, 1000, 1))}
    assert_agrees(
        "y = STFT(x, step, w)", feeds, named={"x": (2, "n", 1)}, tolerance=1e-4, step=i64(160), w=sample([256])
    )


def test_determinants_need_pivoting():
    x = np.stack([sample((5, 5)), np.eye(5, dtype=np.float32)[[1, 0, 3, 4, 2]], np.ones((5, 5), np.float32)])
    assert_allclose(compiled("y = Det(x)", {"x": (x.dtype, x.shape)}).run({"x": x})["y"], np.linalg.det(x), 1e-5)


@pytest.mark.parametrize("name", FORMATS)
def test_gguf_formats(name):
    elements, size, _ = FORMATS[name]
    x = u8(integers(0, 255, 6 * size)) & (0xBF if name != "nvfp4" else 0xFF)  # no scale is infinite
    model = make(f'y = DequantizePacked<format = "gguf:{name}", shape = [3, {2 * elements}]>(x)', {"x": x}, {}, 29)
    assert_allclose(evaluate(import_model(model), {"x": x})["y"], by_reference(model, {"x": x})[0], 1e-6)


def test_attention_with_a_short_mask_of_open_length():
    feeds = {name: sample((2, 2, 5, 8), seed=seed) for seed, name in enumerate("qkv")} | {"mask": sample((5, 3))}
    named = {"k": (2, 2, "n", 8), "v": (2, 2, "n", 8), "mask": (5, "m")}
    assert_agrees("y = Attention(q, k, v, mask)", feeds, opset=24, named=named, peer=by_reference)


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (6, "y = Add<broadcast = 1, axis = 1>(x, b)", lambda x, b: x + b[:, None]),
        (6, "y = PRelu(x, b)", lambda x, b: np.where(x < 0, x * b[:, None], x)),
        (6, "y = Dropout<is_test = 1, ratio = 0.5>(x)", lambda x, b: x),
        (1, "t = Relu<consumed_inputs = [0]>(x) y = Concat(t, x)", lambda x, b: np.hstack([x.clip(0), x])),
        (1, 't = Cast<to = "INT32">(x) y = Reshape<shape = [0, -1]>(t)', lambda x, b: i32(x).reshape(2, 12)),
        (1, "y = Pad<paddings = [1, 0], value = 2.0>(b)", lambda x, b: f32([2, *b])),
    ],
)
def test_opsets_before_seven(opset, body, expected):
    model, x, b = build(f"(float[n,3,4] x, float[3] b) => (y) {{ {body} }}", opset), floats(2, 3, 4), floats(3)
    assert_array_equal(tw.compile(model).run({"x": x, "b": b})["y"], expected(x, b), strict=True)


def test_local_functions_with_attributes_and_control_flow():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 19, "own" : 1]>
        main (float[3] x, bool flag) => (float[3] y) { y = own.Maybe<slope = 0.5>(x, flag) }
        <domain: "own", opset_import: ["" : 19]> Maybe <slope> (a, on) => (b) {
            b = If(on) <then_branch = t () => (p) { p = LeakyRelu<alpha: float = @slope>(a) },
                else_branch = e () => (q) { q = Identity(a) }>
        }""")
    assert_array_equal(tw.compile(model).run({"x": f32([-2, 0, 2]), "flag": True})["y"], [-1, 0, 2])


@pytest.mark.parametrize(
    "call", ["Conv<strides = [3, 2]>(x, w)", "MaxPool<kernel_shape = [1, 1], strides = [3, 2]>(x)"]
)
def test_windows_further_apart_than_they_are_long_on_an_empty_image(call):
    model = compiled(
        f"y = {call}", {"x": (np.float32, (2, 4, "h", "w"))}, w=np.eye(4, dtype=np.float32)[..., None, None]
    )
    for space in [(5, 4), (0, 4), (0, 0)]:
        x = floats(2, 4, *space)
        assert_array_equal(model.run({"x": x})["y"], x[..., ::3, ::2], strict=True)
