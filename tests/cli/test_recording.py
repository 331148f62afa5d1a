"""TILEWORK_RECORD, and the commands that take its files as they are."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import tilework as tw
import tilework.compat.onnxruntime as ort
from small_models import assert_matches, model_of, sample
from tilework.api.recording import REQUESTS
from tilework.executor.model import Model

W = sample([32, 32], seed=1)
LAYER = model_of("y = MatMul(x, w)", {"x": (np.float32, ["n", 32])}, w=W)


@pytest.fixture(autouse=True)
def recording(monkeypatch):
    monkeypatch.setenv("TILEWORK_RECORD", "records")
    monkeypatch.setattr("tilework.cli.bench.measure.ROUNDS", 1)


def requests():
    return [dict(np.load(path)) for path in sorted(Path("records").glob("*/requests/*"))]


def save_with_data(weights):
    model = model_of("y = MatMul(x, w)", {"x": (np.float32, ["n", 32])}, w=weights)
    Path("layer.data").unlink(missing_ok=True)
    onnx.save(model, "layer.onnx", save_as_external_data=True, location="layer.data")


def test_a_clients_model_and_first_requests_serve_the_commands(succeeds):
    save_with_data(W)
    session, given = ort.InferenceSession("layer.onnx"), [sample([1 + at, 32], seed=at) for at in range(REQUESTS + 2)]
    for x in given:
        session.run(None, {"x": x})
    Path("layer.data").unlink()
    np.testing.assert_equal(requests(), [{"x": x} for x in given[:REQUESTS]])
    (record,) = Path("records").glob("layer-*")
    arguments = record / "model.onnx", record / "requests/2.npz"
    succeeds("run", *arguments, "--save", "y.npy")
    assert_matches(np.load("y.npy"), given[2] @ W)
    for command in (["verify"], ["bench"], ["profile", "--runs", "1", "--mode", ""]):
        succeeds(*command, *arguments)
    assert f"on {REQUESTS} samples" in succeeds("quantize", record / "model.onnx", record / "requests").stdout
    assert list(Path("records").iterdir()) == [record]  # the commands themselves record nothing


def test_models_that_differ_only_in_their_data_are_kept_apart():
    for weights in (W, -W):
        save_with_data(weights)
        tw.compile("layer.onnx")
    assert len({path.read_bytes() for path in Path("records").glob("*/layer.data")}) == 2


def test_copies_of_a_model_share_the_files_and_only_good_requests_count():
    x = sample([1, 32])
    with tw.compile(LAYER) as first, tw.compile(LAYER) as second:
        with pytest.raises(tw.InputError):
            first.run({"x": x[:, :5]})
        assert first.submit({"x": x[:, :5]}).exception()
        first.run({"x": x.astype(np.float64)})
        second.submit({"x": (reused := 2 * x)})
        reused[:] = 0
    np.testing.assert_equal(requests(), [{"x": x}, {"x": 2 * x}])


@pytest.mark.parametrize("count", [0, 1, 3])
def test_inputs_that_numpys_files_lack(succeeds, count):
    text = """<ir_version: 10, opset_import: ["": 21]>
        kinds (bfloat16[2] h, string[1] word, seq(float[2]) items, optional(float[1]) o)
            => (float[2] wide, string[1] same, int64 count, bool has) {
        wide = Cast<to = 1>(h)  same = Identity(word)  count = SequenceLength(items)  has = OptionalHasElement(o)
    }"""
    feeds = {"h": np.array([1.5, 2.0**100], ml_dtypes.bfloat16), "word": ["né"], "items": [sample([2])] * count}
    tw.compile(onnx.parser.parse_model(text)).run(feeds)
    (record,) = Path("records").iterdir()
    arguments = record / "model.onnx", record / "requests/0.npz"
    succeeds("run", *arguments, "--save", "out.npz")
    np.testing.assert_equal(dict(np.load("out.npz")), {"wide": [1.5, 2.0**100], "same": "né", "count": count, "has": 0})
    for command in (["verify"], ["bench"], ["profile", "--runs", "1", "--mode", ""]) if count == 3 else ():
        succeeds(*command, *arguments)


def test_a_folder_that_cannot_be_written_is_only_a_warning(caplog):
    Path("records").touch()
    x = sample([1, 32])
    assert_matches(tw.compile(LAYER).run({"x": x})["y"], x @ W)
    assert [each.levelname for each in caplog.records if "cannot be recorded" in each.message] == ["WARNING"]


def test_without_the_variable_a_run_is_untouched(monkeypatch):
    monkeypatch.delenv("TILEWORK_RECORD")
    assert type(tw.compile(LAYER)).run is Model.run
    assert not Path("records").exists()
