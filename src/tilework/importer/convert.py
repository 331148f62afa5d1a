"""Converts as many of a scope's ONNX nodes as possible into one graph, and records why the others must wait."""

import zlib
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.errors import ModelError, require
from tilework.core.symbolic import Shape
from tilework.graph import nodes
from tilework.graph.builder import Tensor, constant
from tilework.graph.graph import Graph, ShapeGuard, SourceNode, operands_first
from tilework.graph.nodes import Input, Node
from tilework.graph.rewrite import set_origin
from tilework.graph.shape_values import small_sources
from tilework.importer.data_dependent_sizes import (
    NeedsDimensions,
    NeedsHost,
    NeedsValue,
    known_sizes,
    using_computed_values,
)
from tilework.importer.element_types import as_result, decode, encode, from_array, is_unrounded, type_of
from tilework.importer.legacy import aligned
from tilework.importer.node_names import module_name
from tilework.importer.registry import TensorSequence, Value
from tilework.importer.scopes import Operation, Scope
from tilework.system.limits import check_inner_tensor, check_tensor

Values = MutableMapping[str, Value]
_SHAPE_ARITHMETIC = (
    *(nodes.Input, nodes.Const, nodes.Sizes, nodes.Elementwise, nodes.Cast, nodes.Reduce, nodes.Gather),
    *(nodes.Reshape, nodes.Transpose, nodes.Slice, nodes.Broadcast, nodes.Concat),
)
_MAX_SHAPE_ELEMENTS = 16  # a longer input is data, unless an operator takes it for a shape as it is


@dataclass
class SpecializationRequest:
    """What the converter must know about its inputs at compile time before it can go further."""

    sizes: set[str] = field(default_factory=set)  # inputs whose elements must become dimensions
    constants: set[str] = field(default_factory=set)  # inputs whose elements must be compiled in
    dimensions: set[str] = field(default_factory=set)  # dimensions whose sizes must be compiled in

    def __bool__(self) -> bool:
        return bool(self.sizes or self.constants or self.dimensions)


def data_dependent_name(operation: Operation, what: str) -> str:
    """The name under which a graph outputs a value that `operation` needs at compile time."""
    return f"the {what} for {operation.first_output}"


class Converter:
    """Builds a graph by calling the definition of each operation in order.

    The outcome is left in its attributes:

    - `values` holds the converted tensors and sequences, by ONNX name.
    - `converted` lists the operations that are now part of the graph.
    - `needs_host` holds those that cannot be part of a graph: host operators and control flow.
    - `branches` names the branch that an If among those takes, where that is known.
    - `data_dependent` holds the tensors that must be computed before an operation can be converted.
    - `request` says which inputs to specialize on instead, where that keeps the graph whole.
    - `errors` has a message for each invalid operation.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.values: Values = {}
        self.converted: list[Operation] = []
        self.needs_host: set[Operation] = set()
        self.branches: dict[Operation, str] = {}
        self.data_dependent: dict[str, tuple[Operation, Tensor]] = {}
        self.request = SpecializationRequest()
        self.errors: dict[Operation, str] = {}
        self.inputs: list[Input] = []
        self._types: dict[str, DType] = {}
        self._constants: dict[tuple[int, str], Value | None] = {}
        self._with_origin: set[Node] = set()
        self._sources: dict[str, SourceNode] = {}
        self._float16_nodes: set[Node] = set()
        self._random_seed: Input | None = None
        self._uses_custom_operators = False

    def declare(self, name: str, dtype: DType, shape: Shape) -> None:
        """Add an input to the graph."""
        self.inputs.append(Input(name, dtypes.storage(dtype), shape))
        self._with_origin.add(self.inputs[-1])
        self.values[name] = decode(Tensor(self.inputs[-1]), dtype)
        self._types[name] = dtype

    def declare_unrounded(self, name: str) -> None:
        """Mark a float32 input as a float16 that an earlier graph left unrounded."""
        if isinstance(x := self.values[name], Tensor):
            self.values[name] = as_result(x, dtypes.float16)
            self._float16_nodes.add(x.node)

    def convert(self, operations: Iterable[Operation], elsewhere: Collection[str] = ()) -> None:
        """Convert each operation whose operands are available.

        `elsewhere` names values that exist at run time, though the graph may not have them, such as sequences.
        """
        for operation in operations:
            missing = [name for name in operation.variables if name not in self.values]
            if operation in self.errors or any(name not in elsewhere for name in missing):
                continue
            try:
                if missing or operation.is_host_only or operation.is_loop:
                    raise NeedsHost
                self.values.update(self._results(operation, self.values))
                self.converted.append(operation)
            except NeedsHost:
                self.needs_host.add(operation)
            except NeedsValue as need:
                if not self._request_inputs(need):
                    self.data_dependent[data_dependent_name(operation, need.what)] = operation, need.tensor
            except NeedsDimensions as need:
                self.request.dimensions |= need.names
            except _MissingOperand:
                pass
            except ModelError as error:
                self.errors[operation] = str(error)

    def raise_errors(self) -> None:
        """Raise one `ModelError` that lists every invalid node, if there are any."""
        if self.errors:
            order = sorted(self.errors, key=lambda each: (*each.scope.path[::2], each.position))
            count = f"{len(order)} node{'s' * (len(order) > 1)}"
            lines = [f"  {each}: {self.errors[each]}" for each in order]
            raise ModelError("\n".join([f"cannot import {count} of {self.scope.file.label}:", *lines]))

    def value(self, name: str) -> Value | None:
        """Look up a value by name, converting it first if it is a constant. Returns None if it is not available."""
        try:
            return self._value(self.scope, name, self.values)
        except _MissingOperand:
            return None

    def graph(self, outputs: Mapping[str, Tensor], guards: Iterable[ShapeGuard]) -> Graph:
        """Build the graph that computes `outputs` from the declared inputs."""
        types = self._types | {name: type_of(x) for name, x in outputs.items()}
        results = {name: encode(x).node for name, x in outputs.items()}
        needed = set(operands_first(results.values()))
        return Graph(
            (*self.inputs, *([self._random_seed] if self._random_seed and self._random_seed in needed else [])),
            results,
            tuple(guards),
            tuple(self.scope.file.external.files),
            types={name: dtype for name, dtype in types.items() if dtype not in dtypes.SUPPORTED},
            uses_custom_operators=self._uses_custom_operators,
            halves=frozenset(self._float16_nodes & needed),
            sources=self._sources,
        )

    def _request_inputs(self, need: NeedsValue) -> bool:
        """Ask to specialize on the inputs that a needed value comes from. Returns False if it must be computed first.

        That works if the value is an input itself, or simple arithmetic on a few small integer inputs.
        """
        node = need.tensor.node
        if isinstance(node, Input) and node is not self._random_seed:
            as_sizes = not need.constant and dtypes.is_integer(node.dtype)
            (self.request.sizes if as_sizes else self.request.constants).add(node.name)
            return True
        sources = small_sources(node) or []
        inputs = [each for each in sources if isinstance(each, Input)]
        plain = all(isinstance(each, _SHAPE_ARITHMETIC) and each.dtype.kind in "ib" for each in sources)
        if need.constant or not plain or not all(x.dtype.itemsize >= 4 and x.rank <= 1 for x in inputs):
            return False
        if any(Tensor(x).size not in range(_MAX_SHAPE_ELEMENTS + 1) for x in inputs):
            return False
        self.request.sizes.update(x.name for x in inputs)
        return bool(inputs)

    def _results(self, operation: Operation, values: Values) -> dict[str, Value]:
        """Convert one operation, check its results against the size limits, and record it as their origin."""
        inputs = [self._value(operation.scope, name, values) if name else None for name in operation.inputs]
        try:
            with using_computed_values(lambda what: self._computed_value(operation, what)):
                results = self._apply(operation, inputs, values)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # Attributes of the wrong type or length fail somewhere inside a definition.
            raise ModelError(f"its inputs or attributes are invalid ({error})") from None
        tensors = [
            x for result in results if result for x in (result if isinstance(result, TensorSequence) else [result])
        ]
        for x in tensors:
            check_tensor("its result", x.shape, x.dtype.itemsize)
        self._float16_nodes.update(x.node for x in tensors if is_unrounded(x))
        for made in operands_first([x.node for x in tensors], self._with_origin):
            check_inner_tensor(made.shape)
            set_origin(made, (operation.name,))
            self._with_origin.add(made)
        if not operation.scope.label:  # the nodes of an operator's function body go by its name
            self._sources[operation.name] = SourceNode(operation.key[1], module_name(operation.proto))
        named = {name: x for name, x in zip(operation.outputs, results, strict=False) if name and x is not None}
        for name in filter(None, operation.outputs):
            require(name in named or name not in operation.scope.wanted, f"its output {name!r} is not supported")
        return named

    def _computed_value(self, operation: Operation, what: str) -> Tensor | None:
        """The data-dependent value that an earlier graph computed for this operation, if there is one."""
        found = self.values.get(data_dependent_name(operation, what)) if operation.scope is self.scope else None
        return found if isinstance(found, Tensor) else None

    def _apply(self, operation: Operation, inputs: list[Value | None], values: Values) -> Sequence[Value | None]:
        """Build an operation's results from its definition, an If's known branch, or its function body."""
        if operation.broadcast_axis is not None:
            inputs = aligned(inputs, operation.broadcast_axis)
        if definition := operation.definition:
            self._uses_custom_operators |= operation.is_custom_operator
            self.scope.file.uses_custom_operators |= operation.is_custom_operator
            context: dict[str, object] = {"opset": operation.opset, "outputs": len(operation.outputs)}
            if "random_seed" in definition.context:
                self._random_seed = self._random_seed or Input(nodes.RANDOM_SEED, dtypes.uint64, (2,))
                salt = zlib.crc32(repr((operation.scope.path, operation.position)).encode())
                context["random_seed"] = Tensor(self._random_seed) + constant([salt << 32, 0], dtypes.uint64)
            keywords = operation.attributes() | {name: context[name] for name in definition.context}
            return definition.apply(inputs, keywords, operation.schema)
        if operation.key == ("", "If"):
            (condition,) = inputs
            outcome = known_sizes(condition) if isinstance(condition, Tensor) else None
            if outcome is None or len(outcome) != 1:
                raise NeedsHost
            self.branches[operation] = "then_branch" if outcome[0] else "else_branch"
            return self._inline(operation.subgraphs[self.branches[operation]], values)
        if operation.host_definition or operation.is_loop:
            raise NeedsHost
        body = operation.body(tuple((type_of(x), x.rank) if isinstance(x, Tensor) else None for x in inputs))
        for inner, problem in body.errors():
            raise ModelError(f"its definition uses {inner.key[1]}: {problem}")
        results = dict(zip(body.outputs, self._inline(body, values), strict=True))
        return [results.get(name) for name in operation.outputs]

    def _inline(self, scope: Scope, outer: Values) -> list[Value]:
        """Convert a subgraph into this graph. If any part of it cannot be, raises `NeedsHost`, and it runs apart."""
        values: Values = ChainMap({}, outer)
        if scope.strings:
            raise NeedsHost
        for operation in scope.operations:
            if operation in self.errors:
                raise _MissingOperand
            try:
                values.update(self._results(operation, values))
            except NeedsValue as need:
                if self._request_inputs(need):
                    raise _MissingOperand from None
                raise NeedsHost from None
            except ModelError as error:
                if scope.label:
                    raise
                raise NeedsHost from error  # the branch may be speculative, and never taken
        return [self._value(scope, name, values) for name in scope.outputs]

    def _value(self, scope: Scope, name: str, values: Values) -> Value:
        """Look up a value. Constants are converted on first use, without recursion, since their chains can be long."""
        source = scope.constant(name)
        if source is None:
            if name not in values:
                raise _MissingOperand
            return values[name]
        stack = [(source, name)]
        while stack:
            each, label = stack[-1]
            if (id(each), label) in self._constants:
                stack.pop()
            elif not isinstance(each, Operation):
                file = scope.file
                array = file.array(each) if isinstance(each, TensorProto) else file.sparse_array(each)
                self._constants[id(each), label] = from_array(np.asarray(array))
            elif waiting := [
                (inner, read)
                for read in each.reads
                if (inner := each.scope.constant(read)) is not None and (id(inner), read) not in self._constants
            ]:
                stack += waiting
            else:
                results = self._constant_results(each)
                self._constants.update({(id(each), output): results.get(output) for output in each.outputs})
        if (found := self._constants[id(source), name]) is None:
            raise _MissingOperand
        return found

    def _constant_results(self, operation: Operation) -> dict[str, Value]:
        try:
            return {} if operation in self.errors else self._results(operation, {})
        except _MissingOperand:
            return {}
        except ModelError as error:
            self.errors[operation] = str(error)
            return {}


class _MissingOperand(Exception):
    """An operand is not available, for a reason that has already been recorded."""
