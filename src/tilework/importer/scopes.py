"""Analyzes an ONNX graph or subgraph before its inputs are known: node order, constants, and unsupported nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto

import tilework.importer.operators  # noqa: F401 (it fills the table of operators)
from tilework.core.errors import ModelError, require
from tilework.importer import legacy
from tilework.importer.as_loops import INTERNAL, INTERNAL_OPERATORS, as_loop
from tilework.importer.function_bodies import InputTypes, function_body, has_function_body
from tilework.importer.loading import ModelFile
from tilework.importer.node_names import domain_of, node_name
from tilework.importer.registry import HOST_OPERATORS, ML, OPERATORS, Operator, find_schema
from tilework.importer.string_labels import with_numbered_classes
from tilework.system.forks import cached_property

Initializer: TypeAlias = TensorProto | SparseTensorProto
_VARIADIC = onnx.defs.OpSchema.FormalParameterOption.Variadic
_LOOPS = (("", "Loop"), ("", "Scan"), ("", "SequenceMap"))
_AS_FLOATS = {AttributeProto.INT: AttributeProto.FLOAT, AttributeProto.INTS: AttributeProto.FLOATS}


@dataclass(eq=False)
class Operation:
    """An ONNX node, with its scope and the operator definitions that apply to it.

    `definition` builds graph IR, and `host_definition` runs in NumPy between graphs. Either or both may be None.
    `reads` names every value that the node uses, including those that its subgraphs capture.
    """

    proto: NodeProto
    scope: Scope
    position: int
    is_constant: bool = False
    _bodies: dict[InputTypes, Scope] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.key = domain_of(self.proto.domain), self.proto.op_type
        self.opset, self.broadcast_axis = self.scope.opsets.get(self.key[0], 0), None
        if not self.key[0] and self.opset < legacy.OLDEST_OPSET:
            try:
                self.proto, self.broadcast_axis = legacy.upgraded(self.proto)
            except (TypeError, ValueError) as error:
                raise ModelError(f"the attributes of a {self.proto.op_type} node are invalid ({error})") from None
        self.inputs, self.outputs = list(self.proto.input), list(self.proto.output)
        while self.inputs and not self.inputs[-1]:
            self.inputs.pop()
        self.first_output = next(filter(None, self.outputs), "")
        self.name = self.scope.label or node_name(self.proto)
        self.graphs = {each.name: each.g for each in self.proto.attribute if each.type == AttributeProto.GRAPH}
        inner = [name for graph in self.graphs.values() for name in _free_names(graph)]
        self.reads = list(dict.fromkeys(filter(None, [*self.inputs, *inner])))
        custom = self.scope.file.custom_operators.get(self.key)
        self.is_custom_operator = custom is not None
        self.definition = Operator(custom, narrows=True) if custom else OPERATORS.get(self.key)
        self.host_definition = None if self.is_custom_operator else HOST_OPERATORS.get(self.key)
        if self.key[0] == ML and self.definition and self.host_definition:  # the attributes decide where it runs
            on_host = any(map(_lists_strings, self.proto.attribute))
            self.definition, self.host_definition = (None, self.host_definition) if on_host else (self.definition, None)
        self.schema = None if self.is_custom_operator else find_schema(*self.key, self.opset)
        self.is_loop = self.key in _LOOPS and not self.is_custom_operator
        self.is_control_flow = self.is_loop or (self.key == ("", "If") and not self.is_custom_operator)
        if self.key in INTERNAL_OPERATORS:  # like Identity, each gives the type of its first input
            self.definition, self.schema = INTERNAL_OPERATORS[self.key], find_schema("", "Identity", 1)
        if self.schema and self.schema.outputs[-1].option != _VARIADIC:
            while self.outputs and not self.outputs[-1]:
                self.outputs.pop()

    def __str__(self) -> str:
        if self.key[0] == INTERNAL:
            return f"{self.proto.doc_string} (ai.onnx) {self.name!r}"
        return f"{self.proto.op_type} ({self.proto.domain or 'ai.onnx'}) {self.name!r}"

    @property
    def is_host_only(self) -> bool:
        """Whether the operation always runs on the host."""
        return self.definition is None and self.host_definition is not None

    @cached_property
    def variables(self) -> list[str]:
        """The names of the values that the operation reads, other than constants."""
        return [name for name in self.reads if self.scope.constant(name) is None]

    @cached_property
    def subgraphs(self) -> dict[str, Scope]:
        return {name: self._inner(graph, name, self.scope.opsets) for name, graph in self.graphs.items()}

    def attributes(self) -> dict[str, Any]:
        return {each.name: self.scope.file.attribute(each) for each in self.proto.attribute}

    def body(self, types: InputTypes) -> Scope:
        """The node as a subgraph that reads its inputs: a Loop for Scan and SequenceMap, or ONNX's function body."""
        if types not in self._bodies and self.is_loop:
            graph = as_loop(self.proto, self.name, self.attributes(), self.opset, list(map(bool, types)))
            self._bodies[types] = self._inner(graph, types, {**self.scope.opsets, INTERNAL: 1})
        elif types not in self._bodies:
            assert self.schema is not None
            graph, opsets = function_body(self.proto, self.schema, self.opset, types)
            self._bodies[types] = self._inner(graph, types, {**self.scope.opsets, **opsets}, self.name)
        return self._bodies[types]

    def check(self) -> None:
        """Raise `ModelError` if the operator is unsupported, or if its attributes or inputs do not fit it."""
        definition = self.definition or self.host_definition
        is_known = bool(definition) or self.is_control_flow or has_function_body(self.schema)
        require(is_known, "the operator is not supported")
        require(self.key[0] in self.scope.opsets, "the model does not say which opset it uses for this domain")
        if definition:
            definition.check([name or None for name in self.inputs], [each.name for each in self.proto.attribute])
        elif self.is_control_flow:
            self._check_control_flow()
        for each in self.proto.attribute:
            wanted = self._attribute_type(each.name, definition) or each.type
            if each.ref_attr_name or not each.type or wanted not in (each.type, _AS_FLOATS.get(each.type)):
                takes = f"; it takes {AttributeProto.AttributeType.Name(wanted).lower()}" if wanted else ""
                raise ModelError(f"the attribute {each.name!r} is invalid{takes}")
        for name in self.reads:
            require(self.scope.defines(name), f"nothing in the model defines the tensor {name!r}")

    def _check_control_flow(self) -> None:
        require(self.schema is not None, f"the operator does not exist in opset {self.opset}")
        declared: Mapping[str, Any] = self.schema.attributes if self.schema else {}
        given = {each.name for each in self.proto.attribute}
        for name, attribute in declared.items():
            require(name in given or not attribute.required, f"the attribute {name!r} is missing")
        require(self.key[1] == "Loop" or bool(self.inputs), "it has no inputs")
        if not self.is_loop:
            require(len(self.inputs) == 1, "it takes one input")
            require(not any(each.inputs for each in self.subgraphs.values()), "its branches cannot have inputs")

    def _attribute_type(self, name: str, definition: Operator | None) -> int | None:
        """The `AttributeProto` type that an attribute must have, or None if any will do."""
        is_upgraded = self.schema is not None and not self.key[0] and self.opset < legacy.OLDEST_OPSET
        schema = find_schema(*self.key, legacy.OLDEST_OPSET) if is_upgraded else self.schema
        declared: Mapping[str, Any] = schema.attributes if schema else {}
        if name in declared:
            return int(declared[name].type)
        if definition is None:
            raise ModelError(f"the attribute {name!r} is not supported")
        return None if self.is_custom_operator else definition.attribute_type(name)

    def _inner(self, graph: GraphProto, step: object, opsets: Mapping[str, int], label: str = "") -> Scope:
        path = (*self.scope.path, self.position, step)
        return Scope(self.scope.file, graph, opsets=opsets, parent=self.scope, path=path, label=label)


class Scope:
    """An ONNX graph or subgraph, with its nodes in order and its names resolved.

    `operations` are the nodes that the outputs need, in topological order. Constant nodes are left out: each reader
    converts them again, so that their results are constants in every graph. `wanted` names the values that something
    reads, and `captured` the non-constant ones that come from an enclosing scope. `path` locates the scope in its
    model. A function body has a `label`: the name of the node that it stands for, which all of its own nodes take.
    """

    def __init__(
        self,
        file: ModelFile,
        graph: GraphProto,
        outputs: Sequence[str] | None = None,
        opsets: Mapping[str, int] | None = None,
        parent: Scope | None = None,
        path: tuple[object, ...] = (),
        label: str = "",
    ) -> None:
        self.file, self.graph, self.parent, self.path, self.label = file, graph, parent, path, label
        self.opsets = file.opsets if opsets is None else opsets
        self.initializers: dict[str, Initializer] = {each.name: each for each in graph.initializer}
        self.initializers |= {each.values.name: each for each in graph.sparse_initializer}
        self.inputs = {each.name: each for each in graph.input if each.name not in self.initializers}
        self.outputs = [each.name for each in graph.output] if outputs is None else list(outputs)
        # Kernels see strings as numbers that are assigned during a run, so a string is never a constant.
        self.strings = {each.name: each for each in graph.initializer if each.data_type == TensorProto.STRING}
        self.producers: dict[str, Operation] = {}
        for position, proto in enumerate(with_numbered_classes(graph.node, file.custom_operators)):
            operation = Operation(proto, self, position)
            for name in filter(None, operation.outputs):
                require(name not in self.producers, f"{file.label} is invalid: two nodes write the tensor {name!r}")
                self.producers[name] = operation
        self._needed = self._in_order()
        for operation in self._needed:
            operation.is_constant = _folds_constants(operation) and not operation.variables
        self.operations = [each for each in self._needed if not each.is_constant]
        self.wanted = {*self.outputs, *(name for each in self._needed for name in each.reads)}
        self.captured = [name for name in self.wanted if not self._owns(name) and self.constant(name) is None]

    @cached_property
    def described(self) -> dict[str, onnx.ValueInfoProto]:
        """The types that the graph declares, by name."""
        return {each.name: each for each in (*self.graph.value_info, *self.graph.input, *self.graph.output)}

    def defines(self, name: str) -> bool:
        return self._owns(name) or (self.parent is not None and self.parent.defines(name))

    def constant(self, name: str) -> Initializer | Operation | None:
        """The initializer or operation that gives a constant tensor. Returns None if the tensor is not a constant."""
        if name in self.producers:
            return self.producers[name] if self.producers[name].is_constant else None
        if self._owns(name):
            return None if name in self.strings else self.initializers.get(name)
        return self.parent.constant(name) if self.parent else None

    def errors(self) -> Iterator[tuple[Operation, str]]:
        """Yield each node here or in a subgraph that is invalid whatever its inputs, with the reason."""
        for operation in self._needed:
            try:
                operation.check()
                for inner in operation.subgraphs.values() if operation.is_control_flow else ():
                    yield from inner.errors()
                    for name in inner.outputs:
                        require(inner.defines(name), f"nothing in the model defines the tensor {name!r}")
            except ModelError as error:
                yield operation, str(error)

    def _owns(self, name: str) -> bool:
        return name in self.producers or name in self.inputs or name in self.initializers

    def _in_order(self) -> list[Operation]:
        """Sort the nodes that the outputs need topologically, keeping the file's order where possible."""
        sources: dict[Operation, list[Operation]] = {}
        pending = [self.producers[name] for name in self.outputs if name in self.producers]
        while pending:
            if (operation := pending.pop()) not in sources:
                sources[operation] = [self.producers[name] for name in operation.reads if name in self.producers]
                pending += sources[operation]
        order: dict[Operation, None] = {}
        entered = set()
        stack = sorted(sources, key=lambda each: -each.position)
        while stack:
            if waiting := [source for source in sources[stack[-1]] if source not in order]:
                require(stack[-1] not in entered, f"{self.file.label} is invalid: {stack[-1]} is in a cycle")
                entered.add(stack[-1])
                stack += waiting
            else:
                order[stack.pop()] = None
        return list(order)


def _folds_constants(operation: Operation) -> bool:
    """Whether the converter can turn constant inputs of this operation into constant results."""
    if operation.definition is None or operation.is_custom_operator or "random_seed" in operation.definition.context:
        return False
    if operation.host_definition is None:
        return True
    return operation.key[1] in ("Constant", "Cast", "CastLike", "Identity") and not any(
        each.name.startswith("value_string")
        or TensorProto.STRING in (each.t.data_type, each.i if each.name == "to" else None)
        for each in operation.proto.attribute
    )


def _lists_strings(attribute: AttributeProto) -> bool:
    return bool(attribute.strings) or attribute.t.data_type == TensorProto.STRING


def _free_names(graph: onnx.GraphProto) -> list[str]:
    """The names that a subgraph reads from enclosing scopes."""
    own = {each.name for each in (*graph.input, *graph.initializer)} | {x.values.name for x in graph.sparse_initializer}
    own.update(name for node in graph.node for name in node.output)
    reads = [each.name for each in graph.output]
    for node in graph.node:
        reads += [*node.input, *(name for each in node.attribute if each.HasField("g") for name in _free_names(each.g))]
    return [name for name in reads if name not in own]
