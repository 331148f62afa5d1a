"""Times a function."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tilework.core.errors import InputError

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

    def times(milliseconds: float) -> list[float]:
        found: list[float] = []
        end = time.perf_counter() + milliseconds / 1000
        while not found or time.perf_counter() < end:
            for tensor in tensors:
                tensor.grad = None
            start = time.perf_counter()
            fn()
            found.append(1000 * (time.perf_counter() - start))
        return found

    times(0)
    if warmup > 0:
        times(warmup)
    measured = times(rep)
    if quantiles is not None:
        picked = np.quantile(measured, quantiles).tolist()
        return picked[0] if len(picked) == 1 else picked
    return measured if return_mode == "all" else float(_SUMMARIES[return_mode](measured))
