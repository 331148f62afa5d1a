"""Compares a plan's run with the unoptimized graph in the NumPy evaluator, and finds where the two part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilework.core import dtypes
from tilework.core.distance import distance
from tilework.engine.assembly import activation_type, assemble
from tilework.engine.executable import Executable
from tilework.engine.inspection.observed import Visit
from tilework.graph import nodes
from tilework.graph.evaluate import each_value
from tilework.graph.graph import Graph, operands_first
from tilework.graph.nodes import Node
from tilework.graph.passes import passes

KERNELS = "the compiled kernels"
# A last bit can tip a rounding, and what follows can then differ by a whole step of the coarse type.
_FLOAT_TOLERANCE, _HALF_TOLERANCE, _QUANTIZED_TOLERANCE = 1e-3, 2e-2, 1e-1


@dataclass(frozen=True)
class Divergence:
    node: str
    stage: str  # a pass, or KERNELS
    distance: float


@dataclass(frozen=True)
class Verdict:
    distances: dict[str, float]  # for each output
    tolerance: float
    divergence: Divergence | None
    first_not_finite: str | None  # the node or input that the outputs' NaNs and infinities come from


def verify(visit: Visit, tolerance: float | None = None) -> Verdict:
    graph = visit.plan.graph
    order, outputs = graph.nodes(), set(graph.outputs.values())
    tolerance = _usual_tolerance(order, graph.precision.name) if tolerance is None else tolerance
    truths, not_finite = {}, set()
    for node, value in each_value(graph, visit.feeds, visit.dimensions):
        if node in outputs:
            truths[node] = value
        if dtypes.is_float(node.dtype) and not np.isfinite(value).all():
            not_finite.add(node)
    pairs = zip(graph.outputs.items(), visit.results, strict=True)
    distances = {name: _gap(graph, name, result, truths[node]) for (name, node), result in pairs}
    wrong = next((name for name, gap in distances.items() if gap > tolerance), None)
    divergence = _locate(visit, wrong, distances[wrong], tolerance) if wrong else None
    return Verdict(distances, tolerance, divergence, _source_of(not_finite, order, outputs))


def _usual_tolerance(order: Sequence[Node], precision: str | None) -> float:
    if any(isinstance(node, nodes.Quantize) for node in order):
        return _QUANTIZED_TOLERANCE
    is_narrow = any(node.dtype == dtypes.float16 or isinstance(node, nodes.Bitcast) for node in order)
    return _HALF_TOLERANCE if is_narrow or precision in ("f16", "bf16") else _FLOAT_TOLERANCE


def _gap(graph: Graph, name: str, result: np.ndarray, truth: np.ndarray) -> float:
    declared = graph.types.get(name, truth.dtype)
    if declared != dtypes.string:
        result, truth = result.view(declared), truth.view(declared)
    if dtypes.storage(declared).kind != "f" and truth.dtype.itemsize > 2 and not np.array_equal(result, truth):
        return np.inf  # wide integers count things, and are exact
    return distance(result, truth)


def _name(node: Node) -> str:
    return f"the input {node.name!r}" if isinstance(node, nodes.Input) else next(iter(node.origin), "a constant")


def _source_of(not_finite: set[Node], order: Sequence[Node], outputs: set[Node]) -> str | None:
    """An infinity that no output shows, such as a mask's, is no fault."""
    tainted = not_finite & outputs
    for node in reversed(order):
        if node in tainted:
            tainted.update(not_finite.intersection(node.operands))
    sources = [node for node in order if node in tainted and not isinstance(node, nodes.Const)]
    return _name(sources[0]) if sources else "a constant" if tainted else None


def _locate(visit: Visit, output: str, gap: float, tolerance: float) -> Divergence:
    """Finds the first stage whose result is wrong, and then, by halving, the first node that is wrong after it."""
    graph, backend = visit.plan.graph, visit.plan.backend
    stages = passes(activation_type(backend.target))

    def value(cut: Graph) -> np.ndarray:
        (root,) = cut.outputs.values()
        return next(x for node, x in each_value(cut, visit.feeds, visit.dimensions) if node is root)

    def compiled(cut: Graph) -> np.ndarray:
        executable = Executable(assemble(cut, backend), backend, None)
        return np.asarray(executable.run_stored(executable.bound_to(visit.dimensions), list(visit.feeds.values()))[0])

    def gap_after(node: Node, count: int, run: Callable[[Graph], np.ndarray]) -> float:
        name = output if node is graph.outputs[output] else ""
        cut = before = replace(graph, outputs={name: node})
        for each in stages[:count]:
            cut = each(cut)
        return _gap(graph, name, run(cut), value(before))

    root = graph.outputs[output]
    cut, truth = replace(graph, outputs={output: root}), value(replace(graph, outputs={output: root}))
    stage, count, run = KERNELS, len(stages), compiled
    for done, each in enumerate(stages, 1):
        if _gap(graph, output, value(cut := each(cut)), truth) > tolerance:
            stage, count, run = f"the pass {each.__name__}", done, value
            break
    suspects = [node for node in operands_first([root]) if node.origin and node is not root]
    while suspects:
        middle = suspects[len(suspects) // 2]
        needed, found = set(operands_first([middle])), gap_after(middle, count, run)
        if found > tolerance:
            root, gap = middle, found
        suspects = [node for node in suspects if node is not middle and (node in needed) == (found > tolerance)]
    return Divergence(_name(root), stage, gap)
