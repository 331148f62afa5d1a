"""The `ai.onnx.ml` domain: classical machine learning. Its strings and maps are in `executor/host/ml.py`."""

from tilework.importer.operators.ml import features, linear, svm, trees

__all__ = ["features", "linear", "svm", "trees"]
