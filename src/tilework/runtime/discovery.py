"""Devices, and how they are found. A driver is loaded when a device of its kind is first asked for."""

import importlib
import re
from types import ModuleType

from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime import validation
from tilework.runtime.base_device import BaseDevice
from tilework.runtime.buffers import Buffer
from tilework.runtime.queues import Queue
from tilework.system.forks import Lock, lazy_imports
from tilework.system.shortage import memory_errors

GPU_KINDS = ("cuda", "hip", "level_zero", "opencl")  # as "auto" prefers them: a vendor's own driver first
KINDS = ("cpu", *GPU_KINDS)


class Device(BaseDevice):
    """A processor with its memory, from `device` or `devices`."""

    def allocate(self, size: int) -> Buffer:
        """Allocate a buffer of `size` uninitialized bytes."""
        self._check_process()
        size = validation.count(size, "a buffer's size")
        return Buffer(self, self._own(self._adapter.allocate(max(size, 1)), self._adapter.free), size)

    def wrap(self, address: int, size: int, owner: object = None) -> Buffer:
        """Make a buffer over device memory that something else owns. `owner` is kept alive while it is in use."""
        self._check_process()
        if validation.count(size, "a buffer's size") == 0:
            return self.allocate(0)  # an empty array's address may be null
        if address is None or validation.count(address, "an address", ErrorCode.INVALID_VALUE) == 0:
            raise DeviceError("the address is null", ErrorCode.INVALID_NULL_POINTER)
        handle = self._adapter.wrap(int(address), int(size))
        return Buffer(self, self._own(handle, lambda handle: None, owner), int(size))

    def queue(self) -> Queue:
        """Make a new queue. Commands on different queues may run in any order."""
        self._check_process()
        return Queue(self)


_found: dict[str, list[Device] | str] = {}  # each kind's devices, or why there are none
_lock = Lock()


def adapter_module(kind: str) -> ModuleType:
    with memory_errors(), lazy_imports():
        return importlib.import_module(f"tilework.backends.{kind}.adapter")


def was_opened(kind: str) -> bool:
    """Whether this kind's driver has been asked for its devices, by this process or one that it was forked from."""
    return kind in _found


def devices_of(kind: str) -> list[Device]:
    """List the devices of one kind. If there are none, raise a `DeviceError` that says why."""
    with _lock:
        if kind not in _found:
            try:
                with memory_errors():
                    adapters = adapter_module(kind).adapters()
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
    """Find a device by a name such as "cpu", "cuda" or "cuda:1". "auto" chooses a GPU, or else the CPU.

    It passes over a GPU that there is no compiler for.
    """
    validation.text(name, "the device's name")
    if name == "auto":
        gpus = (each for kind in GPU_KINDS for each in _any_of(kind) if each.is_gpu and not missing_compiler(each))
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


def missing_compiler(found: Device) -> str | None:
    """Return why no source can be built for a device, or None if it can."""
    return found._adapter.missing_compiler


def device_for_models(name: str) -> Device:
    """Find a device as `device` does, and raise a `DeviceError` unless this process can run models on it."""
    found = device(name)
    found._check_process()
    if reason := missing_compiler(found):
        raise DeviceError(f"{found.name} cannot run models: {reason}", ErrorCode.COMPILER_NOT_AVAILABLE)
    return found
