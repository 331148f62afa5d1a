"""`tilework tune`. A stand-in for the clock decides the races, so that no test depends on the machine's speed."""

import itertools
import json
import runpy
import shutil
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilework as tw
from command_line import invoke
from small_models import assert_matches, convolve, model_of, sample, softmax, trained_weights
from tilework.api.compile import compile_model
from tilework.compiler import driver
from tilework.compiler.tuning import layers
from tilework.runtime import timing
from tilework.tuner import model as tuning
from tilework.tuner.races import Race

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

        monkeypatch.setattr(timing, "time_ratio", time_ratio)

    return fix


def command(model, *arguments):
    onnx.save(model, "model.onnx")
    return invoke("tune", "model.onnx", "--seconds", "1e4", *arguments)


def records(**options):
    return list(compile_model("model.onnx", **options).tuning_records.load().values())


def tuned(model, x, **options):
    outcome = tuning.Outcome()
    tuning.tune(model, lambda _: {"x": x}, 1e4, outcome, **options)
    return outcome


def test_a_later_compile_loads_the_tuned_plan(cpu, races, monkeypatch):
    onnx.save(CONV, "model.onnx")
    untuned = compile_model("model.onnx")
    races()
    seconds = {"cpu.winograd": 2, "cpu.direct_conv": 1}
    monkeypatch.setattr(Race, "time_ratio", lambda _, new, old: seconds[new.tuning.method] / seconds[old.tuning.method])
    result = command(CONV)
    assert "2.00x  Conv:y: Conv (1, 32, 12, 12) by (16, 32, 3, 3), cpu.direct_conv ROWS=" in result.stdout
    monkeypatch.setattr(driver, "compile_plan", None)
    model = compile_model("model.onnx", threads=1)
    assert model.from_cache
    assert untuned.weight_bytes > model.weight_bytes == W.nbytes
    assert_matches(model.run({"x": X})["y"], convolve(np.tanh(X), W, [1, 1], [1, 1], [1] * 4))


def test_an_interruption_keeps_the_records(cpu, races):
    races(0.8, KeyboardInterrupt())
    result = command(PRODUCT, "--dim", "n=40", "--precision", "f16")
    assert result.exit_code == 130
    (kept,) = records(precision="f16")
    assert f"cpu.matmul ROWS={kept.config['ROWS']} COLUMNS={kept.config['COLUMNS']}" in result.stdout
    assert records() == []


def test_a_candidate_with_another_result_never_wins(cpu, races, monkeypatch):
    class Faulty(layers.Trial):
        def __init__(self, layer, chosen):
            super().__init__(layer, chosen)
            self.run = lambda run=self.run: [run()[0] * np.float32(1 if chosen == layer.choice.tuning else 1.01)]

    monkeypatch.setattr(layers, "Trial", Faulty)
    races(*[0.1] * 9)
    assert command(PRODUCT).stderr.count("gives another result") == 4
    assert records() == []


def test_records_that_slow_the_whole_model_are_dropped(cpu, races):
    races(0.5, *[1.0] * 3, 1.2, 0.8)
    assert "the earlier choices stay" in command(PRODUCT).stdout
    assert records() == []


def test_nothing_is_started_that_the_budget_cannot_hold(cpu, races, monkeypatch):
    now, real = [0.0], layers.Trial.__init__

    def slow(*arguments):
        now[0] += 3
        real(*arguments)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(layers.Trial, "__init__", slow)
    races()
    assert "Measured 2 candidates" in (text := command(PRODUCT, "--seconds", "10").stdout)
    assert "The time ran out" in text
    assert now == [9]


@pytest.mark.parametrize("seconds", ["0", "-1", "nan"])
def test_the_budget_must_be_positive(seconds):
    assert "--seconds takes a positive number" in command(PRODUCT, "--seconds", seconds).stderr


def test_a_race_needs_a_gain_in_both_series(monkeypatch):
    def ratio(new_times):
        monkeypatch.setattr(timing, "seconds", lambda run, _: run())
        return timing.time_ratio(iter(new_times).__next__, lambda: 1.0)

    assert ratio([0.5] * 9 + [0.6] * 9) == 0.6
    assert ratio([0.5] * 9 + [1.0] * 9) == ratio([0.5] * 4 + [1.0] * 5) == 1


def test_every_candidate_for_matmuls_is_right(device, races):
    races(0.5)
    outcome = tuned(PRODUCT, A, precision="f16")
    assert (outcome.finished, outcome.races[0].rejected, len(outcome.improved)) == (True, [], 1)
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
        assert (outcome.finished, outcome.races[0].rejected, len(outcome.improved)) == (True, [], 1)
        found = compile_model(model).run({"x": feed})["y"]
        assert_matches(found, expected, found.dtype)


def test_each_algorithm_is_tried_before_a_second_tile_of_any(cpu, races, monkeypatch):
    def time_ratio(_, new, old):
        tried.append((new.tuning.method, new.tuning.config.get("SIDE")))
        if len(tried) == 3:
            raise KeyboardInterrupt
        return 0.5 if new.tuning.method != old.tuning.method == "cpu.winograd" else 1.0

    tried = []
    monkeypatch.setattr(Race, "time_ratio", time_ratio)
    command(CONV)
    assert sorted(method for method, _ in tried[:2]) == ["cpu.direct_conv", "cpu.winograd"]
    assert tried[2] == ("cpu.direct_conv", None)
    assert [each.method for each in records()] == ["cpu.direct_conv"]


# Saving

SQUARE = sample([24, 24], seed=2)
TWINS = model_of(
    "a = MatMul(x, v)  b = Tanh(a)  c = MatMul(b, v)  d = Tanh(c)  y = MatMul(d, w)",
    {"x": (np.float32, ["n", 24])},
    v=SQUARE,
    w=B,
)
ELSEWHERE = """import tilework as tw

# Checked on the build farm.
BINDINGS = [
    # measured: 1.50 times as fast as the default
    tw.Binding("MatMul:y", "cpu.matmul", config={"ROWS": 2}, only_on="elsewhere"),  # keep this
]
"""


def steps(*arguments):
    """The method and configuration of each matrix multiplication, as `inspect` shows them."""
    plans = json.loads(invoke("inspect", "model.onnx", "--json", *arguments).stdout)["plans"]
    return [(x["method"], x["config"]) for plan in plans for x in plan["steps"] if x["method"] == "cpu.matmul"]


def saved():
    return runpy.run_path("pins.py")["BINDINGS"]


def test_a_saved_tuning_gives_the_tuned_plan_with_an_empty_cache(cpu, races):
    onnx.save(TWINS, "model.onnx")
    default = steps()
    races(0.5)
    command(TWINS)
    result = command(TWINS, "--seconds", "1e-9", "--save", "pins.py")  # only the earlier records
    assert "Saved 3 pins" in result.stdout
    tuned_steps, text = steps(), Path("pins.py").read_text()
    assert tuned_steps != default
    assert sorted(each.node for each in saved()) == ["MatMul:a", "MatMul:c", "MatMul:y"]
    assert (text.count("2.00 times as fast as the default"), text.count("none beat the default")) in [(2, 1), (1, 2)]
    assert f": model.onnx on {compile_model('model.onnx').device_name}" in text
    shutil.rmtree("cache")
    assert (steps(), steps("--plugin", "pins.py")) == (default, tuned_steps)
    found = tw.compile("model.onnx", plugins=["pins.py"]).run({"x": A})["y"]
    assert_matches(found, np.tanh(np.tanh(np.float64(A) @ SQUARE) @ SQUARE) @ B)


def test_tuning_goes_on_from_a_saved_file_and_loses_nothing_of_it(cpu, races):
    Path("pins.py").write_text(ELSEWHERE)
    again = "--plugin", "pins.py", "--save", "pins.py"
    races(0.5, KeyboardInterrupt())
    assert command(PRODUCT, *again).exit_code == 130
    first, text = steps("--plugin", "pins.py"), Path("pins.py").read_text()
    shutil.rmtree("cache")
    command(PRODUCT, "--seconds", "1e-9", *again)
    assert Path("pins.py").read_text() == text

    races(1.0, 0.8)
    assert "1.25x" in command(PRODUCT, *again).stdout
    other, own = saved()
    assert (other.only_on, other.config) == ("elsewhere", {"ROWS": 2})
    assert steps("--plugin", "pins.py") == [(own.method, own.config)] != first
    for kept in ("1.50 times as fast", "keep this", "Checked on the build farm.", "1.25 times as fast as the earlier"):
        assert Path("pins.py").read_text().count(kept) == 1


def test_saving_again_replaces_only_this_machines_pins(cpu, races):
    Path("pins.py").write_text(ELSEWHERE)
    for precision in ("f16", "f32"):
        races(0.5, KeyboardInterrupt())
        command(PRODUCT, "--precision", precision, "--save", "pins.py")
    other, own = saved()
    assert (other.only_on, own.operands[1]) == ("elsewhere", "float32[24, 48]")
    assert "f16" not in Path("pins.py").read_text()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.onnx", "would overwrite the model or an input"),
        ("input.py", "would overwrite the model or an input"),
        ("mine.py", "would overwrite code that is not a list of tunings"),
        ("missing/pins.py", "there is no folder"),
        ("pins.txt", "must end with .py"),
    ],
)
def test_a_destination_is_checked_before_the_work(name, message, monkeypatch):
    monkeypatch.setattr(tuning, "compile_model", None)
    np.save("x.npy", A)
    Path("input.py").symlink_to("x.npy")
    Path("mine.py").write_text(f"{ELSEWHERE}\n@tw.jit\ndef kernel(x): ...\n")
    assert message in command(PRODUCT, "x.npy", "--save", name).stderr


def test_names_cannot_put_code_into_a_saved_tuning(cpu, races):
    model = onnx.ModelProto.FromString(PRODUCT.SerializeToString())
    model.graph.node[0].name = node = '"), 1 / 0, (\'"""\n1 / 0 # \\'
    onnx.save(model, file := 'a"""\n1 and x\n\\"""\\N.onnx')
    races(0.5, KeyboardInterrupt())
    invoke("tune", file, "--seconds", "1e4", "--save", "pins.py")
    text = Path("pins.py").read_text()
    assert [each.node for each in saved()] == [node]
    invoke("tune", file, "--seconds", "1e-9", "--plugin", "pins.py", "--save", "pins.py")
    assert Path("pins.py").read_text() == text


def test_a_block_is_pinned_for_any_size(cpu, races):
    inputs = {"x": (np.float32, A.shape), "keep": (np.bool_, [len(A)])}
    model = model_of("r = Compress<axis = 0>(x, keep)  y = MatMul(r, w)", inputs, w=B)
    np.savez("feeds.npz", x=A, keep=A[:, 0] > 0)
    races(0.5, KeyboardInterrupt())
    command(model, "feeds.npz", "--save", "pins.py")
    (pin,) = saved()
    assert pin.operands == ["float32[?, ?]", "float32[24, 48]"]
    shutil.rmtree("cache")
    np.savez("feeds.npz", x=A, keep=A[:, 1] > 1)
    assert steps("feeds.npz", "--plugin", "pins.py") == [(pin.method, pin.config)]


def test_a_node_whose_kernel_is_replaced_is_left_alone(cpu):
    onnx.save(PRODUCT, "model.onnx")
    invoke("eject", "model.onnx", "MatMul:y", "--save", "mine.py")
    result = command(PRODUCT, "--plugin", "mine.py", "--save", "pins.py")
    assert "Not tuned, since a plugin replaces their kernels: MatMul:y" in result.stderr
    assert saved() == []


def test_the_untuned_plan_keeps_no_outputs_of_the_final_race(races):
    """Those would take the memory that the tuned plan has just freed, which would then fault in new pages each run."""
    races(0.5)
    tuning.tune(PRODUCT, lambda _: {"x": A}, 1e4, outcome := tuning.Outcome())
    assert outcome.model_ratio == 1
    assert (outcome.seen.plans[0].runs, len(outcome.seen.visits)) == (2, 1)
