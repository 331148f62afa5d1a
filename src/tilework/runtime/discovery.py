"""Devices, and how they are found. A driver is loaded when a device of its kind is first asked for."""

import importlib
import os
import re
from collections.abc import Callable

from tilework.core.errors import DeviceError, ErrorCode
from tilework.core.forks import Lock
from tilework.core.shortage import memory_errors
from tilework.runtime import diagnostics, validation
from tilework.runtime.adapter import Adapter, Handle, Limits
from tilework.runtime.buffers import Buffer
from tilework.runtime.lifetimes import Resource
from tilework.runtime.queues import Queue

GPU_KINDS = ("cuda", "hip", "level_zero", "opencl")  # as "auto" prefers them: a vendor's own driver first
KINDS = ("cpu", *GPU_KINDS)


class Device:
    """A processor with its memory, from `device` or `devices`."""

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
        """False for the CPU, also where an OpenCL driver runs on it."""
        return self._adapter.is_gpu

    @property
    def limits(self) -> Limits:
        return self._adapter.limits

    def allocate(self, size: int) -> Buffer:
        """`size` bytes, which hold nothing in particular."""
        self._check_process()
        size = validation.count(size, "a buffer's size")
        return Buffer(self, self._own(self._adapter.allocate(max(size, 1)), self._adapter.free), size)

    def wrap(self, address: int, size: int, owner: object = None) -> Buffer:
        """A buffer over device memory that something else owns. `owner` is kept alive while the buffer is in use."""
        self._check_process()
        if validation.count(size, "a buffer's size") == 0:
            return self.allocate(0)  # an empty array's address may be null
        if address is None or validation.count(address, "an address", ErrorCode.INVALID_VALUE) == 0:
            raise DeviceError("the address is null", ErrorCode.INVALID_NULL_POINTER)
        handle = self._adapter.wrap(int(address), int(size))
        return Buffer(self, self._own(handle, lambda handle: None, owner), int(size))

    def queue(self) -> Queue:
        """A new queue. Commands on different queues are in no order."""
        self._check_process()
        return Queue(self)

    def __repr__(self) -> str:
        return f"<Device {self.name}: {self.description}>"

    def _own(self, handle: Handle, destroy: Callable[[Handle], None], needs: object = None) -> Resource:
        return Resource(handle, destroy, self._usable, needs)

    def _usable(self) -> bool:
        return self._process == os.getpid() or self._adapter.survives_fork

    def _check_process(self) -> None:
        if not self._usable():
            raise DeviceError(
                f"{self.name} was opened before this process was forked, and its driver does not survive that\n"
                "hint: start processes with 'spawn', or open the device only in the child",
                ErrorCode.INVALID_OPERATION,
            )


_found: dict[str, list[Device] | str] = {}  # each kind's devices, or why there are none
_lock = Lock()


def devices_of(kind: str) -> list[Device]:
    """At least one, or else a `DeviceError` that says why not."""
    with _lock:
        if kind not in _found:
            try:
                with memory_errors():
                    adapters = importlib.import_module(f"tilework.backends.{kind}.adapter").adapters()
                _found[kind] = list(map(Device, adapters)) or "the driver lists no device"
            except DeviceError as error:
                _found[kind] = str(error)
    if isinstance(found := _found[kind], str):
        raise DeviceError(found, ErrorCode.DEVICE_NOT_FOUND)
    return found


def _any_of(kind: str) -> list[Device]:
    try:
        return devices_of(kind)
    except DeviceError:
        return []


def devices() -> list[Device]:
    """Every device that was found, the CPU first."""
    return [each for kind in KINDS for each in _any_of(kind)]


def device(name: str) -> Device:
    """The device of a name such as "cpu", "cuda" or "cuda:1". Only "auto" chooses: a GPU, or else the CPU."""
    validation.text(name, "the device's name")
    if name == "auto":
        gpus = (each for kind in GPU_KINDS for each in _any_of(kind) if each.is_gpu)
        return next(gpus, None) or device("cpu")
    parts = re.fullmatch(r"(\w+)(?::([0-9]{1,9}))?", name)
    if not parts or parts[1] not in KINDS:
        message = f"{name!r} is not the name of a device; use auto, or one of {', '.join(KINDS)}, as in 'cuda:1'"
        raise DeviceError(message, ErrorCode.INVALID_ENUMERATION)
    try:
        found = devices_of(parts[1])
    except DeviceError as error:
        raise DeviceError(f"there is no device {name!r}: {error}", error.code) from None
    if (index := int(parts[2] or 0)) >= len(found):
        message = f"there is no device {name!r}; there is: {', '.join(each.name for each in found)}"
        raise DeviceError(message, ErrorCode.DEVICE_NOT_FOUND)
    return found[index]
