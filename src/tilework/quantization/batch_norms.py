"""Folds each batch norm into the convolution before it, so that the two are quantized as one layer."""

from collections.abc import Container

import numpy as np

from tilework.importer.node_names import node_name
from tilework.quantization.arithmetic import along
from tilework.quantization.draft import Draft, attribute, kind


def fold_batch_norms(draft: Draft, excluded: Container[str]) -> None:
    readers, folded = draft.readers(), set()
    for conv in draft.graph.node:
        norm, *others = readers[conv.output[0]] or [None] if kind(conv) == "Conv" else [None]
        if others or norm is None or kind(norm) != "BatchNormalization" or len(list(filter(None, norm.output))) > 1:
            continue
        if node_name(conv) in excluded or node_name(norm) in excluded or attribute(norm, "training_mode", 0):
            continue
        constants = [draft.floats(name) for name in (conv.input[1], *norm.input[1:], *filter(None, conv.input[2:]))]
        arrays = [x.astype(np.float64) for x in constants if x is not None]
        if len(arrays) < len(constants) or any(x.shape != arrays[0].shape[:1] for x in arrays[1:]):
            continue
        weights, gain, shift, mean, variance, *bias = arrays
        with np.errstate(all="ignore"):
            factors = gain / np.sqrt(variance + attribute(norm, "epsilon", 1e-5))
            results = weights * along(factors, 0, weights.ndim), (sum(bias) - mean) * factors + shift
            weights, offsets = (x.astype(np.float32) for x in results)
        if np.isfinite(weights).all() and np.isfinite(offsets).all():
            conv.name, stem = node_name(conv), conv.input[1]
            conv.input[1:] = draft.constant(f"{stem}_folded", weights), draft.constant(f"{stem}_bias", offsets)
            conv.output[0] = norm.output[0]
            folded.add(norm.output[0])
    kept = [node for node in draft.graph.node if kind(node) != "BatchNormalization" or node.output[0] not in folded]
    draft.replace_nodes(draft.graph, kept)
