"""Converts ONNX's Loop to the step of that name."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import require
from tilework.core.symbolic import Size
from tilework.graph import regions
from tilework.graph.regions import Variable
from tilework.importer.declared_types import declaration
from tilework.importer.regions.branches import ConvertScope, Operands
from tilework.importer.regions.builder import RegionBuilder
from tilework.importer.regions.stacks import HostStack, TensorStack
from tilework.importer.regions.values import (
    Boxed,
    Entry,
    Known,
    Prediction,
    Stored,
    prediction_of,
    shape_of,
    tensor_type,
)
from tilework.importer.scopes import Operation, Scope

_TRUE = Known(np.array(True), dtypes.bool_)


@dataclass(frozen=True, eq=False)
class _StateType:
    """What holds for a loop's state at the start of every iteration."""

    prediction: Prediction
    sizes: tuple[Size | None, ...] | None  # None for an axis that changes; none at all if it is a host value

    @staticmethod
    def of(entry: Entry) -> _StateType:
        return _StateType(prediction_of(entry), shape_of(entry) if tensor_type(entry) else None)

    def widened(self, entry: Entry) -> _StateType:
        """The narrowest type that also covers this value."""
        other = _StateType.of(entry)
        if self.sizes is None or other.sizes is None or tensor_type(entry) != self.prediction[:2]:
            return _StateType(self.prediction.merged(other.prediction), None)
        return replace(self, sizes=tuple(a if a == b else None for a, b in zip(self.sizes, other.sizes, strict=True)))

    def as_open_as(self, other: _StateType) -> _StateType:
        """This type, with all left open that is open in the other."""
        if self.sizes is None or other.sizes is None:
            return replace(self, sizes=None)
        if len(self.sizes) != len(other.sizes):
            return self
        return replace(
            self, sizes=tuple(None if b is None else a for a, b in zip(self.sizes, other.sizes, strict=True))
        )

    def declare(self, builder: RegionBuilder, name: str) -> tuple[Stored | Boxed, list[regions.Step]]:
        """Make a variable of this type. Also returns the steps that define its new symbols."""
        if self.sizes is None or self.prediction.dtype is None:
            return Boxed(Variable(name), self.prediction), []
        x, definitions = builder.new_tensor(name, self.prediction.dtype, self.sizes)
        return Stored(x), definitions

    def variable(self, builder: RegionBuilder, entry: Entry) -> Variable:
        """Put a value in a variable of this type."""
        return builder.boxed("", entry).variable if self.sizes is None else builder.variable("", entry)


@dataclass(frozen=True)
class _Body:
    """A loop's converted body. If it cannot end yet, it has no `following` states and no `rows`."""

    builder: RegionBuilder
    counter: Variable
    types: list[_StateType]  # of the states, which may end with one for the condition
    states: list[Variable]
    condition: Entry
    following: list[Entry]
    rows: list[Entry]


class Loops:
    """Converts the loops of one import."""

    def __init__(self, convert: ConvertScope) -> None:
        self._convert = convert
        # An inner loop is converted again for each attempt at the outer. If it had to widen its states anew each time,
        # the work would double with every level.
        self._last_types: dict[Scope, list[_StateType]] = {}

    def loop(self, builder: RegionBuilder, operation: Operation, inputs: Operands) -> Operands:
        """Add a Loop to the builder's region, and return its outputs."""
        count, condition, *given = list(inputs) + [None] * (2 - len(inputs))
        scope, label, initial = operation.subgraphs["body"], str(operation), [x for x in given if x is not None]
        takes = len(scope.inputs)
        require(takes == 2 + len(initial), f"its subgraph takes {takes} inputs, not {2 + len(given)}")
        require(len(scope.outputs) > len(initial), "its subgraph has too few outputs")
        for name in sorted(scope.captured):
            if isinstance(sequence := builder.values[name], tuple):  # once, and not in every iteration
                builder.values[name] = builder.boxed(name, sequence)

        is_tested, condition = condition is not None or count is None, _TRUE if condition is None else condition
        body = self._body_at_fixed_point(builder, scope, initial, condition, is_tested)
        is_tested &= not (_is_true(condition) and _is_true(body.condition))
        inner, invariant = body.builder, set(builder.symbols)
        firsts = [kind.variable(builder, x) for kind, x in zip(body.types, [*initial, _TRUE], strict=False)]
        nexts = [kind.variable(inner, x) for kind, x in zip(body.types, body.following, strict=False)]
        first_test = builder.scalar("", condition, dtypes.bool_, label) if is_tested else None
        next_test = [inner.scalar("", body.condition, dtypes.bool_, label)] if is_tested and inner.can_end else []
        limit = None if count is None else builder.scalar("", count, dtypes.int64, label)

        state_names = [*operation.outputs[: len(initial)], *[""] * len(body.types)]
        finals = [kind.declare(builder, name) for kind, name in zip(body.types, state_names, strict=False)]
        row_positions = range(1 + len(initial) - len(scope.outputs), 0)
        stacks = {
            name: _stack(builder, body, name, position, None if is_tested else count, invariant)
            for position, name in zip(row_positions, operation.outputs[len(initial) :], strict=False)
            if name in builder.scope.wanted
        }
        of_tensors = [each for each in stacks.values() if isinstance(each, TensorStack)]
        on_host = [each for each in stacks.values() if isinstance(each, HostStack)]
        rows = [each.row for each in of_tensors if each.row]
        step = regions.Loop(
            operation.name,
            label,
            limit,
            first_test,
            initial=(*firsts, *(each.initial for each in on_host)),
            empty_stacks=tuple(each.empty for each in of_tensors),
            counter=body.counter,
            states=(*body.states, *(each.state for each in on_host)),
            body=inner.region([*next_test, *nexts, *(each.following for each in on_host), *rows]),
            outputs=(*(x.variable for x, _ in finals), *(x.output for x in on_host), *(x.output for x in of_tensors)),
        )
        builder.steps += [step, *(each for _, definitions in finals for each in definitions)]
        results: dict[str, Entry] = {name: x for name, (x, _) in zip(state_names, finals, strict=False)}
        results |= {name: stack.result(builder, label) for name, stack in stacks.items()}
        return [results.get(name) for name in operation.outputs]

    def _body_at_fixed_point(
        self, outer: RegionBuilder, scope: Scope, initial: Sequence[Entry], condition: Entry, is_tested: bool
    ) -> _Body:
        """Convert a body with types for its states that hold in every iteration.

        Those start as the first iteration's, and are widened to a fixed point, where the body's results fit them.
        """
        types = list(map(_StateType.of, initial))
        if last := self._last_types.get(scope):
            types = [kind.as_open_as(other) for kind, other in zip(types, last, strict=False)] + last[len(types) :]
        reads_condition = list(scope.inputs)[1] in scope.wanted
        while (body := self._body(outer, scope, types, condition)).builder.can_end:
            wider = [kind.widened(x) for kind, x in zip(types, body.following, strict=True)]
            # With only a count, the loop ignores the body's condition, but still passes that on to the next iteration.
            if reads_condition and not is_tested and not _is_true(body.condition) and len(types) == len(initial):
                wider.append(_StateType.of(_TRUE))
            if repr(wider) == repr(types):  # NumPy takes a type of None to equal float64
                break
            types = wider
        self._last_types[scope] = types
        return body

    def _body(self, outer: RegionBuilder, scope: Scope, types: list[_StateType], condition: Entry) -> _Body:
        """Convert a body for states of these types."""
        counter_name, condition_name, *names = scope.inputs
        builder, counter, states = outer.nested(scope), Variable(counter_name, dtypes.int64), []
        builder.values[counter_name] = Stored(counter)
        builder.values[condition_name] = Known(np.ones((1,) * len(shape_of(condition)), bool), dtypes.bool_)
        for kind, name in zip(types, [*names, condition_name], strict=False):
            state, definitions = kind.declare(builder, name)
            builder.values[name] = state
            builder.steps += definitions
            states.append(state.variable)
        if not (results := self._convert(builder)):
            return _Body(builder, counter, types, states, _TRUE, [], [])
        going, following, rows = results[0], results[1 : 1 + len(names)], results[1 + len(names) :]
        return _Body(builder, counter, types, states, going, [*following, going][: len(types)], rows)


def _stack(
    outer: RegionBuilder, body: _Body, name: str, position: int, count: Entry | None, invariant: Collection[str]
) -> TensorStack | HostStack:
    """Make the stack of the body's output at a `position`, which counts from the end."""
    declared = declaration(body.builder.scope.graph.output[position])
    if not body.builder.can_end:
        return TensorStack.always_empty(outer, declared)
    row = body.builder.variable(name, entry := body.rows[position])
    if row.dtype is None:
        return HostStack.of(outer, body.builder, row, prediction_of(entry), declared)
    return TensorStack.of(outer, name, row, declared, count, invariant)


def _is_true(entry: Entry) -> bool:
    return isinstance(entry, Known) and entry.only_element == 1
