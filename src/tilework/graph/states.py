"""Turns outputs into states, which overwrite an input in place, wherever that cannot change a result."""

from collections.abc import Mapping
from dataclasses import replace

from tilework.core.options import States
from tilework.graph.graph import Graph
from tilework.graph.regions import AxisSize, Compute, Function, If, Region, Speculation, Variable


def with_states(graph: Graph, wanted: Mapping[str, str]) -> Graph:
    """Make each of these outputs a state over its input, if the two have one type and shape."""
    inputs = {x.name: x for x in graph.inputs}

    def is_alike(output: str, name: str) -> bool:
        if output not in graph.outputs or name not in inputs or graph.types.get(output) != graph.types.get(name):
            return False
        return (graph.outputs[output].dtype, graph.outputs[output].shape) == (inputs[name].dtype, inputs[name].shape)

    states = {output: name for output, name in wanted.items() if is_alike(output, name)}
    return replace(graph, states=states) if states else graph


def function_with_states(function: Function, wanted: States) -> Function:
    """Like `with_states`, in each graph that a run of the function ends with.

    No later step can then read the input's old value, or miss and start the run again.
    """
    if not wanted or function.body.results is None:
        return function
    inputs = {x.name: x for x in function.inputs}
    results = dict(zip(function.outputs, function.body.results, strict=True))
    shared = _passed_on(function.body)
    pairs = [(output, name) for output, name in wanted if name in inputs and inputs[name] not in shared]
    body = _ending_with_states(function.body, {results[output]: inputs[name] for output, name in pairs})
    return replace(function, body=body, states=tuple(pairs))


def _passed_on(region: Region) -> set[Variable]:
    """The variables whose tensors may come to be held under another name too."""
    found = set(region.results or ())
    for step in region.steps:
        if not isinstance(step, Compute | Speculation | AxisSize):
            found.update(step.variables)
        found.update(*map(_passed_on, step.regions))
    return found


def _ending_with_states(region: Region, states: Mapping[Variable, Variable]) -> Region:
    """Make states of these results in the region's last step. `states` gives the input for each."""
    at = max((at for at, step in enumerate(region.steps) if not isinstance(step, AxisSize)), default=None)
    if at is None or region.results is None:
        return region

    def within(arm: Region, outputs: tuple[Variable, ...]) -> Region:
        joined = {x: states[output] for output, x in zip(outputs, arm.results or (), strict=False) if output in states}
        return _ending_with_states(arm, {**states, **joined})

    match last := region.steps[at]:
        case Compute(graph, inputs, outputs):
            names = {x: node.name for node, x in zip(graph.inputs, inputs, strict=False) if inputs.count(x) == 1}
            pairs = zip(graph.outputs, map(states.get, outputs), strict=True)
            last = replace(last, graph=with_states(graph, {name: names[x] for name, x in pairs if x in names}))
        case Speculation(cases=cases, outputs=outputs):
            last = replace(last, cases=tuple(within(case, outputs) for case in cases))
        case If(then=then, otherwise=otherwise, outputs=outputs):
            last = replace(last, then=within(then, outputs), otherwise=within(otherwise, outputs))
    return replace(region, steps=(*region.steps[:at], last, *region.steps[at + 1 :]))
