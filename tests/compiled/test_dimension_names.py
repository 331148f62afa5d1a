"""A dimension's name is a hint, and a declared scalar takes an array of one element, as in ONNX Runtime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from fault_cases import build, f32, floats, i64
from peer_checks import by_onnxruntime
from tilework.compat import onnxruntime as compat
from tilework.compiler import driver

SCORES = build("""(float[batch,length,8] q, float[batch,length,8] k) => (float[batch,?,?] y) {
    t = Transpose<perm = [0, 2, 1]>(k)
    y = MatMul(q, t)
}""")
SUM = build("(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")


@pytest.fixture
def compiles(monkeypatch, tmp_path) -> list:
    """Every graph that is compiled during the test."""
    found, compile_plan = [], driver.compile_plan
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    monkeypatch.setattr(driver, "compile_plan", lambda *given: found.append(given[0]) or compile_plan(*given))
    return found


def check_scores(run, queries: int, keys: int) -> None:
    q, k = floats(2, queries, 8), floats(2, keys, 8, seed=1)
    assert_allclose(run({"q": q, "k": k}), q @ k.swapaxes(1, 2), atol=1e-5)


@pytest.mark.parametrize("shapes", [None, {"batch": 2}])
def test_one_more_plan_serves_all_sizes_that_differ_and_is_cached(compiles, shapes):
    for _ in range(2):
        model = tw.compile(SCORES, shapes=shapes)
        for sizes in [(3, 3), (1, 7), (5, 2), (4, 4), (9, 1), (0, 3)]:
            check_scores(lambda feeds, model=model: model.run(feeds)["y"], *sizes)
        assert len(compiles) == 2
        assert [info.shape[1] for info in model.inputs] == ["length", "length"]


def test_through_the_interface_of_onnxruntime():
    session = compat.InferenceSession(SCORES.SerializeToString())
    check_scores(lambda feeds: session.run(None, feeds)[0], 1, 7)


def test_a_size_that_was_fixed_is_no_hint():
    with pytest.raises(tw.InputError, match=r"takes \(batch, 3, 8\)"):
        tw.compile(SCORES, shapes={"length": 3}).run({"q": floats(1, 3, 8), "k": floats(1, 4, 8)})


def test_axes_of_one_input_and_the_sizes_that_are_read_from_them(compiles):
    model = tw.compile(build("(float[n,n,n] x) => (y, z) { y = Transpose(x) z = Shape(x) }"))
    for shape in [(2, 2, 3), (2, 3, 4), (5, 4, 4), (3, 2, 3), (2, 2, 2)]:
        y, z = model.run({"x": floats(*shape)}).values()
        assert_array_equal(y, floats(*shape).T)
        assert_array_equal(z, shape)
    assert len(compiles) == 3


def test_sizes_that_the_graph_needs_equal_are_refused_without_compiling(compiles):
    model = tw.compile(SUM)
    with pytest.raises(tw.InputError, match=r"(?s)\(3,\) and \(5,\) do not broadcast.*'a' has made n 3"):
        model.run({"a": floats(3), "b": floats(5)})
    assert len(compiles) == 1
    for a, b in [(1, 5), (4, 4), (1, 3), (6, 1)]:
        assert_array_equal(model.run({"a": floats(a), "b": floats(b)})["y"], floats(a) + floats(b))
    with pytest.raises(tw.InputError, match="do not broadcast"):
        model.run({"a": floats(3), "b": floats(5)})


def test_a_graph_that_needs_them_to_differ():
    text = (
        "(float[n] past, float[1] new, float[n] mask) => (y) { all = Concat<axis = 0>(past, new) y = Mul(all, mask) }"
    )
    model = tw.compile(build(text))
    for n in (3, 8):
        found = model.run({"past": floats(n), "new": f32([2]), "mask": floats(n + 1)})["y"]
        assert_array_equal(found, np.append(floats(n), f32(2)) * floats(n + 1))


def test_one_element_counts_as_a_scalar_where_its_axis_would_not_do():
    text = "(float[2] x, float r) => (y) { u = Unsqueeze(r, first) y = Concat<axis = 0>(x, u) }"
    assert_array_equal(tw.compile(build(text, first=i64([0]))).run({"x": [1, 2], "r": [3]})["y"], [1, 2, 3])


def test_an_axis_that_would_not_do_is_tried_once(monkeypatch):
    text = "(float[n] x, float r) => (y) { u = Unsqueeze(r, first) y = Concat<axis = 0>(x, u) }"
    model = tw.compile(build(text, first=i64([0])))
    model.run({"x": [1, 2], "r": [3]})
    monkeypatch.setattr("tilework.importer.models.import_model", lambda *_, **__: pytest.fail("it was read again"))
    assert_array_equal(model.run({"x": [1, 2, 3], "r": [4]})["y"], [1, 2, 3, 4])


def test_a_merged_decoder_takes_a_dummy_cache(compiles):
    source = build("""(float[batch,n,4] x, float[batch,n,4] past, bool[1] cached) => (float[?,?,4] y) {
        new = Neg(x)
        all = If<then_branch = a () => (float[?,?,4] p) { p = Concat<axis = 1>(past, new) },
                 else_branch = b () => (float[?,?,4] q) { q = Abs(new) }>(cached)
        y = Relu(all)
    }""")
    model, counts = tw.compile(source), []
    for batch, length in [(2, 5), (3, 6), (4, 9)]:
        feeds = {"x": floats(batch, length, 4), "past": floats(1, 0, 4), "cached": np.array([False])}
        for _ in range(3):
            assert_array_equal(y := model.run(feeds)["y"], by_onnxruntime(source, feeds)[0], strict=True)
            feeds = {"x": floats(batch, 1, 4), "past": y, "cached": np.array([True])}
        counts.append(len(compiles))
    assert counts[1] == counts[2]  # by then every size has been seen to vary
    with pytest.raises(tw.InputError, match="cannot join"):
        model.run(feeds | {"x": floats(2, 1, 4)})


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        ("y = Neg(r)", [(1,), (), (1, 1)]),
        ("y = Mul(x, r)", [(1,), (1, 1)]),
        ("y = Range(zero, r, one)", [(1,), ()]),
        ("u = Unsqueeze(r, first) y = Clip(u, zero, r)", [(1,)]),
    ],
)
def test_a_scalar_takes_one_element(body, shapes):
    source = build(f"(float[3] x, float r) => (y) {{ {body} }}", zero=f32(0), one=f32(1), first=i64([0]))
    model = tw.compile(source)
    for shape in shapes:
        feeds = {"x": floats(3), "r": np.full(shape, 4, np.float32)}
        assert_array_equal(model.run(feeds)["y"], by_onnxruntime(source, feeds)[0], strict=True)
    with pytest.raises(tw.InputError, match=r"'r' has shape \(2,\), but the model takes \(\)"):
        model.run({"x": floats(3), "r": floats(2)})
