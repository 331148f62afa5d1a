"""Checks an untrusted model against the size limits, from its declarations and before anything is allocated."""

import itertools
import re
from collections.abc import Iterable, Iterator

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from tilework.core.errors import ModelError, require
from tilework.importer.element_types import element_type
from tilework.system.limits import MAX_NESTING, MAX_NODES, check_tensor

_MAX_BRACKETS = 8 * MAX_NESTING  # a text form takes a few for each subgraph
_TOO_DEEP = f"its subgraphs and functions are nested more than {MAX_NESTING} deep"


def check_brackets(text: str) -> None:
    """Refuse text whose brackets nest too deeply, since ONNX's native text parser recurses with no limit of its own."""
    marks = re.findall(r'"(?:[^"\\]++|\\.)*+"?|#.*|([(\[{}\])])', text)
    depths = itertools.accumulate((1 if mark in "([{" else -1 for mark in marks if mark), lambda a, b: max(a + b, 0))
    require(max(depths, default=0) <= _MAX_BRACKETS, _TOO_DEEP)


def check_model(model: ModelProto) -> None:
    """Refuse a model that has too many nodes, too much nesting, too large a tensor, or a name that is not UTF-8.

    Call this before inlining: a few small functions that call each other can stand for billions of nodes.
    """
    _NodeCounter(model.functions).of_graph(model.graph, 0)


class _NodeCounter:
    """Counts nodes as if functions were inlined. Each method returns the count and the depth of nesting."""

    def __init__(self, functions: Iterable[FunctionProto]) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in functions}
        self._known: dict[tuple[str, str, str], tuple[int, int]] = {}
        for function in self._functions.values():
            require(not list(_subgraphs(function.attribute_proto)), "a subgraph is not supported as a default value")

    def of_graph(self, graph: GraphProto, depth: int) -> tuple[int, int]:
        for info in graph.input:
            sizes = [each.dim_value if each.dim_value > 0 else None for each in info.type.tensor_type.shape.dim]
            _check(info.name, sizes, info.type.tensor_type.elem_type)
        for tensor in graph.initializer:
            _check(tensor.name, tensor.dims, tensor.data_type)
        for sparse in graph.sparse_initializer:
            _check(sparse.values.name, sparse.dims, sparse.values.data_type)
        names = [each.name for each in (*graph.input, *graph.output, *graph.initializer)]
        names += [size.dim_param for each in (*graph.input, *graph.output) for size in each.type.tensor_type.shape.dim]
        _check_names(names)
        return self._of_nodes(graph.node, depth)

    def _of_nodes(self, nodes: Iterable[NodeProto], depth: int) -> tuple[int, int]:
        require(depth <= MAX_NESTING, _TOO_DEEP)
        total = height = 0
        for node in nodes:
            _check_names([node.name, node.op_type, node.domain, *node.input, *node.output])
            inner = [self.of_graph(graph, depth + 1) for graph in _subgraphs(node.attribute)]
            count, levels = 1 + sum(n for n, _ in inner), max((1 + h for _, h in inner), default=0)
            if (key := (node.domain, node.op_type, node.overload)) in self._functions:
                if key not in self._known:
                    self._known[key] = self._of_nodes(self._functions[key].node, depth + 1)
                # Any node of the function may take a copy of the subgraphs that it is given.
                count, levels = count * max(1, self._known[key][0]), levels + 1 + self._known[key][1]
            total, height = total + count, max(height, levels)
        require(total <= MAX_NODES, f"it has more than {MAX_NODES:,} nodes once its functions are inlined")
        require(depth + height <= MAX_NESTING, _TOO_DEEP)
        return total, height


def _subgraphs(attributes: Iterable[AttributeProto]) -> Iterator[GraphProto]:
    """Yield the subgraphs among these attributes, and check the tensors among them along the way."""
    for each in attributes:
        _check_names([each.name])
        if each.HasField("t"):
            _check(each.t.name or each.name, each.t.dims, each.t.data_type)
        if each.HasField("sparse_tensor"):
            _check(each.name, each.sparse_tensor.dims, each.sparse_tensor.values.data_type)
        if each.HasField("g"):
            yield each.g
        yield from each.graphs


def _check_names(names: Iterable[str | bytes]) -> None:
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(f"the name {name[:80]!r} is not UTF-8")


def _check(name: str, sizes: Iterable[int | None], code: int) -> None:
    try:
        width = element_type(code).itemsize if code != TensorProto.UNDEFINED else 1
    except ModelError:
        width = 1  # that is an error only if the tensor is used
    check_tensor(f"the tensor {name!r}", list(sizes), width)
