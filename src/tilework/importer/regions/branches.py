"""Converts ONNX's If to the step of that name, and inlines the subgraphs that always run."""

from collections.abc import Callable, Sequence

from tilework.core import dtypes
from tilework.graph import regions
from tilework.importer.regions.builder import RegionBuilder
from tilework.importer.regions.values import Entry
from tilework.importer.scopes import Operation, Scope

ConvertScope = Callable[[RegionBuilder], list[Entry]]  # gives the scope's outputs, or none if it cannot end
Operands = Sequence["Entry | None"]  # a node's inputs or outputs


def inline(convert: ConvertScope, builder: RegionBuilder, scope: Scope) -> list[Entry]:
    """Convert a subgraph that always runs into the builder's own region."""
    results = convert(inner := builder.nested(scope))
    builder.steps += inner.steps
    builder.learn_from(inner)
    return results


def branch(
    convert: ConvertScope, builder: RegionBuilder, operation: Operation, inputs: Operands, taken: str | None
) -> Operands:
    """Convert an If. `taken` names its branch, if constants or shape guards decide that."""
    if taken:
        return inline(convert, builder, operation.subgraphs[taken])
    assert inputs[0] is not None
    condition = builder.scalar(operation.inputs[0], inputs[0], dtypes.bool_, str(operation))
    arms = [builder.nested(operation.subgraphs[name]) for name in ("then_branch", "else_branch")]
    ending = [results for arm, results in zip(arms, map(convert, arms), strict=True) if arm.can_end]
    named = [(name, entries) for name, *entries in zip(operation.outputs, *ending, strict=False) if name]
    joined = builder.join(arms, {name: entries for name, entries in named if name in builder.scope.wanted})
    then, otherwise = joined.regions
    step = regions.If(operation.name, str(operation), condition, then, otherwise, tuple(joined.outputs))
    builder.steps += [step, *joined.definitions]
    return [joined.entries.get(name) for name in operation.outputs]
