"""The definitions of the ONNX operators, one module per family. Importing a module registers its operators."""

from tilework.importer.operators import (
    activations,
    arithmetic,
    attention,
    creation,
    indexing,
    layout,
    normalization,
    products,
    quantization,
    reductions,
    windows,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "creation",
    "indexing",
    "layout",
    "normalization",
    "products",
    "quantization",
    "reductions",
    "windows",
]
