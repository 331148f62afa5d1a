"""ONNX Runtime's Python interface, on Tilework.

Either `import tilework.compat.onnxruntime as onnxruntime`, or call `install` before a dependency imports it.
"""

import sys

from tilework.compat.onnxruntime import capi
from tilework.compat.onnxruntime.arguments import ModelMetadata, NodeArg
from tilework.compat.onnxruntime.devices import OrtDevice, OrtDeviceVendorId
from tilework.compat.onnxruntime.errors import *  # noqa: F403
from tilework.compat.onnxruntime.installation import install
from tilework.compat.onnxruntime.io_binding import IOBinding
from tilework.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tilework.compat.onnxruntime.process import set_global_thread_pool_sizes, set_seed
from tilework.compat.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from tilework.compat.onnxruntime.session import InferenceSession
from tilework.compat.onnxruntime.values import OrtValue, copy_tensors

__version__ = version = capi.build_and_package_info.__version__
package_name, cuda_version = capi.build_and_package_info.package_name, ""

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtDevice",
    "OrtDeviceVendorId",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "copy_tensors",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "install",
    "preload_dlls",
    "print_debug_info",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"ORT Build Info: Tilework, with the interface of ONNX Runtime {__version__}"


def has_collective_ops() -> bool:
    return False


def print_debug_info() -> None:
    """Print what a report of a problem needs."""
    print(get_build_info(), f"Python {sys.version}", f"Providers: {', '.join(get_available_providers())}", sep="\n")


def _ignore(*arguments: object, **options: object) -> None:
    """Do nothing, since Tilework logs through `logging`, and has no telemetry and no libraries to preload."""


set_default_logger_severity = set_default_logger_verbosity = set_default_logger_callback = _ignore
disable_telemetry_events = enable_telemetry_events = preload_dlls = _ignore
