"""Folds each batch norm into the convolution before it, so that the two are quantized as one layer."""

from collections.abc import Container

import numpy as np
from onnx import NodeProto

from tilework.graph.scaling import leaves_range
from tilework.importer.node_names import node_name
from tilework.quantization.arithmetic import along
from tilework.quantization.draft import Draft, attribute, op_type


def fold_batch_norms(draft: Draft, excluded: Container[str]) -> None:
    readers, folded = draft.readers(), set()
    for conv in draft.graph.node:
        if op_type(conv) != "Conv" or node_name(conv) in excluded:
            continue
        match readers[conv.output[0]]:
            case [NodeProto() as norm] if _is_fixed_norm(norm) and node_name(norm) not in excluded:
                if constants := _folded_constants(draft, conv, norm):
                    conv.name, stem, (weights, bias) = node_name(conv), conv.input[1], constants
                    conv.input[1:] = draft.constant(f"{stem}_folded", weights), draft.constant(f"{stem}_bias", bias)
                    conv.output[0] = norm.output[0]
                    folded.add(norm.output[0])
    kept = [node for node in draft.graph.node if op_type(node) != "BatchNormalization" or node.output[0] not in folded]
    draft.replace_nodes(draft.graph, kept)


def _is_fixed_norm(node: NodeProto) -> bool:
    """Whether the node is a batch norm in inference mode."""
    return (
        op_type(node) == "BatchNormalization" and not any(node.output[1:]) and not attribute(node, "training_mode", 0)
    )


def _folded_constants(draft: Draft, conv: NodeProto, norm: NodeProto) -> list[np.ndarray] | None:
    """The weights and bias of the folded convolution. None if any is not constant, or would overflow or underflow."""
    constants = [draft.floats(name) for name in (conv.input[1], *norm.input[1:], *filter(None, conv.input[2:]))]
    arrays = [x.astype(np.float64) for x in constants if x is not None]
    if len(arrays) < len(constants) or any(x.shape != arrays[0].shape[:1] for x in arrays[1:]):
        return None
    weights, gain, shift, mean, variance, *bias = arrays
    with np.errstate(all="ignore"):
        factors = gain / np.sqrt(variance + attribute(norm, "epsilon", 1e-5))
        by_filter = along(factors, 0, weights.ndim)
        exact = weights * by_filter, (sum(bias) - mean) * factors + shift
        results = [x.astype(np.float32) for x in exact]
    return None if leaves_range(weights, by_filter, results[0]) or not np.isfinite(results[1]).all() else results
