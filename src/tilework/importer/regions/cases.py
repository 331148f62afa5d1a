"""Builds the next graph of a region, once for each case of the ranks, signs and sizes that reach it.

The first case is a prediction: host values have their likely types, sizes from data are not negative, and shape guards
take their usual side. A run that fits no case misses, and the model is imported again with a case for what it met. That
replaces the prediction, which may never have been right.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.core.errors import InputError, ModelError, require
from tilework.core.symbolic import MAX_DIMENSION, Size
from tilework.graph import regions
from tilework.graph.guards import collect_guards
from tilework.graph.shape_values import MAX_ELEMENTS
from tilework.importer.convert import Converter, SpecializationRequest
from tilework.importer.element_types import from_array
from tilework.importer.regions.builder import GraphInProgress, RegionBuilder, element_name
from tilework.importer.regions.values import Boxed, Entry, Known, Stored, description, symbols_in
from tilework.importer.registry import Value
from tilework.importer.scopes import Operation
from tilework.system.forks import cached_property
from tilework.system.stored_types import array_from_json, array_to_json, dtype_named

KEPT_CASES = 8  # at each graph break, from one request to the next
# The marker of an element that serves as a size. Any other marker is the element itself: to most operators, -1 and huge
# numbers have special meanings.
_NOT_NEGATIVE, _NEGATIVE = 1, -2


class Observation(Protocol):
    """What a run met at the graph break where it missed."""

    graph_break: str
    dimensions: dict[str, int]
    values: dict[str, Any]


@dataclass
class Case:
    """What one version of a graph assumes. It holds only values that JSON can, since it is cached with the plan."""

    types: dict[str, list[Any] | None] = field(default_factory=dict)  # of host values: type and rank, or no tensor
    markers: dict[str, list[int]] = field(default_factory=dict)  # of the tensors whose elements serve as sizes
    constants: dict[str, dict[str, Any]] = field(default_factory=dict)  # the tensors that are compiled in
    fixed: dict[str, int] = field(default_factory=dict)  # the symbols that are compiled in
    example: dict[str, int] = field(default_factory=dict)  # sizes for which speculative shape guards hold


class Work(NamedTuple):
    """What is left to do in a scope."""

    waiting: tuple[Operation, ...]  # in order
    ready: tuple[tuple[Operation, str | None], ...] = ()  # steps to add first; an If comes with its branch, if known
    computed: frozenset[tuple[str, Operation]] = frozenset()  # values that a waiting operation needs at compile time

    @property
    def amount(self) -> tuple[int, int, int]:
        """A measure that falls with each step or graph that is added."""
        return len(self.waiting) + len(self.ready), len(self.waiting), -len(self.computed)

    @property
    def reads(self) -> set[str]:
        operations = (*self.waiting, *(each for each, _ in self.ready))
        return {*(name for each in operations for name in each.variables), *dict(self.computed)}


class Arm(NamedTuple):
    """The region of one case, and what is left to do after it."""

    builder: RegionBuilder
    work: Work


class _Unknown(Exception):
    """A graph cannot be built until a run has shown a type or a value."""


class GraphBreak:
    """The place in a region where its next graph starts, with the values that the graph may read."""

    def __init__(self, builder: RegionBuilder, work: Work) -> None:
        self._builder, self._work = builder, work
        # What only host operators read, or operations after them, is left out, so that a change in it compiles nothing.
        later: set[str] = set()
        live = dict.fromkeys(sorted(dict(work.computed)))
        for each in work.waiting:
            is_later = bool(later.intersection(each.variables))
            if is_later or each.is_host_only or each.is_loop:
                later.update(each.outputs)
            if not is_later and not each.is_host_only:
                live.update(dict.fromkeys(each.variables))
        self.live: dict[str, Entry] = {name: builder.values[name] for name in live if name in builder.values}
        symbols = sorted(set().union(*map(symbols_in, self.live.values())))
        self.symbols = [name for name in symbols if name not in builder.fixed]
        self._fixed = {name: builder.fixed[name] for name in symbols if name in builder.fixed}

    @cached_property
    def key(self) -> str:
        """A name for this place with these types, so that a case is only ever used where it was made.

        It leaves out the symbols that the graph cannot see, so that a new case further up leaves those here in use.
        """
        builder, work = self._builder, self._work
        place = builder.scope.path, [each.position for each in work.waiting]
        types = {name: description(entry) for name, entry in self.live.items()}
        prefixes = tuple(f"{name}{mark}" for name in self.variables for mark in ".[")  # of the symbols that cases add
        taken = sorted(name for name in builder.symbols if name.startswith(prefixes))
        return hashlib.sha256(repr((place, types, taken, self._fixed)).encode()).hexdigest()[:16]

    @property
    def variables(self) -> dict[str, regions.Variable]:
        """What a run that misses here must show, by the names under which the converter has it."""
        entries = dict(self.live)
        for name, x in self.live.items():
            entries |= {element_name(name, at): each for at, each in enumerate(x)} if isinstance(x, tuple) else {}
        return {name: x.variable for name, x in entries.items() if isinstance(x, Stored | Boxed)}

    def arm(self, case: Case) -> Arm | None:
        """Build the region for a case, or return None if it takes a run to know enough. Raises `ModelError`."""
        try:
            return self._build(case, None, -1)[0]
        except _Unknown:
            return None

    def case_for(self, seen: Observation, missed: list[Any]) -> Case:
        """Make the most general case that serves what a run has met, and that is not among those that it `missed`.

        It fixes more and more symbols: none, then those of size 0 or 1, which broadcasting makes special, then all.
        """
        problem = "one of its tensors has a negative size"
        for largest_fixed in (-1, 1, MAX_DIMENSION):
            try:
                if self._build(case := Case(), seen, largest_fixed)[1] and asdict(case) not in missed:
                    return case
            except ModelError as error:
                problem = str(error)
        raise InputError(f"the model cannot take these inputs: {problem}")

    def _build(self, case: Case, seen: Observation | None, largest_fixed: int) -> tuple[Arm, bool]:
        """Build a case's region, and fill the case in from what was `seen`. Also returns whether its guards hold."""
        while True:
            checks = _Checks(self._builder.nested(), case, seen, largest_fixed)
            checks.add(self.live, self.symbols)
            builder, graph = checks.builder, GraphInProgress(checks.builder)
            with collect_guards(case.example) as guards:
                for name in self.live:
                    if not isinstance(builder.values[name], Boxed):
                        graph.declare(name, builder.values[name])
                graph.converter.convert(self._work.waiting, builder.values)
            graph.converter.raise_errors()
            if not graph.converter.request:
                break
            checks.grant(graph.converter.request)
        work = self._work_after(graph.converter, builder)
        results, read_later = self._results(graph.converter, work), _read_by_graphs(work)
        builder.values |= graph.finish(results, guards, read_later, graph.converter.data_dependent)
        return Arm(builder, work), seen is not None and all(each.holds(checks.sizes) for each in guards)

    def _work_after(self, converter: Converter, builder: RegionBuilder) -> Work:
        done, waiting = {*converter.converted, *converter.needs_host}, self._work.waiting
        ready = tuple((each, converter.branches.get(each)) for each in waiting if each in converter.needs_host)
        for each, _ in ready:
            is_boxed = any(isinstance(builder.values.get(name), Boxed) for name in each.inputs)
            if not (each.host_definition or each.is_control_flow) and (each.definition or is_boxed):
                raise ModelError(f"{each} cannot take its inputs: it takes only tensors")
        asked = {*self._work.computed, *((name, each) for name, (each, _) in converter.data_dependent.items())}
        computed = frozenset((name, each) for name, each in asked if each not in done)
        # Without progress, the next operation was given the value that it asked for and still cannot be converted.
        require(bool(done) or computed != self._work.computed, f"{waiting[0]} cannot take inputs of these types")
        return Work(tuple(each for each in waiting if each not in done), ready, computed)

    def _results(self, converter: Converter, work: Work) -> dict[str, Value]:
        wanted = {*self._builder.scope.outputs, *work.reads}
        made = (name for each in converter.converted for name in each.outputs if name in wanted)
        results: dict[str, Value] = {name: tensor for name, (_, tensor) in converter.data_dependent.items()}
        return results | {name: converter.values[name] for name in made}


def _read_by_graphs(work: Work) -> set[str]:
    operations = (*work.waiting, *(each for each, _ in work.ready))
    return {name for each in operations if not each.is_host_only for name in each.variables}


class _Checks:
    """Adds the steps that check a case, and makes the values known that those steps establish."""

    def __init__(self, builder: RegionBuilder, case: Case, seen: Observation | None, largest_fixed: int) -> None:
        self.builder, self._case, self._seen, self._largest_fixed = builder, case, seen, largest_fixed
        self.sizes = dict(seen.dimensions) if seen else {}  # in the run that missed
        self._tensors: dict[str, Stored] = {}  # by the names under which the converter has them

    def add(self, live: Mapping[str, Entry], symbols: list[str]) -> None:
        for name in symbols:
            self._check_size(name)
        for name, entry in live.items():
            if isinstance(entry, Boxed) and not entry.prediction.is_never_tensor:
                self._unbox(name, entry)
            self.builder.values[name] = self._specialized(name, self.builder.values[name])

    def grant(self, request: SpecializationRequest) -> None:
        """Add what the converter has asked to know at compile time to the case."""
        case, before = self._case, asdict(self._case)
        for name in sorted(request.dimensions):
            case.fixed[name] = self._size(name)
        for name in sorted(request.sizes | request.constants):
            x = self._tensors[name].variable
            if name in request.constants or x.dtype not in (dtypes.int32, dtypes.int64):
                case.constants[name] = array_to_json(self._observed().values[name])
            elif not all(isinstance(symbolic.substitute(size, self.builder.fixed), int) for size in x.shape):
                case.fixed |= {each: self._size(each) for size in x.shape for each in sorted(symbolic.symbols(size))}
            elif (count := symbolic.evaluate(symbolic.product(x.shape), self.builder.fixed)) > MAX_ELEMENTS:
                case.constants[name] = array_to_json(self._observed().values[name])
            elif self._seen:
                case.markers[name] = list(map(_marker, self._seen.values[name].ravel().tolist()))
            else:
                case.markers[name] = [_NOT_NEGATIVE] * count
        require(asdict(case) != before, "a value that an operator needs cannot be known at compile time")

    def _specialized(self, name: str, entry: Entry) -> Entry:
        """The value with the elements that the case compiles in or takes as sizes."""
        if isinstance(entry, tuple):
            parts = tuple(self._specialized(element_name(name, at), each) for at, each in enumerate(entry))
            return entry if parts == entry else parts
        if isinstance(entry, Stored):
            self._tensors[name] = entry
            if name in self._case.constants:
                return self._check_constant(name, entry)
            if name in self._case.markers:
                return self._read_sizes(name, entry)
        return entry

    def _observed(self) -> Observation:
        if self._seen is None:
            raise _Unknown
        return self._seen

    def _size(self, symbol: str) -> int:
        """A symbol's value in the run that missed."""
        if symbol not in self.builder.fixed and self._seen is None:
            raise _Unknown
        return (self.builder.fixed | self.sizes)[symbol]

    def _check_size(self, symbol: str) -> None:
        """Check a symbol's value, if the case fixes it."""
        if self._seen:
            self._case.example[symbol] = size = self.sizes[symbol]
            if size <= self._largest_fixed:
                self._case.fixed[symbol] = size
        if symbol in self._case.fixed:
            self.builder.fixed[symbol] = self._case.fixed[symbol]
            self.builder.steps.append(regions.ExpectSize(symbol, self._case.fixed[symbol]))

    def _unbox(self, name: str, entry: Boxed) -> None:
        builder, types, (dtype, rank, _) = self.builder, self._case.types, entry.prediction
        if self._seen or name not in types:
            if self._seen is None and dtype is not None and rank is not None:
                types[name] = [dtype.name, rank]
            else:
                x = self._observed().values[name]
                types[name] = [x.dtype.name, x.ndim] if isinstance(x, np.ndarray) else None
        if (expected := types[name]) is None:
            builder.steps.append(regions.Unbox(entry.variable, None))
            builder.values[name] = Boxed(entry.variable, entry.prediction._replace(is_never_tensor=True))
            return
        tensor, definitions = builder.new_tensor(name, dtype_named(expected[0]), [None] * expected[1])
        builder.steps += [regions.Unbox(entry.variable, tensor), *definitions]
        builder.values[name] = Stored(tensor)
        for axis, size in enumerate(tensor.shape):
            if self._seen:
                self.sizes[str(size)] = self._seen.values[name].shape[axis]
            self._check_size(str(size))

    def _check_constant(self, name: str, entry: Stored) -> Known:
        value = array_from_json(self._case.constants[name])
        self.builder.steps.append(regions.ExpectConstant(entry.variable, value))
        known = Known.of(from_array(value))
        assert known is not None
        return Known(known.elements, dtypes.float16) if entry.is_unrounded else known

    def _read_sizes(self, name: str, entry: Stored) -> Known:
        builder, x, markers = self.builder, entry.variable, self._case.markers[name]
        sizes: list[Size] = []
        for at, (marker, size) in enumerate(zip(markers, entry.elements or [None] * len(markers), strict=True)):
            if size is None and marker in (_NOT_NEGATIVE, _NEGATIVE):
                symbol = builder.new_symbol(f"{name}[{at}]")
                builder.steps.append(regions.ElementSize(symbol, x, at, marker == _NEGATIVE))
                size = -2 - symbolic.symbol(symbol) if marker == _NEGATIVE else symbolic.symbol(symbol)
                if self._seen:
                    element = int(self._seen.values[name].flat[at])
                    self.sizes[symbol] = -2 - element if marker == _NEGATIVE else element
                self._check_size(symbol)
            elif size is None:
                builder.steps.append(regions.ExpectElement(x, at, size := marker))
            sizes.append(size)
        shape = [symbolic.evaluate(size, builder.fixed) for size in x.shape]
        assert x.dtype is not None
        return Known(np.array(sizes, object).reshape(shape), x.dtype)


def _marker(element: int) -> int:
    return element if element == -1 or abs(element) >= MAX_DIMENSION else _NOT_NEGATIVE if element >= 0 else _NEGATIVE


class Cases:
    """The cases at each graph break during one import: those of the last import, and one for the run that missed."""

    def __init__(self, earlier: Mapping[str, list[Any]], seen: Observation | None = None, forget: bool = False) -> None:
        self._earlier, self._seen, self._forget = earlier, seen, forget
        self.current: dict[str, list[Any]] = {}  # of the graph breaks that this import has met, as JSON

    def at(self, graph_break: GraphBreak) -> list[Case]:
        if graph_break.key not in self.current:
            cases = self._earlier.get(graph_break.key, [])
            if self._seen and self._seen.graph_break == graph_break.key:
                new = asdict(graph_break.case_for(self._seen, cases))
                cases = [*cases[1 - KEPT_CASES if self._forget else 0 :], new]
            self.current[graph_break.key] = cases
        return [Case(**each) for each in self.current[graph_break.key]] or [Case()]
