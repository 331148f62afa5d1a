"""Converts a functional graph of ATen operators to ONNX, with its weights as inputs.

The graph keeps Dynamo's own symbolic sizes. So whatever the exporter assumes about a size becomes one of Dynamo's
guards, and a call that breaks the assumption gets another graph.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as signatures
from torch.utils import _pytree as pytree

from tilework.api.torch_export import to_onnx
from tilework.api.torch_fidelity import faithful_model
from tilework.compat.pytorch.results import Output, split_results, view_written_inputs
from tilework.core.errors import InputError, ModelError

aten = torch.ops.aten
_DYNAMO_WORDS = re.compile(r"^[lg]_(self_|kwargs_)?|(?<=_)(modules|parameters|buffers)_|_+$")


@dataclass(frozen=True)
class ExportedGraph:
    """A graph as an ONNX model. `weights` and `feeds` give the name of an input by its place among the arguments."""

    subject: str  # what the log calls it
    model: onnx.ModelProto | None  # None if every result is a constant or a view of an input
    weights: dict[int, str]  # parameters and buffers that are worth compiling in
    feeds: dict[int, str]
    constants: dict[str, Any]  # the tensors that the code itself makes, which are inputs too
    outputs: list[Output]
    results: Callable[..., Sequence[Any]]  # makes the graph's results from its arguments and the model's outputs


def export_graph(module: Any, captured: Any) -> ExportedGraph:
    """Export the graph that AOTAutograd is compiling, which is used up. It was made from Dynamo's graph `captured`."""
    graph, metadata = module.graph, TracingContext.get().fw_metadata
    subject = f"torch.compile's graph {torch._guards.CompileContext.current_compile_id()}"
    places = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    _check_supported(graph)
    view_written_inputs(graph, metadata)
    _read_sizes_from_tensors(graph)
    constants = _lift_constants(module)
    outputs, results = split_results(graph, places)
    for node in graph.find_nodes(op="placeholder"):
        if not node.users:
            graph.erase_node(node)
    inputs = list(graph.find_nodes(op="placeholder"))

    steady = set(metadata.static_input_indices) - set(metadata.mutated_inp_runtime_indices)
    is_weight = {node: places[node] in steady and _gains_as_constant(node) for node in inputs if node in places}
    described = [Output.like(node.meta["val"]) for node in outputs]
    model = _to_model(module, inputs, outputs, subject, captured.graph) if outputs else None
    # The exporter keeps the order of inputs, but not always their names.
    names = dict(zip(inputs, (each.name for each in model.graph.input), strict=True)) if model else {}
    return ExportedGraph(
        subject,
        model,
        {places[node]: name for node, name in names.items() if is_weight.get(node)},
        {places[node]: name for node, name in names.items() if is_weight.get(node) is False},
        {name: constants[node] for node, name in names.items() if node in constants},
        described,
        results,
    )


def _check_supported(graph: Any) -> None:
    for node in graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and (value.device.type != "cpu" or value.layout != torch.strided):
            raise InputError(f"torch.compile takes dense tensors on the CPU, not {value.layout} on {value.device}")
        if node.target == aten.as_strided.default and not _is_plain_memory(node.args[0]):
            raise ModelError("as_strided is supported only on a contiguous tensor that is not a view of another")
    for node in (*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes):
        value = node.meta["val"]
        is_tensor = isinstance(value, torch.Tensor)
        is_supported = not value.is_complex() if is_tensor else isinstance(value, int | torch.SymInt)
        if node.users and not is_supported:
            kind = value.dtype if is_tensor else type(value).__name__
            raise ModelError(f"a graph's inputs and results must be real tensors or integers, and one is {kind}")


def _is_plain_memory(node: Any) -> bool:
    """Whether a tensor's memory is just its elements in order, which is all that ONNX knows of it."""
    value = node.meta["val"]
    is_whole = value.untyped_storage().nbytes() == value.numel() * value.element_size()
    return bool(value.is_contiguous() and value.storage_offset() == 0 and is_whole)


def _read_sizes_from_tensors(graph: Any) -> None:
    """Replace each integer input that is the size of a tensor, so that Tilework sees a named dimension and not data."""
    inputs = graph.find_nodes(op="placeholder")
    tensors = [node for node in inputs if isinstance(node.meta["val"], torch.Tensor)]
    tensors.sort(key=lambda node: bool(node.users))  # the last one wins, and an unused one need not be fed
    axes = {
        size.node.expr: (node, axis)
        for node in tensors
        for axis, size in enumerate(node.meta["val"].shape)
        if isinstance(size, torch.SymInt)
    }
    for node in inputs:
        value = node.meta["val"]
        if isinstance(value, torch.SymInt) and node.users and value.node.expr in axes:
            with graph.inserting_after(inputs[-1]):
                size = graph.call_function(aten.sym_size.int, axes[value.node.expr])
            size.meta["val"] = value
            node.replace_all_uses_with(size)


def _lift_constants(module: Any) -> dict[Any, Any]:
    """Make an input of each tensor that the graph holds, as an `ExportedProgram` requires. Returns their values."""
    graph, constants = module.graph, dict[Any, Any]()
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(value := getattr(module, node.target, None), torch.Tensor):
            with graph.inserting_before():
                lifted = graph.placeholder(f"constant_{len(constants)}")
            lifted.meta["val"], constants[lifted] = node.meta["val"], value
            node.replace_all_uses_with(lifted)
            graph.erase_node(node)
    return constants


def _gains_as_constant(node: Any) -> bool:
    """Whether a weight should be compiled in. An embedding table is read in place, which saves watching all of it."""
    value = node.meta["val"]
    is_static = isinstance(value, torch.Tensor) and all(type(x) is int for x in (*value.shape, *value.stride()))
    is_table = all(user.target == aten.embedding.default and user.args[0] is node for user in node.users)
    return is_static and not (is_table and value.is_contiguous())


def _name_inputs(model: Any, inputs: list[Any], captured: Any) -> None:
    """Name the ONNX inputs after the user's variables, as in `input_ids`, for errors and for recorded requests."""
    variables = [_DYNAMO_WORDS.sub("", node.name) for node in captured.find_nodes(op="placeholder")]
    by_origin = {PlainAOTInput(at): name for at, name in enumerate(variables)}
    taken = {each.name for node in model.graph.all_nodes() for each in node.outputs}
    taken |= {each.name for each in model.graph.inputs} | set(model.graph.initializers)
    for node, value in zip(inputs, model.graph.inputs, strict=True):
        if (name := by_origin.get(node.meta.get("desc"))) and name not in taken:
            value.name = name
            taken.add(name)


def _to_model(module: Any, inputs: list[Any], outputs: list[Any], subject: str, captured: Any) -> onnx.ModelProto:
    def argument(node: Any) -> Any:
        is_tensor = isinstance(node.meta["val"], torch.Tensor)
        return (signatures.TensorArgument if is_tensor else signatures.SymIntArgument)(node.name)

    signature = signatures.ExportGraphSignature(
        [signatures.InputSpec(signatures.InputKind.USER_INPUT, argument(x), None) for x in inputs],
        [signatures.OutputSpec(signatures.OutputKind.USER_OUTPUT, argument(x), None) for x in outputs],
    )
    trees = pytree.tree_structure((tuple(inputs), {})), pytree.tree_structure(tuple(outputs))
    calls = [ModuleCallEntry("", ModuleCallSignature([], [], *trees))]
    with tracing(None), unset_fake_temporarily():  # the exporter traces by itself
        program = ExportedProgram(module, module.graph, signature, {}, {}, calls)
        exported = to_onnx(program, subject)
    _name_inputs(exported.model, inputs, captured)
    return faithful_model(exported)
