"""`tilework verify`."""

from pathlib import Path

import numpy as np

from tilework.cli.feeds import InputRequest
from tilework.cli.terminal import progress_bar, say
from tilework.engine.compiler import compile_model
from tilework.engine.inspection.observed import Observer
from tilework.engine.inspection.verification import verify


def verify_model(
    path: Path, request: InputRequest, tolerance: float | None, device: str, threads: int | None, precision: str | None
) -> bool:
    """Whether the compiled model agrees with the evaluator, and gives only finite numbers."""
    with progress_bar() as progress:
        model = compile_model(
            path,
            device=device,
            threads=threads,
            precision=precision,
            progress=progress,
            plan_maker=(seen := Observer(progress)),
        )
    outputs = model.run(request.feeds(model.inputs))
    distances, not_finite, allowed = dict[str, float](), None, 0.0
    for visit in seen.visits:
        verdict = verify(visit, tolerance)
        if found := verdict.divergence:
            say(f"The results part at {found.node}, in {found.stage}.")
            say(f"There the relative distance is {found.distance:.2g}, and {verdict.tolerance:.2g} is allowed.")
            return False
        not_finite, allowed = not_finite or verdict.first_not_finite, max(allowed, verdict.tolerance)
        distances |= {name: max(gap, distances.get(name, 0)) for name, gap in verdict.distances.items()}
    for name in filter(distances.__contains__, outputs):
        say(f"{name}: relative distance {distances[name]:.2g}")
    runs = f" in {len(seen.visits)} runs of its segments" * (len(seen.visits) > 1)
    if seen.visits:
        say(f"The compiled model agrees with the unoptimized graph{runs}, within {allowed:.2g}.")
    else:
        say("Nothing in the model is compiled, so there is nothing to compare.")
    if not_finite and not all(map(_is_finite, outputs.values())):
        say(f"The outputs hold NaN or infinity, which first comes from {not_finite}.")
        return False
    return True


def _is_finite(value: np.ndarray | list[np.ndarray] | None) -> bool:
    if isinstance(value, list):
        return all(map(_is_finite, value))
    return value is None or "float" not in value.dtype.name or bool(np.isfinite(value).all())
