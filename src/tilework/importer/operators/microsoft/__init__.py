"""The com.microsoft operators that ONNX Runtime's quantizer and optimizers leave in models."""

from tilework.importer.operators.microsoft import attention, blocks, fused, quantized

__all__ = ["attention", "blocks", "fused", "quantized"]
