"""Quantizes a float32 ONNX model to int8, as another standard ONNX model.

`quantizer.py` takes these steps:

- `draft.py` makes a copy of the model to edit.
- `batch_norms.py` folds batch norms into convolutions.
- `placement.py` chooses the activations to quantize, and `calibration.py` measures their ranges, if there is data.
- `layers.py` rewrites each layer, with the scales and codes from `arithmetic.py`.

`accuracy.py` measures the error that results.
"""

from tilework.quantization.quantizer import quantize

__all__ = ["quantize"]
