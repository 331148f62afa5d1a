"""Recurrent layers whose hidden units are shared among threads, with weights of floats or of bytes."""

import os

import numpy as np
import pytest

import tilework as tw
from peer_checks import by_onnxruntime, make
from small_models import sample
from tilework.graph.evaluate import evaluate
from tilework.importer import import_model

on_cpu = pytest.mark.skipif(os.environ.get("TILEWORK_DEVICE", "cpu") != "cpu", reason="a GPU has no ordered launch")
OPEN = {"x": ("t", "n", 6), "lengths": "n"}


def ragged(batch: int) -> dict:
    return {"x": sample((7, 5, 6))[:, :batch].copy(), "lengths": np.int32([7, 1, 4, 7, 2][:batch])}


@on_cpu
@pytest.mark.parametrize(
    ("kind", "gates", "width", "options"), [("LSTM", 4, 190, ""), ("GRU", 3, 213, "linear_before_reset = 1,")]
)
def test_large_weights_are_shared_out_by_units(planned, kind, gates, width, options):
    shapes = {"w": (2, gates * width, 6), "r": (2, gates * width, width), "b": (2, 2 * gates * width)}
    constants = {name: sample(shape, seed=seed) / 8 for seed, (name, shape) in enumerate(shapes.items())}
    body = f'y, yh = {kind}<{options} direction = "bidirectional", hidden_size = {width}>(x, w, r, b, lengths)'
    model = make(body, ragged(5), constants, 14, OPEN)
    shared, alone = tw.compile(model, threads=2), tw.compile(model, threads=1)
    assert {each.is_ordered for each in planned if each.name == "recurrent_steps"} == {True}
    whole = alone.run(ragged(5))
    for found, wanted in zip(whole.values(), by_onnxruntime(model, ragged(5)), strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5)
    for batch in (1, 2, 5):
        np.testing.assert_array_equal(shared.run(ragged(batch))["y"], whole["y"][:, :, :batch])


def quantized_lstm(width: int, dtype, columns: tuple, feeds: dict, named: dict | None = None):
    """Its weights take 7 bits, since ONNX Runtime's sums can saturate with more."""
    rng, middle = np.random.default_rng(0), 100 if dtype == np.uint8 else 0
    constants = {
        name: rng.integers(middle - 63, middle + 64, (2, depth, 4 * width)).astype(dtype)
        for name, depth in (("w", 6), ("r", width))
    }
    constants |= {"s": rng.uniform(0.002, 0.004, (2, *columns)).astype(np.float32), "b": sample((2, 8 * width)) / 4}
    constants |= {"z": np.full((2, *columns), middle, dtype)}
    lengths = "lengths" if "lengths" in feeds else '""'
    body = f"""y, yh, yc = com.microsoft.DynamicQuantizeLSTM<hidden_size = {width}, direction = "bidirectional">
               (x, w, r, b, {lengths}, "", "", "", s, z, s, z)"""
    return make(body, feeds, constants, 14, named)


@pytest.mark.parametrize(("width", "dtype", "columns"), [(5, np.int8, (20,)), (70, np.uint8, ())])
def test_a_quantized_lstm_rounds_as_onnx_runtime_does(planned, width, dtype, columns):
    feeds = {"x": sample((4, 1, 6))}
    model = quantized_lstm(width, dtype, columns, feeds)
    results = tw.compile(model).run(feeds)
    assert [each.choice.node.weights.dtype for each in planned if each.name == "recurrent_steps"] == [np.int8] * 2
    for wanted in (by_onnxruntime(model, feeds), evaluate(import_model(model), feeds).values()):
        for found, each in zip(results.values(), wanted, strict=True):
            # A state that rounds the other way moves a few results. With no rounding at all, most would move by 1e-3.
            assert np.median(abs(found - each)) < 2e-6
            np.testing.assert_allclose(found, each, atol=5e-3)


def test_a_quantized_lstm_ignores_what_lies_past_a_rows_length():
    feeds = ragged(5)
    model = quantized_lstm(37, np.int8, (), feeds, OPEN)
    compiled = tw.compile(model)
    clean = compiled.run(feeds)["y"]
    np.testing.assert_allclose(clean, evaluate(import_model(model), feeds)["y"], atol=5e-3)
    feeds["x"][2:, 1] = np.nan
    np.testing.assert_array_equal(compiled.run(feeds)["y"], clean)


def test_a_quantized_lstm_is_exact_with_extreme_weights_for_one_row_and_for_several():
    """Without VNNI a product may saturate, and -128 has no negative."""
    width, x = 70, sample((5, 1, 6))
    r = np.where(sample((1, 1, 4 * width)) > 0, 127, -128).repeat(width, axis=1).astype(np.int8)
    constants = {"w": sample((1, 6, 4 * width), np.int8), "r": r, "s": np.float32([0.002]), "z": np.int8([0])}
    body = f'y = com.microsoft.DynamicQuantizeLSTM<hidden_size = {width}>(x, w, r, "", "", "", "", "", s, z, s, z)'
    model = make(body, {"x": x}, constants, 14, {"x": OPEN["x"]})
    compiled = tw.compile(model)
    alone = compiled.run({"x": x})["y"]
    np.testing.assert_array_equal(compiled.run({"x": x.repeat(3, axis=1)})["y"][:, :, 2:], alone)
    assert np.median(abs(alone - evaluate(import_model(model), {"x": x})["y"])) < 2e-6
