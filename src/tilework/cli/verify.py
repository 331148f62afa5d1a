"""`tilework verify`: compares a compiled model with the NumPy evaluator, and reports where they part."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilework.api.compile import compile_model
from tilework.cli.tensors.feeds import InputRequest
from tilework.cli.terminal import note, progress_bar, say
from tilework.inspection.diagnosis import KERNELS, Amplifier
from tilework.inspection.observed import Observer
from tilework.inspection.verification import Verdict, verify

_UNEQUAL = "integers, NaNs or infinities differ"  # what an infinite distance means


def verify_model(
    path: Path,
    request: InputRequest,
    tolerance: float | None,
    device: str,
    threads: int | None,
    precision: str | None,
    plugins: Sequence[Path],
) -> bool:
    """Check a model and print the verdict. Returns whether it agrees up to rounding, and gives only finite numbers."""
    with progress_bar() as progress:
        model = compile_model(
            path,
            device=device,
            threads=threads,
            precision=precision,
            plugins=plugins,
            progress=progress,
            observer=(seen := Observer()),
        )
    with request.explaining_failure():
        outputs = model.run(request.feeds(model.inputs))
    distances, amplifiers, not_finite, allowed = dict[str, float](), dict[str, Amplifier](), None, 0.0
    for visit in seen.visits:
        verdict = verify(visit, tolerance)
        for each in verdict.amplifiers:
            if amplifiers.setdefault(each.node, each) is each:
                _report_amplifier(each, verdict.tolerance)
                _hint_at_winograd(each.node, verdict)
        if found := verdict.divergence:
            say(f"The results part at {found.node}, in {found.stage}.")
            excess = f"the relative distance is {found.distance:.2g}, and {found.allowed:.2g} is allowed"
            say(f"There {excess if np.isfinite(found.distance) else _UNEQUAL}.")
            culprit = "the plugin's kernel" if verdict.plugin_kernels else "a kernel"
            say(f"Rounding does not explain that: {culprit if found.stage == KERNELS else 'the pass'} is wrong.")
            for kernel in verdict.plugin_kernels:
                say(f"See {kernel.function} in {kernel.file}, line {kernel.line}.")
            if found.stage == KERNELS and not verdict.plugin_kernels:
                _hint_at_winograd(found.node, verdict)
            return False
        if not verdict.is_complete:
            say(f"The search stopped after {len(verdict.amplifiers)} such nodes, so later ones are not checked.")
            return False
        not_finite, allowed = not_finite or verdict.first_not_finite, max(allowed, verdict.tolerance)
        distances |= {name: max(gap, distances.get(name, 0)) for name, gap in verdict.distances.items()}
    for name in filter(distances.__contains__, outputs):
        found_there = f"relative distance {distances[name]:.2g}" if np.isfinite(distances[name]) else _UNEQUAL
        say(f"{name}: {found_there}{', because of that rounding' * (distances[name] > allowed)}")
    count = sum(bool(each.plan.compilation.launches) for each in seen.visits)
    runs = f" in {count} runs of its blocks" * (count > 1)
    if amplifiers:
        pinned = f"Given the reference's values at {'that node' if len(amplifiers) == 1 else 'those nodes'}"
        say(f"No fault was found{runs}. {pinned}, the rest agrees within {allowed:.2g}.")
    elif seen.visits:
        say(f"The compiled model agrees with the unoptimized graph{runs}, within {allowed:.2g}.")
    else:
        say("Nothing in the model is compiled, so there is nothing to compare.")
    not_finite = not_finite or next((f"the rounding at {name}" for name in amplifiers), None)
    if not_finite and not all(map(_is_finite, outputs.values())):
        say(f"The outputs hold NaN or infinity, which first comes from {not_finite}.")
        request.note_made_up()
        return False
    return True


def _report_amplifier(found: Amplifier, tolerance: float) -> None:
    size = f"to a relative distance of {found.distance:.2g}" if np.isfinite(found.distance) else f"so that {_UNEQUAL}"
    say(f"The model amplifies rounding at {found.node}, {size}. That starts in {found.stage}.")
    moved = f"by {found.distance_by_noise:.2g}" if np.isfinite(found.distance_by_noise) else "about as much"
    noise = f"rounding errors alone move the reference {moved}"
    if found.distance_alone <= tolerance:
        say(f"On the reference's own inputs that node is within {found.distance_alone:.2g}, and {noise}.")
    else:
        say(f"That node differs even on the reference's own inputs, but {noise}. So these inputs cannot check it.")


def _hint_at_winograd(node: str, verdict: Verdict) -> None:
    if node in verdict.after_winograd:
        note(f"hint: {node} depends on a Winograd convolution, which rounds more; try TILEWORK_WINOGRAD=0")


def _is_finite(value: np.ndarray | list[Any] | dict[Any, Any] | None) -> bool:
    if isinstance(value, dict):
        return _is_finite(np.array(list(value.values())))
    if isinstance(value, list):
        return all(map(_is_finite, value))
    return value is None or "float" not in value.dtype.name or bool(np.isfinite(value).all())
