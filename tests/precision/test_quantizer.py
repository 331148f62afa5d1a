"""`tilework.quantize` and `tilework quantize`."""

import tracemalloc
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import tilework as tw
from command_line import invoke
from graph_checks import optimized
from small_models import model_of, sample
from tilework.graph import nodes
from tilework.graph.distance import distance
from tilework.quantization.calibration import RangeObserver

pytestmark = pytest.mark.usefixtures("cpu")
IMAGE = [2, 3, 8, 8]


def declared(model, rank):
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * rank))
    return model


def network():
    body = """
        c = Conv<pads = [1, 1, 1, 1]>(x, w1)  n = BatchNormalization(c, gain, shift, mean, gain)  r = Relu(n)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        d = Conv<pads = [1, 1, 1, 1]>(p, w2, b2)  s = Add(d, p)  t = Relu(s)
        g = GlobalAveragePool(t)  f = Flatten(g)  y = Gemm<transB = 1>(f, w3, b3)"""
    shapes = {"w1": [8, 3, 3, 3], "w2": [8, 8, 3, 3], "w3": [5, 8], "b2": [8], "b3": [5], "shift": [8], "mean": [8]}
    constants = {name: sample(shape, seed=at) / 3 for at, (name, shape) in enumerate(shapes.items())}
    gain = np.linspace(0.5, 2, 8, dtype=np.float32)
    return declared(model_of(body, {"x": (np.float32, ["n", *IMAGE[1:]])}, gain=gain, **constants), 2)


def product(w, body="y = MatMul(x, w)", **more):
    return declared(model_of(body, {"x": (np.float32, ["n", len(w)])}, w=w, **more), 2)


def samples(shape=IMAGE, count=4):
    return ({"x": sample(shape, seed=seed)} for seed in range(count))


def in_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def check(quantized, source, feeds, allowed=0.03):
    """It is standard, and close to the float model in both engines."""
    onnx.checker.check_model(quantized, full_check=True)
    assert {node.domain for node in quantized.graph.node} == {""}
    truth = in_onnxruntime(source, feeds)
    assert distance(in_onnxruntime(quantized, feeds), truth) < allowed
    assert distance(tw.compile(quantized).run(feeds)["y"], truth) < allowed


def product_types(model):
    return [x.operands[0].dtype.name for x in optimized(model).nodes() if isinstance(x, nodes.Conv | nodes.MatMul)]


def constants(model):
    return {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}


@pytest.mark.parametrize("options", [{}, {"method": "percentile"}, {"calibration": None}], ids=str)
def test_a_network_runs_in_integers_and_stays_close(options):
    source = network()
    before = source.SerializeToString()
    quantized = tw.quantize(source, **{"calibration": samples()} | options)
    check(quantized, source, next(samples()))
    assert product_types(quantized) == ["uint8"] * 3
    assert source.SerializeToString() == before
    assert (quantized.graph.input, quantized.graph.output) == (source.graph.input, source.graph.output)
    assert max(x.size for x in constants(quantized).values() if x.dtype == np.float32) == 8


def test_onnx_runtime_finds_its_integer_operators(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(tw.quantize(network(), samples()).SerializeToString(), options)
    found = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert found >= Counter(QLinearConv=2, QLinearAdd=1, QGemm=1)
    assert (found["QuantizeLinear"], found["DequantizeLinear"]) == (1, 0)


def test_each_channel_has_its_scale_and_the_range_is_that_of_all_samples():
    w = sample([16, 4]) * np.float32([1e-6, 1, 1e4, 0])
    feeds = [{"x": np.full([1, 16], value, np.float32)} for value in (0.5, -1, 4.1)]
    found = constants(tw.quantize(product(w), feeds))
    assert (found["x_scale"], found["x_zero_point"]) == (pytest.approx(0.02), 50)
    assert abs(found["w_quantized"]).max(0).tolist() == [127, 127, 127, 0]
    assert (abs(found["w_quantized"] * found["w_scale"] - w) <= 0.5001 * found["w_scale"]).all()


def test_a_reduced_range_cannot_saturate_in_onnx_runtimes_default_mode():
    source, feeds = product(np.ones([64, 8], np.float32)), {"x": np.ones([4, 64], np.float32)}
    quantized = tw.quantize(source, [feeds], reduce_range=True)
    assert constants(quantized)["w_quantized"].max() == 64
    assert onnxruntime.InferenceSession(quantized.SerializeToString()).run(None, feeds)[0] == pytest.approx(64)


def test_a_large_bias_survives_tiny_weights():
    source = product(sample([16, 2]) * np.float32([1e-9, 0]), "y = Gemm(x, w, b)", b=np.float32([50, -3]))
    check(tw.quantize(source, samples([3, 16])), source, next(samples([3, 16])), 1e-6)


@pytest.mark.parametrize("percentile", [90, 99.9])
def test_percentiles_are_numpys_to_one_bin(percentile):
    parts = [sample([20000], seed=seed) * scale + 0.3 for seed, scale in enumerate([1, 30, 0.01])]
    observer = RangeObserver(percentile)
    assert all(observer.add(x) for x in parts)
    assert observer.range() == pytest.approx(np.percentile(parts, [100 - percentile, percentile]), rel=0.02)


def test_a_percentile_ignores_an_outlier():
    x = sample([1000, 16])
    x[0, 0] = 1e4
    scales = [
        constants(tw.quantize(product(sample([16, 4])), [{"x": x}], method=method))["x_scale"]
        for method in ("minmax", "percentile")
    ]
    assert scales == pytest.approx([1e4 / 255, 7.5 / 255], rel=0.1)


def test_memory_does_not_grow_with_the_data():
    def peak(count):
        tracemalloc.start()
        tw.quantize(product(sample([256, 4])), samples([1024, 256], count), method="percentile")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    tw.quantize(product(sample([256, 4])), samples([1024, 256], 1))
    assert peak(40) < peak(3) + 2**20


@pytest.mark.parametrize("calibrated", [True, False])
def test_excluded_nodes_stay_float(calibrated):
    quantized = tw.quantize(network(), samples() if calibrated else None, exclude=["Conv:c", "Gemm:y"])
    assert product_types(quantized) == ["float32", "uint8", "float32"]
    assert np.array_equal(constants(quantized)["w1"], constants(network())["w1"])


@pytest.mark.parametrize("calibrated", [True, False])
def test_gemm_options_shared_weights_and_tables(calibrated):
    body = """e = Gather(w, ids)  t = Transpose(e)  g = Gemm<transA = 1, alpha = 0.5, beta = 2.0>(t, v, b)
        a = Add(g, x)  y = Gemm<transB = 1>(a, w)"""
    source = product(sample([24, 24]), body, v=sample([24, 24], seed=1), b=sample([24], seed=2))
    source.graph.input.append(helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, ["n"]))
    feeds = {"x": sample([5, 24]), "ids": np.int64([0, 3, -1, 23, 7])}
    quantized = tw.quantize(source, [feeds] if calibrated else None)
    check(quantized, source, feeds)
    assert not {"w", "v"} & constants(quantized).keys()


def test_a_batch_of_sequences_is_multiplied_in_integers():
    constants = {"w": sample([16, 32]), "b": sample([32], seed=1), "v": sample([32, 16], seed=2) / 9}
    body = "p = MatMul(x, w)  h = Add(p, b)  g = Gelu(h)  q = MatMul(g, v)  y = Add(q, x)"
    source = declared(model_of(body, {"x": (np.float32, ["n", "length", 16])}, **constants), 3)
    check(quantized := tw.quantize(source, samples([2, 9, 16])), source, next(samples([2, 9, 16])))
    assert product_types(quantized) == ["uint8"] * 2


def test_layers_in_subgraphs_are_quantized_dynamically():
    body = """y = If<then_branch = a () => (float[n, 8] p) { p = MatMul(x, w) },
                     else_branch = b () => (float[n, 8] q) { m = Neg(x)  q = MatMul(m, w) }>(c)"""
    source = product(sample([16, 8]), body)
    source.graph.input.append(helper.make_tensor_value_info("c", onnx.TensorProto.BOOL, []))
    feeds = {"x": sample([3, 16]), "c": np.array(False)}
    # ONNX Runtime's exact mode does not reach weights that a subgraph reads from outside.
    check(quantized := tw.quantize(source, [feeds], reduce_range=True), source, feeds)
    assert [x.dtype for x in constants(quantized).values() if x.ndim == 2] == [np.int8]


def test_an_old_model_with_external_data_and_weights_among_its_inputs(tmp_path):
    source = product(sample([32, 32]), "p = MatMul(x, w)  y = Softmax<axis = 1>(p)")
    source.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [32, 32]))
    source.ir_version, source.opset_import[0].version = 3, 8
    whole, feeds = onnx.load_from_string(source.SerializeToString()), {"x": sample([3, 32]) / 5}
    onnx.save(source, tmp_path / "old.onnx", save_as_external_data=True)
    check(quantized := tw.quantize(tmp_path / "old.onnx", [feeds]), whole, feeds)
    assert [each.name for each in quantized.graph.input] == ["x"]
    assert "Flatten" not in [node.op_type for node in quantized.graph.node]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "calibration data is empty"),
        ({"calibration": {"x": 1}}, r"an iterable of dicts, as in \[feeds\], not a dict"),
        ({"calibration": [{"x": sample([1, 4])}, {"x": sample([1, 5])}]}, r"sample 1: input 'x' has shape \(1, 5\)"),
        ({"calibration": [{"x": np.float32([[0, 1, np.nan, 2]])}]}, "sample 0: the tensor 'x' is not finite"),
        ({"method": "entropy"}, "'minmax' or 'percentile', not 'entropy'"),
        ({"method": "percentile"}, "needs calibration data"),
        ({"percentile": 99}, "needs the method 'percentile'"),
        ({"calibration": [], "method": "percentile", "percentile": 0.999}, "above 50 and at most 100"),
        ({"exclude": ["MatMul:z"]}, "no node named 'MatMul:z'\nhint: did you mean 'MatMul:y'"),
        ({"exclude": "MatMul:y"}, "a list of node names"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.quantize(product(sample([4, 4])), **options)


@pytest.mark.parametrize(
    "damage",
    [
        "k = Identity()",
        "k = MatMul(x)",
        "k = Gather(w, x, x)",
        'k = Gemm<alpha = "two">(x, w)',
        "c = Conv(x, w)  k = BatchNormalization(c, w)",
    ],
)
def test_a_damaged_node_is_named(damage):
    with pytest.raises(tw.ModelError, match=r"the node '\w+:k' of the model is invalid"):
        tw.quantize(product(sample([4, 4]), f"{damage}  y = MatMul(x, w)"))


def test_a_cycle_in_a_subgraph_is_no_constant():
    body = """y = If<then_branch = a () => (float[n, 4] p) { u = Identity(v)  v = Identity(u)  p = MatMul(x, u) },
                     else_branch = b () => (float[n, 4] q) { q = Neg(x) }>(c)"""
    with pytest.raises(tw.ModelError, match="nothing to quantize"):
        tw.quantize(product(sample([4, 4]), body, c=True))


def test_a_quantized_model_has_nothing_to_quantize():
    with pytest.raises(tw.ModelError, match="nothing to quantize"):
        tw.quantize(tw.quantize(product(sample([4, 4]))))


@pytest.fixture
def command(tmp_path, monkeypatch):
    """In a folder with a model whose second layer suffers from an outlier that the first makes, and three samples."""
    monkeypatch.chdir(tmp_path)
    w, v = sample([16, 16]), sample([16, 4], seed=1)
    w[:, 0], v[0] = 300 * w[:, 0], 0
    onnx.save(product(w, "p = MatMul(x, w)  y = MatMul(p, v)", v=v), "model.onnx")
    (tmp_path / "data" / "third").mkdir(parents=True)
    np.save("data/first.npy", sample([9, 16]))
    np.savez("data/second.npz", x=sample([2, 16], seed=1))
    np.save("data/third/x.npy", sample([4, 16], seed=2))
    (tmp_path / "data" / "README.md").write_text("notes")
    return lambda *arguments: invoke("quantize", "model.onnx", *arguments)


def test_the_command_lists_the_worst_layer_first(command):
    lines = command("data").stdout.splitlines()
    (worst, _, large, _), (best, _, small, _) = map(str.split, lines[1:3])
    assert (worst, best) == ("MatMul:y", "MatMul:p")
    assert float(large[:-1]) > 30 > 2 > float(small[:-1]) > 0
    assert lines[-2].startswith("Output y: ")
    assert lines[-1].startswith("Saved to model-int8.onnx, calibrated on 3 samples")
    assert product_types(onnx.load("model-int8.onnx")) == ["uint8", "uint8"]
    lines = command("data", "--exclude", worst, "--save", "better.onnx", "--percentile", "100").stdout.splitlines()
    assert float(lines[-2].split()[2][:-1]) < 2
    assert product_types(onnx.load("better.onnx")) == ["uint8", "float32"]


def test_the_command_without_data_is_dynamic(command):
    assert "with dynamic activations" in command().stdout
    assert "DynamicQuantizeLinear" in [node.op_type for node in onnx.load("model-int8.onnx").graph.node]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--save", "model.onnx"], "would overwrite the model"),
        (["--save", "link.onnx"], "would overwrite the model"),
        (["data", "--save", "data/first.npy"], "would overwrite the model or an input"),
        (["--save", "nowhere/a.onnx"], "there is no folder nowhere"),
        (["nowhere"], "there is no folder nowhere"),
        (["empty"], "holds no inputs"),
        (["wrong"], "wrong/a.npy: input 'x' has shape (3,)"),
    ],
)
def test_the_command_refuses_and_writes_nothing(command, tmp_path, arguments, message):
    (tmp_path / "link.onnx").symlink_to("model.onnx")
    for name in ("empty", "wrong"):
        (tmp_path / name).mkdir()
    np.save("wrong/a.npy", sample([3]))

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before, result = files(), command(*arguments)
    assert (result.exit_code, files()) == (2, before)
    assert message in result.stderr
