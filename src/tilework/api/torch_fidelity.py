"""Finds where PyTorch's exporter silently changes what a model computes, and repairs or refuses the result."""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper

from tilework.core.errors import ModelError
from tilework.importer.node_names import every_graph

_ORIGIN = "pkg.torch.onnx.fx_node"  # the key under which an ONNX node names the operator that it came from
# By operator, an argument that has no effect on the exporter, and what to do about it.
_IGNORED_ARGUMENTS = dict.fromkeys(("avg_pool2d", "avg_pool3d"), ("divisor_override", "scale the average instead"))
_IGNORED_ARGUMENTS["cross_entropy_loss"] = "label_smoothing", "compute the loss from log_softmax instead"
_IGNORED_ARGUMENTS["allclose"] = "equal_nan", "use isclose instead"
_INTERPOLATIONS = {"upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"}
_INTERPOLATIONS |= {"_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"}


def faithful_model(program: Any) -> onnx.ModelProto:
    """The ONNX model of an `ONNXProgram`. Raises `ModelError` if it is known to differ from PyTorch's."""
    if (exported := program.exported_program) is not None:
        _refuse_state(exported.graph_signature)
        for module in exported.graph_module.modules():
            for node in module.graph.nodes:
                if isinstance(node.target, torch._ops.OpOverload):
                    _refuse_ignored_arguments(node)
    model: onnx.ModelProto = program.model_proto
    for graph in list(every_graph(model.graph)):
        _zero_fully_masked_rows(graph)
    return model


def _refuse_state(signature: Any) -> None:
    """Refuse a model that writes to its own tensors, since the exporter drops those writes."""
    if written := [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]:
        raise ModelError(
            f"the module changes its own {written[0]!r} in each call, which a compiled model cannot do\n"
            'hint: call module.eval() first, or use torch.compile(module, backend="tilework"), which keeps such state'
        )


def _refuse_ignored_arguments(node: Any) -> None:
    name, parameters = node.target.overloadpacket.__name__, (each.name for each in node.target._schema.arguments)
    given = dict(zip(parameters, node.args, strict=False)) | node.kwargs
    ignored, hint = _IGNORED_ARGUMENTS.get(name, ("", ""))
    if given.get(ignored):
        raise ModelError(f"PyTorch's exporter ignores the {ignored} of {name}\nhint: {hint}")
    if "scaled_dot_product" in name and isinstance(scale := given.get("scale"), int | float) and scale < 0:
        raise ModelError("PyTorch's exporter takes the root of attention's scale\nhint: negate it and the query")
    if name in _INTERPOLATIONS and not given["align_corners"]:
        # The exporter goes by the ratio of the sizes, which is not the scale once a size has been rounded down.
        scales = [scale for parameter, scale in given.items() if parameter.startswith("scales")]
        for size, scale in zip(node.args[0].meta["val"].shape[2:], scales, strict=False):
            if scale is not None and (scale * size if isinstance(size, int) else scale) % 1:
                raise ModelError(
                    f"PyTorch's exporter ignores the scale_factor={scale} of {name}, for a size of {size}\n"
                    "hint: give interpolate a size, or recompute_scale_factor=True"
                )


def _zero_fully_masked_rows(graph: onnx.GraphProto) -> None:
    """Give attention weights of 0, and not NaN, to a query that sees no key, as with padding on the left.

    PyTorch does so for any mask, and the exporter only for a boolean one. This adds the nodes that it would have.
    """
    guarded = {node.input[0] for node in graph.node if node.op_type == "IsNaN"}
    masked = {node.output[0] for node in graph.node if node.op_type == "Add"}
    for at, node in reversed(list(enumerate(graph.node))):
        is_attention = any(each.key == _ORIGIN and "scaled_dot_product" in each.value for each in node.metadata_props)
        if node.op_type == "Softmax" and is_attention and node.input[0] in masked and node.output[0] not in guarded:
            result = node.output[0]
            raw, is_nan, zero, typed = (f"{result}:{part}" for part in ("raw", "is_nan", "zero", "typed_zero"))
            node.output[0] = raw
            added = [
                helper.make_node("Constant", [], [zero], value=onnx.numpy_helper.from_array(np.zeros((), np.float32))),
                helper.make_node("CastLike", [zero, raw], [typed]),
                helper.make_node("IsNaN", [raw], [is_nan]),
                helper.make_node("Where", [is_nan, typed, raw], [result]),
            ]
            for each in reversed(added):
                graph.node.insert(at + 1, each)
