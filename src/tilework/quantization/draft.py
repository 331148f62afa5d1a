"""The editable copy of an ONNX model that the quantizer rewrites."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tilework.core.errors import ModelError
from tilework.core.options import PROCESS_OPERATORS, Operators
from tilework.importer.loading import ModelFile, OnnxSource
from tilework.importer.models import import_model
from tilework.importer.node_names import check_node_names, domain_of, every_graph, node_name, subgraphs
from tilework.system.shortage import raise_if_out_of_memory

_OPSET, _IR_VERSION = 13, 7  # the first with a scale per channel
_LARGEST_MODEL = 2**31 - 1
LAYERS = ("Conv", "Gemm", "MatMul", "Gather")
ACTIVATIONS = ("Relu", "Clip")  # quantizing saturates, so an engine needs no step for these
VALUE_PRESERVING = ("MaxPool", "Flatten", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Identity")
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
# The operators whose operands and attributes the quantizer reads. Others are passed on as they are, known or not.
_CHECKED = (*LAYERS, *ACTIVATIONS, *VALUE_PRESERVING, *_SOFTMAXES, "BatchNormalization", "Constant")


def op_type(node: NodeProto) -> str:
    """The name of a node's operator if it is one of ONNX's own, and otherwise ""."""
    return "" if domain_of(node.domain) else str(node.op_type)


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def copied(node: NodeProto, inputs: Iterable[str] | None = None) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    if inputs is not None:
        copy.input[:] = inputs
    return copy


class Draft:
    """A copy of a model, with helpers to look up its constants and to add nodes.

    `model` has no external data, has its nodes in topological order, and is of an opset that can be quantized.
    """

    def __init__(self, source: OnnxSource, named: Iterable[str] = ()) -> None:
        """Copy and check the model. `named` lists node names that it must have."""
        file = ModelFile(source, operators=PROCESS_OPERATORS)
        check_node_names(file.model.graph, named)
        self.model = _self_contained(file)
        _check_nodes(self.model, file)
        self.external_files = list(file.external.files)
        if file.opsets.get("", _OPSET) < _OPSET:
            self.model = _upgraded(self.model, file)
        self.model.ir_version = max(self.model.ir_version, _IR_VERSION)
        graph = self.graph = self.model.graph
        # An input with an initializer is a constant to Tilework, and has to be one to be quantized.
        constants = {each.name for each in graph.initializer}
        _keep(graph.input, lambda each: each.name not in constants)
        self.replace_nodes(graph, _in_order(graph))
        self._taken = {name for each in every_graph(graph) for name in _names(each)}
        self._constants: dict[str, TensorProto | str | None] = {}
        for each in every_graph(graph):
            self._index_constants(each)

    def _index_constants(self, graph: GraphProto) -> None:
        found: dict[str, TensorProto | str | None] = dict.fromkeys(each.name for each in graph.input)
        for node in graph.node:
            found |= dict.fromkeys(node.output)
            if op_type(node) == "Constant" and node.attribute and node.attribute[0].name == "value":
                found[node.output[0]] = node.attribute[0].t
            elif op_type(node) == "Identity":
                found[node.output[0]] = node.input[0]
        found |= {each.name: each for each in graph.initializer}
        for name, source in found.items():
            # Two subgraphs may each have a tensor of one name. Unless they agree, neither is taken for a constant.
            self._constants[name] = source if self._constants.get(name, source) == source else None

    def tensor(self, name: str) -> TensorProto | None:
        """The constant of this name, followed through Identity nodes. None if it is not a constant."""
        followed = set()  # the Identity nodes of a damaged subgraph may form a cycle
        while isinstance(source := self._constants.get(name), str):
            if source in followed:
                return None
            followed.add(name := source)
        return source

    def floats(self, name: str) -> np.ndarray | None:
        """The elements of a float32 constant. None for any other tensor, and for one that is empty or not finite."""
        tensor = self.tensor(name)
        if tensor is None or tensor.data_type != TensorProto.FLOAT:
            return None
        try:
            array = numpy_helper.to_array(tensor)
        except ValueError as error:
            raise ModelError(f"cannot read the tensor {name!r}: {error}") from None
        return array if array.size and np.isfinite(array).all() else None

    def readers(self) -> dict[str, list[NodeProto | None]]:
        """The nodes that read each tensor of the main graph. None stands for a subgraph or the model's caller."""
        readers: dict[str, list[NodeProto | None]] = defaultdict(list)
        for node in self.graph.node:
            for name in node.input:
                readers[name].append(node)
            for name in _inner_reads(node):
                readers[name].append(None)
        for output in self.graph.output:
            readers[output.name].append(None)
        return readers

    def fresh(self, stem: str) -> str:
        """Reserve an unused name that starts with `stem`."""
        name, count = stem, 1
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def constant(self, stem: str, value: Any) -> str:
        """Add an initializer to the main graph, where every subgraph sees it, and return its name."""
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name := self.fresh(stem)))
        self._constants[name] = self.graph.initializer[-1]
        return name

    def emit(self, nodes: list[NodeProto], operator: str, inputs: Sequence[str], stem: str, **attributes: Any) -> str:
        """Append a new node to `nodes`, and return the name of its output."""
        output = self.fresh(stem)
        nodes.append(helper.make_node(operator, inputs, [output], self.fresh(f"{output}/{operator}"), **attributes))
        return output

    def replace_nodes(self, graph: GraphProto, nodes: Sequence[NodeProto]) -> None:
        copies = list(map(copied, nodes))
        del graph.node[:]
        graph.node.extend(copies)

    def finished(self) -> ModelProto:
        """Return the model, without the constants that nothing reads any more."""
        graphs = list(every_graph(self.graph))
        while _drop_unread(graphs):
            pass
        # A message never gives memory back, so the float weights would live on in this one.
        return onnx.load_model_from_string(self.model.SerializeToString())


def _drop_unread(graphs: Sequence[GraphProto]) -> bool:
    """Remove unread constants and Identity nodes. Returns whether it removed a node, which may leave more unread."""
    read = {name for each in graphs for node in each.node for name in node.input}
    read |= {output.name for each in graphs for output in each.output}
    before = sum(len(each.node) for each in graphs)
    for each in graphs:
        _keep(each.node, lambda node: op_type(node) not in ("Constant", "Identity") or node.output[0] in read)
        _keep(each.initializer, lambda tensor: tensor.name in read)
        _keep(each.value_info, lambda info: info.name in read)
    return sum(len(each.node) for each in graphs) < before


def _keep(items: Any, wanted: Callable[[Any], bool]) -> None:
    """Filter a repeated protobuf field in place."""
    for at in reversed(range(len(items))):
        if not wanted(items[at]):
            del items[at]


def _names(graph: GraphProto) -> list[str]:
    declared = [each.name for each in (*graph.input, *graph.output, *graph.initializer, *graph.value_info)]
    return declared + [name for node in graph.node for name in (node.name, *node.output)]


def _inner_reads(node: NodeProto) -> set[str]:
    graphs = [each for graph in subgraphs(node) for each in every_graph(graph)]
    reads = {name for graph in graphs for inner in graph.node for name in inner.input}
    return reads | {output.name for graph in graphs for output in graph.output}


def _in_order(graph: GraphProto) -> list[NodeProto]:
    """Sort a graph's nodes topologically."""
    missing, order, pending = {name for node in graph.node for name in node.output if name}, [], list(graph.node)
    while pending:
        waiting = []
        for node in pending:
            if missing.isdisjoint([*node.input, *_inner_reads(node)]):
                order.append(node)
                missing.difference_update(node.output)
            else:
                waiting.append(node)
        if len(waiting) == len(pending):
            raise ModelError(f"the model is invalid: {node_name(waiting[0])!r} depends on a cycle")
        pending = waiting
    return order


def _self_contained(file: ModelFile) -> ModelProto:
    """Copy the model, with its external data read in."""
    model, size = ModelProto(), file.model.ByteSize()
    model.CopyFrom(file.model)
    for graph in every_graph(model.graph):
        held = [each.t for node in graph.node for each in node.attribute if each.type == AttributeProto.TENSOR]
        for tensor in (*graph.initializer, *held):
            if tensor.data_location == TensorProto.EXTERNAL:
                array = file.array(tensor)
                if (size := size + array.nbytes) > _LARGEST_MODEL:
                    raise ModelError(
                        f"cannot quantize {file.label}: it is larger than the 2 GB that a ModelProto holds"
                    )
                tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return model


def _check_nodes(model: ModelProto, file: ModelFile) -> None:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = model.ir_version, file.opsets
    for node in (node for graph in every_graph(model.graph) for node in graph.node if op_type(node) in _CHECKED):
        node.domain = ""  # the checker does not know it as "ai.onnx"
        try:
            onnx.checker.check_node(node, context)
        except (onnx.checker.ValidationError, ValueError) as error:
            problem = str(error).partition("\n")[0]
            raise ModelError(f"the node {node_name(node)!r} of {file.label} is invalid: {problem}") from None


def _upgraded(model: ModelProto, file: ModelFile) -> ModelProto:
    """Convert the model to the first opset that has per-channel scales."""
    _mark_last_axis_softmaxes(model, file.custom_operators)
    try:
        return onnx.version_converter.convert_version(model, _OPSET)
    except Exception as error:  # the C++ converter raises many types
        raise_if_out_of_memory(error)
        raise ModelError(f"cannot convert {file.label} from opset {file.opsets['']} to {_OPSET}: {error}") from None


def _mark_last_axis_softmaxes(model: ModelProto, operators: Operators) -> None:
    """Set `axis=-1` on each old softmax that is over the last axis.

    Otherwise onnx's version converter may not be able to tell, and hides the softmax between two reshapes.
    """
    softmaxes = [node for node in model.graph.node if op_type(node) in _SOFTMAXES]
    with contextlib.suppress(ModelError):  # it is not one graph, so only a run shows its ranks
        names = [node.output[0] for node in softmaxes]
        tensors = import_model(model, outputs=names, operators=operators).outputs if softmaxes else {}
        for node in softmaxes:
            if attribute(node, "axis", 1) == tensors[node.output[0]].rank - 1:
                del node.attribute[:]
                node.attribute.append(helper.make_attribute("axis", -1))
