"""A graph with named dimensions either answers a shape correctly or fails a shape guard, never anything else."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilework as tw
from fault_cases import build, conv2d, f32, floats, i64
from graph_checks import assert_outputs, checked, operations, optimized
from tilework import ModelError
from tilework.graph.evaluate import evaluate
from tilework.importer import import_model


def holds(graph, **dimensions: int) -> bool:
    return all(each.holds(dimensions) for each in graph.guards)


def graph_for(model, **dimensions: int):
    """Pick a graph as a compiled model does: the general one if its shape guards hold, or else one for these sizes."""
    graph = optimized(model)
    return graph if holds(graph, **dimensions) else import_model(model, shapes=dimensions)


BOUNDS = st.integers(-40, 40) | st.sampled_from([2**63 - 1, -(2**63), 2**31 - 1])


@given(st.integers(0, 40), BOUNDS, BOUNDS, st.sampled_from([1, 2, 5, -1, -3]))
def test_slice(size, start, end, step):
    constants = {"a": i64([start]), "b": i64([end]), "axes": i64([0]), "c": i64([step])}
    model = build("(float[n] x) => (float[?] y) { y = Slice(x, a, b, axes, c) }", **constants)
    x = f32(range(size))
    # Unlike Python, ONNX clamps a backward slice's start to the first element. To ONNX Runtime, INT_MAX is no end.
    stop = None if end in (2**31 - 1, 2**63 - 1) else end
    assert_outputs(graph_for(model, n=size), {"x": x}, [x[max(start, -size) : stop : step]])


@given(st.integers(5, 20), st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.integers(0, 2))
def test_conv_sizes(size, taps, stride, dilation, pad):
    x, w = floats(2, 4, size, 6), floats(6, 2, taps, taps, seed=1)
    geometry = f"strides = {[stride] * 2}, dilations = {[dilation] * 2}, pads = {[pad] * 4}, group = 2"
    graph = optimized(build(f"(float[b,4,h,w] x) => (float[] y) {{ y = Conv<{geometry}>(x, k) }}", k=w))
    assert_outputs(graph, {"x": x}, [conv2d(x, w, 2, pads=[pad] * 4, stride=stride, dilation=dilation)])


@given(
    st.integers(4, 15),
    st.integers(2, 4),
    st.integers(1, 5),
    st.sampled_from(['auto_pad = "SAME_UPPER"', 'auto_pad = "SAME_LOWER"', "ceil_mode = 1, pads = [1, 1]"]),
    st.sampled_from(["MaxPool", "AveragePool"]),
)
def test_pools_agree_with_their_fixed_size_form(size, taps, stride, padding, pool):
    call = f"{pool}<kernel_shape = [{taps}], strides = [{stride}], {padding}>(x)"
    model, feeds = build(f"(float[1,2,n] x) => (float[] y) {{ y = {call} }}"), {"x": floats(1, 2, size)}
    assert_outputs(optimized(model), feeds, [evaluate(import_model(model, shapes={"n": size}), feeds)["y"]])


@given(st.integers(1, 4), st.integers(1, 9))
def test_computed_shapes_need_no_guard(batch, length):
    model = build(
        """(float[b,s,6] x) => (float[] heads, int64[] positions) {
            front = Shape<end = 2>(x)
            target = Concat<axis = 0>(front, rest)
            heads = Reshape(x, target)
            is_free = Equal(front, minus_one)
            wanted = Where(is_free, one, front)
            length = Gather(front, one)
            steps = Range(zero, length, one)
            positions = Expand(steps, wanted)
        }""",
        rest=i64([-1, 3]),
        minus_one=i64(-1),
        zero=i64(0),
        one=i64(1),
    )
    assert checked(model, x=floats(batch, length, 6)).guards == ()


@given(st.integers(1, 30), st.sampled_from(["Floor", "Ceil"]))
def test_sizes_pass_through_floats_and_open_comparisons(size, rounding):
    model = build(
        f"""(float[n] x) => (float[] y) {{
            n = Shape(x)
            real = Cast<to = 1>(n)
            third = Div(real, three)
            rounded = {rounding}(third)
            whole = Cast<to = 7>(rounded)
            is_short = Less(n, five)
            count = Where(is_short, n, whole)
            y = ConstantOfShape(count)
        }}""",
        three=f32(3),
        five=i64(5),
    )
    count = size if size < 5 else int(getattr(np, rounding.lower())(size / 3))
    assert holds(import_model(model), n=size) == (size >= 5)
    assert_outputs(graph_for(model, n=size), {"x": floats(size)}, [np.zeros(count, np.float32)])


def test_sizes_that_meet_are_assumed_equal():
    model = build("(float[m] a, float[n] b) => (float[] y) { s = Add(a, b) y = Mul(s, b) }")
    graph = checked(model, a=floats(3), b=floats(3, seed=1))
    assert len(graph.guards) == 1
    assert not holds(graph, m=3, n=1)
    assert_outputs(graph_for(model, m=3, n=1), {"a": f32([1, 2, 3]), "b": f32([2])}, [f32([6, 8, 10])])
    with pytest.raises(ModelError, match=r"'Add:s': shapes \(3,\) and \(2,\) do not broadcast"):
        graph_for(model, m=3, n=2)


def test_a_position_table_serves_every_length_that_it_holds():
    body = "n = Shape(x) part = Slice(table, zero, n) y = Add(x, part)"
    graph = optimized(build(f"(float[n] x) => (float[n] y) {{ {body} }}", table=floats(512), zero=i64([0])))
    assert [holds(graph, n=n) for n in (0, 1, 512, 513)] == [True, True, True, False]
    assert operations(graph) == ["Slice", "add"]


def test_a_size_may_be_looked_up_in_a_table():
    body = "n = Shape(x) start = Sub(n, one) size = Slice(table, start, n) y = ConstantOfShape(size)"
    model = tw.compile(build(f"(float[n] x) => (y) {{ {body} }}", one=i64([1]), table=i64([5, 0, 7])))
    assert [len(model.run({"x": floats(n)})["y"]) for n in (1, 2, 3)] == [5, 0, 7]


def test_a_computed_zero_in_reshape_copies_a_size():
    model = build("(float[2,3] x, float[n,3] like) => (float[] y) { s = Shape(like) y = Reshape(x, s) }")
    x = floats(2, 3)
    assert_outputs(graph_for(model, n=0), {"x": x, "like": floats(0, 3)}, [x])


@pytest.mark.parametrize("size", [0, 1, 2])
def test_squeeze_without_axes_depends_on_the_size(size):
    x = floats(1, size)
    model = build("(float[1,n] x) => (float[] y) { y = Squeeze(x) }")
    assert_outputs(graph_for(model, n=size), {"x": x}, [x.squeeze()])
