"""Collects the steps of a region, and joins the results of regions that take each other's place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilework.core import symbolic
from tilework.core.dtypes import DType
from tilework.core.errors import ModelError
from tilework.core.symbolic import Size
from tilework.graph.builder import Tensor
from tilework.graph.graph import ShapeGuard
from tilework.graph.guards import collect_guards
from tilework.graph.nodes import RANDOM_SEED, Node
from tilework.graph.regions import AxisSize, Compute, HostCall, Region, Step, Unbox, Variable
from tilework.importer.convert import Converter
from tilework.importer.element_types import is_unrounded, narrowed, type_of
from tilework.importer.regions.values import (
    Boxed,
    Entry,
    Known,
    Prediction,
    Stored,
    known_elements,
    prediction_of,
    shape_of,
    symbols_in,
    tensor_type,
)
from tilework.importer.registry import TensorSequence, Value
from tilework.importer.scopes import Scope


@dataclass(eq=False)
class RegionBuilder:
    """The steps of a region so far, and what is known after them."""

    scope: Scope
    values: dict[str, Entry]  # by ONNX name
    symbols: set[str]  # those that are defined
    fixed: dict[str, int] = field(default_factory=dict)  # the symbols whose values have been checked
    steps: list[Step] = field(default_factory=list)
    can_end: bool = True  # no speculation without a case has been met

    def nested(self, scope: Scope | None = None) -> RegionBuilder:
        """A builder for a region inside this one: for more of the same scope, or for a subgraph."""
        values = {name: self.values[name] for name in sorted(scope.captured)} if scope else dict(self.values)
        return RegionBuilder(scope or self.scope, values, set(self.symbols), dict(self.fixed))

    def learn_from(self, inner: RegionBuilder) -> None:
        """Take over what a nested region has established, where that is the only way to get here."""
        self.symbols, self.fixed, self.can_end = inner.symbols, inner.fixed, inner.can_end

    def region(self, results: Iterable[Variable] = ()) -> Region:
        return Region(tuple(self.steps), tuple(results) if self.can_end else None)

    # Symbols

    def new_symbol(self, name: str) -> str:
        while name in self.symbols:
            name += "'"
        self.symbols.add(name)
        return name

    def new_tensor(self, name: str, dtype: DType, sizes: Sequence[Size | None]) -> tuple[Variable, list[Step]]:
        """Make a variable with a new symbol for each size that is None. Also returns the steps that define those."""
        names = {axis: self.new_symbol(f"{name}.{axis}") for axis, size in enumerate(sizes) if size is None}
        shape = tuple(symbolic.symbol(names[axis]) if size is None else size for axis, size in enumerate(sizes))
        x = Variable(name, dtype, shape)
        return x, [AxisSize(symbol, x, axis) for axis, symbol in names.items()]

    # Values

    def lookup(self, name: str) -> Entry:
        """Find a value by name. A constant is converted here."""
        if name in self.values:
            return self.values[name]
        graph = GraphInProgress(self)
        with collect_guards():
            value = graph.converter.value(name)
        graph.converter.raise_errors()
        if value is None:
            raise ModelError(f"nothing in the model makes the tensor {name!r}")
        return graph.finish({name: value})[name]

    def compute(self, name: str, entry: Entry, change: Callable[[Any], Tensor]) -> Variable:
        """Store a function of one tensor in a variable. The function must need no shape guard."""
        graph = GraphInProgress(self)
        with collect_guards() as guards:
            result = change(graph.declare("x", entry))
        assert not guards
        return graph.store({name: result}, (), ())[name].variable

    def variable(self, name: str, entry: Entry) -> Variable:
        """A variable that holds the value as the model has it: a tensor in its declared type, or else a host value."""
        match entry:
            case Boxed(variable) | Stored(variable, is_unrounded=False):
                return variable
            case tuple():
                return self.on_host("SequenceConstruct", name, [self.variable(name, each) for each in entry])
        return self.compute(name, entry, narrowed)

    def boxed(self, name: str, entry: Entry) -> Boxed:
        """The value as a host value."""
        x = self.variable(name, entry)
        return Boxed(x if x.dtype is None else self.on_host("Identity", name, [x]), prediction_of(entry))

    def scalar(self, name: str, entry: Entry, dtype: DType, label: str) -> Variable:
        """A condition or count as a tensor of this type. `label` describes the node that takes it."""
        if isinstance(entry, Stored) and entry.variable.dtype == dtype:
            return entry.variable
        if tensor_type(entry):
            return self.compute(name, entry, lambda x: x.cast(dtype))
        only = self.on_host("Scalar", name, [self.variable(name, entry)], label, to=dtype.name)
        self.steps.append(Unbox(only, result := Variable(name, dtype)))
        return result

    def on_host(self, operator: str, name: str, inputs: Sequence[Variable], label: str = "", **given: Any) -> Variable:
        """Call a host operator that is no node of the model, and return its result."""
        self.steps.append(HostCall(operator, given, tuple(inputs), (result := Variable(name),), label=label))
        return result

    # Joins

    def join(self, arms: Sequence[RegionBuilder], results: Mapping[str, Sequence[Entry]]) -> Joined:
        """Unite each result of several regions, of which one runs. `results` has an entry for each arm that can end.

        A size that differs between the arms becomes a new symbol, and a tensor whose type or rank differs a host value.
        """
        ending = [arm for arm in arms if arm.can_end]
        joined = Joined({}, {arm: [] for arm in arms}, [], [])
        if len(ending) < 2:
            joined.entries = {name: entries[0] for name, entries in results.items() if entries}
            self.learn_from(ending[0] if ending else replace(self, can_end=False))
            return joined
        symbols: dict[Hashable, Size] = {}  # axes that are equal within every arm share one
        before = set(self.symbols)  # an arm's own symbols may have the names of the new ones

        def united(name: str, entries: Sequence[Entry]) -> Entry:
            if _is_shared(entries, before):
                return entries[0]
            if have_one_form(entries) and (sequences := [x for x in entries if isinstance(x, tuple)]):
                parts = enumerate(zip(*sequences, strict=True))
                return tuple(united(element_name(name, at), each) for at, each in parts)
            pairs = list(zip(ending, entries, strict=True))
            result: Stored | Boxed
            if have_one_form(entries):
                unrounded = [x.variable for x in entries if isinstance(x, Stored) and x.is_unrounded]
                stays_unrounded = len(unrounded) == len(entries)
                variables = unrounded if stays_unrounded else [arm.variable(name, x) for arm, x in pairs]
                output = self._joined_tensor(name, variables, before, symbols, joined.definitions)
                result = Stored(output, stays_unrounded)
            else:
                variables = [arm.boxed(name, x).variable for arm, x in pairs]
                result = Boxed(Variable(name), functools.reduce(Prediction.merged, map(prediction_of, entries)))
            joined.outputs.append(result.variable)
            for arm, x in zip(ending, variables, strict=True):
                joined.results[arm].append(x)
            return result

        joined.entries = {name: united(name, entries) for name, entries in results.items()}
        return joined

    def _joined_tensor(
        self,
        name: str,
        variables: Sequence[Variable],
        before: set[str],
        symbols: dict[Hashable, Size],
        definitions: list[Step],
    ) -> Variable:
        axes = list(zip(*(x.shape for x in variables), strict=True))
        sizes = [
            each[0] if len(set(each)) == 1 and symbolic.symbols(each[0]) <= before else symbols.get(each)
            for each in axes
        ]
        assert variables[0].dtype is not None
        output, steps = self.new_tensor(name, variables[0].dtype, sizes)
        definitions += steps
        symbols.update(zip(axes, output.shape, strict=True))
        return output


@dataclass
class Joined:
    """The result of `RegionBuilder.join`: the parts of the step that holds the arms, and what is known after it."""

    entries: dict[str, Entry]
    results: dict[RegionBuilder, list[Variable]]
    outputs: list[Variable]
    definitions: list[Step]  # of the new symbols, which follow the step

    @property
    def regions(self) -> tuple[Region, ...]:
        return tuple(arm.region(results) for arm, results in self.results.items())


def have_one_form(entries: Sequence[Entry]) -> bool:
    """Whether all are tensors of the same element type and rank, or sequences of the same length that hold such."""
    if len(sequences := [x for x in entries if isinstance(x, tuple)]) == len(entries):
        return len(set(map(len, sequences))) == 1 and all(map(have_one_form, zip(*sequences, strict=True)))
    types = set(map(tensor_type, entries))
    return len(types) == 1 and None not in types


def _is_shared(entries: Sequence[Entry], symbols: set[str]) -> bool:
    """Whether all arms give the same value, which depends only on these symbols."""
    first = entries[0]
    if not isinstance(first, Known):
        return all(each is first for each in entries)
    return symbols_in(first) <= symbols and all(
        isinstance(each, Known)
        and (each.dtype, shape_of(each)) == (first.dtype, shape_of(first))
        and _content(each) == _content(first)
        for each in entries
    )


def _content(x: Known) -> object:
    return x.elements.tolist() if x.elements.dtype == object else x.elements.tobytes()


class GraphInProgress:
    """A graph that is being built over a region's values. `finish` adds it to the region as a `Compute` step."""

    def __init__(self, builder: RegionBuilder) -> None:
        self.converter, self._builder = Converter(builder.scope), builder
        self._inputs: dict[str, Variable] = {}
        self._unchanged: dict[tuple[Node, DType], Stored] = {}
        self._symbols: set[str] = set()

    def declare(self, name: str, entry: Entry) -> Value:
        """Give the converter a tensor, or a sequence of known length, under this name."""
        converter, fixed = self.converter, self._builder.fixed
        self._symbols |= symbols_in(entry) - fixed.keys()
        match entry:
            case Known():
                converter.values[name] = entry.tensor(fixed)
            case tuple():
                parts: list[Any] = [self.declare(element_name(name, at), each) for at, each in enumerate(entry)]
                converter.values[name] = TensorSequence(parts)
            case Stored(x) if x.dtype is not None:
                converter.declare(name, x.dtype, tuple(symbolic.substitute(size, fixed) for size in x.shape))
                if entry.is_unrounded:
                    converter.declare_unrounded(name)
                declared: Any = converter.values[name]
                self._inputs[name], self._unchanged[declared.node, type_of(declared)] = x, entry
        return converter.values[name]

    def finish(
        self,
        results: Mapping[str, Value],
        guards: Collection[ShapeGuard] = (),
        read_later: Collection[str] = (),
        stored: Collection[str] = (),
    ) -> dict[str, Entry]:
        """Add the graph to the region, if it has anything to compute or check, and return the results' entries.

        Later graphs read the results in `read_later`, so a float16 among them stays unrounded. Those in `stored` get a
        variable even if they are known.
        """
        parts: dict[str, Tensor] = {}
        for name, x in results.items():
            parts |= {name: x} if isinstance(x, Tensor) else {element_name(name, at): y for at, y in enumerate(x)}
        free = {name: Known.of(x) or self._unchanged.get((x.node, type_of(x))) for name, x in parts.items()}
        entries: dict[str, Entry] = {name: entry for name, entry in free.items() if entry and name not in stored}
        entries |= self.store({name: x for name, x in parts.items() if name not in entries}, guards, read_later)
        return {
            name: entries[name]
            if isinstance(x, Tensor)
            else tuple(entries[element_name(name, n)] for n in range(len(x)))
            for name, x in results.items()
        }

    def store(
        self, results: Mapping[str, Tensor], guards: Collection[ShapeGuard], read_later: Collection[str]
    ) -> dict[str, Stored]:
        """Like `finish`, but every result gets a new variable, even a constant."""
        scope = self._builder.scope
        unrounded = {name for name, x in results.items() if is_unrounded(x) and name in read_later}
        outputs = {name: Tensor(x.node) if name in unrounded else x for name, x in results.items()}
        variables = {name: Variable(name, type_of(x), x.shape) for name, x in outputs.items()}
        if outputs or guards:
            graph = self.converter.graph(outputs, guards)
            used, final = set(graph.nodes()), set() if scope.parent else set(scope.outputs).difference(read_later)
            inputs = tuple(x for x in graph.inputs if x in used)
            graph = replace(graph, inputs=inputs, passed_on=frozenset(outputs.keys() - final))
            read = tuple(self._inputs[x.name] for x in inputs if x.name != RANDOM_SEED)
            self._builder.steps.append(Compute(graph, read, tuple(variables.values()), tuple(sorted(self._symbols))))
        return {name: Stored(x, name in unrounded, known_elements(outputs[name])) for name, x in variables.items()}


def element_name(sequence: str, position: int) -> str:
    return f"element {position} of {sequence}"
