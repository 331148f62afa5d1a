"""ONNX Runtime's Python interface, on Tilework.

Either `import tilework.compat.onnxruntime as onnxruntime`, or call `install` before a dependency imports it.
"""

from tilework.compat.onnxruntime import capi
from tilework.compat.onnxruntime.arguments import ModelMetadata, NodeArg
from tilework.compat.onnxruntime.errors import *  # noqa: F403
from tilework.compat.onnxruntime.installation import install
from tilework.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tilework.compat.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from tilework.compat.onnxruntime.session import InferenceSession

__version__ = "1.32.0"  # of the ONNX Runtime that this follows, since clients compare it with what they need

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def get_version_string() -> str:
    return __version__


def _ignore(*arguments: object, **options: object) -> None:
    """Do nothing, since Tilework has no log, no telemetry and no libraries to preload."""


set_default_logger_severity = set_default_logger_verbosity = _ignore
disable_telemetry_events = enable_telemetry_events = preload_dlls = _ignore
