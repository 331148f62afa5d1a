"""`tilework tune`. A stand-in for the clock decides the races, so that no test depends on the machine's speed."""

import itertools
import time

import numpy as np
import onnx
import pytest

from command_line import invoke
from small_models import assert_matches, convolve, model_of, sample, softmax, trained_weights
from tilework.engine import assembly
from tilework.engine.compiler import compile_model
from tilework.engine.tuning import choices, trials
from tilework.engine.tuning import search as tuning

X, W = sample([1, 32, 12, 12]), sample([16, 32, 3, 3], seed=1)
CONV = model_of("r = Tanh(x)  y = Conv<pads = [1, 1, 1, 1]>(r, w)", {"x": (np.float32, ["n", 32, 12, 12])}, w=W)
A, B = sample([40, 24]), sample([24, 48], seed=1)
PRODUCT = model_of("y = MatMul(x, w)", {"x": (np.float32, ["n", 24])}, w=B)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def races(monkeypatch):
    """Sets the outcomes of the races, after which all are ties. One that is an exception is raised."""

    def fix(*outcomes):
        ratios = itertools.chain(outcomes, itertools.repeat(1.0))

        def time_ratio(new, old, before=lambda: None):
            before(), new(), old()
            if isinstance(ratio := next(ratios), BaseException):
                raise ratio
            return ratio

        monkeypatch.setattr(trials, "time_ratio", time_ratio)

    return fix


def command(model, *arguments):
    onnx.save(model, "model.onnx")
    return invoke("tune", "model.onnx", "--seconds", "1e4", *arguments)


def winners(**options):
    return list(choices.load_winners(compile_model("model.onnx", **options).tuning_key).values())


def tuned(model, x, **options):
    outcome = tuning.Outcome()
    tuning.tune(model, lambda _: {"x": x}, 1e4, outcome, **options)
    return outcome


def test_a_later_compile_loads_the_tuned_plan(cpu, races, monkeypatch):
    onnx.save(CONV, "model.onnx")
    untuned = compile_model("model.onnx")
    races(1.0, 0.5)
    result = command(CONV)
    assert "2.00x  Conv:y: Conv (1, 32, 12, 12) by (16, 32, 3, 3), method direct" in result.stdout
    monkeypatch.setattr(assembly, "assemble", None)
    model = compile_model("model.onnx", threads=1)
    assert model.from_cache
    assert untuned.weight_bytes > model.weight_bytes == W.nbytes
    assert_matches(model.run({"x": X})["y"], convolve(np.tanh(X), W, [1, 1], [1, 1], [1] * 4))


def test_an_interruption_keeps_the_winners(cpu, races):
    races(0.8, KeyboardInterrupt())
    result = command(PRODUCT, "--dim", "n=40", "--precision", "f16")
    assert result.exit_code == 130
    (kept,) = winners(precision="f16")
    assert f"register tile {kept['register tile']}" in result.stdout
    assert winners() == []


def test_a_candidate_with_another_result_never_wins(cpu, races, monkeypatch):
    class Faulty(trials.Candidate):
        def __init__(self, layer, chosen):
            super().__init__(layer, chosen)
            self.run = lambda run=self.run: run() * np.float32(1.01 if chosen else 1)

    monkeypatch.setattr(tuning, "Candidate", Faulty)
    races(*[0.1] * 9)
    assert command(PRODUCT).stderr.count("gives another result") == 4
    assert winners() == []


def test_winners_that_slow_the_whole_model_are_dropped(cpu, races):
    races(0.5, *[1.0] * 3, 1.2, 0.8)
    assert "the earlier choices stay" in command(PRODUCT).stdout
    assert winners() == []


def test_nothing_is_started_that_the_budget_cannot_hold(cpu, races, monkeypatch):
    now, real = [0.0], trials.Candidate.__init__

    def slow(*arguments):
        now[0] += 3
        real(*arguments)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(trials.Candidate, "__init__", slow)
    races()
    assert "Measured 2 candidates" in (text := command(PRODUCT, "--seconds", "10").stdout)
    assert "The time ran out" in text
    assert now == [9]


@pytest.mark.parametrize("seconds", ["0", "-1", "nan"])
def test_the_budget_must_be_positive(seconds):
    assert "--seconds takes a positive number" in command(PRODUCT, "--seconds", seconds).stderr


def test_a_race_needs_a_gain_in_both_series(monkeypatch):
    def ratio(new_times):
        monkeypatch.setattr(trials, "_seconds", lambda run, _: run())
        return trials.time_ratio(iter(new_times).__next__, lambda: 1.0)

    assert ratio([0.5] * 9 + [0.6] * 9) == 0.6
    assert ratio([0.5] * 9 + [1.0] * 9) == ratio([0.5] * 4 + [1.0] * 5) == 1


def test_every_candidate_for_products_is_right(device, races):
    races(0.5)
    outcome = tuned(PRODUCT, A, precision="f16")
    assert (outcome.finished, outcome.rejected, len(outcome.improved)) == (True, [], 1)
    assert outcome.measured >= 4
    seen = A if device == "cpu" else np.float16(A)
    assert_matches(compile_model(PRODUCT, precision="f16").run({"x": A})["y"], np.float64(seen) @ np.float16(B))


def test_every_candidate_for_bytes_and_for_attention_is_right(cpu, races):
    x, w, q = sample(X.shape, np.uint8), trained_weights(W.shape, 30), sample([1, 2, 20, 16])
    cases = [
        (
            model_of("y = ConvInteger(x, w)", {"x": (np.uint8, x.shape)}, w=w),
            x,
            convolve(x, w, [1, 1], [1, 1], [0] * 4),
        ),
        (model_of("y = Attention(x, x, x)", {"x": (np.float32, q.shape)}), q, softmax(q @ q.swapaxes(2, 3) / 4) @ q),
    ]
    for model, feed, expected in cases:
        races(*[0.9] * 3)
        outcome = tuned(model, feed)
        assert (outcome.finished, outcome.rejected, len(outcome.improved)) == (True, [], 1)
        found = compile_model(model).run({"x": feed})["y"]
        assert_matches(found, expected, found.dtype)
