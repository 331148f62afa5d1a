"""Tunes a whole model within a budget of time, and keeps the tuning records in the cache."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tilework.api.compile import compile_model
from tilework.compiler.pipeline import Compilation
from tilework.core.options import Plugin, Tuning, Tunings
from tilework.executor.model_source import ModelSource
from tilework.executor.signature import TensorInfo
from tilework.inspection.observed import Observer
from tilework.runtime import timing
from tilework.system.progress import Progress, silent
from tilework.tuner.pin_files import PinFile
from tilework.tuner.pins import Pins, pins_for
from tilework.tuner.races import Race, layer_identity, races_of


@dataclass
class Outcome:
    """The result of tuning. It is filled in as tuning goes, so that it is true whenever that is interrupted."""

    source: ModelSource | None = None  # None until the model has compiled
    device_name: str = ""
    is_one_plan: bool = False
    seen: Observer = field(default_factory=Observer)
    earlier: Tunings = field(default_factory=dict)  # the records that the cache held at the start
    races: list[Race] = field(default_factory=list)
    finished: bool = False  # whether every candidate was tried
    model_ratio: float | None = None  # of the whole model's time to what it was
    undone: bool = False  # the whole model got slower, so the races' results were dropped

    @property
    def compilations(self) -> list[Compilation]:
        return [each.compilation for each in self.seen.plans]

    @property
    def measured(self) -> int:
        """How many candidates were raced."""
        return sum(len(each.times[1:]) for each in self.races)

    @property
    def improved(self) -> list[Race]:
        return [each for each in self.races if each.ratio < 1]

    @property
    def replaced(self) -> list[str]:
        """The nodes whose kernel a plugin replaces. They are not tuned."""
        followed = (binding for each in self.compilations for binding in each.bound.followed)
        return sorted({binding.node for binding in followed if binding.kernels})

    @property
    def new_records(self) -> Tunings:
        """The tuning records that the races have found, for the layers that no plugin pins."""
        layers = [(each.layer.key, each) for each in self.races if not each.layer.choice.binding and not self.undone]
        return {key: record for key, each in layers if (record := each.record(self.earlier.get(key)))}

    @property
    def repinned(self) -> dict[Hashable, Tuning]:
        """The candidates that beat a plugin's pin, by `layer_identity`. A pin outranks the cache, so they stay out."""
        pinned = [each for each in self.improved if each.layer.choice.binding and not self.undone]
        return {layer_identity(each.layer.choice): record for each in pinned if (record := each.record(None))}

    def pins(self) -> Pins:
        """Convert the tuning records, both new and earlier, to bindings."""
        assert self.source is not None
        records = {**self.earlier, **self.new_records}
        return pins_for(self.source, self.compilations, self.is_one_plan, records, self.repinned)


def tune(
    source: Any,
    feeds_for: Callable[[Sequence[TensorInfo]], Mapping[str, Any]],
    seconds: float,
    outcome: Outcome,
    *,
    device: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    plugins: Sequence[Any] = (),
    progress: Progress = silent,
) -> None:
    """Race the candidates of a model's layers, starting from its earlier records and pins.

    Each record goes to the cache as it is found. At the end, the whole model is raced against what it was.
    """
    start, source = time.perf_counter(), ModelSource.of(source)
    compiled = partial(compile_model, source, device=device, threads=threads, precision=precision, progress=progress)
    model = compiled(plugins=plugins, observer=outcome.seen)
    outcome.earlier, outcome.is_one_plan = model.tuning_records.load(), model.is_one_plan
    outcome.device_name, outcome.source = model.device_name, source
    run_before = partial(model.run, feeds := feeds_for(model.inputs))
    ready = time.perf_counter()
    run_before()
    outcome.seen.keeps_runs = False  # or in the final race, the tuned plan would get new pages for each run's outputs
    # Time is kept back for compiling the tuned plan, and for racing it against this one.
    deadline = start + seconds - (ready - start) - timing.MOST_RUNS * (time.perf_counter() - ready)
    if time.perf_counter() >= deadline:
        return
    outcome.races = races_of(outcome.seen.visits, model.weight_bytes, threads)
    longest = 0.0
    while (pending := [each for each in outcome.races if each.untried]) and time.perf_counter() + longest < deadline:
        progress("measuring candidates, seconds", int((now := time.perf_counter()) - start), int(seconds))
        max(pending, key=lambda each: each.priority).step()
        if records := outcome.new_records:
            model.tuning_records.add(records)
        longest = max(longest, time.perf_counter() - now)
    outcome.finished = not pending
    if outcome.repinned:
        text = PinFile([], outcome.pins().found).text()
        plugins = [*plugins, Plugin(Path("new_pins.py"), text.encode(), is_self_contained=False)]
    if outcome.improved or any(outcome.earlier.get(key) != each for key, each in outcome.new_records.items()):
        run_after = partial(compiled(plugins=plugins).run, feeds)  # which also puts the tuned plan in the cache
        run_after()
        # That run has tuned any custom layer that the budget did not reach.
        others = {key: each for key, each in model.tuning_records.load().items() if key not in outcome.new_records}
        outcome.earlier = {**others, **outcome.earlier}
    if outcome.improved:
        outcome.model_ratio = timing.time_ratio(run_after, run_before)
        if outcome.model_ratio > 1 and timing.is_gain(timing.time_ratio(run_before, run_after)):
            model.tuning_records.replace(outcome.earlier)
            outcome.undone = True
