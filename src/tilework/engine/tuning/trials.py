"""One layer of a model, cut out with the values that it really gets, so that its candidates can be tried quickly."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.core.distance import distance
from tilework.engine.assembly import assemble
from tilework.engine.executable import Executable
from tilework.engine.inspection.observed import Visit
from tilework.engine.plan import Compiled
from tilework.engine.signature import shape_text
from tilework.engine.tuning import choices
from tilework.graph import nodes
from tilework.graph.graph import Graph
from tilework.graph.nodes import Input, Node
from tilework.runtime.backend import Backend

Run = Callable[[], object]
_TUNED = (nodes.Attention, nodes.Conv, nodes.MatMul)
_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 5e-3  # Winograd's method rounds 16-bit weights once more
# The fields of a plan
_BY_LAUNCH = ("launches", "origins", "kernels", "work", "index_limits", "index_names", "words", "bases")
_LEAST_GAIN = 0.04
_PAIRS_OF_RUNS, _SERIES = 9, 2
MOST_RUNS = 2 * _PAIRS_OF_RUNS * _SERIES  # that `time_ratio` makes
_DEVICE_SECONDS, _MOST_REPEATS = 2e-3, 32
_MOST_SWEPT, _SWEPT_ROW = 64 << 20, 1 << 14


class Candidate:
    """A layer compiled under some winners. `offers` has the alternatives for each subject, the chosen one first."""

    def __init__(self, layer: "Layer", winners: Mapping[str, str]) -> None:
        self._layer = layer
        with choices.following({layer.key: winners}) as offers:
            self._compiled = assemble(layer.graph, layer.backend)
        self.offers = offers.made.get(layer.key, {})
        self.run = self.repeated(1)

    @property
    def chosen(self) -> dict[str, str]:
        return {subject: names[0] for subject, names in self.offers.items()}

    def repeated(self, times: int) -> Callable[[], np.ndarray]:
        plan, layer = self._compiled.plan, self._layer
        lists = {name: getattr(plan, name) * times for name in _BY_LAUNCH}
        compiled = replace(self._compiled, plan=replace(plan, **lists))
        run = _bound(compiled, layer.backend, layer.threads, layer.dimensions, layer.inputs)
        return lambda: run()[0]


class Layer:
    """Stands for the `count` nodes of a model that share one `choices.layer_of`."""

    def __init__(
        self, node: Node, count: int, values: Mapping[Node, np.ndarray], visit: Visit, threads: int | None
    ) -> None:
        self.key, self.count, self.name = choices.layer_of(node), count, next(iter(node.origin), "")
        self.backend, self.threads, self.dimensions = visit.plan.backend, threads, visit.dimensions
        self.description = f"{type(node).__name__} {' by '.join(shape_text(self._sizes(x)) for x in node.operands[:2])}"
        depth = self._sizes(node.operands[1])
        summed = math.prod(depth[1:]) if isinstance(node, nodes.Conv) else depth[-2]
        self.products = math.prod(self._sizes(node)) * summed
        self._tolerance = _NARROW_TOLERANCE if visit.plan.graph.precision.name in ("f16", "bf16") else _TOLERANCE
        # Between convolutions, tensors lie with their channels last.
        order = (0, *range(2, node.rank), 1) if isinstance(node, nodes.Conv) else tuple(range(node.rank))
        inputs: dict[Node, Input] = {}
        self.inputs: list[np.ndarray] = []

        def cut(x: Node) -> Node:
            if x not in values:
                return x if _source(x) is x else x.map_operands(cut)
            moved = order if x.rank == node.rank and not isinstance(x, Input) else tuple(range(x.rank))
            if x not in inputs:
                inputs[x] = Input(str(len(inputs)), x.dtype, tuple(x.shape[axis] for axis in moved))
                self.inputs.append(values[x].transpose(moved).copy())
            return nodes.Transpose(inputs[x], tuple(map(moved.index, range(x.rank))))

        result = nodes.Transpose(node.map_operands(cut), order)
        self.graph = Graph(tuple(inputs.values()), {"": result})

    def _sizes(self, x: Node) -> list[int]:
        return [symbolic.evaluate(size, self.dimensions) for size in x.shape]

    def agrees(self, result: np.ndarray, truth: np.ndarray) -> bool:
        if dtypes.is_float(truth.dtype):
            return distance(result, truth) <= self._tolerance
        return np.array_equal(result, truth)

    def time_ratio(self, new: Candidate, old: Candidate, sweep: Run) -> float:
        if self.backend.in_place:
            return time_ratio(new.run, old.run, sweep)
        # On a GPU, copying the operands there and back would hide the kernel, so one run launches it many times.
        times = max(1, min(_MOST_REPEATS, int(_MOST_REPEATS * _DEVICE_SECONDS / _seconds(old.run))))
        return time_ratio(new.repeated(times), old.repeated(times))


def layers_of(visit: Visit, runs: int, threads: int | None) -> list[Layer]:
    """The distinct layers of a plan that has run so many times."""
    graph, varying = visit.plan.optimized, set[Node]()
    for node in graph.nodes():
        if isinstance(node, Input | nodes.Sizes | nodes.Iota) or varying.intersection(node.operands):
            varying.add(node)
    tuned = [node for node in graph.nodes() if isinstance(node, _TUNED) and node in varying]
    counts, distinct = Counter(map(choices.layer_of, tuned)), {choices.layer_of(node): node for node in tuned[::-1]}
    needed = list(dict.fromkeys(_source(x) for node in distinct.values() for x in node.operands if x in varying))
    if not needed:
        return []
    probe = replace(graph, outputs={f"operand {at}": x for at, x in enumerate(needed)})
    compiled, backend = assemble(probe, visit.plan.backend), visit.plan.backend
    arrays = _bound(compiled, backend, threads, visit.dimensions, list(visit.feeds.values()))()
    values = dict(zip(needed, arrays, strict=True))
    return [Layer(node, counts[key] * runs, values, visit, threads) for key, node in distinct.items()]


def _source(x: Node) -> Node:
    """The halves that an operand is widened from, since a selector looks for those, or else the operand."""
    return x.x if isinstance(x, nodes.Cast) and x.x.dtype == dtypes.float16 else x


def _bound(
    compiled: Compiled, backend: Backend, threads: int | None, dimensions: dict[str, int], inputs: list[np.ndarray]
) -> Callable[[], list[np.ndarray]]:
    executable = Executable(compiled, backend, threads)
    bound = executable.bound_to(dimensions)
    return lambda: executable.run_stored(bound, inputs)


def cache_sweep(weight_bytes: int, backend: Backend, threads: int | None) -> Run:
    """Reads as much as the model's other weights are. Left in cache, a layer's own would flatter the larger forms."""
    if not backend.in_place:
        return lambda: None
    rows = Input("rows", dtypes.int32, (symbolic.symbol("rows"), _SWEPT_ROW // 4))
    compiled = assemble(Graph((rows,), {"": nodes.Reduce("maximum", rows, (1,))}), backend)
    data = np.ones((1 + min(weight_bytes, _MOST_SWEPT) // _SWEPT_ROW, _SWEPT_ROW // 4), dtypes.int32)
    return _bound(compiled, backend, threads, {"rows": len(data)}, [data])


def _seconds(run: Run, before: Run = lambda: None) -> float:
    before()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def time_ratio(new: Run, old: Run, before: Run = lambda: None) -> float:
    """The time of `new` over that of `old`. A gain is reported only as far as two series of turns both show it."""
    ratios: list[float] = []
    while len(ratios) < _SERIES and all(map(is_gain, ratios)):
        new_times, old_times = [], []
        for _ in range(_PAIRS_OF_RUNS):
            new_times.append(_seconds(new, before))
            old_times.append(_seconds(old, before))
        ratios += [max(each(new_times) / each(old_times) for each in (min, statistics.median))]
    return max(ratios)


def is_gain(ratio: float) -> bool:
    return ratio < 1 - _LEAST_GAIN
