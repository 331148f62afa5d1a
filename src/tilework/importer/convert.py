"""Turns as many of a scope's nodes as it can into one graph, and says what holds up the rest."""

import zlib
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.errors import ModelError
from tilework.core.limits import check_inner_tensor, check_tensor
from tilework.core.symbolic import Shape
from tilework.graph import nodes
from tilework.graph.builder import Tensor, constant
from tilework.graph.graph import Assumption, Graph, operands_first
from tilework.graph.nodes import Input, Node, require
from tilework.graph.rewrite import set_origin
from tilework.graph.shape_values import small_sources
from tilework.importer.element_types import as_result, decode, encode, from_array, is_unrounded, type_of
from tilework.importer.legacy import aligned
from tilework.importer.questions import NeedsDimensions, NeedsHost, NeedsValue, answering, known_sizes
from tilework.importer.registry import Tensors, Value
from tilework.importer.scopes import Operation, Scope

Values = MutableMapping[str, Value]
_SHAPE_ARITHMETIC = (
    *(nodes.Input, nodes.Const, nodes.Sizes, nodes.Elementwise, nodes.Cast, nodes.Reduce, nodes.Gather),
    *(nodes.Reshape, nodes.Transpose, nodes.Slice, nodes.Broadcast, nodes.Concat),
)
_MOST_SIZES = 16  # a longer input is data, unless an operator takes it for a shape as it is


@dataclass
class Demands:
    """What a conversion must be told of its inputs before it can go further."""

    sizes: set[str] = field(default_factory=set)  # inputs whose elements it needs as dimensions
    constants: set[str] = field(default_factory=set)  # inputs whose elements it needs as constants
    dimensions: set[str] = field(default_factory=set)  # that it needs fixed

    def __bool__(self) -> bool:
        return bool(self.sizes or self.constants or self.dimensions)


def answer_name(operation: Operation, what: str) -> str:
    return f"the {what} for {operation.first_output}"


class Converter:
    """`values` holds what has been converted. `done` and `hosted` sort the operations that have been reached, and
    `questions` are the tensors that others wait for.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.values: Values = {}
        self.done: list[Operation] = []
        self.hosted: set[Operation] = set()
        self.questions: dict[str, tuple[Operation, Tensor]] = {}
        self.demands = Demands()
        self.problems: dict[Operation, str] = {}
        self.inputs: list[Input] = []
        self._types: dict[str, DType] = {}
        self._constants: dict[tuple[int, str], Value | None] = {}
        self._stamped: set[Node] = set()
        self._halves: set[Node] = set()
        self._draw: Input | None = None
        self._uses_plugins = False

    def declare(self, name: str, dtype: DType, shape: Shape) -> None:
        self.inputs.append(Input(name, dtypes.storage(dtype), shape))
        self._stamped.add(self.inputs[-1])
        self.values[name] = decode(Tensor(self.inputs[-1]), dtype)
        self._types[name] = dtype

    def declare_unrounded(self, name: str) -> None:
        """Take a float32 value for the float16 that an earlier segment left unrounded."""
        if isinstance(x := self.values[name], Tensor):
            self.values[name] = as_result(x, dtypes.float16)
            self._halves.add(x.node)

    def convert(self, operations: Iterable[Operation], opaque: Collection[str] = ()) -> None:
        """`opaque` names what is at hand but is no tensor."""
        for operation in operations:
            missing = [name for name in operation.variables if name not in self.values]
            if operation in self.problems or any(name not in opaque for name in missing):
                continue
            try:
                if missing or operation.never_compiles:
                    raise NeedsHost
                self.values.update(self._results(operation, self.values))
                self.done.append(operation)
            except NeedsHost:
                self.hosted.add(operation)
            except NeedsValue as need:
                if not self._demand(need):
                    self.questions[answer_name(operation, need.what)] = operation, need.tensor
            except NeedsDimensions as need:
                self.demands.dimensions |= need.names
            except _FailedBefore:
                pass
            except ModelError as error:
                self.problems[operation] = str(error)

    def raise_problems(self) -> None:
        if self.problems:
            order = sorted(self.problems, key=lambda each: (*each.scope.path[::2], each.position))
            count = f"{len(order)} node{'s' * (len(order) > 1)}"
            lines = [f"  {each}: {self.problems[each]}" for each in order]
            raise ModelError("\n".join([f"cannot import {count} of {self.scope.file.label}:", *lines]))

    def value(self, name: str) -> Value | None:
        """None if the tensor has not been converted."""
        try:
            return self._value(self.scope, name, self.values)
        except _FailedBefore:
            return None

    def graph(self, outputs: Mapping[str, Tensor], assumptions: Iterable[Assumption]) -> Graph:
        types = self._types | {name: type_of(x) for name, x in outputs.items()}
        results = {name: encode(x).node for name, x in outputs.items()}
        needed = set(operands_first(results.values()))
        return Graph(
            (*self.inputs, *([self._draw] if self._draw and self._draw in needed else [])),
            results,
            tuple(assumptions),
            tuple(self.scope.file.external.files),
            types={name: dtype for name, dtype in types.items() if dtype not in dtypes.SUPPORTED},
            uses_plugins=self._uses_plugins,
            halves=frozenset(self._halves & needed),
        )

    def _demand(self, need: NeedsValue) -> bool:
        """Ask for inputs themselves, if the value is one of them or a little arithmetic on a few integers."""
        node = need.tensor.node
        if isinstance(node, Input) and node is not self._draw:
            as_sizes = not need.constant and dtypes.is_integer(node.dtype)
            (self.demands.sizes if as_sizes else self.demands.constants).add(node.name)
            return True
        sources = small_sources(node) or []
        inputs = [each for each in sources if isinstance(each, Input)]
        plain = all(isinstance(each, _SHAPE_ARITHMETIC) and each.dtype.kind in "ib" for each in sources)
        if need.constant or not plain or not all(x.dtype.itemsize >= 4 and x.rank <= 1 for x in inputs):
            return False
        if any(Tensor(x).size not in range(_MOST_SIZES + 1) for x in inputs):
            return False
        self.demands.sizes.update(x.name for x in inputs)
        return bool(inputs)

    def _results(self, operation: Operation, values: Values) -> dict[str, Value]:
        inputs = [self._value(operation.scope, name, values) if name else None for name in operation.inputs]
        try:
            with answering(lambda what: self._answer(operation, what)):
                results = self._apply(operation, inputs, values)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # Attributes of the wrong type or length fail somewhere inside a definition.
            raise ModelError(f"its inputs or attributes are invalid ({error})") from None
        tensors = [x for result in results if result for x in (result if isinstance(result, Tensors) else [result])]
        for x in tensors:
            check_tensor("its result", x.shape, x.dtype.itemsize)
        self._halves.update(x.node for x in tensors if is_unrounded(x))
        for made in operands_first([x.node for x in tensors], self._stamped):
            check_inner_tensor(made.shape)
            set_origin(made, (operation.name,))
            self._stamped.add(made)
        named = {name: x for name, x in zip(operation.outputs, results, strict=False) if name and x is not None}
        for name in filter(None, operation.outputs):
            require(name in named or name not in operation.scope.wanted, f"its output {name!r} is not supported")
        return named

    def _answer(self, operation: Operation, what: str) -> Tensor | None:
        found = self.values.get(answer_name(operation, what)) if operation.scope is self.scope else None
        return found if isinstance(found, Tensor) else None

    def _apply(self, operation: Operation, inputs: list[Value | None], values: Values) -> Sequence[Value | None]:
        if operation.broadcast_axis is not None:
            inputs = aligned(inputs, operation.broadcast_axis)
        if definition := operation.compiled:
            self._uses_plugins |= operation.is_plugin
            context: dict[str, object] = {"opset": operation.opset, "outputs": len(operation.outputs)}
            if "draw" in definition.context:
                self._draw = self._draw or Input(nodes.DRAW, dtypes.uint64, (2,))
                salt = zlib.crc32(repr((operation.scope.path, operation.position)).encode())
                context["draw"] = Tensor(self._draw) + constant([salt << 32, 0], dtypes.uint64)
            keywords = operation.attributes() | {name: context[name] for name in definition.context}
            return definition.apply(inputs, keywords, operation.schema)
        if operation.key == ("", "If"):
            (condition,) = inputs
            outcome = known_sizes(condition) if isinstance(condition, Tensor) else None
            if outcome is None or len(outcome) != 1:
                raise NeedsHost
            return self._inline(operation.subgraphs["then_branch" if outcome[0] else "else_branch"], values)
        if operation.hosted:
            raise NeedsHost
        body = operation.body(tuple((type_of(x), x.rank) if isinstance(x, Tensor) else None for x in inputs))
        for inner, problem in body.problems():
            raise ModelError(f"its definition uses {inner.key[1]}: {problem}")
        results = dict(zip(body.outputs, self._inline(body, values), strict=True))
        return [results.get(name) for name in operation.outputs]

    def _inline(self, scope: Scope, outer: Values) -> list[Value]:
        """A subgraph becomes part of this graph if all of it can. Otherwise it is a plan of its own."""
        values: Values = ChainMap({}, outer)
        if scope.strings:
            raise NeedsHost
        for operation in scope.operations:
            if operation in self.problems:
                raise _FailedBefore
            try:
                values.update(self._results(operation, values))
            except NeedsValue as need:
                if self._demand(need):
                    raise _FailedBefore from None
                raise NeedsHost from None
            except ModelError as error:
                if scope.label:
                    raise
                raise NeedsHost from error  # the branch may be a guess, which no run takes
        return [self._value(scope, name, values) for name in scope.outputs]

    def _value(self, scope: Scope, name: str, values: Values) -> Value:
        source = scope.constant(name)
        if source is None:
            if name not in values:
                raise _FailedBefore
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
            raise _FailedBefore
        return found

    def _constant_results(self, operation: Operation) -> dict[str, Value]:
        try:
            return {} if operation in self.problems else self._results(operation, {})
        except _FailedBefore:
            return {}
        except ModelError as error:
            self.problems[operation] = str(error)
            return {}


class _FailedBefore(Exception):
    """Something that an operation needs is missing, for a reason that has been recorded."""
