"""Reads an ONNX model into the graph IR."""

from tilework.importer.models import import_model

__all__ = ["import_model"]
