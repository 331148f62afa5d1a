"""`tilework.ops`. With ALL_WORKLOADS=1 every row of the table runs, and not only a few small ones."""

import os

import numpy as np
import pytest

import tilework as tw
from conv_workloads import read_workloads
from small_models import assert_matches, convolve, sample, trained_weights
from tilework import ops
from tilework.api import array_calls as calls
from tilework.graph.nodes import MatMul

ROWS = list(enumerate(read_workloads()))
EVERYTHING = os.environ.get("ALL_WORKLOADS") == "1"
SMALL = 12e6  # products


def workloads():
    """An OpenCL kernel takes long to build, so that device gets fewer."""
    small = [(at, row) for at, row in ROWS if row.products < SMALL]
    on_cpu, on_opencl = (ROWS, ROWS) if EVERYTHING else (small, small[::5])
    return [pytest.param("cpu", *each, id=f"cpu {each[1]}") for each in on_cpu] + [
        pytest.param("opencl", *each, id=f"opencl {each[1]}", marks=pytest.mark.toolchain) for each in on_opencl
    ]


@pytest.mark.parametrize(("kind", "number", "row"), workloads())
def test_workload_is_exact(open_device, kind, number, row):
    """The rows take turns with the data's type, the block and the kind of weights. In full, the CPU takes all."""
    open_device(kind)
    blocks = [block for block in (4, 8, 16) if not any(count // row.groups % block for count in row.channels)]
    rng, cases = np.random.default_rng(number), [("uniform", False), ("uniform", True), ("laplace", True)]
    for case in range(number, number + (3 if EVERYTHING and kind == "cpu" else 1)):
        (distribution, prepared), block = cases[case % 3], blocks[case // 3 % len(blocks)]
        data, weights = row.data([np.int8, np.uint8][case % 2], rng), row.weights(distribution, rng)
        bias, relu = rng.integers(-(2**17), 2**17, row.out_channels, np.int32), case % 4 >= 2
        kernel = ops.prepare_weights(ops.pack_kernel(weights, block)) if prepared else ops.pack_kernel(weights, block)
        options = row.options | {"block": block, "bias": bias, "relu": relu}
        found = ops.conv2d_nchwc_int8(ops.pack_data(data, block), kernel, **options)
        expected = row.reference(data, weights) + bias[:, None, None]
        assert found.shape[-1] == block
        assert_matches(ops.unpack_data(found), expected.clip(0) if relu else expected, np.int32)


def test_the_table_is_whole():
    assert len(ROWS) == 85


def test_layouts_are_as_documented():
    data, kernel = sample([2, 16, 3, 5], np.int8), sample([24, 16, 3, 2], np.int8)
    packed_data, packed_kernel = ops.pack_data(data, 8), ops.pack_kernel(kernel, 8)
    for n, c, y, x in np.ndindex(data.shape):
        assert packed_data[n, c // 8, y, x, c % 8] == data[n, c, y, x]
    for o, i, y, x in np.ndindex(kernel.shape):
        assert packed_kernel[o // 8, i // 8, y, x, o % 8, i % 8] == kernel[o, i, y, x]
    assert np.array_equal(ops.unpack_data(packed_data), data)
    assert np.array_equal(ops.unpack_kernel(packed_kernel), kernel)


@pytest.mark.parametrize(("fill", "weight"), [(np.uint8(255), 127), (np.uint8(255), -128), (np.int8(-128), -128)])
def test_extreme_values_do_not_saturate(fill, weight):
    data, kernel = np.full([1, 32, 8, 8], fill), np.full([16, 32, 3, 3], weight, np.int8)
    found = ops.conv2d_nchwc_int8(data, ops.prepare_weights(kernel), padding="SAME", block=16)
    assert_matches(found, ops.pack_data(convolve(data, kernel, [1, 1], [1, 1], [1] * 4), 16), np.int32)


@pytest.mark.parametrize(
    ("padding", "pads"),
    [((2, 1), [2, 1, 2, 1]), ([0, 1, 2, 3], [0, 1, 2, 3]), ("SAME", [0, 2, 1, 2]), ("VALID", [0] * 4)],
)
def test_padding_with_uneven_strides_and_dilations(padding, pads):
    data, kernel = sample([1, 8, 8, 7], np.int8), sample([8, 4, 3, 3], np.int8, 1)
    found = ops.conv2d_nchwc_int8(
        data, ops.pack_kernel(kernel), stride=(2, 1), dilation=(1, 2), padding=padding, groups=2
    )
    assert_matches(ops.unpack_data(found), convolve(data, kernel, [2, 1], [1, 2], pads, 2), np.int32)


@pytest.mark.parametrize(("padding", "pads"), [("SAME", [0] * 4), ((0, 0, 2, 0), [0, 0, 2, 0])])
def test_one_tap_with_strides(padding, pads):
    data, kernel = sample([2, 8, 7, 8], np.uint8), sample([4, 8, 1, 1], np.int8, 1)
    found = ops.conv2d_nchwc_int8(ops.pack_data(data), kernel, stride=(2, 3), padding=padding)
    assert_matches(ops.unpack_data(found), convolve(data, kernel, [2, 3], [1, 1], pads), np.int32)


def test_prepared_weights_are_a_copy_and_nothing_compiles_twice(monkeypatch):
    data, kernel = sample([1, 8, 5, 5], np.uint8), trained_weights([8, 8, 1, 1], 30)
    expected, prepared = convolve(data, kernel, [1, 1], [1, 1], [0] * 4), ops.prepare_weights(kernel)
    ops.conv2d_nchwc_int8(data, prepared, bias=[0] * 8)
    ops.conv2d_nchwc_int8(data, kernel)
    monkeypatch.setattr(calls, "compile_graph", None)
    kernel *= -1
    assert_matches(ops.unpack_data(ops.conv2d_nchwc_int8(data, prepared, bias=[7] * 8)), expected + 7, np.int32)
    assert_matches(ops.unpack_data(ops.conv2d_nchwc_int8(np.asfortranarray(data), kernel)), -expected, np.int32)


def test_an_empty_batch():
    found = ops.conv2d_nchwc_int8(np.zeros([0, 2, 5, 5, 8], np.int8), np.zeros([1, 2, 3, 3, 8, 8], np.int8))
    assert_matches(found, np.zeros([0, 1, 3, 3, 8]), np.int32)


@pytest.mark.parametrize(("dtype", "result"), [(np.float32, np.float32), (np.float16, np.float16), (np.int8, np.int32)])
def test_conv2d_and_matmul_take_any_channels(device, dtype, result):
    data, kernel, bias = sample([2, 6, 7, 7], dtype), sample([10, 3, 3, 3], dtype, 1), sample([10], dtype, 2)
    found = ops.conv2d(data, ops.prepare_weights(kernel), padding=1, groups=2, bias=bias, relu=True)
    assert_matches(found, (convolve(data, kernel, [1, 1], [1, 1], [1] * 4, 2) + bias[:, None, None]).clip(0), result)
    a, b = sample([2, 5, 13], dtype), sample([13, 10], dtype, 1)
    assert_matches(ops.matmul(a, b, bias=bias), np.float64(a) @ np.float64(b) + bias, result)


def test_matmul_of_vectors_and_of_unsigned_weights():
    a, b = sample([33], np.uint8), sample([33, 5], np.uint8, 1)
    assert_matches(ops.matmul(a, ops.prepare_weights(b)), np.int64(a) @ b, np.int32)
    assert_matches(ops.matmul(b.T, a, bias=[3]), np.int64(a) @ b + 3, np.int32)


def zeros(*shape, dtype=np.int8):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("data", "kernel", "options", "message"),
    [
        (zeros(1, 12, 5, 5), zeros(8, 12, 1, 1), {"block": 8}, "input channels per group, 12, .* block, 8"),
        (zeros(1, 32, 5, 5), zeros(48, 16, 1, 1), {"block": 16, "groups": 2}, "output channels per group, 24, .* 16"),
        (zeros(1, 3, 5, 5, 8), zeros(16, 12, 1, 1), {"groups": 2}, "input channels per group, 12, .* block, 8"),
        (zeros(1, 8, 5, 5), zeros(8, 4, 1, 1), {"groups": 3}, "8 input channels do not divide into 3 groups"),
        (zeros(1, 8, 5, 5), zeros(8, 4, 1, 1), {}, r"cannot convolve \(1, 8, 5, 5\) with \(8, 4, 1, 1\)"),
        (zeros(1, 2, 5, 5, 4), zeros(1, 1, 1, 1, 8, 8), {}, "differ in block"),
        (zeros(1, 2, 5, 5, 4), zeros(8, 8, 1, 1), {"block": 8}, "differ in block"),
        (zeros(1, 4, 5, 5), zeros(4, 4, 1, 1), {"block": 2}, "4, 8 or 16, not 2"),
        (zeros(1, 4, 5, 5, dtype="f4"), zeros(4, 4, 1, 1), {}, "data must be int8 or uint8, not float32"),
        (zeros(1, 4, 5, 5), zeros(4, 4, 1, 1, dtype="u1"), {}, "kernel must be int8, not uint8"),
        (zeros(4, 5, 5), zeros(4, 4, 1, 1), {}, r"data must be \[N"),
        (zeros(1, 4, 2, 2), zeros(4, 4, 3, 3), {}, "spans 3 pixels, but the padded data only 2"),
        (zeros(1, 4, 5, 5), zeros(4, 4, 1, 1), {"padding": (1, 2, 3)}, "padding must be 1, 2 or 4 integers"),
        (zeros(1, 4, 5, 5), zeros(4, 4, 1, 1), {"padding": "FULL"}, "'VALID' or 'SAME', not 'FULL'"),
        (zeros(1, 4, 5, 5), zeros(4, 4, 1, 1), {"stride": 0}, "stride must be .* at least 1, not 0"),
        (zeros(1, 4, 5, 5), zeros(4, 4, 1, 1), {"bias": [1, 2]}, "bias has 2 values, but the result has 4"),
        (zeros(1, 4, 5, 5), zeros(4, 4, 1, 1), {"bias": [2**31] * 4}, "does not fit in int32"),
        (zeros(1, 4, 5, 5), zeros(4, 4, 1, 1), {"bias": [0.5] * 4}, "cannot add float64 to int32"),
        (None, zeros(4, 4, 1, 1), {}, "data must be an array of numbers"),
    ],
)
def test_bad_arguments(data, kernel, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        ops.conv2d_nchwc_int8(data, kernel, **options)
    assert isinstance(caught.value, tw.InputError)


def test_packing_names_the_side_the_count_and_the_block():
    with pytest.raises(ValueError, match="input channels, 12, are not a multiple of the block, 8"):
        ops.pack_data(zeros(1, 12, 2, 2), 8)
    with pytest.raises(ValueError, match="output channels, 24, are not a multiple of the block, 16"):
        ops.pack_kernel(zeros(24, 16, 1, 1), 16)


@pytest.mark.parametrize("prepare", [np.asarray, ops.prepare_weights])
def test_a_gpu_multiplies_float16_arrays_as_they_are(device, prepare, monkeypatch):
    made, compile_graph = [], calls.compile_graph
    monkeypatch.setattr(calls, "_PLANS", type(calls._PLANS)(1))
    monkeypatch.setattr(calls, "compile_graph", lambda *given: made.append(compile_graph(*given)) or made[0])
    a, b = sample([5, 16], np.float16), sample([16, 8], np.float16, 1)
    assert_matches(ops.matmul(a, prepare(b)), np.float64(a) @ b, np.float16)
    (product,) = (node for node in made[0].optimized.nodes() if isinstance(node, MatMul))
    assert [x.dtype for x in product.factors] == [np.float32 if device == "cpu" else np.float16] * 2
