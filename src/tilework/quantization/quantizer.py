"""`tilework.quantize`, and the `Quantizer` that takes a model through each step."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Literal

from onnx import GraphProto, ModelProto, NodeProto

from tilework.api.hub_paths import downloaded
from tilework.core.errors import InputError, ModelError
from tilework.importer.loading import OnnxSource
from tilework.importer.node_names import node_name, subgraphs
from tilework.quantization.arithmetic import Encoding
from tilework.quantization.batch_norms import fold_batch_norms
from tilework.quantization.calibration import Feeds, calibrate
from tilework.quantization.draft import Draft, copied, op_type
from tilework.quantization.layers import LayerWeights, LayerWriter, weights_of
from tilework.quantization.placement import place
from tilework.system.progress import Progress, silent
from tilework.system.shortage import memory_errors

METHODS = ("minmax", "percentile")
DEFAULT_PERCENTILE = 99.99


@memory_errors()
def quantize(
    source: OnnxSource,
    calibration: Iterable[Feeds] | None = None,
    *,
    method: Literal["minmax", "percentile"] = "minmax",
    percentile: float | None = None,
    exclude: Iterable[str] = (),
    reduce_range: bool = False,
) -> ModelProto:
    """Quantize a float32 model into a new, standard ONNX model, with int8 weights and one scale per channel.

    `source` is left as it is. `calibration` gives dicts of inputs, as `Model.run` takes them, and is read once, a
    sample at a time. Without it, activations are scaled anew in each run. With `method="percentile"`, the values beyond
    `percentile` (99.99 by default) at either end of a tensor's range saturate. `exclude` names nodes that stay float.
    `reduce_range` keeps weights within 64, for engines whose int8 sums saturate on processors without VNNI.
    """
    if isinstance(calibration, Mapping | str | bytes) or not isinstance(calibration, Iterable | None):
        raise InputError(f"calibration is an iterable of dicts, as in [feeds], not a {type(calibration).__name__}")
    clip_at = clipping_percentile(method, percentile, calibration is not None)
    quantizer = Quantizer(downloaded(source), exclude, reduce_range)
    if calibration is not None:
        quantizer.calibrate(calibration, clip_at, silent)
    return quantizer.quantized()


def clipping_percentile(method: str, percentile: float | None, has_data: bool) -> float:
    """Check the calibration options, and return the percentile to clip ranges at: 100 for "minmax"."""
    if method not in METHODS:
        raise InputError(f"the method must be 'minmax' or 'percentile', not {method!r}")
    if method == "minmax":
        if percentile is not None:
            raise InputError("a percentile needs the method 'percentile'")
        return 100
    if not has_data:
        raise InputError("the method 'percentile' needs calibration data")
    if percentile is not None and not (isinstance(percentile, Real) and 50 < percentile <= 100):
        raise InputError(f"the percentile must be above 50 and at most 100, not {percentile!r}")
    return DEFAULT_PERCENTILE if percentile is None else float(percentile)


class Quantizer:
    """Quantizes one model: statically if `calibrate` is called first, and otherwise dynamically.

    Layers in subgraphs are always dynamic, since calibration cannot observe their tensors.
    """

    def __init__(self, source: OnnxSource, exclude: Iterable[str], reduce_range: bool) -> None:
        if isinstance(exclude, str) or not isinstance(exclude, Iterable):
            raise InputError(f"exclude must be a list of node names, not {exclude!r}")
        self.excluded, self.reduce_range = set(map(str, exclude)), reduce_range
        self.draft = Draft(source, self.excluded)
        fold_batch_norms(self.draft, self.excluded)
        self.encodings: dict[str, Encoding] | None = None
        self._everywhere: set[str] = set()
        self._stored: dict[object, list[str]] = {}

    def calibrate(self, samples: Iterable[Feeds], percentile: float, progress: Progress) -> None:
        """Choose the activations to quantize, and find their encodings from the samples."""
        nodes = enumerate(self.draft.graph.node)
        layers = {at for at, node in nodes if op_type(node) != "Gather" and self._weights(node)}
        placement = place(self.draft, layers, self.excluded)
        watched = list(dict.fromkeys(placement.ranges.values()))
        found = calibrate(self.draft.model, watched, samples, percentile, progress) if watched else {}
        self.encodings = {name: found[source] for name, source in placement.ranges.items()}
        self._everywhere = placement.everywhere

    def quantized(self) -> ModelProto:
        """Rewrite the layers and return the quantized model. Call it only once, since it edits the draft in place."""
        self._rewrite(self.draft.graph, self.encodings)
        if not self._stored and not self.excluded:
            raise ModelError("there is nothing to quantize: no Conv, Gemm, MatMul or Gather has float32 weights")
        return self.draft.finished()

    def _weights(self, node: NodeProto) -> LayerWeights | None:
        return weights_of(self.draft, node, self.excluded, self.reduce_range)

    def _rewrite(self, graph: GraphProto, encodings: Mapping[str, Encoding] | None) -> None:
        writer, everywhere = LayerWriter(self.draft, encodings, self._stored), self._everywhere if encodings else set()
        for node in graph.node:
            for inner in subgraphs(node):
                self._rewrite(inner, None)
            if weights := self._weights(node):
                writer.layer(node, weights)
            elif node_name(node) in self.excluded:
                writer.nodes.append(node)
            else:
                inputs = [writer.fake_quantized(name) if name in everywhere else name for name in node.input]
                writer.nodes.append(copied(node, inputs))
        self.draft.replace_nodes(graph, writer.nodes)
