"""Finds the nodes that have weights to quantize, and rewrites each with int8 weights."""

from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from tilework.importer.node_names import node_name
from tilework.quantization import arithmetic
from tilework.quantization.arithmetic import Encoding
from tilework.quantization.draft import LAYERS, Draft, attribute, copied, op_type

_LEAST_ROW = 16  # of a table; a shorter one would gain little, once its scale is counted


class LayerWeights(NamedTuple):
    """A layer's float weights, with the scales that they will be quantized by."""

    values: np.ndarray
    axis: int  # each position along it has a scale
    scales: np.ndarray


def weights_of(draft: Draft, node: NodeProto, excluded: Container[str], reduce_range: bool) -> LayerWeights | None:
    """A node's weights and their scales, or None if it is not a layer to quantize."""
    operator = op_type(node)
    if operator not in LAYERS or node_name(node) in excluded:
        return None
    data, constant = node.input[1::-1] if operator == "Gather" else node.input[:2]
    values = draft.floats(constant) if draft.tensor(data) is None else None
    if values is None or (values.ndim < 3 if operator == "Conv" else values.ndim != 2):
        return None
    if operator == "Gather" and (attribute(node, "axis", 0) not in (0, -2) or values.shape[1] < _LEAST_ROW):
        return None
    axis = int(operator == "MatMul" or (operator == "Gemm" and not attribute(node, "transB", 0)))
    return LayerWeights(values, axis, arithmetic.weight_scales(values, axis, reduce_range and operator != "Gather"))


class LayerWriter:
    """Writes the quantized nodes of one graph, appending them to `nodes`.

    Without `encodings`, activations are quantized dynamically, in each run.
    """

    def __init__(self, draft: Draft, encodings: Mapping[str, Encoding] | None, stored: dict[object, list[str]]) -> None:
        """Start writing one graph.

        `stored` names the weights that have been written so far, and is shared by all of a model's graphs.
        """
        self.nodes: list[NodeProto] = []
        self._draft, self._encodings, self._stored = draft, encodings, stored
        self._quantized: dict[str, list[str]] = {}
        self._fake_quantized: dict[str, str] = {}

    def fake_quantized(self, tensor: str) -> str:
        """Quantize and dequantize a tensor, once for all its readers, and return the name of the result."""
        if tensor not in self._fake_quantized:
            self._fake_quantized[tensor] = self._emit(
                "DequantizeLinear", self._quantize(tensor), f"{tensor}_dequantized"
            )
        return self._fake_quantized[tensor]

    def layer(self, node: NodeProto, weights: LayerWeights) -> None:
        """Write the quantized form of one layer."""
        if op_type(node) == "Gather":
            self._embedding(node, weights)
        elif self._encodings is None and op_type(node) != "Conv":
            self._dynamic_matmul(node, weights)
        else:
            self._qdq_layer(node, weights)

    def _emit(self, operator: str, inputs: list[str], stem: str, **attributes: object) -> str:
        return self._draft.emit(self.nodes, operator, inputs, stem, **attributes)

    def _quantize(self, tensor: str) -> list[str]:
        """Quantize a tensor to uint8, once. Returns the names of its codes, scale and zero point."""
        if tensor in self._quantized:
            return self._quantized[tensor]
        if self._encodings is None:
            self._emit("DynamicQuantizeLinear", [tensor], f"{tensor}_quantized")
            self.nodes[-1].output.extend(self._draft.fresh(f"{tensor}_{part}") for part in ("scale", "zero_point"))
            names = list(self.nodes[-1].output)
        else:
            scale, zero = self._encodings[tensor]
            names = [self._draft.constant(f"{tensor}_scale", scale), self._draft.constant(f"{tensor}_zero_point", zero)]
            names.insert(0, self._emit("QuantizeLinear", [tensor, *names], f"{tensor}_quantized"))
        return self._quantized.setdefault(tensor, names)

    def _store(self, name: str, weights: LayerWeights, scales: np.ndarray, transposed: bool = False) -> list[str]:
        """Add int8 weights to the model, unless an equal copy is there. Returns names as `_quantize` does."""
        if (key := (name, weights.axis, scales.tobytes(), scales.shape, transposed)) not in self._stored:
            codes = arithmetic.rounded_weights(weights.values, scales, weights.axis)
            parts = {"quantized": codes.T if transposed else codes, "scale": scales, "zero_point": np.int8(0 * scales)}
            self._stored[key] = [self._draft.constant(f"{name}_{part}", value) for part, value in parts.items()]
        return self._stored[key]

    def _qdq_layer(self, node: NodeProto, weights: LayerWeights) -> None:
        """Write a layer in QDQ format: the float operator on dequantized operands, which an engine runs in integers."""
        data, name, *rest = node.input
        scales = weights.scales
        bias = self._draft.floats(rest[0]) if rest else None
        plain = attribute(node, "alpha", 1.0) == attribute(node, "beta", 1.0) == 1
        if self._encodings is not None and bias is not None and bias.shape == scales.shape and plain:
            data_scale = self._encodings[data].scale
            scales = arithmetic.scales_with_room(scales, bias, data_scale)
            parts = {"quantized": np.rint(bias / (scales * data_scale)).astype(np.int32), "scale": scales * data_scale}
            stored = [self._draft.constant(f"{rest[0]}_{part}", value) for part, value in parts.items()]
            rest = [self._emit("DequantizeLinear", stored, f"{rest[0]}_dequantized", axis=0)]
        stored = self._store(name, weights, scales)
        operands = [
            self.fake_quantized(data),
            self._emit("DequantizeLinear", stored, f"{name}_dequantized", axis=weights.axis),
        ]
        self.nodes.append(copied(node, operands + rest))

    def _dynamic_matmul(self, node: NodeProto, weights: LayerWeights) -> None:
        """Write a MatMul or Gemm as MatMulInteger, since engines fuse only QDQ pairs whose scales are constant."""
        (data, name, *bias), (output,) = filter(None, node.input), node.output
        if attribute(node, "transA", 0):
            data = self._emit("Transpose", [data], f"{data}_transposed")
        codes, scale, zero = self._quantize(data)
        stored, scales, _ = self._store(name, weights, weights.scales, transposed=weights.axis == 0)
        sums = self._emit("MatMulInteger", [codes, stored, zero], f"{output}_sums")
        self.nodes[-1].name = node_name(node)
        factors = self._scaled(self._emit("Mul", [scale, scales], f"{output}_scale"), attribute(node, "alpha", 1.0))
        result = self._emit("Mul", [self._as_float(sums), factors], f"{output}_scaled")
        if bias:
            self._emit("Add", [result, self._scaled(bias[0], attribute(node, "beta", 1.0))], f"{output}_biased")
        self.nodes[-1].output[0] = output

    def _embedding(self, node: NodeProto, weights: LayerWeights) -> None:
        """Write a Gather from an int8 table with a scale per row. Only the rows that are looked up are dequantized."""
        (name, indices), (output,) = node.input, node.output
        stored, scales, _ = self._store(name, weights, weights.scales[:, None])
        rows = self._as_float(self._emit("Gather", [stored, indices], f"{output}_quantized"))
        factors = self._emit("Gather", [scales, indices], f"{output}_scale")
        self.nodes.append(helper.make_node("Mul", [rows, factors], [output], node_name(node)))

    def _as_float(self, tensor: str) -> str:
        return self._emit("Cast", [tensor], f"{tensor}_float", to=TensorProto.FLOAT)

    def _scaled(self, tensor: str, factor: float) -> str:
        if factor == 1:
            return tensor
        return self._emit("Mul", [tensor, self._draft.constant(f"{tensor}_factor", np.float32(factor))], tensor)
