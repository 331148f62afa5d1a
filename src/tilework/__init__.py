"""Tilework compiles ONNX models, and kernels written in its tile language, to native code."""

from tilework.core.errors import CompileError, DeviceError, InputError, ModelError, TileworkError

__all__ = ["CompileError", "DeviceError", "InputError", "ModelError", "TileworkError"]
