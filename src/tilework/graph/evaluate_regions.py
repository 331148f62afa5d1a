"""The reference evaluator of a `Function`, which defines the meaning of its steps."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilework.core import symbolic
from tilework.core.errors import InputError
from tilework.graph import regions
from tilework.graph.evaluate import evaluate
from tilework.graph.regions import Function, Region, Step, Variable


class NoCase(Exception):
    """No case of a `Speculation` fits. It carries what the importer needs to add one."""

    def __init__(self, graph_break: str, dimensions: dict[str, int], values: dict[str, Any]) -> None:
        super().__init__(graph_break)
        self.graph_break, self.dimensions, self.values = graph_break, dimensions, values


def evaluate_function(
    function: Function, feeds: Mapping[str, Any], host_operators: Mapping[str, Callable[..., Any]]
) -> dict[str, Any]:
    """Compute a function's outputs. Feeds and results have the types that the model declares."""
    run = _Evaluation(host_operators)
    for x in function.inputs:
        run.values[x] = feeds[x.name]
        for axis, size in enumerate(x.shape):
            if not isinstance(size, int):
                run.sizes[str(size)] = feeds[x.name].shape[axis]
    results = run.region(function.body)
    assert results is not None, "a check outside any speculation failed"
    return dict(zip(function.outputs, results, strict=True))


class _Evaluation:
    """The values of the variables and symbols during one run."""

    def __init__(self, host_operators: Mapping[str, Callable[..., Any]]) -> None:
        self.values: dict[Variable, Any] = {}
        self.sizes: dict[str, int] = {}
        self._host_operators = host_operators

    def region(self, region: Region) -> list[Any] | None:
        """Run a region, and return its results, or None if one of its checks failed."""
        if not all(map(self._step, region.steps)):
            return None
        return [self.values[x] for x in region.results or ()]

    def _set(self, variables: Sequence[Variable | None], values: Sequence[Any]) -> None:
        self.values.update((x, value) for x, value in zip(variables, values, strict=False) if x)

    def _step(self, step: Step) -> bool:
        """Run a step. Returns False if it is a check that fails."""
        values, sizes = self.values, self.sizes
        match step:
            case regions.Compute(graph, inputs, outputs):
                if not all(guard.holds(sizes) for guard in graph.guards):
                    return False
                feeds = {node.name: values[x] for node, x in zip(graph.inputs, inputs, strict=False)}
                self._set(outputs, list(evaluate(graph, feeds, sizes).values()))
            case regions.HostCall(operator, attributes, inputs, outputs):
                result = self._host_operators[operator](*(x and values[x] for x in inputs), **attributes)
                self._set(outputs, result if isinstance(result, tuple) else (result,))
            case regions.AxisSize(symbol, x, axis):
                sizes[symbol] = values[x].shape[axis]
            case regions.ElementSize(symbol, x, index, is_negative):
                element = int(values[x].flat[index])
                sizes[symbol] = -2 - element if is_negative else element
                return sizes[symbol] >= 0 and abs(element) < symbolic.MAX_DIMENSION
            case regions.ExpectElement(x, index, value):
                return bool(values[x].flat[index] == value)
            case regions.ExpectSize(symbol, value):
                return sizes[symbol] == value
            case regions.ExpectConstant(x, array):
                return bool(values[x].shape == array.shape and values[x].tobytes() == array.tobytes())
            case regions.Unbox(x, None):
                return not isinstance(values[x], np.ndarray)
            case regions.Unbox(x, Variable() as tensor):
                found = values[tensor] = values[x]
                return isinstance(found, np.ndarray) and (found.dtype, found.ndim) == (tensor.dtype, len(tensor.shape))
            case regions.Speculation():
                self._speculate(step)
            case regions.If():
                branch = step.then if values[step.condition].item() else step.otherwise
                self._set(step.outputs, self.region(branch) or ())
            case regions.Loop():
                self._loop(step)
        return True

    def _speculate(self, step: regions.Speculation) -> None:
        for case in step.cases:
            if (results := self.region(case)) is not None:
                return self._set(step.outputs, results)
        observed = {name: self.values[x] for name, x in zip(step.names, step.observed, strict=True)}
        raise NoCase(step.graph_break, {name: self.sizes[name] for name in step.symbols}, observed)

    def _loop(self, loop: regions.Loop) -> None:
        going, states = loop.condition is None or self.values[loop.condition].item(), list(loop.initial)
        current, rows = [self.values[x] for x in states], []
        for counter in range(self.values[loop.count].item()) if loop.count else itertools.count():
            if not going:
                break
            self._set((loop.counter, *loop.states), (np.array(counter, np.int64), *current))
            results = self.region(loop.body) or []
            if loop.condition:
                going = results.pop(0).item()
            current = results[: len(states)]
            rows.append(results[len(states) :])
        if any(len({x.shape for x in stack}) > 1 for stack in zip(*rows, strict=True)):
            raise InputError(f"{loop.label} cannot stack results of different shapes")
        stacks = map(np.stack, zip(*rows, strict=True)) if rows else (self.values[x] for x in loop.empty_stacks)
        self._set(loop.outputs, (*current, *stacks))
