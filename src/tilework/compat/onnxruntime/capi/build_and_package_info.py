"""The name and version of the ONNX Runtime that this follows, which clients compare with what they need."""

package_name = "onnxruntime"
__version__ = "1.32.0"
