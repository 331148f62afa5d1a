"""Quantizes a float32 ONNX model to int8, as another standard ONNX model."""

from tilework.quantization.quantizer import quantize

__all__ = ["quantize"]
