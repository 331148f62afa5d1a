"""Block-quantized weights by int8 activations, in every format, against the `gguf` package's own decoding."""

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from cpu_levels import use_level
from fault_cases import floats, i64
from small_models import model_of
from tilework.backends.cpu.targets import LEVELS
from tilework.compiler.pipeline import compile_graph
from tilework.core import symbolic
from tilework.core.options import CompileOptions
from tilework.executor.loaded_block import LoadedBlock
from tilework.graph.block_formats import GGML_FORMATS, BlockWeights, quantized
from tilework.graph.block_nodes import BlockMatMul, BlockRows
from tilework.graph.evaluate import evaluate
from tilework.graph.graph import Graph
from tilework.graph.nodes import Input
from tilework.runtime.backend import find_backend

FLOAT16_FIELDS = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def random_weights(name, outputs=70, inputs=512, fill=None):
    """Random blocks with sane scales, and the floats that `gguf` reads in them."""
    form, rng = GGML_FORMATS[name], np.random.default_rng(0)
    blocks = rng.integers(0, 256, (outputs, inputs // form.block, form.block_bytes), np.uint8)
    if fill is not None:
        blocks[:] = fill
    for start in FLOAT16_FIELDS.get(name, (0,)):
        blocks[..., start : start + 2] = rng.normal(0, 0.01, (*blocks.shape[:2], 1)).astype(np.float16).view(np.uint8)
    raw = blocks.reshape(outputs, -1)
    return BlockWeights.of_ggml(name, raw), gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[name])


class Layer:
    """A matmul and a lookup of the same weights, for any number of rows."""

    def __init__(self, weights, threads=None):
        x = Input("x", np.dtype(np.float32), (symbolic.symbol("n"), weights.shape[1]))
        ids = Input("ids", np.dtype(np.int64), (symbolic.symbol("k"),))
        self.graph = Graph((x, ids), {"y": BlockMatMul(x, weights), "rows": BlockRows(ids, weights)})
        self.compilation = compile_graph(self.graph, backend := find_backend(None), CompileOptions())
        self.block = LoadedBlock(self.compilation.compiled, backend, threads)

    def __call__(self, x, ids=()):
        return self.block.run(self.block.bound_to({"n": len(x), "k": len(ids)}), [np.ascontiguousarray(x), i64(ids)])


def whole_numbers(rows, depth):
    """Activations that int8 holds exactly, with another scale in each unit."""
    rng = np.random.default_rng(rows)
    codes = rng.integers(-127, 128, (rows, depth // 32, 32))
    codes[:, :, 5] = rng.choice([-127, 127], codes.shape[:2])
    return (codes * 2.0 ** rng.integers(-9, -4, (*codes.shape[:2], 1))).reshape(rows, depth).astype(np.float32)


def check(name):
    weights, expected = random_weights(name)
    layer = Layer(weights)
    for rows in (0, 1, 2, 7, 131):
        x, ids = whole_numbers(rows, 512), [69, 0, -1, 33][:rows]
        y, picked = layer(x, ids)
        assert_allclose(y, x.astype(np.float64) @ expected.T, atol=2e-5 * np.abs(expected).max() * 64)
        assert_allclose(picked, expected[ids], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("name", GGML_FORMATS)
def test_every_format_gives_the_products_and_rows_of_its_weights(name):
    weights, expected = random_weights(name)
    assert_allclose(weights.dequantized(), expected, rtol=1e-6, atol=1e-9)
    check(name)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", ["Q5_1", "Q6_K", "Q8_0"])
def test_every_cpu_level_is_exact_even_where_sums_could_saturate(monkeypatch, tmp_path, level, name):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))  # emulated code must not be taken for the real thing
    monkeypatch.setenv("TILEWORK_DEVICE", "cpu")
    use_level(level, monkeypatch)
    weights, expected = random_weights(name, 33, 256, fill=127 if name == "Q8_0" else 255)
    x = np.repeat(np.float32([[127], [-127], [127], [-127], [127]]), 256, 1)
    layer = Layer(weights)
    for rows in (x, x[:1]):
        assert_allclose(
            layer(rows)[0], rows.astype(np.float64) @ expected.T, atol=1e-5 * 127 * 256 * abs(expected).max()
        )


def test_activations_are_rounded_as_the_evaluator_says_and_a_row_is_the_same_in_any_batch():
    weights, _ = random_weights("Q4_K")
    x = floats(133, 512) * np.float32(10.0) ** np.arange(-40, 26.5, 0.5, dtype=np.float32)[:, None]
    x[3], x[90, 40], x[91, 3] = 0, np.nan, np.inf
    layer, alone = Layer(weights), Layer(weights, threads=1)
    y, expected = layer(x)[0], evaluate(layer.graph, {"x": x, "ids": i64([])})["y"]
    assert np.isnan(y[90:92]).all()
    size = np.abs(expected).max(1, keepdims=True) + 1e-35
    assert_allclose(y / size, expected / size, atol=1e-5)
    for rows in (slice(100, 101), slice(5, 12), slice(127, 133)):
        assert_array_equal(alone(x[rows])[0], y[rows])


def test_a_lookup_and_a_matmul_share_their_weights_which_take_no_more_than_the_file():
    weights, _ = random_weights("Q4_0", 128)
    assert len(Layer(weights).compilation.compiled.weights) == weights.data[0].nbytes


def test_an_index_out_of_range_is_an_error():
    layer = Layer(random_weights("Q4_0")[0])
    for index in (70, -71, 2**40):
        with pytest.raises(tw.InputError, match=f"index {index} is out of range for an axis of size 70"):
            layer(floats(1, 512), [index])


def test_another_format_is_refused_by_name():
    with pytest.raises(tw.ModelError, match="Q3_K is not supported"):
        BlockWeights.of_ggml("Q3_K", np.zeros((1, 110), np.uint8))


@pytest.mark.parametrize(("kind", "name", "share"), [("int8", "Q8_0", 1.01), ("int4", "Q4_0", 0.97)])
def test_quantized_weights_are_as_near_as_those_of_gguf(kind, name, share):
    matrix, form = floats(40, 256), gguf.GGMLQuantizationType[name]
    matrix[7] = 0
    ours = quantized(matrix, kind).data[0].reshape(40, -1)
    errors = [
        np.linalg.norm(gguf.quants.dequantize(x, form) - matrix) for x in (ours, gguf.quants.quantize(matrix, form))
    ]
    assert errors[0] < share * errors[1]
    for value in (np.nan, np.inf, 1e30):
        matrix[3, 3] = value
        with pytest.raises(tw.ModelError, match="cannot be quantized"):
            quantized(matrix, kind)


@pytest.mark.parametrize(
    ("bits", "block", "depth", "zeros", "kernel"),
    [
        (4, 32, 96, None, "block_matmul"),
        (4, 16, 64, "packed", "block_matmul"),
        (4, 128, 224, "float", "block_matmul"),
        (2, 64, 128, "packed", "block_matmul"),
        (8, 32, 64, None, "block_matmul"),
        (8, 16, 32, "packed", "block_matmul"),
        (4, 16, 48, None, "packed_matmul"),  # not whole units
    ],
)
def test_matmul_nbits_takes_int8_activations_only_if_its_accuracy_level_asks(
    planned, bits, block, depth, zeros, kernel
):
    rng, width, blocks = np.random.default_rng(1), 37, -(-depth // block)
    codes, scales = rng.integers(0, 2**bits, (width, blocks, block)), floats(width, blocks) / 2**bits
    points = rng.integers(0, 2**bits, (width, blocks)) if zeros else np.full((width, blocks), 2 ** (bits - 1))
    weights = ((codes - points[..., None]) * scales[..., None]).reshape(width, -1)[:, :depth]

    def packed(x):
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % (8 // bits))])
        return (x.reshape(*x.shape[:-1], -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)

    constants = {"codes": packed(codes), "scales": scales, "bias": floats(width)}
    constants |= {"zeros": packed(points) if zeros == "packed" else points.astype(np.float32)} if zeros else {}
    x = whole_numbers(6, -(-depth // 32) * 32)[:, :depth].reshape(2, 3, depth)
    for level, expected in ((4, kernel), (3, "packed_matmul")):
        sizes = f"K = {depth}, N = {width}, bits = {bits}, block_size = {block}, accuracy_level = {level}"
        body = (
            f'y = com.microsoft.MatMulNBits<{sizes}>(x, codes, scales, {"zeros" if zeros else chr(34) * 2}, "", bias)'
        )
        planned.clear()
        proto = model_of(body, {"x": (np.float32, ["n", "t", depth])}, **constants)
        proto.opset_import.add(domain="com.microsoft", version=1)
        model = tw.compile(proto)
        assert_allclose(model.run({"x": x})["y"], x @ weights.T + floats(width), atol=2e-4)
        assert expected in [each.name for each in planned]
