"""A point in a graph's run, and the segments that can start there.

A segment is as much of the remaining graph as can be compiled into one plan, given the types of the values at hand,
and then the host operators that are ready. Each is compiled when a run first needs it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilework.core.errors import ModelError
from tilework.core.forks import Lock
from tilework.engine.executable import Executable
from tilework.engine.segments.patterns import Hint, Interest, Pattern, Sighting
from tilework.engine.variants import REMEMBERED_SHAPES, Dimensions, Variants
from tilework.graph.assumptions import collect_assumptions
from tilework.graph.builder import Tensor
from tilework.graph.graph import Graph
from tilework.graph.nodes import DRAW
from tilework.importer.convert import Converter, Demands
from tilework.importer.element_types import is_unrounded
from tilework.importer.registry import Tensors
from tilework.importer.scopes import Operation, Scope

Load = Callable[[Graph, object], Executable]  # the second argument tells the graph from all others of its model
_REMEMBERED_SIGNATURES = 64


@dataclass
class Segment:
    executable: Executable | None
    aliases: dict[str, str]  # results that are inputs as they are
    sequences: dict[str, list[str]]  # results that are lists of others
    hints: dict[str, Hint]
    hosted: list[Operation]
    remaining: tuple[Operation, ...]
    answers: frozenset[tuple[str, Operation]]  # tensors that remaining operations have asked for
    following: Site | None = None  # once a run has got there

    def bind(self, dimensions: Dimensions) -> Any:
        return self.executable.bind(dimensions) if self.executable else True

    def guessed_wrong(self, dimensions: Dimensions) -> bool:
        return self.executable is not None and self.executable.guessed_wrong(dimensions)


class _NeedsMore(Exception):
    pass


class Site:
    def __init__(
        self, scope: Scope, operations: Sequence[Operation], answers: frozenset[tuple[str, Operation]], load: Load
    ) -> None:
        self._scope, self._operations, self._answers, self._load = scope, operations, answers, load
        self.needed = {*scope.outputs, *(name for each in operations for name in each.variables), *dict(answers)}
        # What only host operators read is left out, so that it never decides a plan.
        later: set[str] = set()
        made = {name for each in operations for name in each.outputs}
        live = dict.fromkeys(sorted(dict(answers)))
        for each in operations:
            if each.never_compiles or later.intersection(each.variables):
                later.update(each.outputs)
            else:
                live.update((name, None) for name in each.variables if name not in made)
        self._live = list(live)
        self._interest: Interest | None = None
        self._families: dict[Hashable, tuple[Pattern, Variants[Segment]]] = {}
        self._bound: dict[Hashable, tuple[Segment, Any]] = {}
        self._building = Lock()

    @property
    def executables(self) -> list[Executable]:
        return [
            each.executable for _, variants in self._families.values() for each in variants.plans if each.executable
        ]

    def segment(self, values: Mapping[str, Any], hints: Mapping[str, Hint]) -> tuple[Segment, Any]:
        """The segment for these values, and its binding."""
        if found := self._bound.get(self._key(values, hints)):
            return found
        with self._building:
            while (found := self._bound.get(key := self._key(values, hints))) is None:
                try:
                    variants, dimensions = self._family(values, hints)
                    found = variants.bind(dimensions)
                except _NeedsMore:
                    continue
                if len(self._bound) >= REMEMBERED_SHAPES:
                    self._bound.clear()
                self._bound[key] = found
                break
        return found

    def prepare(self, samples: Mapping[str, Any], hints: Mapping[str, Hint]) -> Segment | None:
        """Compile ahead of any run, from stand-ins for the values, unless that would take their true contents."""
        while all(name in samples for name in self._live):
            interest = self._interested(hints)
            open_shapes = any(isinstance(size, str) for name in interest.sizes for size in hints[name].axes)
            if interest.constants or interest.fixed or open_shapes:
                break
            try:
                return self._family(samples, hints)[0].general()
            except _NeedsMore:
                continue
        return None

    def _interested(self, hints: Mapping[str, Hint]) -> Interest:
        if self._interest is None:
            self._interest = Interest(frozenset(name for name in self._live if name in hints and hints[name].is_sizes))
        return self._interest

    def _key(self, values: Mapping[str, Any], hints: Mapping[str, Hint]) -> Hashable:
        interest, live = self._interested(hints), [values[name] for name in self._live]
        read = [values[name] for name in (*interest.sizes, *interest.constants)]
        return (
            interest,
            *[(x.dtype, x.shape) if isinstance(x, np.ndarray) else None for x in live],
            *[x.tobytes() for x in read if isinstance(x, np.ndarray)],
        )

    def _family(self, values: Mapping[str, Any], hints: Mapping[str, Hint]) -> tuple[Variants[Segment], Dimensions]:
        sighting = Sighting({name: values[name] for name in self._live}, self._interested(hints))
        unrounded = [name for name in self._live if name in hints and hints[name].unrounded]
        old, variants = self._families.get(sighting.signature) or (sighting.first_pattern(hints), None)
        pattern, dimensions = sighting.widened(old)
        if variants is None or pattern != old:
            if len(self._families) >= _REMEMBERED_SIGNATURES:
                self._families = {}
            self._bound.clear()
            variants = Variants(
                lambda fixed, example: self._build(sighting, unrounded, pattern, fixed, example), self._bound.clear
            )
            self._families[sighting.signature] = pattern, variants
        return variants, dimensions

    def _build(
        self, sighting: Sighting, unrounded: Sequence[str], pattern: Pattern, fixed: Dimensions, example: Dimensions
    ) -> Segment:
        converter = Converter(self._scope)
        with collect_assumptions(example) as assumptions:
            sighting.declare(converter, pattern, fixed)
            for name in unrounded:
                converter.declare_unrounded(name)
            converter.convert(self._operations, sighting.opaque)
        converter.raise_problems()
        if converter.demands:
            self._learn(converter.demands, pattern)
            raise _NeedsMore
        done = set(converter.done)
        rest = [each for each in self._operations if each not in done]
        wanted = {*self._scope.outputs, *(name for each in rest for name in each.variables)}
        results: dict[str, Tensor] = {name: tensor for name, (_, tensor) in converter.questions.items()}
        sequences = {}
        for name in (name for each in converter.done for name in each.outputs if name in wanted):
            if isinstance(value := converter.values[name], Tensors):
                sequences[name] = [f"element {at} of {name}" for at in range(len(value))]
                results.update(zip(sequences[name], value, strict=True))
            else:
                results[name] = value
        read_by_plans = {name for each in rest if not each.never_compiles for name in each.variables}
        handed_on = {name: Tensor(x.node) for name, x in results.items() if is_unrounded(x) and name in read_by_plans}
        graph = converter.graph(results | handed_on, assumptions)
        inputs = {x: x.name for x in graph.inputs}
        aliases = {name: inputs[x] for name, x in graph.outputs.items() if x in inputs and name not in graph.types}
        aliases = {name: source for name, source in aliases.items() if source not in graph.types}
        graph = replace(graph, outputs={name: x for name, x in graph.outputs.items() if name not in aliases})
        used = set(graph.nodes())
        graph = replace(graph, inputs=tuple(x for x in graph.inputs if x in used or x.name == DRAW))
        final = set() if self._scope.parent else set(self._scope.outputs).difference(*(x.variables for x in rest))
        graph = replace(graph, passed_on=frozenset(graph.outputs.keys() - final))
        place = self._scope.path, [each.position for each in self._operations], sorted(dict(self._answers))
        part = place, sighting.signature, pattern, fixed, example
        executable = self._load(graph, part) if graph.outputs or graph.assumptions else None
        hosted, remaining = _ready_for_host(rest, converter.hosted)
        asked = {*self._answers, *((name, each) for name, (each, _) in converter.questions.items())}
        answers = frozenset((name, each) for name, each in asked if each in remaining)
        hints = {name: Hint.of(x)._replace(unrounded=name in handed_on) for name, x in results.items()}
        if not (done or hosted or answers != self._answers):  # the answer to its question is of no use to it
            raise ModelError(f"{rest[0]} cannot take inputs of these types")
        return Segment(executable, aliases, sequences, hints, hosted, tuple(remaining), answers)

    def _learn(self, demands: Demands, pattern: Pattern) -> None:
        old = self._interest or Interest()
        slots = {slot for slot, entry in pattern.items() if entry in demands.dimensions}
        self._interest = Interest(old.sizes | demands.sizes, old.constants | demands.constants, old.fixed | slots)
        self._families = {}


def _ready_for_host(rest: list[Operation], refused: set[Operation]) -> tuple[list[Operation], dict[Operation, None]]:
    """The host operators whose inputs the plan or another of them makes, and the operations left after them."""
    ready, remaining, missing = [], dict[Operation, None](), set[str]()
    for each in rest:
        if (each in refused or each.never_compiles) and missing.isdisjoint(each.variables):
            ready.append(each)
        else:
            remaining[each] = None
            missing.update(each.outputs)
    return ready, remaining
