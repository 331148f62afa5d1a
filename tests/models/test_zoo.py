"""The seven benchmark models give the right results."""

import pytest

import tilework
import zoo
from race import Judge


@pytest.mark.parametrize("name", zoo.MODELS)
def test_result_agrees_with_onnx_runtime(name):
    feeds = zoo.MODELS[name].feeds()
    result, *_ = tilework.compile(zoo.model_path(name)).run(feeds).values()
    error, allowed = Judge(name).accuracy(feeds, result)
    assert error <= allowed
