"""`tilework.quantize`."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Literal

from onnx import GraphProto, ModelProto, NodeProto

from tilework.core.errors import InputError, ModelError
from tilework.core.progress import Progress, silent
from tilework.core.shortage import memory_errors
from tilework.importer.loading import Source
from tilework.importer.node_names import node_name, subgraphs
from tilework.quantization.arithmetic import Encoding
from tilework.quantization.batch_norms import fold_batch_norms
from tilework.quantization.calibration import Feeds, calibrate
from tilework.quantization.draft import Draft, copied, kind
from tilework.quantization.layers import Weights, Writer, weights_of
from tilework.quantization.placement import place

METHODS = ("minmax", "percentile")
DEFAULT_PERCENTILE = 99.99


@memory_errors()
def quantize(
    source: Source,
    calibration: Iterable[Feeds] | None = None,
    *,
    method: Literal["minmax", "percentile"] = "minmax",
    percentile: float | None = None,
    exclude: Iterable[str] = (),
    reduce_range: bool = False,
) -> ModelProto:
    """A standard ONNX model with int8 weights, one scale to a channel, from a float32 one, which is left as it is.

    `calibration` gives dicts of inputs, as `Model.run` takes them, and is read once, a sample at a time. Without it,
    activations are scaled anew in each run. With `method="percentile"`, the values beyond `percentile` (99.99 by
    default) at either end of a tensor's range saturate. `exclude` names nodes that stay float.
    `reduce_range` keeps weights within 64, for engines whose int8 sums saturate on processors without VNNI.
    """
    if isinstance(calibration, Mapping | str | bytes) or not isinstance(calibration, Iterable | None):
        raise InputError(f"calibration is an iterable of dicts, as in [feeds], not a {type(calibration).__name__}")
    share = kept_share(method, percentile, calibration is not None)
    quantizer = Quantizer(source, exclude, reduce_range)
    if calibration is not None:
        quantizer.calibrate(calibration, share, silent)
    return quantizer.quantized()


def kept_share(method: str, percentile: float | None, has_data: bool) -> float:
    """The percentile that a method comes to."""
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
    """Dynamic, unless it is calibrated. Layers in subgraphs are always dynamic, since no sample shows their data."""

    def __init__(self, source: Source, exclude: Iterable[str], reduce_range: bool) -> None:
        if isinstance(exclude, str) or not isinstance(exclude, Iterable):
            raise InputError(f"exclude must be a list of node names, not {exclude!r}")
        self.excluded, self.reduce_range = set(map(str, exclude)), reduce_range
        self.draft = Draft(source, self.excluded)
        fold_batch_norms(self.draft, self.excluded)
        self.encodings: dict[str, Encoding] | None = None
        self._everywhere: set[str] = set()
        self._stored: dict[object, list[str]] = {}

    def calibrate(self, samples: Iterable[Feeds], percentile: float, progress: Progress) -> None:
        nodes = enumerate(self.draft.graph.node)
        layers = {at for at, node in nodes if kind(node) != "Gather" and self._weights(node)}
        placement = place(self.draft, layers, self.excluded)
        watched = list(dict.fromkeys(placement.ranges.values()))
        found = calibrate(self.draft.model, watched, samples, percentile, progress) if watched else {}
        self.encodings = {name: found[source] for name, source in placement.ranges.items()}
        self._everywhere = placement.everywhere

    def quantized(self) -> ModelProto:
        """This uses up the draft."""
        self._rewrite(self.draft.graph, self.encodings)
        if not self._stored and not self.excluded:
            raise ModelError("there is nothing to quantize: no Conv, Gemm, MatMul or Gather has float32 weights")
        return self.draft.finished()

    def _weights(self, node: NodeProto) -> Weights | None:
        return weights_of(self.draft, node, self.excluded, self.reduce_range)

    def _rewrite(self, graph: GraphProto, encodings: Mapping[str, Encoding] | None) -> None:
        writer, everywhere = Writer(self.draft, encodings, self._stored), self._everywhere if encodings else set()
        for node in graph.node:
            for inner in subgraphs(node):
                self._rewrite(inner, None)
            if weights := self._weights(node):
                writer.layer(node, weights)
            elif node_name(node) in self.excluded:
                writer.nodes.append(node)
            else:
                inputs = [writer.rounded(name) if name in everywhere else name for name in node.input]
                writer.nodes.append(copied(node, inputs))
        self.draft.replace_nodes(graph, writer.nodes)
