"""Measures the error that quantization causes: in each layer by itself, and at the model's outputs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from onnx import ModelProto

from tilework.api.compile import compile_model
from tilework.importer.node_names import every_graph, node_name
from tilework.quantization import arithmetic
from tilework.quantization.calibration import Feeds, each_result
from tilework.quantization.draft import Draft, copied
from tilework.quantization.layers import LayerWriter, weights_of
from tilework.quantization.quantizer import Quantizer
from tilework.system.progress import Progress


class LayerError(NamedTuple):
    """One layer's quantization error, in its weights and in its result."""

    name: str
    operator: str
    weights: float  # each is a relative L2 distance
    result: float | None  # when it alone is quantized; None if no sample has shown it


class _Distance:
    """A relative L2 distance, accumulated over samples."""

    def __init__(self) -> None:
        self._error = self._size = 0.0

    def add(self, result: np.ndarray, truth: np.ndarray) -> "_Distance":
        if result.shape != truth.shape:
            self._error = np.inf
            return self
        with np.errstate(invalid="ignore"):  # equal infinities
            self._error += float(np.square(np.where(result == truth, 0, result - truth), dtype=np.float64).sum())
        self._size += float(np.square(truth, dtype=np.float64).sum(where=np.isfinite(truth)))
        return self

    @property
    def value(self) -> float:
        return float(np.sqrt(self._error / (self._size or 1)))


def layer_errors(quantizer: Quantizer, samples: Iterable[Feeds] | None, progress: Progress) -> list[LayerError]:
    """Measure each layer's error, and list the worst first.

    Each layer gets a quantized twin that reads the float model's tensors, so no error carries over from earlier layers.
    """
    draft = Draft(quantizer.draft.model)
    writer, layers, twins = LayerWriter(draft, quantizer.encodings, {}), [], {}
    for graph in every_graph(draft.graph):
        for node in graph.node:
            if weights := weights_of(draft, node, quantizer.excluded, quantizer.reduce_range):
                scales = arithmetic.along(weights.scales, weights.axis, weights.values.ndim)
                restored = arithmetic.rounded_weights(weights.values, scales, weights.axis) * scales
                layers.append((node_name(node), node.op_type, _Distance().add(restored, weights.values).value))
                if graph is draft.graph and samples is not None:
                    twin = copied(node)
                    twin.output[0] = draft.fresh(f"{node.output[0]}_twin")
                    writer.layer(twin, weights)
                    twins[len(layers) - 1] = twin.output[0], node.output[0]
    draft.graph.node.extend(writer.nodes)
    distances = {at: _Distance() for at in twins}
    names = [name for pair in twins.values() for name in pair]
    if samples is not None and twins:
        for results in each_result(draft.model, names, samples, progress):
            for at, (twin_output, output) in twins.items():
                distances[at].add(results.pop(twin_output), results.pop(output))
    errors = [LayerError(*layer, distances[at].value if at in twins else None) for at, layer in enumerate(layers)]
    return sorted(errors, key=lambda each: -(each.weights if each.result is None else each.result))


def output_errors(
    source: object, quantized: ModelProto, samples: Iterable[Feeds], progress: Progress
) -> dict[str, float]:
    """The relative L2 distance between the two models' results, for each output that is a tensor of floats."""
    models = [compile_model(each, device="cpu", progress=progress) for each in (quantized, source)]
    distances: dict[str, _Distance] = {}
    for feeds in samples:
        results, truths = (dict(_floats(model.run(feeds))) for model in models)
        for name, truth in truths.items():
            distances.setdefault(name, _Distance()).add(results[name], truth)
    return {name: distance.value for name, distance in distances.items()}


def _floats(outputs: Mapping[str, object]) -> Iterator[tuple[str, np.ndarray]]:
    return ((name, x) for name, x in outputs.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f")
