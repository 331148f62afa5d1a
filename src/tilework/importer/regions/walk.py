"""Goes through a scope, and turns its nodes into graphs and the steps between them."""

from collections.abc import Sequence

from tilework.core.errors import ModelError, require
from tilework.graph.regions import Compute, HostCall, Speculation, Variable
from tilework.importer.declared_types import declaration
from tilework.importer.element_types import element_type
from tilework.importer.regions.branches import Operands, branch, inline
from tilework.importer.regions.builder import RegionBuilder, have_one_form
from tilework.importer.regions.cases import Arm, Cases, GraphBreak, Work
from tilework.importer.regions.loops import Loops
from tilework.importer.regions.predictions import predict_results
from tilework.importer.regions.values import Boxed, Entry, Prediction, prediction_of, tensor_type
from tilework.importer.scopes import Operation, Scope

_MOST_NESTED_COPIES = 4  # deeper than that, values whose ranks differ between cases become host values


class Walk:
    """One import of a model's scopes, with the cases that runs have called for."""

    def __init__(self, cases: Cases) -> None:
        self._cases, self._loops = cases, Loops(self.scope)
        self._copies = 0  # how many speculations around this place have cases that have yet to rejoin
        # Until the first branch, loop or host operator, every run takes this path, so an error is the model's.
        self._is_certain = True

    def scope(self, builder: RegionBuilder) -> list[Entry]:
        """Convert the builder's scope, and return its outputs. There are none if it cannot end."""
        scope = builder.scope
        for name, tensor in scope.strings.items():
            if name in scope.wanted:
                x = builder.on_host("Constant", name, [], value=(value := scope.file.array(tensor)))
                builder.values[name] = Boxed(x, Prediction(value.dtype, value.ndim))
        work = Work(tuple(scope.operations))
        while builder.can_end and (work.ready or work.waiting):
            work = self._advance(builder, work)
        results = [entry for name in scope.outputs if (entry := _lookup(builder, name)) is not None]
        return results if builder.can_end else []

    def _advance(self, builder: RegionBuilder, work: Work) -> Work:
        """Add the steps that are ready, or else the next graph. Returns the work that is left."""
        if not work.ready:
            return self._add_graph(builder, work)
        self._is_certain = False
        for operation, taken in work.ready:
            self._add_step(builder, operation, taken)
        return work._replace(ready=())

    def _add_graph(self, builder: RegionBuilder, work: Work) -> Work:
        """Add the next graph, as a speculation over its cases, and return the work that is left."""
        graph_break = GraphBreak(builder, work)
        arms = self._rejoinable(self._arms(graph_break))
        work = next((arm.work for arm in arms if arm.builder.can_end), Work(()))
        needed = {*builder.scope.outputs, *work.reads}
        ending = [arm.builder for arm in arms if arm.builder.can_end]
        # A tensor from before is valid in every case, whatever each has learnt about it.
        kept = {name for name, x in builder.values.items() if len(ending) > 1 and not isinstance(x, Boxed)}
        names = [name for name in sorted(needed - kept) if ending and name in ending[0].values]
        joined = builder.join([arm.builder for arm in arms], {name: [x.values[name] for x in ending] for name in names})
        if len(arms) == 1 and all(isinstance(each, Compute) and not each.symbols for each in arms[0].builder.steps):
            builder.steps += arms[0].builder.steps  # nothing can fail
        else:
            seen = tuple(graph_break.variables), tuple(graph_break.variables.values()), tuple(graph_break.symbols)
            builder.steps.append(Speculation(graph_break.key, joined.regions, tuple(joined.outputs), *seen))
            builder.steps += joined.definitions
        builder.values |= joined.entries
        return work

    def _rejoinable(self, arms: list[Arm]) -> list[Arm]:
        """Give each case its own copy of what follows, up to the first place where they can all go on together."""
        self._copies += 1
        while not _can_rejoin(going := [x for x in arms if x.builder.can_end], self._copies > _MOST_NESTED_COPIES):
            most = max(arm.work.amount for arm in going)
            behind = [arm.builder for arm in going if arm.work.amount == most]
            arms = [Arm(x.builder, self._advance(*x)) if x.builder in behind else x for x in arms]
        self._copies -= 1
        return arms

    def _arms(self, graph_break: GraphBreak) -> list[Arm]:
        arms, cases = list[Arm](), self._cases.at(graph_break)
        self._is_certain &= not self._cases.current[graph_break.key]
        for case in cases:
            try:
                arms += filter(None, [graph_break.arm(case)])
            except ModelError:  # a run that gets here will miss, and its own values decide whether that is an error
                if self._is_certain and not case.markers:
                    raise
        return arms

    def _add_step(self, builder: RegionBuilder, operation: Operation, taken: str | None) -> None:
        """Add an operation that is no part of a graph: control flow, a host operator, or a body with those in it."""
        inputs = [_lookup(builder, name) if name else None for name in operation.inputs]
        if not builder.can_end:
            return
        try:
            if operation.host_definition:
                results = _call_host(builder, operation, inputs)
            elif operation.key == ("", "If"):
                results = branch(self.scope, builder, operation, inputs, taken)
            elif operation.key == ("", "Loop"):
                results = self._loops.loop(builder, operation, inputs)
            else:
                body = operation.body(tuple(None if x is None else tensor_type(x) for x in inputs))
                outputs = dict(zip(body.outputs, inline(self.scope, builder, body), strict=False))
                results = [outputs.get(name) for name in operation.outputs]
        except ModelError as error:
            raise ModelError(f"cannot import {operation}: {error}") from None
        made = {name: x for name, x in zip(operation.outputs, results, strict=False) if name and x is not None}
        for name in operation.outputs if builder.can_end else ():
            require(name in made or name not in builder.scope.wanted, f"{operation} does not make its output {name!r}")
        builder.values |= made


def _can_rejoin(arms: Sequence[Arm], may_box: bool) -> bool:
    """Whether the cases leave the same work, and agree on the types and ranks of the values that it reads next.

    Any other value on which they differ becomes a host value, which a later graph break takes apart again. If
    `may_box`, so may those that the next graph reads.
    """
    if len(arms) < 2:
        return True
    builder, work = arms[0]
    if any(arm.work != work for arm in arms):
        return False
    names = {name for each, _ in work.ready if not each.is_host_only for name in each.variables}
    for name in names.union(() if may_box else GraphBreak(builder, work).live):
        entries = [arm.builder.values[name] for arm in arms]
        is_alike = all(x is entries[0] for x in entries) or all(isinstance(x, Boxed) for x in entries)
        if not is_alike and not have_one_form(entries):
            return False
    return True


def _lookup(builder: RegionBuilder, name: str) -> Entry | None:
    """Find a value, or return None if no run gets here. A subgraph's invalid constant fails only the runs that do."""
    try:
        return builder.lookup(name) if builder.can_end else None
    except ModelError as error:
        if builder.scope.parent is None:
            raise
        builder.on_host("Fail", name, [], problem=str(error))
        builder.can_end = False
        return None


def _call_host(builder: RegionBuilder, operation: Operation, inputs: Sequence[Entry | None]) -> Operands:
    operator, attributes = operation.key[1], operation.attributes()
    if operator == "Cast":
        attributes["to"] = element_type(attributes["to"]).name
    attributes.pop("type", None)  # of an empty optional, which needs none
    pairs = list(zip(operation.inputs, inputs, strict=True))
    variables = tuple(None if x is None else builder.variable(name, x) for name, x in pairs)
    outputs = tuple(Variable(name) if name else None for name in operation.outputs)
    builder.steps.append(HostCall(operator, attributes, variables, outputs, operation.name, str(operation)))
    predictions = predict_results(operator, [prediction_of(x) for x in inputs if x is not None], attributes)
    return [
        Boxed(x, _with_declared(prediction, x.name, builder.scope)) if x else None
        for x, prediction in zip(outputs, predictions, strict=False)
    ]


def _with_declared(prediction: Prediction, name: str, scope: Scope) -> Prediction:
    """Fill the gaps in a prediction from the model's own declaration of the value, if it has one."""
    if (prediction.dtype is not None and prediction.rank is not None) or name not in scope.described:
        return prediction
    try:
        declared = declaration(scope.described[name])
    except ModelError:
        return prediction
    return prediction.merged(Prediction(declared.dtype, None if declared.shape is None else len(declared.shape), True))
