import time
from types import SimpleNamespace

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl


@tw.jit
def increment(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr = False):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.static_assert(BLOCK != 13, "unlucky")
    mask = None if EVEN else at < n
    tl.store(x + at, tl.load(x + at, mask) + 1, mask)


def grid(meta):
    return (tw.cdiv(meta["n"], meta["BLOCK"]),)


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    """Makes tuners whose clock favours blocks near 16. `tuned.timed` lists the blocks that they time."""
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    running = []

    def clock(trial, quantiles):
        trial()
        make.timed.append(running[-1])
        return [abs(running[-1] - 16)] * len(quantiles)

    def make(*blocks, kernel=increment, **options):
        configs = [tw.Config({"BLOCK": n}, pre_hook=lambda named: running.append(named["BLOCK"])) for n in blocks]
        return tw.autotune(configs, ["n"], do_bench=clock, **options)(kernel)

    make.timed = []
    return make


def test_the_quickest_runs_and_tuning_leaves_no_trace(tuned):
    kernel = tuned(4, 13, 16, 16, 32)
    for n in (50, 50, 20):
        kernel[grid](x := np.zeros(n), n)
        assert (x == 1).all()
    assert kernel.best_config.kwargs == {"BLOCK": 16}
    assert tuned.timed == [4, 16, 32] * 2


def test_times_are_kept_for_each_configuration_until_the_code_changes(tuned):
    @tw.jit
    def edited(x, n, BLOCK: tl.constexpr):
        increment(x, n - 1, BLOCK)

    for kernel in (tuned(4, 32), tuned(32, 4), tuned(4, 16, 32), tuned(4, 32, kernel=edited)):
        kernel[grid](np.zeros(50), 50)
    assert tuned.timed == [4, 32, 16, 4, 32]


def test_configurations_can_be_pruned(tuned):
    rules = {
        "early_config_prune": lambda configs, named: configs[1:],
        "perf_model": lambda BLOCK, **_: BLOCK,
        "top_k": 2,
    }
    tuned(2, 32, 4, 16, prune_configs_by=rules)[grid](np.zeros(50), 50)
    assert tuned.timed == [4, 16]


def test_trials_can_start_from_zero_or_from_the_original(tuned):
    for option, start in [("reset_to_zero", 0), ("restore_value", 5)]:
        seen, x = [], np.full(start + 2, 5.0)
        tuned(4, 16, pre_hook=lambda named, seen=seen: seen.append(named["x"][0]), **{option: ["x"]})[grid](x, len(x))
        assert (seen, x[0]) == ([start, start], 6)


def test_mistakes_in_tuning_are_explained(tuned):
    with pytest.raises(tw.CompileError, match="unlucky"):
        tuned(13, 13)[grid](np.zeros(5), 5)
    with pytest.raises(tw.InputError, match="BLOCK is given to increment and also set"):
        tuned(4)[grid](np.zeros(5), 5, BLOCK=4)
    with pytest.raises(tw.InputError, match="'size', which is not a parameter"):
        tw.autotune([], [], reset_to_zero=["size"])(increment)
    with pytest.raises(tw.CompileError, match="goes above @jit"):
        tw.autotune([], [])(grid)


def test_heuristics_see_the_tuned_values(tuned):
    def even(named):
        seen.append((named["n"], named["BLOCK"]))
        return named["n"] % named["BLOCK"] == 0

    seen, x = [], np.zeros(20)
    tuned(4, 16, kernel=tw.heuristics({"EVEN": even})(increment))[grid](x, 12)
    assert seen == [(12, 4), (12, 16), (12, 16)]
    assert x.tolist() == [1] * 12 + [0] * 8


def test_do_bench_leaves_out_the_first_call_and_the_warm_up(monkeypatch):
    def work():
        assert tensor.grad is None
        tensor.grad = now[0] = now[0] + next(costs) / 1000

    now, tensor = [0.0], SimpleNamespace(grad=None)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    for options, expected in [({}, 4), ({"return_mode": "all"}, [1, 2, 9]), ({"quantiles": [0.5, 0]}, [2, 1])]:
        costs = iter([500, 20, 20, 1, 2, 9])
        assert tw.testing.do_bench(work, 25, 10, [tensor], **options) == pytest.approx(expected)


def test_next_power_of_2():
    assert [tw.next_power_of_2(n) for n in (0, 1, 2, 3, 1024, np.int64(1025))] == [1, 1, 2, 4, 1024, 2048]


def test_a_key_that_is_no_parameter_is_ignored():
    x = np.zeros(5)
    tw.autotune([tw.Config({"BLOCK": 4})], ["renamed_long_ago"])(increment)[grid](x, 5)
    assert x.tolist() == [1] * 5
