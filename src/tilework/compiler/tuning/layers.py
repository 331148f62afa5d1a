"""Cuts a layer out of a compiled graph, with the values that it gets in a run, to try its candidates quickly."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilework.compiler.pipeline import Compilation, compile_graph
from tilework.compiler.selection import Choice, layer_key
from tilework.core import dtypes, symbolic
from tilework.core.errors import CompileError, DeviceError, InputError
from tilework.core.options import Tuning
from tilework.executor.loaded_block import LoadedBlock
from tilework.executor.signature import shape_text
from tilework.graph import nodes
from tilework.graph.distance import distance
from tilework.graph.graph import Graph
from tilework.graph.nodes import Input, Node
from tilework.runtime import timing
from tilework.runtime.backend import Backend
from tilework.runtime.block import CompiledBlock
from tilework.runtime.search import Search

_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 5e-3  # Winograd's method rounds 16-bit weights once more
_DEVICE_SECONDS, _MOST_REPEATS = 2e-3, 32  # a run on a GPU that takes longer than this repeats its kernels less often


@dataclass(frozen=True)
class PlanRun:
    """One run of a plan, with its inputs in the types that kernels see."""

    compilation: Compilation
    dimensions: dict[str, int]
    inputs: Sequence[Any]
    threads: int | None


class Layer:
    """One node as a graph of its own, with the values of its operands.

    A custom operator's launch has a node for each tensor that it writes, and those make one layer together.
    """

    def __init__(self, choice: Choice, values: Mapping[Node, np.ndarray], run: PlanRun) -> None:
        node, compilation = choice.node, run.compilation
        self.choice, self.key, self.name = choice, layer_key(node), next(iter(node.origin), "")
        self.backend, self.threads, self.dimensions = compilation.backend, run.threads, run.dimensions
        self.options = replace(compilation.options, dump=None, plugins=())  # a binding would outrank the candidates
        self.is_custom = isinstance(node, nodes.Custom)
        self.operations = operations_of(node, run.dimensions)
        shapes = " by ".join(shape_text(_sizes(x, run.dimensions)) for x in node.operands[:2])
        self.description = f"{type(node).__name__} {shapes}".rstrip()
        self._is_narrow = compilation.graph.precision.name in ("f16", "bf16")
        # Between convolutions, tensors lie with their channels last.
        order = (0, *range(2, node.rank), 1) if isinstance(node, nodes.Conv) else tuple(range(node.rank))
        inputs: dict[Node, Input] = {}
        self.inputs: list[np.ndarray] = []

        def cut(x: Node) -> Node:
            if _in_memory(x) is not x:
                return x.map_operands(cut)
            if x not in values:
                return x
            moved = order if x.rank == node.rank and not isinstance(x, Input) else tuple(range(x.rank))
            if x not in inputs:
                inputs[x] = Input(str(len(inputs)), x.dtype, tuple(x.shape[axis] for axis in moved))
                self.inputs.append(values[x].transpose(moved).copy())
            return nodes.Transpose(inputs[x], tuple(map(moved.index, range(x.rank))))

        self.node = node.map_operands(cut)
        results: list[Node] = [nodes.Transpose(self.node, order)]
        if isinstance(node, nodes.Custom):
            others = [x for x in compilation.optimized.nodes() if isinstance(x, nodes.Custom) and x is not node]
            results += [replace(x, inputs=tuple(self.node.operands)) for x in others if x.launch is node.launch]
        self.graph = Graph(tuple(inputs.values()), {str(at): x for at, x in enumerate(results)})

    def agrees(self, result: np.ndarray, expected: np.ndarray) -> bool:
        """Whether two candidates' results are the same: exactly for integers, and but for rounding for floats."""
        if not dtypes.is_float(expected.dtype):
            return np.array_equal(result, expected)
        # A user's kernel may sum in its operands' type, while the library's always sum in float32.
        types = [expected.dtype, *(x.dtype for x in self.node.operands if self.is_custom)]
        is_narrow = self._is_narrow or dtypes.float16 in types
        return distance(result, expected) <= (_NARROW_TOLERANCE if is_narrow else _TOLERANCE)


class Trial:
    """A layer compiled with one candidate. `run` returns the layer's results."""

    def __init__(self, layer: Layer, tuning: Tuning) -> None:
        self._layer, self.tuning = layer, tuning
        options = replace(layer.options, tunings={layer_key(layer.node): tuning})
        self._compiled = compile_graph(layer.graph, layer.backend, options, run_passes=False).compiled
        self.run = self.repeated(1)

    def repeats(self) -> int:
        """How often a timed run should launch the kernels. On a GPU, copies to and fro would hide one launch."""
        if self._layer.backend.in_place:
            return 1
        return max(1, min(_MOST_REPEATS, int(_MOST_REPEATS * _DEVICE_SECONDS / timing.seconds(self.run))))

    def repeated(self, times: int) -> Callable[[], list[np.ndarray]]:
        """A run that launches the layer's kernels so many times."""
        block, layer = self._compiled.block, self._layer
        compiled = replace(self._compiled, block=replace(block, launches=block.launches * times))
        return bound_run(compiled, layer.backend, layer.threads, layer.dimensions, layer.inputs)


class WrongResult(Exception):
    """A candidate's result is not that of the first candidate."""


class LayerSearch(Search[Tuning, Trial]):
    """A search among a layer's candidates. It starts with the plan's own, whose results the others must match."""

    rejects = CompileError, DeviceError, InputError, WrongResult  # a failed `device_assert` is an InputError

    def __init__(self, layer: Layer) -> None:
        self.layer, self._expected = layer, list[np.ndarray]()
        own, every = layer.choice.tuning, [Tuning(each.method, each.config) for each in layer.choice.candidates]
        super().__init__([own, *(each for each in every if each != own)])

    def build(self, candidate: Tuning) -> Trial:
        trial = Trial(self.layer, candidate)
        if self.layer.is_custom:
            trial.run()  # a kernel that relies on zeroed memory would be right only in a new arena
        results = trial.run()
        self._expected = self._expected or results
        if not all(map(self.layer.agrees, results, self._expected)):
            raise WrongResult
        return trial


def cut_layers(choices: Sequence[Choice], run: PlanRun) -> list[Layer]:
    """Make a layer of each choice. The graph is compiled and run once more, with their operands as its outputs."""
    compilation = run.compilation
    graph, backend, varying = compilation.optimized, compilation.backend, varying_nodes(compilation.optimized)
    needed = list(dict.fromkeys(_in_memory(x) for each in choices for x in each.node.operands if x in varying))
    arrays: list[np.ndarray] = []
    if needed:
        probe = replace(graph, outputs={f"operand {at}": x for at, x in enumerate(needed)})
        compiled = compile_graph(probe, backend, replace(compilation.options, dump=None), run_passes=False).compiled
        arrays = bound_run(compiled, backend, run.threads, run.dimensions, run.inputs)()
    values = dict(zip(needed, map(np.asarray, arrays), strict=True))  # inputs on a GPU give outputs there
    return [Layer(each, values, run) for each in choices]


def _in_memory(operand: Node) -> Node:
    """An operand as it can be stored: for bfloat16, that is its bits."""
    return operand.x if isinstance(operand, nodes.Bitcast) and dtypes.is_bfloat16(operand.dtype) else operand


def varying_nodes(graph: Graph) -> set[Node]:
    """The nodes whose values are known only in a run."""
    varying = set[Node]()
    for node in graph.nodes():
        if isinstance(node, Input | nodes.Sizes | nodes.Iota | nodes.Custom) or varying.intersection(node.operands):
            varying.add(node)
    return varying


def operations_of(node: Node, dimensions: Mapping[str, int]) -> int:
    """Roughly how many multiply-adds a tunable node takes at these sizes. It is 0 if there is nothing to measure."""
    if isinstance(node, nodes.Custom):
        return symbolic.evaluate(node.launch.operations, dimensions) if 0 not in _sizes(node, dimensions) else 0
    second = _sizes(node.operands[1], dimensions)
    return math.prod(_sizes(node, dimensions)) * (math.prod(second[1:]) if isinstance(node, nodes.Conv) else second[-2])


def bound_run(
    compiled: CompiledBlock, backend: Backend, threads: int | None, dimensions: dict[str, int], inputs: Sequence[Any]
) -> Callable[[], list[np.ndarray]]:
    """Load a block, and return a function that runs it on these inputs."""
    loaded = LoadedBlock(compiled, backend, threads)
    if (bound := loaded.bind(dimensions)) is None:
        raise InputError(f"its grid is negative for the sizes {dimensions}")
    return lambda: loaded.run_stored(bound, inputs)


def _sizes(x: Node, dimensions: Mapping[str, int]) -> list[int]:
    return [symbolic.evaluate(size, dimensions) for size in x.shape]
