"""Quantizes a decoder's float matrices, for `load(weights=...)`."""

from itertools import count
from typing import Literal

import numpy as np

from tilework.core.errors import InputError
from tilework.graph.block_formats import BlockWeights, quantized
from tilework.llm.checkpoint import Config, LayerWeights, Matrix, Weights
from tilework.llm.equalizing import equalized
from tilework.system.progress import Progress

Kind = Literal["int8", "int4"]


def quantize_weights(weights: Weights, config: Config, kind: Kind, progress: Progress) -> Weights:
    """Quantize every matrix. The embedding and the head always get 8 bits, since an error there reaches the logits."""
    matrices = [
        weights.embedding,
        weights.head,
        *(x.matrix for each in weights.layers for x in each.linears().values()),
    ]
    if formats := sorted({each.format.name for each in matrices if isinstance(each, BlockWeights)}):
        raise InputError(f"weights={kind!r} is for a float model, and this one is quantized as {', '.join(formats)}")
    done, total = count(), len(set(map(id, matrices)))

    def convert(matrix: Matrix, to: Kind) -> BlockWeights:
        assert not isinstance(matrix, BlockWeights)
        progress("quantizing", next(done), total)
        return quantized(matrix, to)

    def convert_layer(layer: LayerWeights) -> LayerWeights:
        if kind == "int4":
            with np.errstate(all="ignore"):  # `quantized` refuses weights that are not finite
                layer = equalized(layer, config)
        return layer.with_matrices(lambda matrix: convert(matrix, kind))

    embedding = convert(weights.embedding, "int8")
    head = embedding if weights.head is weights.embedding else convert(weights.head, "int8")
    return Weights(embedding, tuple(map(convert_layer, weights.layers)), weights.final_norm, head)
