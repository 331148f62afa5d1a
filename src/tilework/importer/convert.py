"""Walks an ONNX graph, and gathers everything that stops it from being imported."""

from collections.abc import Mapping, Sequence
from numbers import Integral

import onnx

import tilework.importer.operators  # noqa: F401 (fills the table of operators)
from tilework.core import symbolic
from tilework.core.errors import InputError, ModelError
from tilework.core.symbolic import Size
from tilework.graph.assumptions import collect_assumptions
from tilework.graph.builder import Tensor, constant
from tilework.graph.graph import Graph, operands_first
from tilework.graph.nodes import Input, Node, require
from tilework.graph.rewrite import set_origin
from tilework.importer.loading import ModelFile, Source, element_type
from tilework.importer.registry import OPERATORS

UNNAMED = ("", "?", "-1", "None")


def import_model(
    source: Source, *, shapes: Mapping[str, int] | None = None, outputs: Sequence[str] | None = None
) -> Graph:
    """The graph that computes `outputs`, which are the model's own by default. `shapes` fixes named dimensions."""
    converter = _Converter(ModelFile(source))
    inputs = converter.declare_inputs(shapes or {})
    names = converter.output_names(outputs)
    with collect_assumptions() as assumptions:
        results = converter.convert(names)
    return Graph(inputs, results, tuple(assumptions), tuple(converter.file.external_files))


class _Converter:
    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.graph = file.model.graph
        self.opsets = {_domain(entry.domain): entry.version for entry in file.model.opset_import}
        self.dense = {tensor.name: tensor for tensor in self.graph.initializer}
        self.sparse = {tensor.values.name: tensor for tensor in self.graph.sparse_initializer}
        self.producers: dict[str, int] = {}
        for index, node in enumerate(self.graph.node):
            for name in filter(None, node.output):
                require(name not in self.producers, f"the model is invalid: two nodes write the tensor {name!r}")
                self.producers[name] = index
        self.values: dict[str, Tensor] = {}
        self.stamped: set[Node] = set()

    def declare_inputs(self, fixed: Mapping[str, int]) -> tuple[Input, ...]:
        for name, size in fixed.items():
            if not isinstance(size, Integral) or not 0 <= size <= symbolic.MAX_DIMENSION:
                raise InputError(f"the dimension {name!r} cannot be {size!r}")
        declared = [each for each in self.graph.input if each.name not in self.dense and each.name not in self.sparse]
        taken = {dim.dim_param for each in declared for dim in each.type.tensor_type.shape.dim}
        names: dict[str, None] = {}

        def size_of(dim: onnx.TensorShapeProto.Dimension, fallback: str) -> Size:
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                return int(dim.dim_value)
            while fallback in taken:
                fallback += "'"
            name = fallback if dim.dim_param in UNNAMED else dim.dim_param
            names[name] = None
            return int(fixed[name]) if name in fixed else symbolic.symbol(name)

        inputs = []
        for each in declared:
            try:
                require(each.type.HasField("tensor_type"), "only tensors are supported")
                require(each.type.tensor_type.HasField("shape"), "its rank is not declared")
                dtype = element_type(each.type.tensor_type.elem_type)
            except ModelError as error:
                raise ModelError(f"cannot import the input {each.name!r}: {error}") from None
            dims = enumerate(each.type.tensor_type.shape.dim)
            inputs.append(Input(each.name, dtype, tuple(size_of(dim, f"{each.name}.{axis}") for axis, dim in dims)))
        for name in fixed:
            if name not in names:
                raise InputError(f"the model has no dimension named {name!r}; it has {', '.join(names) or 'none'}")
        self.values = {node.name: Tensor(node) for node in inputs}
        self.stamped.update(inputs)
        return tuple(inputs)

    def output_names(self, chosen: Sequence[str] | None) -> list[str]:
        if chosen is None:
            return [each.name for each in self.graph.output]
        names = [chosen] if isinstance(chosen, str) else list(chosen)
        if not names:
            raise InputError("outputs must name at least one tensor")
        for name in names:
            if not any(name in table for table in (self.producers, self.values, self.dense, self.sparse)):
                raise InputError(f"the model has no tensor named {name!r}")
        return names

    def convert(self, names: list[str]) -> dict[str, Node]:
        order = self._needed_nodes(names)
        needed = {*names, *(name for index in order for name in _reads(self.graph.node[index]))}
        problems = {}
        for index in order:
            try:
                self._convert_node(self.graph.node[index], needed)
            except ModelError as error:
                problems[index] = str(error)
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                # Attributes of the wrong type or length fail somewhere inside a definition.
                problems[index] = f"its inputs or attributes are invalid ({error})"
        if problems:
            lines = [f"  {_describe(self.graph.node[index])}: {problems[index]}" for index in sorted(problems)]
            count = f"{len(lines)} node{'s' * (len(lines) > 1)}"
            raise ModelError("\n".join([f"cannot import {count} of {self.file.label}:", *lines]))
        return {name: self._tensor(name).node for name in names}

    def _needed_nodes(self, names: list[str]) -> list[int]:
        """The nodes that the named tensors need, in the file's order as far as that puts operands first."""
        sources: dict[int, list[int]] = {}
        pending = [self.producers[name] for name in names if name in self.producers]
        while pending:
            if (index := pending.pop()) not in sources:
                reads = _reads(self.graph.node[index])
                sources[index] = [self.producers[name] for name in reads if name in self.producers]
                pending += sources[index]
        order: dict[int, None] = {}
        entered = set()
        stack = sorted(sources, reverse=True)
        while stack:
            if waiting := [source for source in sources[stack[-1]] if source not in order]:
                if stack[-1] in entered:
                    raise ModelError(f"the model is invalid: {_describe(self.graph.node[stack[-1]])} is in a cycle")
                entered.add(stack[-1])
                stack += waiting
            else:
                order[stack.pop()] = None
        return list(order)

    def _convert_node(self, node: onnx.NodeProto, needed: set[str]) -> None:
        domain = _domain(node.domain)
        require((domain, node.op_type) in OPERATORS, "the operator is not supported")
        require(domain in self.opsets, "the model does not say which opset it uses for this domain")
        operator = OPERATORS[domain, node.op_type]
        names = list(node.input)
        while names and not names[-1]:
            names.pop()
        operator.check([name or None for name in names], [each.name for each in node.attribute])
        attributes = {each.name: self.file.attribute(each) for each in node.attribute}
        if any(name in self.producers and name not in self.values for name in names):
            return  # an earlier node failed, and has been reported
        inputs = [self._tensor(name) if name else None for name in names]
        results = operator.apply(inputs, attributes, self.opsets[domain], len(node.output))
        for made in operands_first([result.node for result in results], self.stamped):
            set_origin(made, (_name(node),))
            self.stamped.add(made)
        self.values.update(zip(node.output, results, strict=False))
        for name in filter(None, node.output[len(results) :]):
            require(name not in needed, f"its optional output {name!r} is not supported")

    def _tensor(self, name: str) -> Tensor:
        if name not in self.values:
            require(name in self.dense or name in self.sparse, f"nothing in the model defines the tensor {name!r}")
            is_dense = name in self.dense
            array = self.file.array(self.dense[name]) if is_dense else self.file.sparse_array(self.sparse[name])
            self.values[name] = constant(array)
        return self.values[name]


def _reads(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and the names that its subgraphs read."""
    inner = [name for attribute in node.attribute for each in attribute.g.node for name in _reads(each)]
    return [*node.input, *inner]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _name(node: onnx.NodeProto) -> str:
    return node.name or f"{node.op_type}:{next(iter(node.output), '')}"


def _describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type} ({node.domain or 'ai.onnx'}) {_name(node)!r}"
