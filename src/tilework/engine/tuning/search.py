"""Measures the candidates that selectors offer for a model's layers, and keeps the winners in the cache."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tilework.core.errors import CompileError, DeviceError
from tilework.core.progress import Progress, silent
from tilework.engine.compiler import compile_model
from tilework.engine.inspection.observed import Observer
from tilework.engine.signature import TensorInfo
from tilework.engine.tuning import choices, trials
from tilework.engine.tuning.trials import Candidate, Layer


@dataclass
class Search:
    """Changes one subject of a layer at a time, from the best so far."""

    layer: Layer
    best: Candidate | None = None
    truth: Any = None
    tried: list[dict[str, str]] = field(default_factory=list)
    ratio: float = 1  # of the best's time to the first's

    @property
    def promise(self) -> float:
        return self.layer.count * self.layer.products / (1 + len(self.tried))

    def next_winners(self) -> dict[str, str] | None:
        assert self.best is not None
        changes = [self.best.chosen | {subject: name} for subject, names in self.best.offers.items() for name in names]
        return next((each for each in changes if each not in self.tried), None)


@dataclass
class Outcome:
    """It is filled in as tuning goes, so that it is true whenever that is interrupted."""

    searches: list[Search] = field(default_factory=list)
    measured: int = 0
    rejected: list[str] = field(default_factory=list)  # a sentence for each candidate that failed or was wrong
    finished: bool = False  # whether every candidate had its turn
    model_ratio: float | None = None  # of the whole model's time to what it was
    undone: bool = False

    @property
    def improved(self) -> list[Search]:
        return [each for each in self.searches if each.ratio < 1]


def tune(
    source: Any,
    feeds_for: Callable[[Sequence[TensorInfo]], Mapping[str, Any]],
    seconds: float,
    outcome: Outcome,
    *,
    device: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    progress: Progress = silent,
) -> None:
    """Each winner is stored as it is found. Tuning starts from the winners of earlier runs."""
    start, seen = time.perf_counter(), Observer(progress)
    compiled = partial(compile_model, source, device=device, threads=threads, precision=precision, progress=progress)
    model = compiled(plan_maker=seen)
    run_before = partial(model.run, feeds := feeds_for(model.inputs))
    ready = time.perf_counter()
    run_before()
    # Time is kept back for compiling the tuned plan, and for racing it against this one.
    deadline = start + seconds - (ready - start) - trials.MOST_RUNS * (time.perf_counter() - ready)
    visits, earlier = {each.plan: each for each in seen.visits}, choices.load_winners(model.tuning_key)
    if time.perf_counter() >= deadline:
        return
    with choices.following(earlier):
        layers = {x.key: x for plan, visit in visits.items() for x in trials.layers_of(visit, plan.runs, threads)}
    outcome.searches = [Search(layer) for layer in layers.values() if layer.products]
    pending, winners, longest = list(outcome.searches), dict(earlier), 0.0
    sweep = trials.cache_sweep(model.weight_bytes, pending[0].layer.backend, threads) if pending else None
    while sweep and pending and (now := time.perf_counter()) + longest < deadline:
        progress("measuring candidates, seconds", int(now - start), int(seconds))
        search = max(pending, key=lambda each: each.promise)
        if search.best is None:
            search.best = Candidate(search.layer, earlier.get(search.layer.key, {}))
            search.truth, search.tried = search.best.run(), [search.best.chosen]
        elif (trial := search.next_winners()) is None:
            pending.remove(search)
        elif _wins(search, trial, sweep, outcome):
            winners[search.layer.key] = search.best.chosen
            choices.store_winners(model.tuning_key, winners)
        longest = max(longest, time.perf_counter() - now)
    outcome.finished = not pending
    if winners != earlier:
        run_after = partial(compiled().run, feeds)
        run_after()
        outcome.model_ratio = trials.time_ratio(run_after, run_before)
        if outcome.model_ratio > 1 and trials.is_gain(trials.time_ratio(run_before, run_after)):
            choices.store_winners(model.tuning_key, earlier)
            outcome.undone = True


def _wins(search: Search, winners: dict[str, str], sweep: trials.Run, outcome: Outcome) -> bool:
    layer, best = search.layer, search.best
    assert best is not None
    search.tried.append(winners)
    named = f"{layer.name} with {describe(winners)}"
    try:
        candidate = Candidate(layer, winners)
        is_right = layer.agrees(candidate.run(), search.truth)
    except (CompileError, DeviceError) as error:
        outcome.rejected.append(f"{named} cannot run: {error}")
        return False
    if not is_right:
        outcome.rejected.append(f"{named} gives another result")
        return False
    if candidate.chosen != winners:  # another method has subjects of its own
        search.tried.append(candidate.chosen)
    ratio = layer.time_ratio(candidate, best, sweep)
    outcome.measured += 1
    if trials.is_gain(ratio):
        search.best, search.ratio = candidate, search.ratio * ratio
    return trials.is_gain(ratio)


def describe(winners: Mapping[str, str]) -> str:
    return ", ".join(f"{subject} {name}" for subject, name in winners.items()).replace("'", "")
