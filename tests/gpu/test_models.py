"""Whole models and a user's kernels on CUDA and HIP."""

import numpy as np
import pytest

import tilework as tw
from graph_checks import optimized
from kernel_checks import check_casts, check_exact_ops
from small_models import assert_matches, compiled, sample, softmax
from tilework.cli.demo import FILES
from tilework.core import dtypes
from tilework.graph.evaluate import evaluate

pytestmark = pytest.mark.toolchain


@pytest.mark.parametrize(("precision", "name"), [("float32", "hip:0"), ("int8", "cuda:0")])
def test_a_trained_network_agrees_with_the_graph_evaluator(precision, name, open_gpu):
    open_gpu(name)
    model = tw.compile(FILES / f"{precision}.onnx")
    with np.load(FILES / "held_out.npz") as held_out:
        pictures, labels = held_out["pictures"][:5], held_out["labels"][:5]
    feeds = {model.inputs[0].name: pictures[:, None].astype(np.float32)}
    (found,) = model.run(feeds).values()
    (expected,) = evaluate(optimized(FILES / f"{precision}.onnx", dtypes.int8), feeds).values()
    assert_matches(found, expected)
    assert found.argmax(1).tolist() == labels.tolist()


def test_an_encoder_takes_any_length_and_reports_a_bad_index(gpu):
    body = """x = Gather(table, ids)  flipped = Transpose<perm = [0, 2, 1]>(x)  raw = MatMul(x, flipped)
        scores = Mul(raw, scale)  weights = Softmax(scores)  mixed = MatMul(weights, x)  p = MatMul(mixed, w)
        y = Add(p, x)"""
    table, w = sample([50, 16]), sample([16, 16], seed=1)
    model = compiled(body, {"ids": (np.int64, ["batch", "length"])}, table=table, w=w, scale=np.float32(0.25))
    with pytest.raises(tw.InputError, match="index 50 is out of range"):
        model.run({"ids": np.array([[1, 50], [2, 3]])})
    for shape in [(2, 2), (3, 37), (2, 2)]:
        ids = sample(shape, np.int64) % 50
        x = table[ids].astype(np.float64)
        assert_matches(model.run({"ids": ids})["y"], softmax(x @ x.swapaxes(1, 2) / 4) @ x @ w + x)


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.uint64, dtypes.float16, dtypes.float64], ids=str)
def test_scalar_operations_at_extreme_values(gpu, dtype):
    check_exact_ops(dtype, (64,))
    check_casts(dtype, (64,))
