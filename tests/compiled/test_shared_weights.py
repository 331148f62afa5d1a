"""A model keeps one copy of each packed weight, however many of its plans and blocks use it."""

import weakref

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import tilework as tw
from fault_cases import build, floats
from tilework.executor import weights

W, V = floats(256, 256) / 16, floats(256, 256, seed=1) / 16


@pytest.fixture
def held(monkeypatch):
    """A function that gives the bytes of weights on the device, in units of one matrix."""
    chunks, chunk = weakref.WeakSet(), weights.Chunk
    monkeypatch.setattr(weights, "Chunk", lambda memory: (chunks.add(made := chunk(memory)), made)[1])
    return lambda: round(sum(each.memory.size for each in chunks) / W.nbytes)


def test_a_second_plan_adds_no_weights_and_closing_frees_them(held):
    text = "(float[n,256] x, float[k,256] e) => (y) { h = MatMul(x, w) p = MatMul(h, v) y = Add(p, e) }"
    for _ in range(2):  # from the compiler, then from the cache
        model, x = tw.compile(build(text, w=W, v=V)), floats(5, 256)
        for e in (x, x[:1], x):  # the second needs a plan that broadcasts
            assert_allclose(model.run({"x": x, "e": e})["y"], x @ W @ V + e, atol=1e-4)
            assert held() == 2
        assert len(model._open()[0].variants.plans) == 2
        model.close()
        assert held() == 0


def test_branches_share_what_they_have_in_common_and_keep_the_rest(held):
    text = """(float[n,256] x, bool c) => (y) { y = If(c) <
        then_branch = a () => (p) { p = MatMul(x, w) },
        else_branch = b () => (q) { h = MatMul(x, v) q = MatMul(h, w) }> }"""
    model, x = tw.compile(build(text, w=W, v=V)), floats(5, 256)
    assert_allclose(model.run({"x": x, "c": True})["y"], x @ W, atol=1e-4)
    assert_allclose(model.run({"x": x, "c": False})["y"], x @ V @ W, atol=1e-4)
    assert held() == 2


def test_weights_that_differ_only_in_the_middle_stay_apart(held):
    other = W.copy()
    other[100:150] = 0
    text = """(float[n,256] x, bool c) => (y) { y = If(c) <
        then_branch = a () => (p) { p = MatMul(x, w) }, else_branch = b () => (q) { q = MatMul(x, v) }> }"""
    model, x = tw.compile(build(text, w=W, v=other)), floats(5, 256)
    for c in (True, False):
        assert_allclose(model.run({"x": x, "c": np.array(c)})["y"], x @ (W if c else other), atol=1e-4)
    assert held() == 2


def test_layers_with_tied_parameters_keep_them_once(held):
    text = (
        "(float[n,256] x) => (y) { a = MatMul(x, w) b = MatMul(a, v) c = MatMul(b, w) d = Add(c, e) y = MatMul(d, v) }"
    )
    model, x = tw.compile(build(text, w=W, v=V, e=floats(256))), floats(5, 256)
    assert_allclose(model.run({"x": x})["y"], (x @ W @ V @ W + floats(256)) @ V, atol=1e-3)
    assert held() == 2


def test_a_later_plan_refuses_external_weights_that_have_changed(tmp_path):
    text = "(float[n,256] x, float[k,256] e) => (y) { h = MatMul(x, w) y = Add(h, e) }"
    onnx.save(build(text, w=W), path := tmp_path / "m.onnx", save_as_external_data=True, location="data")
    cold, warm, x = tw.compile(path), tw.compile(path), floats(5, 256)
    (tmp_path / "data").write_bytes(V.tobytes())
    for model in (cold, warm):
        with pytest.raises(tw.InputError, match="data has changed since the model was loaded"):
            model.run({"x": x, "e": x[:1]})
    (tmp_path / "data").write_bytes(W.tobytes())
    assert_allclose(warm.run({"x": x, "e": x[:1]})["y"], x @ W + x[:1], atol=1e-4)
