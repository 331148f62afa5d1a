"""Quantizes a decoder's float matrices, for `load(weights=...)`."""

from dataclasses import fields, replace
from itertools import count
from typing import Literal

from tilework.core.errors import InputError
from tilework.graph.block_formats import BlockWeights, quantized
from tilework.llm.checkpoint import LayerWeights, Linear, Matrix, Weights
from tilework.system.progress import Progress

Kind = Literal["int8", "int4"]


def quantize_weights(weights: Weights, kind: Kind, progress: Progress) -> Weights:
    """Quantize every matrix. The embedding and the head always get 8 bits, since an error there reaches the logits."""
    linears = [_linears(layer) for layer in weights.layers]
    matrices = [weights.embedding, weights.head, *(each.matrix for layer in linears for each in layer.values())]
    if formats := sorted({each.format.name for each in matrices if isinstance(each, BlockWeights)}):
        raise InputError(f"weights={kind!r} is for a float model, and this one is quantized as {', '.join(formats)}")
    done, total = count(), len(set(map(id, matrices)))

    def convert(matrix: Matrix, to: Kind) -> BlockWeights:
        assert not isinstance(matrix, BlockWeights)
        progress("quantizing", next(done), total)
        return quantized(matrix, to)

    embedding = convert(weights.embedding, "int8")
    head = embedding if weights.head is weights.embedding else convert(weights.head, "int8")
    layers = tuple(
        replace(layer, **{name: Linear(convert(each.matrix, kind), each.bias) for name, each in found.items()})  # type: ignore[arg-type]
        for layer, found in zip(weights.layers, linears, strict=True)
    )
    return Weights(embedding, layers, weights.final_norm, head)


def _linears(layer: LayerWeights) -> dict[str, Linear]:
    return {each.name: part for each in fields(layer) if isinstance(part := getattr(layer, each.name), Linear)}
