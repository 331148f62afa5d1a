"""Re-exports the exceptions and options from the module in which ONNX Runtime defines them."""

from tilework.compat.onnxruntime.arguments import ModelMetadata, NodeArg  # noqa: F401
from tilework.compat.onnxruntime.errors import *  # noqa: F403
from tilework.compat.onnxruntime.options import (  # noqa: F401
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tilework.compat.onnxruntime.process import set_seed  # noqa: F401
from tilework.compat.onnxruntime.providers import get_all_providers, get_available_providers, get_device  # noqa: F401
