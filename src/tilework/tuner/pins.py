"""Turns tuning records, which are filed by the shape of a layer, into pins: bindings that name the model's nodes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilework.compiler.bindings import Binding, matches, operand_types
from tilework.compiler.fusion import fuse
from tilework.compiler.pipeline import Compilation
from tilework.compiler.plugins import bindings_of, operators_of
from tilework.compiler.selection import Choice, Registry, layer_key, select_kernels
from tilework.compiler.tuning.layers import varying_nodes
from tilework.core.options import Tuning, Tunings
from tilework.executor.model_source import ModelSource
from tilework.importer.loading import ModelFile
from tilework.importer.node_names import every_graph, node_name
from tilework.inspection.eject import speculates
from tilework.tuner.pin_files import MEASURED, Pin
from tilework.tuner.races import layer_identity


@dataclass
class Pins:
    """The pins for a tuned model, and the nodes that could not be pinned."""

    found: list[Pin]
    left_out: list[str]  # the tuned nodes that no binding can single out


class _Wanted(NamedTuple):
    """A node's choice in the tuned plan, and why."""

    tuning: Tuning
    comment: str | None  # None if nothing was measured, so that it needs no new pin


def pins_for(
    source: ModelSource,
    compilations: Sequence[Compilation],
    is_one_plan: bool,
    records: Tunings,
    repinned: Mapping[Hashable, Tuning],
) -> Pins:
    """Pin every node of these plans that follows a record, or whose earlier pin has been beaten.

    A record that equals the default is pinned too, since the default also depends on the processor's cache sizes.
    With `is_one_plan`, the first compilation is the model's general plan, which refuses a pin that it cannot follow.
    """
    pins, general = Pins([], []), compilations[0] if is_one_plan else None
    if not compilations:
        return pins
    graph = ModelFile(source.content, operators=operators_of(compilations[0].options)).model.graph
    names = {node_name(node) for each in every_graph(graph) for node in each.node}
    for compilation in compilations:
        wanted = {each: _wanted(each, records, repinned) for each in _select(compilation, records)[0]}
        # Other plans are compiled for sizes that the next request may not have.
        is_for_all = compilation is general and not speculates(compilation)
        varying = set() if is_for_all else varying_nodes(compilation.optimized)
        for choice, (tuning, comment) in wanted.items():
            if comment is None or any(_decides(each.binding, choice) for each in pins.found):
                continue
            operands = operand_types(choice.node, lambda x, varying=varying: x not in varying)  # type: ignore[misc]
            only_on = compilation.backend.target.name
            for name in names.intersection(choice.node.origin[:1]):  # a binding names the anchor
                binding = Binding(name, tuning.method, config=tuning.config, operands=operands, only_on=only_on)
                if all(own.tuning == tuning for other, own in wanted.items() if _decides(binding, other)):
                    pins.found.append(Pin(binding, [comment]))
                    break
            else:
                pins.left_out += choice.node.origin[:1]
    if general:
        choices, registry = _select(general, records, [each.binding for each in pins.found])
        followed = {each.binding for each in choices} - registry.misfits.keys()
        pins.left_out += [each.binding.node for each in pins.found if each.binding not in followed]
        pins.found = [each for each in pins.found if each.binding in followed]
    return pins


def _select(compilation: Compilation, records: Tunings, pins: Sequence[Binding] = ()) -> tuple[list[Choice], Registry]:
    """The choices that a plan's graph gets under these records and further pins. No code is generated."""
    target, options = compilation.backend.target, compilation.options
    options = replace(options, tunings={**options.tunings, **records})
    registry = Registry(target, options, [*bindings_of(options, target), *pins])
    choices = select_kernels(fuse(compilation.optimized), registry).choices
    return [choice for choice, kernels in choices.items() if kernels], registry


def _wanted(choice: Choice, records: Tunings, repinned: Mapping[Hashable, Tuning]) -> _Wanted:
    """The tuning that a node should be pinned to, with a comment that gives its measured gain."""
    if choice.binding:
        record = None if choice.binding.kernels else repinned.get(layer_identity(choice))
        if record:
            return _Wanted(record, f"{MEASURED} {1 / record.time:.2f} times as fast as the earlier pin")
    elif (record := records.get(layer_key(choice.node))) and record == choice.tuning:
        gain = f"{1 / record.time:.2f} times as fast as the default" if record.time < 1 else "none beat the default"
        return _Wanted(record, f"{MEASURED} {gain}")
    return _Wanted(choice.tuning, None)


def _decides(binding: Binding, choice: Choice) -> bool:
    """Whether a pin would decide this choice."""
    return matches(binding, choice.node) and any(each.method == binding.method for each in choice.candidates)
