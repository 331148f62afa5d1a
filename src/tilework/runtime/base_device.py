"""The part of a device that its buffers, programs and queues depend on."""

import os
from collections.abc import Callable

from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime import diagnostics
from tilework.runtime.adapter import Adapter, Handle, Limits
from tilework.runtime.lifetimes import Resource


class BaseDevice:
    """A device's identity and adapter. Its one subclass, `Device`, adds the methods that make buffers and queues."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._process = diagnostics.traced(adapter), os.getpid()

    @property
    def name(self) -> str:
        return f"{self.kind}:{self._adapter.index}"

    @property
    def kind(self) -> str:
        return self._adapter.kind

    @property
    def description(self) -> str:
        return self._adapter.description

    @property
    def is_gpu(self) -> bool:
        """Whether the device is a GPU. This is False for a CPU, even one that an OpenCL driver runs on."""
        return self._adapter.is_gpu

    @property
    def limits(self) -> Limits:
        return self._adapter.limits

    def __repr__(self) -> str:
        return f"<Device {self.name}: {self.description}>"

    def _own(self, handle: Handle, destroy: Callable[[Handle], None], needs: object = None) -> Resource:
        """Wrap a driver's handle so that it is destroyed once nothing refers to it. `needs` is kept until then."""
        return Resource(handle, destroy, self._usable, needs)

    def _usable(self) -> bool:
        """Whether this process may call the driver. A child of `fork` usually may not."""
        return self._process == os.getpid() or self._adapter.survives_fork

    def _check_process(self) -> None:
        if not self._usable():
            raise DeviceError(
                f"{self.name} was opened before this process was forked, and its driver does not survive that\n"
                "hint: start processes with 'spawn', or open the device only in the child",
                ErrorCode.INVALID_OPERATION,
            )
