"""`tilework tune`."""

import math
from pathlib import Path

from tilework.cli.feeds import InputRequest
from tilework.cli.terminal import note, progress_bar, say
from tilework.core.errors import InputError
from tilework.engine.tuning.search import Outcome, describe, tune


def tune_model(
    path: Path, request: InputRequest, seconds: float, device: str, threads: int | None, precision: str | None
) -> bool:
    """False if it was interrupted."""
    if not 0 < seconds < math.inf:
        raise InputError(f"--seconds takes a positive number, not {seconds}")
    outcome, interrupted = Outcome(), False
    try:
        with request.explaining_failure(), progress_bar() as progress:
            options = {"device": device, "precision": precision}
            tune(path, request.feeds, seconds, outcome, threads=threads, progress=progress, **options)
    except KeyboardInterrupt:
        interrupted = True
    for sentence in outcome.rejected:
        note(f"Rejected: {sentence}")
    for search in sorted(outcome.improved, key=lambda each: each.ratio):
        layer, chosen = search.layer, search.best.chosen if search.best else {}
        others = f" and {layer.count - 1} like it" * (layer.count > 1)
        say(f"{1 / search.ratio:.2f}x  {layer.name}{others}: {layer.description}, {describe(chosen)}")
    say(
        f"Measured {outcome.measured} candidates; {len(outcome.improved)} of {len(outcome.searches)} layers are faster."
    )
    if outcome.model_ratio:
        say(f"The whole model runs {1 / outcome.model_ratio:.2f} times as fast as before.")
    if outcome.undone:
        say("That is slower, so the earlier choices stay.")
    elif outcome.improved:
        say("The winners are in the cache, and compiling this model for this device and precision uses them.")
    if interrupted:
        say("Interrupted.")
    elif not outcome.finished:
        say("The time ran out before every candidate was measured; give more --seconds to go on from here.")
    return not interrupted
