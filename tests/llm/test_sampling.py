"""Sampling, against the distribution that sorting the vocabulary gives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from tilework.llm.sampling import Sampler, Sampling

DRAWS = 2000
LOGITS = np.full(1100, -30, np.float32)
LOGITS[[3, 511, 512, 700, 1023, 1024, 1099]] = [1, 0.5, 2, -1, 0, 1.5, -0.5]


def distribution(temperature, top_k=None, top_p=1.0, min_p=0.0):
    order = np.argsort(-LOGITS)[:top_k]
    weights = np.exp(LOGITS[order].astype(float) / temperature)
    weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
    weights[weights < min_p * weights[0]] = 0
    return np.bincount(order, weights / weights.sum(), len(LOGITS))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 0.4, "top_k": 5000},
        {"temperature": 2, "top_k": 3},
        {"temperature": 1e9, "top_k": 3},
        {"temperature": 1, "top_p": 0.8},
        {"temperature": 1, "top_p": 1e-9},
        {"temperature": 1, "min_p": 0.2},
        {"temperature": 1.5, "top_k": 4, "top_p": 0.8, "min_p": 0.1},
        {"temperature": 1, "top_p": 0.99, "min_p": 0.5},
    ],
    ids=str,
)
def test_tokens_are_drawn_as_often_as_they_should_be(options):
    sampler, expected = Sampler(Sampling(seed=0, **options), []), distribution(**options)
    counts = np.bincount([sampler.choose(LOGITS) for _ in range(DRAWS)], minlength=len(LOGITS))
    assert not counts[expected < 1e-9].any()
    assert_allclose(counts / DRAWS, expected, atol=0.035)


def test_a_seed_repeats_the_draws_and_no_seed_does_not():
    def draws(seed):
        sampler = Sampler(Sampling(temperature=2, seed=seed), [])
        return [sampler.choose(LOGITS) for _ in range(60)]

    assert draws(1) == draws(1) != draws(2)
    assert draws(None) != draws(None)


def test_the_penalty_lowers_each_token_that_has_occurred_once_whatever_its_sign():
    logits, sampler = np.float32([4, 3, 2.5, 1.2]), Sampler(Sampling(repetition_penalty=2), [0, 0])
    assert [sampler.choose(logits) for _ in range(4)] == [1, 2, 0, 0]
    assert_array_equal(logits, np.float32([4, 3, 2.5, 1.2]))
    assert Sampler(Sampling(repetition_penalty=2), [0]).choose(np.float32([-1, -1.5])) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 1e-40, 1e-5, 1e9])
def test_extremes(temperature):
    sampler = Sampler(Sampling(temperature, top_p=0.5), [])
    assert sampler.choose(np.float32([-np.inf, 1e30, -1e30])) == 1
    with pytest.raises(tw.ModelError, match="not finite"):
        sampler.choose(np.float32([0, np.nan, 1]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", None),
        ("top_k", 0),
        ("top_k", 1.5),
        ("top_p", 0),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("seed", "1"),
    ],
)
def test_a_wrong_option_is_named(name, value):
    with pytest.raises(tw.InputError, match=f"{name} must be"):
        Sampling(**{name: value})
