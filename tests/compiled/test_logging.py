"""Each compile goes to Python's `logging`, with its cause and its time."""

import logging
import time

import numpy as np
import onnx
import pytest

import tilework as tw
import tilework.language as tl
from small_models import model_of, sample


@pytest.fixture
def causes(caplog, tmp_path, monkeypatch):
    """Gives the causes of the compiles since it was last called."""
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.DEBUG, "tilework")

    def take():
        found = [each.cause for each in caplog.records if each.levelno == logging.INFO]
        caplog.clear()
        return found

    return take


def test_a_first_compile_and_a_start_from_the_cache(causes, caplog, tmp_path):
    onnx.save(model_of("y = Neg(x)", {"x": (np.float32, ["n"])}), path := tmp_path / "neg.onnx")
    start = time.perf_counter()
    tw.compile(path).run({"x": sample([3])})
    (record,) = caplog.records
    assert 0 < record.seconds < time.perf_counter() - start
    assert record.message == f"compiled {path} in {record.seconds:.2f} s: it is not in the cache"
    causes()
    tw.compile(path)
    assert caplog.record_tuples == [("tilework", logging.DEBUG, f"loaded {path} from the cache")]


FLOATS = (np.float32, ["n"])
OVERRIDABLE = model_of("y = Add(a, b)", {"a": FLOATS, "b": (np.float32, [1])}, b=np.float32([1]))


@pytest.mark.parametrize(
    ("model", "feeds", "cause"),
    [
        (model_of("y = Add(a, b)", {"a": FLOATS, "b": (np.float32, ["m"])}), {"a": [1, 2], "b": [1]}, "m=1"),
        (model_of("y = Concat<axis = 0>(a, b)", {"a": FLOATS, "b": FLOATS}), {"a": [1, 2], "b": [1]}, "as declared"),
        (OVERRIDABLE, {"a": [1, 2], "b": [3]}, "overrides the initializers b"),
        (
            model_of("y = ReduceSum(a, axes)", {"a": (np.float32, [2, 2]), "axes": (np.int64, [1])}),
            {"a": [[1, 2], [3, 4]], "axes": [1]},
            "no code yet",
        ),
    ],
)
def test_a_request_that_compiles_says_why_and_only_once(causes, model, feeds, cause):
    compiled = tw.compile(model)
    causes()
    compiled.run(feeds)
    assert cause in causes()[-1]
    compiled.run(feeds)
    assert causes() == []


def test_a_compile_that_fails_is_logged_too(causes, caplog):
    with pytest.raises(tw.ModelError):
        tw.compile(model_of("y = Frobnicate(x)", {"x": FLOATS}))
    assert caplog.messages[0].startswith("gave up on model-")


def test_a_launched_kernel(causes, caplog):
    @tw.jit
    def fill(out):
        tl.store(out, 1)

    for _ in range(2):
        fill[(1,)](np.zeros(1, np.int32))
    assert [each.subject for each in caplog.records] == ["the kernel fill"]
