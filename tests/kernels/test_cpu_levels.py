"""The kernels whose tiles and instructions depend on the CPU, at every level, emulated where need be."""

import itertools
import os

import numpy as np
import pytest

import tilework as tw
from cpu_levels import use_level
from graph_generator import RandomGraph
from integer_cases import WEIGHTS, check_conv, check_matmul
from random_graphs import check_random_graph
from small_models import assert_matches, attributes, compiled, convolve, model_of, sample, softmax, trained_weights
from tilework.backends.cpu.targets import LEVELS
from tilework.importer import import_model

pytestmark = pytest.mark.skipif(os.environ.get("TILEWORK_DEVICE", "cpu") != "cpu", reason="these are the CPU's own")


@pytest.fixture(params=LEVELS)
def target(request, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))  # emulated code must not be taken for the real thing
    return use_level(request.param, monkeypatch)


@pytest.mark.parametrize("kind", ["small", "trained", "lowest"])
def test_int8_products_are_exact_on_the_paths_that_their_weights_allow(target, planned, kind):
    check_matmul(WEIGHTS[kind]([135, 16]))
    check_conv(WEIGHTS[kind]([32, 22, 3, 3]), groups=2)
    variants = {"small": (2,)}.get(kind, (2, 1, 0)) if target.name in ("avx2", "avx512") else (0,)
    assert [step.arguments["PAIRS_FIT"] for step in planned if "guards" in step.arguments] == [variants] * 2


@pytest.mark.parametrize(("channels", "fill"), [(24, None), (136, 101)])
def test_an_int8_image_is_padded_beforehand_only_if_its_taps_are_short(monkeypatch, planned, channels, fill):
    use_level("avx2", monkeypatch)
    check_conv(WEIGHTS["trained"]([20, channels, 2, 3]))
    assert [step.arguments["FILL"] for step in planned if "guards" in step.arguments] == [fill]


@pytest.mark.parametrize(("channels", "stride", "taps"), [(5, 1, (1, 2, 1)), (16, 1, (1, 2, 1)), (16, 2, (1, 2, 3))])
def test_a_row_of_adjacent_taps_is_summed_in_one_loop(monkeypatch, planned, channels, stride, taps):
    use_level("avx2", monkeypatch)
    check_conv(WEIGHTS["trained"]([20, channels, 2, 3]), stride=stride)  # it dilates the other axis by as much
    assert [tuple(step.arguments["window"].taps) for step in planned if "guards" in step.arguments] == [taps]


def test_a_padded_int8_convolution_of_one_tap(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    use_level("avx512-vnni", monkeypatch)  # where no widened method could stand in
    check_conv(WEIGHTS["trained"]([8, 16, 1, 1]))


@pytest.mark.parametrize("depth", [4, 8])
def test_sums_on_either_side_of_saturation(target, depth):
    """255 * 128, 127 * 258 and 63 * 512 fit in 16 bits, and one more does not. Each panel has one kind of weights."""
    pairs = [(64, 64), (64, 65), (127, 2), (-128, 0), (-128, -1), (-128, -128), (127, -128)]
    fours = [(32,) * 4, (32, 32, 32, 33), (127, 127, 2, 2), (127, 127, 2, 3), (-128, -128, -2, -1), (-128,) * 4]
    w = np.zeros((8, 96 * len(pairs + fours)), np.int8)
    w[[0, 1, 4, 5], ::96] = np.transpose([*((*pair, 0, 0) for pair in pairs), *fours])
    model = compiled("y = MatMulInteger(x, w)", {"x": (np.uint8, ["n", depth])}, w=w[:depth])
    for level in (63, 64, 127, 128, 129, 255):
        x = np.full((9, depth), level, np.uint8)
        assert_matches(model.run({"x": x})["y"], x.astype(np.int64) @ w[:depth], np.int32)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_every_byte_is_looked_up_in_its_table(target, planned, dtype):
    """Lengths that end inside a tile. Neighbours in this table are unrelated."""
    body = "d = DequantizeLinear(x, scale, zero)  r = Sin(d)  y = QuantizeLinear(r, step, zero)"
    scale, step, zero = np.float32(7), np.float32(1 / 128), dtype(100)
    for width in (13, 24, 1000):
        x = (np.arange(300 * width) * 37).astype(dtype).reshape(300, width)
        model = compiled(body, {"x": (dtype, ["n", width])}, scale=scale, step=step, zero=zero)
        codes = np.rint(np.sin((x.astype(np.float64) - zero) * scale) / step) + zero
        assert_matches(model.run({"x": x})["y"], codes.clip(np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)
    assert [step.arguments["x"].operations.count("lookup") for step in planned] == [1] * 3


def test_requantization_is_the_same_to_the_bit(target):
    """Scales that are no powers of two, a bias and a residual, against each step rounded to float32 by NumPy."""
    w, x, bias = WEIGHTS["trained"]([40, 35]), sample([300, 40], np.uint8), sample([35], np.int32) >> 18
    scales = np.float32(0.003) + abs(sample([35])) / 999
    body = """sums = MatMulInteger(x, w)  biased = Add(sums, bias)  floats = Cast<to = 1>(biased)
        scaled = Mul(floats, scales)  q = QuantizeLinear(scaled, one, zero)  back = DequantizeLinear(q, fine, zero)
        other = DequantizeLinear(skip, coarse, zero)  total = Add(back, other)  y = QuantizeLinear(total, one, zero)"""
    numbers = {"one": np.float32(1), "fine": np.float32(0.7), "coarse": np.float32(0.3), "zero": np.uint8(121)}
    skip, inputs = sample([300, 35], np.uint8, 2), {"x": (np.uint8, x.shape), "skip": (np.uint8, [300, 35])}
    model = compiled(body, inputs, w=w, bias=bias, scales=scales, **numbers)
    centred = np.rint(np.float32(x.astype(np.int32) @ w + bias) * scales).clip(-121, 134)
    total = centred * numbers["fine"] + (skip - np.float32(121)) * numbers["coarse"]
    assert_matches(model.run({"x": x, "skip": skip})["y"], np.rint(total).clip(-121, 134) + 121, np.uint8)


@pytest.mark.parametrize("zero", [0, 1, 37, 255])
def test_quantizing_rounds_ties_to_even_and_saturates_at_any_distance(target, zero):
    far = [3e4, 7e4, 2.0**31, 3e9, 1e30, np.inf]
    x = np.float32([*np.arange(-300, 300, 0.5), *far, *np.negative(far), np.nan, 0.49999997, -0.0, *range(20)])
    model = compiled(
        "y = QuantizeLinear(x, one, zero)", {"x": (np.float32, x.shape)}, one=np.float32(1), zero=np.uint8(zero)
    )
    assert_matches(model.run({"x": x})["y"], np.nan_to_num((np.rint(x) + zero).clip(0, 255)), np.uint8)


@pytest.mark.parametrize("depth", [64, 140, 135])
def test_recentred_data_is_exact_with_outliers_on_both_sides(monkeypatch, planned, depth):
    """The middle moves through the whole range. Wide data is left unshifted, and unsampled rows may be anything."""
    use_level("avx2", monkeypatch)
    w = trained_weights([depth, 200], 40)
    body = "q = QuantizeLinear(x, one, zero)  y = MatMulInteger(q, w, zero)"
    model = compiled(body, {"x": (np.float32, ["n", depth])}, w=w, one=np.float32(1), zero=np.uint8(128))
    assert any(step.arguments.get("guards") and step.arguments["guards"].shift for step in planned)
    for rows, middle, spread in itertools.product([0, 1, 19], [-128, -63, 0, 63, 66, 127], [0, 20, 90]):
        x = np.rint(middle + spread * sample([rows, depth]))
        x[1::16], x[3:4, ::17], x[5:6, ::19] = 127 * np.sign(sample([depth], seed=1)), middle - 65, middle + 64
        assert_matches(model.run({"x": x})["y"], x.clip(-128, 127).astype(np.int64) @ w, np.int32)


PLAIN_INT8_KERNEL = """
import tilework as tw
import tilework.language as tl

@tw.jit
def plain(x, panels, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, panel = tl.program_id(2) * ROWS, tl.program_id(1)
    acc = tl.zeros([ROWS, COLUMNS], tl.int32)
    for k in range(x.shape[2]):
        acc = tl.dot(x.load([0, row, k], [ROWS, 1]), panels.load([0, panel, k, 0], [1, COLUMNS]), acc, packed=True)
    out.store([0, row, panel * COLUMNS], acc)

BINDINGS = [tw.Binding("layer", "cpu.recentred_matmul", kernels={"matmul_int8": plain})]
"""


def test_a_plugin_kernel_may_ignore_the_shift_of_recentred_data(monkeypatch, tmp_path):
    use_level("avx2", monkeypatch)
    (plugin := tmp_path / "plain.py").write_text(PLAIN_INT8_KERNEL)
    w, x = trained_weights([64, 20], 40), np.full((5, 64), 128, np.uint8)
    x[2, 7] = 0  # it wraps around when it is shifted
    model = tw.compile(model_of("[layer] y = MatMulInteger(x, w)", {"x": (np.uint8, x.shape)}, w=w), plugins=[plugin])
    assert_matches(model.run({"x": x})["y"], x.astype(np.int64) @ w, np.int32)


@pytest.mark.parametrize("channels", [50, 80])
def test_int8_winograd_pads_channels_that_do_not_fill_vectors(monkeypatch, planned, channels):
    use_level("avx2", monkeypatch)
    w, x = WEIGHTS["full range"]([64, channels, 3, 3]), sample([1, channels, 23, 26], np.uint8)
    model = compiled("y = ConvInteger<pads = [1, 1, 1, 1]>(x, w, z)", {"x": (np.uint8, x.shape)}, w=w, z=np.uint8(9))
    assert any("P" in step.arguments for step in planned)
    assert_matches(model.run({"x": x})["y"], convolve(x.astype(np.int64) - 9, w, [1, 1], [1, 1], [1] * 4), np.int32)


def test_winograd(target, planned):
    w, x = sample([40, 48, 3, 3], seed=1), sample([1, 48, 26, 23])
    model = compiled("t = Tanh(x)  y = Conv(t, w)", {"x": (np.float32, x.shape)}, w=w)
    assert any("P" in step.arguments for step in planned)
    assert_matches(model.run({"x": x})["y"], convolve(np.tanh(x), w, [1, 1], [1, 1], [0] * 4))


def test_attention(target):
    inputs = {"q": (np.float32, [1, 2, "m", 12]), "k": (np.float32, [1, 2, "n", 12]), "v": (np.float32, [1, 2, "n", 7])}
    model = compiled("y = Attention<scale = 0.5>(q, k, v)", inputs)
    for m, n in [(1, 1), (35, 900)]:
        q, k, v = sample([1, 2, m, 12]), sample([1, 2, n, 12], seed=1), sample([1, 2, n, 7])
        expected = softmax(0.5 * q.astype(np.float64) @ k.swapaxes(-1, -2)) @ v
        assert_matches(model.run({"q": q, "k": k, "v": v})["y"], expected)


def test_random_graphs(target):
    def is_supported(seed):
        types = {node.dtype for node in import_model(RandomGraph(seed).model).nodes()}
        return np.dtype(np.float16) not in types or target.has("f16c") or target.architecture == "aarch64"

    seeds = itertools.count(1000 * target.vector_bytes + 10 * len(target.features))
    for seed in itertools.islice(filter(is_supported, seeds), 2):
        check_random_graph(seed)


@pytest.mark.parametrize("level", ["avx2", "avx512-vnni"])
@pytest.mark.parametrize(
    ("operator", "shape"), [("MatMul", [37, 90]), ("Conv", [96, 9, 3, 2]), ("Conv", [70, 18, 1, 1])]
)
def test_large_data_by_large_weights_is_widened_beforehand_without_vnni(monkeypatch, planned, level, operator, shape):
    use_level(level, monkeypatch)
    w, groups = WEIGHTS["full range"](shape), 18 // shape[1] or 1
    window = {"strides": [groups, 1], "dilations": [1, 1], "pads": [groups - 1] * 4}
    x = sample([2, 18, 13, 7] if operator == "Conv" else [40, 37]) * 90
    options = attributes(group=groups, **window) if operator == "Conv" else ""
    body = f"q = QuantizeLinear(x, one, zero)  y = {operator}Integer{options}(q, w, zero)"
    model = compiled(body, {"x": (np.float32, x.shape)}, w=w, one=np.float32(1), zero=np.uint8(131))
    centred = np.rint(x).clip(-131, 124).astype(np.int64)
    expected = convolve(centred, w, group=groups, **window) if operator == "Conv" else centred @ w
    assert_matches(model.run({"x": x})["y"], expected, np.int32)
    assert any(step.arguments.get("PACKED") for step in planned) == (level == "avx2")
