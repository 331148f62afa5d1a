"""Compares a plan's run with the unoptimized graph in the NumPy evaluator, and explains any difference."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilework.compiler.pipeline import Compilation
from tilework.compiler.selection.cpu.winograd import WinogradConv
from tilework.core import dtypes
from tilework.core.location import Location
from tilework.graph import nodes
from tilework.graph.evaluate import each_value
from tilework.graph.nodes import Node
from tilework.inspection.diagnosis import KERNELS, Amplifier, Divergence, Experiment, name_of, output_distance
from tilework.inspection.observed import Visit
from tilework.inspection.rounding import narrowed_to

_MOST_FINDINGS = 16  # each costs several compiles
# A last bit can tip a rounding, and what follows can then differ by a whole step of the coarse type.
_FLOAT_TOLERANCE, _HALF_TOLERANCE, _QUANTIZED_TOLERANCE = 1e-3, 2e-2, 1e-1


@dataclass(frozen=True)
class Verdict:
    """What `verify` found in one run of a plan."""

    distances: dict[str, float]  # for each output
    tolerance: float
    amplifiers: list[Amplifier]
    divergence: Divergence | None
    is_complete: bool  # whether the search for a fault reached the outputs
    first_not_finite: str | None  # the node or input that the outputs' NaNs and infinities come from
    after_winograd: set[str]  # the nodes that are, or depend on, a Winograd convolution
    plugin_kernels: list[Location]  # the definitions of the plugins' kernels that are to blame for the divergence


def verify(visit: Visit, tolerance: float | None = None) -> Verdict:
    """Check one run of a plan against the evaluator. By default the tolerance follows from the graph's types."""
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
    distances = {name: output_distance(graph, name, result, truths[node]) for (name, node), result in pairs}
    experiment = Experiment(graph, visit.feeds, visit.dimensions, visit.plan.backend, visit.plan.compilation.options)
    findings = list(itertools.islice(experiment.findings(distances, tolerance), _MOST_FINDINGS))
    amplifiers = [each for each in findings if isinstance(each, Amplifier)]
    divergence = next((each for each in findings if isinstance(each, Divergence)), None)
    is_complete = len(amplifiers) < _MOST_FINDINGS
    source, after_winograd = _source_of(not_finite, order, outputs), _after_winograd(visit.plan.compilation, order)
    blamed = _plugin_kernels(visit.plan.compilation, divergence, experiment, tolerance)
    return Verdict(distances, tolerance, amplifiers, divergence, is_complete, source, after_winograd, blamed)


def _plugin_kernels(
    compilation: Compilation, fault: Divergence | None, experiment: Experiment, tolerance: float
) -> list[Location]:
    """The plugins' kernels that compute the divergent node, or else all of them if the fault goes when they do.

    A part of a graph may be fused in another way than the whole, and so not use the kernel. Its fault then shows later.
    """
    replaced = [each for each in compilation.launches if each.is_replaced]
    if fault is None or fault.stage != KERNELS or not replaced:
        return []
    blamed = [each for each in replaced if fault.node in each.origin]
    if not blamed and replace(experiment, options=replace(experiment.options, plugins=())).is_faultless(tolerance):
        blamed = replaced
    return list(dict.fromkeys(each.kernel._source.start for each in blamed))


def _after_winograd(compilation: Compilation, order: Sequence[Node]) -> set[str]:
    """The names of the nodes that are, or depend on, a Winograd convolution."""
    origins = {
        name for x in compilation.launches if x.choice and x.choice.method == WinogradConv.method for name in x.origin
    }
    found: set[Node] = set()
    for node in order:
        if origins.intersection(node.origin) or found.intersection(node.operands):
            found.add(node)
    return set(map(name_of, found))


def _usual_tolerance(order: Sequence[Node], precision: str | None) -> float:
    if any(isinstance(node, nodes.Quantize) for node in order):
        return _QUANTIZED_TOLERANCE
    # The floats that kernels lack are made from their bits.
    is_narrow = any(x.dtype == dtypes.float16 or (isinstance(x, nodes.Bitcast) and x.dtype.kind == "f") for x in order)
    return _HALF_TOLERANCE if is_narrow or precision in ("f16", "bf16") else _FLOAT_TOLERANCE


def _source_of(not_finite: set[Node], order: Sequence[Node], outputs: set[Node]) -> str | None:
    """The first node that the outputs' NaNs and infinities come from. One that no output shows is no fault."""
    tainted = not_finite & outputs
    for node in reversed(order):
        if node in tainted:
            tainted.update(not_finite.intersection(node.operands))
    sources = [node for node in order if node in tainted and not isinstance(node, nodes.Const)]
    return name_of(sources[0]) if sources else "a constant" if tainted else None
