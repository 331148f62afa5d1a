"""The base class of buffers, programs, kernels, queues and command lists."""

from typing import TYPE_CHECKING, Self, TypeVar, cast

from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime import diagnostics
from tilework.runtime.base_device import BaseDevice
from tilework.runtime.lifetimes import Resource

if TYPE_CHECKING:  # only for the public type of `Owned.device`
    from tilework.runtime.discovery import Device

T = TypeVar("T")


def expect(value: object, kind: type[T], name: str | None = None) -> T:
    """Return `value` if it is of this class, or else raise a `DeviceError` that calls the class `name`."""
    if not isinstance(value, kind):
        code = ErrorCode.INVALID_NULL_HANDLE if value is None else ErrorCode.INVALID_ARGUMENT
        found = "None" if value is None else type(value).__name__
        raise DeviceError(f"expected a {name or kind.__name__}, not {found}", code)
    return value


def expect_device(value: object) -> BaseDevice:
    device = expect(value, BaseDevice, "Device")
    device._check_process()
    return device


class Owned:
    """An object that belongs to one device, and can be used until it is released."""

    def __init__(self, device: BaseDevice, resource: Resource | None = None) -> None:
        self._device, self._resource, self._released = device, resource, False
        diagnostics.watch(self)

    @property
    def device(self) -> "Device":
        self._check_alive()
        return cast("Device", self._device)

    def release(self) -> None:
        """Release the object. The driver frees it once no command, list or kernel needs it."""
        self._check_alive()
        self._released, self._resource = True, None
        diagnostics.forget(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._released:
            self.release()

    def __repr__(self) -> str:
        return f"<{'released ' * self._released}{self._label()} on {self._device.name}>"

    def __reduce__(self) -> str:
        raise TypeError(f"a {type(self).__name__} belongs to its driver, and cannot be copied or pickled")

    def _label(self) -> str:
        return type(self).__name__

    def _check_alive(self) -> None:
        if self._released:
            raise DeviceError(f"this {type(self).__name__} has been released", ErrorCode.INVALID_NULL_HANDLE)

    def _check(self, device: BaseDevice | None = None) -> None:
        self.device._check_process()
        if device is not None and device is not self._device:
            raise DeviceError(f"{self!r} cannot be used on another device, {device.name}", ErrorCode.INVALID_DEVICE)

    def _use(self, device: BaseDevice | None = None) -> Resource:
        """Check that the object can be used, and return its resource.

        The handle stays valid while the result is held, even if another thread releases this object.
        """
        resource = self._resource
        self._check(device)
        assert resource is not None
        return resource
