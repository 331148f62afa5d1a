"""Devices, their memory, programs and queues. The names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from tilework.core.errors import ErrorCode
from tilework.system.forks import lazy_imports as _lazy_imports

if TYPE_CHECKING:
    from tilework.runtime.adapter import Limits
    from tilework.runtime.buffers import Buffer
    from tilework.runtime.commands import CommandList
    from tilework.runtime.discovery import Device, device, devices
    from tilework.runtime.headers import precompiled_header, prelude
    from tilework.runtime.programs import BuildStatus, Kernel, Program
    from tilework.runtime.queues import Event, Queue

__all__ = [
    "Buffer",
    "BuildStatus",
    "CommandList",
    "Device",
    "ErrorCode",
    "Event",
    "Kernel",
    "Limits",
    "Program",
    "Queue",
    "device",
    "devices",
    "precompiled_header",
    "prelude",
]

# Imported at first use, since a model on the CPU needs none of them.
_MODULES = {
    "adapter": ("Limits",),
    "buffers": ("Buffer",),
    "commands": ("CommandList",),
    "discovery": ("Device", "device", "devices"),
    "headers": ("precompiled_header", "prelude"),
    "programs": ("BuildStatus", "Kernel", "Program"),
    "queues": ("Event", "Queue"),
}


@_lazy_imports()
def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
