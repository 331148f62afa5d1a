"""The inner modules that clients import exceptions and classes from."""

from tilework.compat.onnxruntime import session as onnxruntime_inference_collection
from tilework.compat.onnxruntime.capi import build_and_package_info, onnxruntime_pybind11_state

_pybind_state = onnxruntime_pybind11_state
__all__ = ["_pybind_state", "build_and_package_info", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
