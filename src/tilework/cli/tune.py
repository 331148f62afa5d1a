"""`tilework tune`: measures candidate kernels for a model, reports the fastest, and can save them as a plugin."""

import math
from collections.abc import Sequence
from pathlib import Path

from tilework.api.plugins import read_plugins
from tilework.cli.tensors.feeds import InputRequest
from tilework.cli.terminal import note, progress_bar, say
from tilework.compiler.tuning.layers import WrongResult
from tilework.core.errors import InputError
from tilework.core.options import Plugin, Tuning, configuration_text
from tilework.runtime.backend import find_backend
from tilework.tuner.model import Outcome, tune
from tilework.tuner.pin_files import check_pin_destination, save_pins


def tune_model(
    path: Path,
    request: InputRequest,
    seconds: float,
    save: Path | None,
    device: str,
    threads: int | None,
    precision: str | None,
    plugins: Sequence[Path],
) -> bool:
    """Tune a model and print the outcome. Returns False if it was interrupted."""
    if not 0 < seconds < math.inf:
        raise InputError(f"--seconds takes a positive number, not {seconds}")
    if save:
        check_pin_destination(save, [path, *(each.path for each in request.files)])
    outcome, interrupted, files = Outcome(), False, read_plugins(plugins)
    try:
        with request.explaining_failure(), progress_bar() as progress:
            options = {"device": device, "precision": precision}
            tune(path, request.feeds, seconds, outcome, threads=threads, plugins=files, progress=progress, **options)
    except KeyboardInterrupt:
        interrupted = True
    _report(outcome)
    if save and outcome.source:
        _save(outcome, save, path, precision, files, find_backend(device).target.name)
    elif save:
        say(f"The model had not been compiled yet, so {save} was not written.")
    elif outcome.repinned:
        say("A plugin's pins outrank the cache, so the gains on pinned nodes are kept only with --save.")
    if interrupted:
        say("Interrupted.")
    elif not outcome.finished:
        say("The time ran out before every candidate was measured; give more --seconds to go on from here.")
    return not interrupted


def _report(outcome: Outcome) -> None:
    for race in outcome.races:
        for candidate, error in race.rejected:
            reason = "gives another result" if isinstance(error, WrongResult) else f"cannot run: {error}"
            note(f"Rejected: {race.layer.name} with {_described(candidate)} {reason}")
    if outcome.replaced:
        note(f"Not tuned, since a plugin replaces their kernels: {', '.join(outcome.replaced)}")
    for race in sorted(outcome.improved, key=lambda each: each.ratio):
        assert race.best is not None
        layer, others = race.layer, f" and {race.count - 1} like it" * (race.count > 1)
        say(f"{1 / race.ratio:.2f}x  {layer.name}{others}: {layer.description}, {_described(race.best.candidate)}")
    say(f"Measured {outcome.measured} candidates; {len(outcome.improved)} of {len(outcome.races)} layers are faster.")
    if outcome.model_ratio:
        say(f"The whole model runs {1 / outcome.model_ratio:.2f} times as fast as before.")
    if outcome.undone:
        say("That is slower, so the earlier choices stay.")
    elif any(not each.layer.choice.binding for each in outcome.improved):
        say("The tuning records are in the cache, and compiling this model for this device and precision uses them.")


def _save(
    outcome: Outcome, save: Path, model: Path, precision: str | None, plugins: Sequence[Plugin], machine: str
) -> None:
    pins = outcome.pins()
    if pins.left_out:
        note(f"Not saved, since no binding can single them out: {', '.join(dict.fromkeys(pins.left_out))}")
    types = f"precision {precision}" if precision else "the model's own precision"
    count = save_pins(save, f"{model.name} on {outcome.device_name}, with {types}", pins.found, plugins, machine)
    say(f"Saved {count} {'pin' if count == 1 else 'pins'} for {machine} to {save}; use them with --plugin.")


def _described(tuning: Tuning) -> str:
    return f"{tuning.method} {configuration_text(tuning.config)}"
