"""The profiler, which attributes time to scopes, ONNX nodes, kernels and Python lines. `__all__` is public."""

from tilework.profiler.scopes import cpu_timed_scope, enter_scope, exit_scope, scope, state
from tilework.profiler.sessions import activate, deactivate, finalize, profile, start

__all__ = [
    "activate",
    "cpu_timed_scope",
    "deactivate",
    "enter_scope",
    "exit_scope",
    "finalize",
    "profile",
    "scope",
    "start",
    "state",
]
