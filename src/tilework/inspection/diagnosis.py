"""Finds where a compiled graph diverges from the evaluator, and whether a fault or amplified rounding is the cause."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tilework.compiler.pipeline import compile_graph
from tilework.core import dtypes
from tilework.core.errors import InputError
from tilework.core.options import CompileOptions
from tilework.executor.loaded_block import LoadedBlock
from tilework.graph import nodes
from tilework.graph.distance import distance
from tilework.graph.evaluate import each_value
from tilework.graph.graph import Graph, operands_first
from tilework.graph.nodes import Node
from tilework.graph.passes import optimize, passes
from tilework.inspection.rounding import MARGIN, errors_of, is_rounding, narrowed_to, noisy_values
from tilework.runtime.backend import Backend

KERNELS = "the compiled kernels"
_LAST_BITS = 1e-5  # of float32
_OPERAND_SHARE = 0.1  # of the tolerance; an operand that is nearer than this is never blamed


@dataclass(frozen=True)
class Divergence:
    """A node that a pass or the kernels get wrong."""

    node: str
    stage: str  # a pass, or KERNELS
    distance: float
    allowed: float


@dataclass(frozen=True)
class Amplifier:
    """A node where rounding errors alone exceed the tolerance, and explain the compiled result."""

    node: str
    stage: str  # the first that rounds in another way
    distance: float
    distance_alone: float  # on the evaluator's inputs
    distance_by_noise: float  # of the evaluator from itself


def output_distance(graph: Graph, name: str, result: np.ndarray, truth: np.ndarray) -> float:
    """The distance between two values of the named output. It is infinite if integers that must be exact differ."""
    result, truth = _as_declared(graph, name, result), _as_declared(graph, name, truth)
    return np.inf if _is_exact(truth) and not np.array_equal(result, truth) else distance(result, truth)


def _as_declared(graph: Graph, name: str, stored: np.ndarray) -> np.ndarray:
    declared = graph.types.get(name, stored.dtype)
    return stored if declared == dtypes.string else stored.view(declared)


def _is_exact(value: np.ndarray) -> bool:
    """Whether a value must match exactly. Wide integers count things, so no tolerance suits them."""
    return value.dtype.kind in "iu" and value.dtype.itemsize > 2


def name_of(node: Node) -> str:
    return f"the input {node.name!r}" if isinstance(node, nodes.Input) else next(iter(node.origin), "a constant")


@dataclass(frozen=True)
class Experiment:
    """A graph with its inputs, any part of which can be evaluated or compiled."""

    graph: Graph
    feeds: Mapping[str, np.ndarray]
    dimensions: dict[str, int]
    backend: Backend
    options: CompileOptions

    def findings(self, distances: Mapping[str, float], tolerance: float) -> Iterator[Amplifier | Divergence]:
        """Explain the outputs' distances. A fault is the last finding.

        An amplifier could hide a fault after it. So it is given the evaluator's value, and the rest is checked again.
        """
        current = self
        while wrong := next((name for name, each in distances.items() if each > tolerance), None):
            node, divergence = current._locate(current.graph.outputs[wrong], distances[wrong], tolerance)
            # Distances do not only grow along a path, so bisection may have passed the start.
            while far := current._far_operand(dict.fromkeys(_variable_operands(node), tolerance)):
                node, divergence = far
            yield (finding := current._judge(node, divergence))
            if isinstance(finding, Divergence):
                return
            current = current._pinned([node])[0]
            distances = current._distances(current.graph, current._compiled)

    def is_faultless(self, tolerance: float) -> bool:
        """Whether the compiled graph gives the evaluator's outputs."""
        return all(each <= tolerance for each in self._distances(self.graph, self._compiled).values())

    def _locate(self, root: Node, found: float, tolerance: float) -> tuple[Node, Divergence]:
        """Find the first stage whose result is too far, and then, by bisection, the first such node after it."""
        stage, run = KERNELS, self._compiled
        cut = self._cut(root)
        ((name, truth),) = self._evaluated(cut).items()
        for done, each in enumerate(self._passes(), 1):
            if output_distance(self.graph, name, self._evaluated(cut := each(cut))[name], truth) > tolerance:
                stage, run = f"the pass {each.__name__}", partial(self._evaluated, passes_first=done)
                break
        suspects = [node for node in operands_first([root]) if node.origin and node is not root]
        while suspects:
            middle = suspects[len(suspects) // 2]
            needed, there = set(operands_first([middle])), self._distance(middle, run)
            if there > tolerance:
                root, found = middle, there
            suspects = [node for node in suspects if node is not middle and (node in needed) == (there > tolerance)]
        return root, Divergence(name_of(root), stage, found, tolerance)

    def _judge(self, node: Node, divergence: Divergence) -> Amplifier | Divergence:
        """Decide whether a difference is a fault or amplified rounding.

        Rounding is the cause only if it explains the node alone, the node in its place, and each of its operands.
        """
        tolerance, operands = divergence.allowed, _variable_operands(node)
        isolated, copies = self._pinned(operands)
        alone = isolated._distance(copies[node], isolated._compiled)
        if alone > tolerance:
            # On the very same inputs, only a sum in another order or a narrower type excuses more than the last bits.
            is_fixed = isinstance(node, nodes.Elementwise) and alone > _LAST_BITS and not narrowed_to(self.graph)
            if is_fixed or not isolated._is_rounding(copies[node], tolerance):
                return isolated._locate(copies[node], alone, tolerance)[1]
        elif self._changed_by_fusion(node) > tolerance:
            return replace(divergence, stage=KERNELS)
        noise = self._noise(node, operands)
        if far := self._far_operand({x: max(MARGIN * noise[x], _OPERAND_SHARE * tolerance) for x in operands}):
            return far[1]  # a small fault, which this node amplifies
        if noise[node] > tolerance and self._is_rounding(node, tolerance):
            return Amplifier(divergence.node, divergence.stage, divergence.distance, alone, noise[node])
        return divergence  # a rewrite or a fusion of several nodes

    def _is_rounding(self, node: Node, tolerance: float) -> bool:
        """Whether random rounding errors explain this node's compiled value."""
        cut, name = self._cut(node), self._name(node)
        result, truth = (_as_declared(cut, name, run(cut)[name]) for run in (self._compiled, self._evaluated))
        if result.shape != truth.shape:
            return False
        noise = np.zeros(truth.shape)
        for values in self._trials(cut):
            noise = np.maximum(noise, errors_of(_as_declared(cut, name, values[node]), truth))
        # An element-wise node has been checked to its last bits on the evaluator's inputs, so it may be excused more.
        has_poles = isinstance(node, nodes.Elementwise | nodes.Cast)
        return is_rounding(errors_of(result, truth), noise, truth, 0 if _is_exact(truth) else tolerance, has_poles)

    def _changed_by_fusion(self, node: Node) -> float:
        """How far a node's compiled value moves when its operands are stored, and so not fused into it."""
        cut, name = self._optimized(self._cut(node)), self._name(node)
        operands = {f"tilework:operand{at}": x for at, x in enumerate(_variable_operands(cut.outputs[name]))}
        fused, apart = (self._run(replace(cut, outputs=cut.outputs | stored))[name] for stored in ({}, operands))
        return output_distance(self.graph, name, fused, apart)

    def _far_operand(self, allowed: Mapping[Node, float]) -> tuple[Node, Divergence] | None:
        """Take the first of these nodes whose compiled value is farther off than allowed, and locate its error."""
        for operand, limit in allowed.items():
            if (found := self._distance(operand, self._compiled)) > limit:
                return self._locate(operand, found, limit)
        return None

    def _pinned(self, pins: Collection[Node]) -> tuple["Experiment", dict[Node, Node]]:
        """A copy in which these nodes are inputs that hold the evaluator's values, and each node's counterpart."""
        names = {node: f"tilework:pinned{len(self.feeds) + at}" for at, node in enumerate(pins)}
        values = self._evaluated(replace(self.graph, outputs={name: node for node, name in names.items()}))
        copies: dict[Node, Node] = {node: nodes.Input(name, node.dtype, node.shape) for node, name in names.items()}
        inputs = (*(x for x in copies.values() if isinstance(x, nodes.Input)), *self.graph.inputs)
        for node in self.graph.nodes():
            if node not in copies:
                copies[node] = node.with_operands(copies)
        halves = frozenset(copies[x] for x in self.graph.halves if x in copies)
        graph = replace(self.graph.with_nodes(copies), inputs=inputs, halves=halves)
        feeds = {**self.feeds, **{name: np.array(x, order="C") for name, x in values.items()}}
        return replace(self, graph=graph, feeds=feeds), copies

    def _noise(self, root: Node, others: Collection[Node] = ()) -> dict[Node, float]:
        """How far random rounding errors move the evaluator's own value of `root`, and of `others` that it needs."""
        cut = replace(
            self.graph, outputs={self._name(x) or f"tilework:{at}": x for at, x in enumerate([root, *others])}
        )
        truths, worst = self._evaluated(cut), dict.fromkeys(cut.outputs.values(), 0.0)
        for values in self._trials(cut):
            for name, node in cut.outputs.items():
                worst[node] = max(worst[node], output_distance(cut, name, values[node], truths[name]))
        return worst

    def _trials(self, cut: Graph) -> Iterator[dict[Node, np.ndarray]]:
        """Yield the outputs' values in each of a few evaluations with random rounding errors."""
        with suppress(InputError):  # the noise took an index out of range, which tells nothing of these nodes
            yield from noisy_values(cut, self.feeds, self.dimensions, set(cut.outputs.values()))

    def _name(self, node: Node) -> str:
        """The name of the output that a node is, which leads to its declared type, or else an empty one."""
        return next((name for name, each in self.graph.outputs.items() if each is node), "")

    def _cut(self, node: Node) -> Graph:
        """The part of the graph that computes one node, with that node as its output."""
        return replace(self.graph, outputs={self._name(node): node})

    def _passes(self) -> list[Callable[[Graph], Graph]]:
        return passes(self.backend.target.activation_type)

    def _distance(self, node: Node, run: Callable[[Graph], dict[str, np.ndarray]]) -> float:
        return max(self._distances(self._cut(node), run).values())

    def _distances(self, cut: Graph, run: Callable[[Graph], dict[str, np.ndarray]]) -> dict[str, float]:
        results = run(cut)
        return {name: output_distance(cut, name, results[name], truth) for name, truth in self._evaluated(cut).items()}

    def _evaluated(self, cut: Graph, passes_first: int = 0) -> dict[str, np.ndarray]:
        """Compute a graph's outputs in the NumPy evaluator, after its first `passes_first` passes."""
        for each in self._passes()[:passes_first]:
            cut = each(cut)
        roots = set(cut.outputs.values())
        values = {node: x for node, x in each_value(cut, self.feeds, self.dimensions) if node in roots}
        return {name: values[node] for name, node in cut.outputs.items()}

    def _compiled(self, cut: Graph) -> dict[str, np.ndarray]:
        return self._run(self._optimized(cut))

    def _optimized(self, cut: Graph) -> Graph:
        return optimize(cut, activations=self.backend.target.activation_type)

    def _run(self, cut: Graph) -> dict[str, np.ndarray]:
        compiled = compile_graph(cut, self.backend, replace(self.options, dump=None), run_passes=False).compiled
        executable = LoadedBlock(compiled, self.backend, None)
        results = executable.run_stored(executable.bound_to(self.dimensions), [self.feeds[x.name] for x in cut.inputs])
        return dict(zip(cut.outputs, map(np.asarray, results), strict=True))


def _variable_operands(node: Node) -> list[Node]:
    """The operands that are computed from the inputs. Constants stay as they are, since passes and kernels use that."""
    return [
        each
        for each in dict.fromkeys(node.operands)
        if each.operands and any(isinstance(source, nodes.Input) for source in operands_first([each]))
    ]
