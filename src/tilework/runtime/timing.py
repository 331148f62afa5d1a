"""Times functions by the wall clock: one alone with `do_bench`, as in Triton, or one against another in a race."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tilework.core.errors import InputError
from tilework.system.forks import lazy_imports

Run = Callable[[], object]
LEAST_GAIN = 0.04  # a race that is closer than this is a tie
_PAIRS_OF_RUNS, _SERIES = 9, 2
MOST_RUNS = 2 * _PAIRS_OF_RUNS * _SERIES  # that `time_ratio` makes
_SUMMARIES: dict[str, Callable[[Any], Any]] = {"min": np.min, "max": np.max, "mean": np.mean, "median": np.median}


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """The milliseconds that a call of `fn` takes, by the wall clock. A launch returns only when it has ended.

    After a first call, which may compile, it is called for `warmup` milliseconds and then timed for `rep`. The result
    is the `quantiles` if they are given, and otherwise the "min", "max", "mean", "median" or "all" of the times.
    `grad_to_none` lists tensors whose `grad` is cleared before each call.
    """
    if return_mode not in (*_SUMMARIES, "all"):
        raise InputError(f"return_mode is one of {', '.join(_SUMMARIES)} or all, not {return_mode!r}")
    tensors = list(grad_to_none or ())

    def clear_gradients() -> None:
        for tensor in tensors:
            tensor.grad = None

    seconds(fn, clear_gradients)
    if warmup > 0:
        call_times(fn, warmup / 1000, before=clear_gradients)
    measured = [1000 * each for each in call_times(fn, rep / 1000, before=clear_gradients)]
    with lazy_imports():  # NumPy imports `numpy.ma` for its first quantile or median
        if quantiles is not None:
            picked = np.quantile(measured, quantiles).tolist()
            return picked[0] if len(picked) == 1 else picked
        return measured if return_mode == "all" else float(_SUMMARIES[return_mode](measured))


def seconds(run: Run, before: Run = lambda: None) -> float:
    """Time one call of `run`, after an untimed call of `before`."""
    before()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def call_times(run: Run, duration: float = 0, least_calls: int = 1, before: Run = lambda: None) -> list[float]:
    """Call `run` for `duration` seconds and at least `least_calls` times, and return the seconds that each took."""
    times: list[float] = []
    end = time.perf_counter() + duration
    while len(times) < least_calls or time.perf_counter() < end:
        times.append(seconds(run, before))
    return times


def time_ratio(new: Run, old: Run, before: Run = lambda: None) -> float:
    """Race two functions, and return the time of `new` over that of `old`.

    They alternate, so that a change in the machine's speed affects both. A gain counts only as far as the minimum and
    the median of two series of runs all show it.
    """
    ratios: list[float] = []
    while len(ratios) < _SERIES and all(map(is_gain, ratios)):
        new_times, old_times = [], []
        for _ in range(_PAIRS_OF_RUNS):
            new_times.append(seconds(new, before))
            old_times.append(seconds(old, before))
        ratios += [max(each(new_times) / each(old_times) for each in (min, statistics.median))]
    return max(ratios)


def is_gain(ratio: float) -> bool:
    return ratio < 1 - LEAST_GAIN
