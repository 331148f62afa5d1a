"""Matmuls, convs and attention read their narrow factors directly, and sum in the accumulator's type."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from graph_checks import operations
from small_models import convolve, model_of, sample, softmax
from tilework.core.errors import ModelError
from tilework.core.options import Precision
from tilework.graph import nodes
from tilework.graph.evaluate import evaluate, evaluate_node
from tilework.graph.passes import optimize
from tilework.importer import import_model

f16, bf16, f32 = np.float16, ml_dtypes.bfloat16, np.float32
ON_GPU = Precision(device_multiplies_halves=True)


def value_of(node):
    return evaluate_node(node, [x.value for x in node.operands], {})


def constant(shape, dtype, seed=0):
    return nodes.Const((300 * sample(shape, seed=seed)).astype(dtype))  # so that the products overflow float16


def optimized(body, precision, dtype=f32, shape=(4, 8), **constants):
    graph = import_model(model_of(body, {"x": (dtype, list(shape))}, **constants))
    return optimize(replace(graph, precision=precision), activations=np.dtype(np.uint8))


def factor_types(graph):
    return [[x.dtype for x in node.factors] for node in graph.nodes() if isinstance(node, nodes.MatMulLike)]


@pytest.mark.parametrize("types", [(f16, f16), (f32, f16), (f32, bf16), (bf16, f32), (bf16, f16)])
def test_16_bit_factors_are_widened_exactly_and_summed_in_float32(types):
    a, b = constant([3, 40], types[0]), constant([40, 5], types[1], seed=1)
    np.testing.assert_array_equal(value_of(nodes.MatMul(a, b)), a.value.astype(f32) @ b.value.astype(f32), strict=True)

    x, w = constant([1, 2, 5, 5], types[0]), constant([3, 2, 3, 3], types[1], seed=1)
    conv = nodes.Conv(x, w, nodes.Window((3, 3), (1, 1), (1, 1), (1, 1), (5, 5)), 1, nodes.Const(np.zeros((), x.dtype)))
    expected = convolve(x.value.astype(np.float64), w.value.astype(np.float64), [1, 1], [1, 1], [1] * 4)
    assert conv.dtype == f32
    np.testing.assert_allclose(value_of(conv), expected, atol=1e-6 * abs(expected).max())


def test_attention_of_halves_keeps_its_scores_in_float32():
    q, k, v = (constant([2, 5, 8], f16, seed) for seed in range(3))
    wide = [x.value.astype(np.float64) for x in (q, k, v)]
    found = value_of(nodes.Attention(q, k, v, 1e-5))
    assert found.dtype == f32
    np.testing.assert_allclose(found, softmax(wide[0] @ wide[1].swapaxes(1, 2) * 1e-5) @ wide[2], atol=1e-3)


@pytest.mark.parametrize("types", [(f16, np.float64), (f16, np.int8), (np.int16, np.int16), (np.int8, np.int32)])
def test_factors_with_no_accumulator_are_refused(types):
    with pytest.raises(ModelError, match=f"cannot multiply {np.dtype(types[0])} by {np.dtype(types[1])}"):
        nodes.MatMul(*(nodes.Const(np.ones((2, 2), dtype)) for dtype in types))


@pytest.mark.parametrize(
    ("precision", "types", "steps"),
    [
        (Precision("f16"), [f32, f16], []),
        (Precision("bf16"), [f32, bf16], []),
        (replace(ON_GPU, name="f16"), [f16, f16], ["Cast"]),
        (replace(ON_GPU, name="bf16"), [f32, bf16], []),
    ],
)
@pytest.mark.parametrize(("op", "x_shape", "w_shape"), [("MatMul", [4, 8], [8, 6]), ("Conv", [1, 2, 5], [3, 2, 2])])
def test_a_precision_leaves_no_widening_in_front_of_a_matmul(precision, types, steps, op, x_shape, w_shape):
    graph = optimized(f"y = {op}(x, w)", precision, shape=x_shape, w=sample(w_shape))
    assert factor_types(graph) == [types]
    assert operations(graph) == [*steps, op]


@pytest.mark.parametrize(
    ("precision", "weights", "expected"),
    [
        (ON_GPU, f32(sample([4, 6], f16)), f16),
        (replace(ON_GPU, name="f32"), f32(sample([4, 6], f16)), f16),
        (ON_GPU, sample([4, 6]), f32),  # float16 would round them
        (Precision(), f32(sample([4, 6], f16)), f32),  # a CPU gains nothing
    ],
)
def test_a_gpu_multiplies_halves_only_where_that_rounds_nothing(precision, weights, expected):
    graph = optimized("s = Cast<to = 1>(x) t = Transpose(s) y = MatMul(t, w)", precision, f16, w=weights)
    assert factor_types(graph) == [[expected, expected]]
    x = sample([4, 8], f16)
    np.testing.assert_allclose(evaluate(graph, {"x": x})["y"], np.float64(x).T @ weights, atol=1e-6)
