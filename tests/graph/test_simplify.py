"""Simplification keeps results, and leaves the forms that later passes match."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fault_cases import build, f32, floats, i64
from graph_checks import assert_outputs, checked, operations, optimized
from tilework.core import dtypes
from tilework.graph.builder import Tensor, constant
from tilework.graph.graph import Graph
from tilework.graph.nodes import Const, Input
from tilework.graph.passes import optimize


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("a = Transpose(x) y = Transpose(a)", []),
        ("y = Transpose(x)", ["Transpose"]),
        ("a = Flatten<axis = 0>(x) y = Reshape(a, square)", []),
        ("y = Mul(one, x)", []),
        ("y = Div(x, four)", ["mul"]),
        ("y = Div(x, three)", ["div"]),
        ("a = Cast<to = 11>(x) y = Cast<to = 1>(a)", []),
        ("a = Cast<to = 10>(x) y = Cast<to = 1>(a)", ["Cast", "Cast"]),
        ("a = Sin(x) b = Sin(x) y = Add(a, b)", ["sin", "add"]),
        ("a = Softmax<axis = 0>(x) b = Softmax<axis = 1>(x) y = Add(a, b)", ["Softmax", "Softmax", "add"]),
        ("a = Expand(x, cube) b = Sin(a) y = Transpose(b)", ["sin", "Reshape", "Transpose", "Broadcast"]),
        ("y = Gather(x, last)", ["Slice", "Reshape"]),
    ],
)
def test_what_is_left(body, left):
    constants = {"one": f32(1), "three": f32(3), "four": f32(4), "square": i64([3, 3]), "cube": i64([2, 3, 3])}
    model = build(f"(float[3,3] x) => (float[] y) {{ {body} }}", last=i64(-1), **constants)
    assert sorted(operations(checked(model, x=floats(3, 3)))) == sorted(left)


def test_a_large_broadcast_constant_stays_small():
    graph = optimized(build("() => (float[] y) { a = ConstantOfShape(s) y = Cos(a) }", s=i64([900, 900])))
    assert [node.value.size for node in graph.nodes() if isinstance(node, Const)] == [1]
    assert_outputs(graph, {}, [np.ones((900, 900), np.float32)])


def test_merged_nodes_keep_both_origins():
    graph = optimized(build("(float[3] x) => (float[3] a, float[3] b) { a = Sin(x) b = Sin(x) }"))
    assert graph.outputs["a"].origin == ("Sin:a", "Sin:b")


@given(st.data())
def test_any_chain_of_views_keeps_its_meaning(data):
    x = expected = floats(2, 1, 3, 4)
    source = Input("x", dtypes.float32, x.shape)
    tensor = Tensor(source)
    for step in data.draw(st.lists(st.sampled_from("rrttsbm"), max_size=7)):
        axis = data.draw(st.integers(0, expected.ndim - 1))
        if step == "r":
            shape = [expected.size]
            for factor in data.draw(st.lists(st.sampled_from([1, 2, 3, 4]), max_size=3)):
                shape[-1:] = [factor, shape[-1] // factor] if shape[-1] % factor == 0 else shape[-1:]
            tensor, expected = tensor.reshape(shape), expected.reshape(shape)
        elif step == "t":
            order = data.draw(st.permutations(range(expected.ndim)))
            tensor, expected = tensor.transpose(order), expected.transpose(order)
        elif step == "s":
            picked = range(expected.shape[axis])[data.draw(st.slices(expected.shape[axis]))] or range(1)
            tensor, expected = tensor.slice(axis, picked.start, len(picked), picked.step), expected.take(picked, axis)
        elif step == "b":
            shape = [2, *(3 if size == 1 else size for size in expected.shape)]
            tensor, expected = tensor.broadcast(shape), np.broadcast_to(expected, shape)
        else:
            tensor, expected = tensor * constant(floats(expected.shape[-1])), expected * floats(expected.shape[-1])
    assert_outputs(optimize(Graph((source,), {"y": tensor.node}), activations=dtypes.uint8), {"x": x}, [expected])
