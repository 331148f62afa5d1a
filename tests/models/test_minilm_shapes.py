"""One compiled MiniLM answers every batch size and length, and never compiles again."""

import numpy as np
import pytest

import tilework
import zoo
from race import Judge

VOCABULARY = 30522
LENGTHS = (1, 2, 3, 5, 7, 8, 15, 16, 17, 31, 33, 63, 64, 65, 100, 127, 128, 129, 255, 257, 384, 511, 512)
SHAPES = [
    *((1, length) for length in LENGTHS),
    *((batch, 1 + 11 * batch % 40) for batch in range(2, 33)),
    *((32, 1), (3, 300), (32, 512), (2, 4)),  # the last is small again, after the arena has grown
]


@pytest.fixture(scope="module", params=["minilm", "minilm-int8"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def judge(name):
    return Judge(name, threads=2)


@pytest.fixture(scope="module")
def compiled(name):
    return tilework.compile(zoo.model_path(name))


@pytest.fixture
def model(compiled, monkeypatch):
    def refuse(*_, **__):
        pytest.fail("a call compiled something")

    monkeypatch.setattr("tilework.backends.cpu.backend.CpuBackend.compile_all", refuse)
    return compiled


@pytest.fixture(scope="module")
def sentences():
    return zoo.tokens(32, 512)["input_ids"]


def padded(sentences, batch, length):
    """The first row is full, and the others end early."""
    lengths = np.random.default_rng([batch, length]).integers(1, length + 1, batch)
    lengths[0] = length
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = sentences[:batch, :length] * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


@pytest.mark.parametrize(("batch", "length"), SHAPES)
def test_every_shape_agrees_with_onnx_runtime(model, judge, sentences, batch, length):
    feeds = padded(sentences, batch, length)
    error, allowed = judge.accuracy(feeds, model.run(feeds)["last_hidden_state"])
    assert error <= allowed


def test_a_sentence_longer_than_the_position_table_is_refused(model):
    ones = np.ones((1, 513), np.int64)
    with pytest.raises(tilework.InputError):
        model.run({"input_ids": ones, "attention_mask": ones, "token_type_ids": 0 * ones})


@pytest.mark.parametrize("token", [VOCABULARY, -VOCABULARY - 1, 2**32 + 5])
def test_a_token_outside_the_vocabulary_is_refused_and_harms_nothing(model, sentences, token):
    feeds = padded(sentences, 2, 9)
    before = model.run(feeds)["last_hidden_state"]
    ids = feeds["input_ids"].copy()
    ids[1, 4] = token
    with pytest.raises(tilework.InputError):
        model.run({**feeds, "input_ids": ids})
    np.testing.assert_array_equal(model.run(feeds)["last_hidden_state"], before)
