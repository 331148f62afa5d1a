"""A slice moves in front of the matmuls whose other rows nothing reads, and no result changes."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tilework as tw
from fault_cases import build, floats, i64
from graph_checks import checked
from tilework.graph.nodes import Attention, MatMul

CONSTANTS = {
    **{"w": floats(8, 8, seed=1), "v": floats(8, 8, seed=2), "gain": floats(8, seed=3), "places": floats(6, 8, seed=4)},
    **{"first": i64(0), "last": i64(-1), "zero": i64([0]), "one": i64([1]), "two": i64([2]), "four": i64([4])},
    **{"flat": i64([-1, 8]), "cube": i64([2, 6, 8]), "halves": i64([2, 12, 4]), "scores": floats(6, 6, seed=5)},
}
LAYER = """q = MatMul(x, w) k = MatMul(x, v) a = Attention<q_num_heads = 2, kv_num_heads = 2{}>(q, k, x{})
    r = Add(a, x) n = LayerNormalization(r, gain) p = MatMul(n, v) g = Gelu(p) z = Add(g, n)"""


def model_of(body, shape="2,6,8", outputs="y"):
    return build(f"(float[{shape}] x) => ({outputs}) {{ {body} }}", opset=23, **CONSTANTS)


def rows(graph):
    """The rows that each matmul or attention computes, in all of its batch."""
    return sorted(np.prod(x.shape[:-1]) for x in graph.nodes() if isinstance(x, MatMul | Attention))


@pytest.mark.parametrize(
    ("body", "computed"),
    [
        ("p = MatMul(x, w) y = Gather<axis = 1>(p, last)", [2]),
        ("p = MatMul(x, w) y = Gather<axis = 0>(p, last)", [6]),
        ("p = MatMul(x, w) a = Add(p, places) s = Softmax(a) y = Slice(s, two, four, one)", [4]),
        ("p = MatMul(x, w) t = Transpose<perm = [1, 2, 0]>(p) y = Gather(t, last)", [2]),
        ("p = MatMul(x, w) m = ReduceMax(p, two) y = Gather<axis = 1>(m, last)", [2]),
        ("f = Reshape(x, flat) p = MatMul(f, w) c = Reshape(p, cube) y = Gather(c, last)", [6]),
        ("p = MatMul(x, w) h = Reshape(p, halves) y = Slice(h, two, four, one)", [2]),
        # These need rows beyond the slice, or no run of whole rows.
        ("p = MatMul(x, w) s = Softmax<axis = 1>(p) y = Gather<axis = 1>(s, last)", [12]),
        ("p = MatMul(x, w) n = LayerNormalization<axis = 1>(p, places) y = Gather<axis = 1>(n, last)", [12]),
        ("p = MatMul(x, w) m = ReduceMax(p, one) d = Sub(p, m) y = Gather<axis = 1>(d, last)", [12]),
        ("p = MatMul(x, w) a = Gather<axis = 1>(p, first) b = Gather<axis = 1>(p, last) y = Sub(a, b)", [12]),
        ("p = MatMul(x, w) h = Reshape(p, halves) y = Slice(h, one, two, one)", [12]),
        ("f = Reshape(x, flat) p = MatMul(f, w) c = Reshape(p, cube) y = Gather<axis = 1>(c, last)", [12]),
        ("p = MatMul(x, w) y = Slice(p, zero, four, one, two)", [12]),
    ],
)
def test_the_rows_that_are_computed(body, computed):
    assert rows(checked(model_of(body), x=floats(2, 6, 8))) == computed


def test_an_output_is_computed_whole():
    model = model_of("p = MatMul(x, w) y = Gather<axis = 1>(p, last)", outputs="y, p")
    assert rows(checked(model, x=floats(2, 6, 8))) == [12]


@pytest.mark.parametrize("options", [("", ""), (", is_causal = 1", ""), ("", ", scores")], ids=str)
@pytest.mark.parametrize("token", ["first", "last"])
def test_a_last_layer_needs_every_token_only_for_its_keys(options, token):
    model = model_of(f"{LAYER.format(*options)} y = Gather<axis = 1>(z, {token})")
    assert rows(checked(model, x=floats(2, 6, 8))) == [2, 2, 4, 12]


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("token", ["first", "last"])
def test_a_token_of_a_sequence_of_any_length(causal, token):
    model = model_of(f"{LAYER.format(f', is_causal = {causal}', '')} y = Gather<axis = 1>(z, {token})", "b,s,8")
    assert sum(x.shape[-2] == 1 for x in checked(model, x=floats(2, 6, 8)).nodes() if isinstance(x, MatMul)) == 2
    compiled = tw.compile(model)
    for shape in (1, 1, 8), (3, 2, 8), (2, 70, 8):
        feeds = {"x": floats(*shape)}
        np.testing.assert_allclose(compiled.run(feeds)["y"], ReferenceEvaluator(model).run(None, feeds)[0], 1e-3, 1e-4)
    with pytest.raises(tw.InputError, match="out of range for an axis of size 0 in the node 'Gather:y'"):
        compiled.run({"x": floats(2, 0, 8)})
