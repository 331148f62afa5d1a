"""Profiles from a scope down to the ONNX node, the kernel and its Python line. The names in `__all__` are public."""

from tilework.profiler.scopes import cpu_timed_scope, scope, state
from tilework.profiler.sessions import activate, deactivate, finalize, profile, start

__all__ = ["activate", "cpu_timed_scope", "deactivate", "finalize", "profile", "scope", "start", "state"]
