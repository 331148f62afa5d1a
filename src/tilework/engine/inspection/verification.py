"""Compares a plan's run with the unoptimized graph in the NumPy evaluator, and explains any difference."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilework.core import dtypes
from tilework.engine.inspection.diagnosis import Amplifier, Divergence, Experiment, gap, name_of
from tilework.engine.inspection.observed import Visit
from tilework.engine.inspection.rounding import narrowed_to
from tilework.engine.plan import Plan
from tilework.graph import nodes
from tilework.graph.evaluate import each_value
from tilework.graph.nodes import Node

_MOST_FINDINGS = 16  # each costs several compiles
# A last bit can tip a rounding, and what follows can then differ by a whole step of the coarse type.
_FLOAT_TOLERANCE, _HALF_TOLERANCE, _QUANTIZED_TOLERANCE = 1e-3, 2e-2, 1e-1


@dataclass(frozen=True)
class Verdict:
    distances: dict[str, float]  # for each output
    tolerance: float
    amplifiers: list[Amplifier]
    divergence: Divergence | None
    is_complete: bool  # whether the search for a fault reached the outputs
    first_not_finite: str | None  # the node or input that the outputs' NaNs and infinities come from
    after_winograd: set[str]  # the nodes that are, or depend on, a Winograd convolution


def verify(visit: Visit, tolerance: float | None = None) -> Verdict:
    graph = visit.plan.graph
    order, outputs = graph.nodes(), set(graph.outputs.values())
    tolerance = _usual_tolerance(order, narrowed_to(graph)) if tolerance is None else tolerance
    truths, not_finite = {}, set()
    for node, value in each_value(graph, visit.feeds, visit.dimensions):
        if node in outputs:
            truths[node] = value
        if dtypes.is_float(node.dtype) and not np.isfinite(value).all():
            not_finite.add(node)
    pairs = zip(graph.outputs.items(), visit.results, strict=True)
    distances = {name: gap(graph, name, result, truths[node]) for (name, node), result in pairs}
    experiment = Experiment(graph, visit.feeds, visit.dimensions, visit.plan.backend)
    findings = list(itertools.islice(experiment.findings(distances, tolerance), _MOST_FINDINGS))
    amplifiers = [each for each in findings if isinstance(each, Amplifier)]
    divergence = next((each for each in findings if isinstance(each, Divergence)), None)
    is_complete = len(amplifiers) < _MOST_FINDINGS
    source, after_winograd = _source_of(not_finite, order, outputs), _after_winograd(visit.plan.plan, order)
    return Verdict(distances, tolerance, amplifiers, divergence, is_complete, source, after_winograd)


def _after_winograd(plan: Plan, order: Sequence[Node]) -> set[str]:
    steps = zip(plan.kernels, plan.origins, strict=True)
    origins = {name for kernel, names in steps if "winograd" in kernel for name in names}
    found: set[Node] = set()
    for node in order:
        if origins.intersection(node.origin) or found.intersection(node.operands):
            found.add(node)
    return set(map(name_of, found))


def _usual_tolerance(order: Sequence[Node], precision: str | None) -> float:
    if any(isinstance(node, nodes.Quantize) for node in order):
        return _QUANTIZED_TOLERANCE
    is_narrow = any(node.dtype == dtypes.float16 or isinstance(node, nodes.Bitcast) for node in order)
    return _HALF_TOLERANCE if is_narrow or precision in ("f16", "bf16") else _FLOAT_TOLERANCE


def _source_of(not_finite: set[Node], order: Sequence[Node], outputs: set[Node]) -> str | None:
    """An infinity that no output shows, such as a mask's, is no fault."""
    tainted = not_finite & outputs
    for node in reversed(order):
        if node in tainted:
            tainted.update(not_finite.intersection(node.operands))
    sources = [node for node in order if node in tainted and not isinstance(node, nodes.Const)]
    return name_of(sources[0]) if sources else "a constant" if tainted else None
