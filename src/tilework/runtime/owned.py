"""What buffers, programs, kernels, queues and command lists share: a device, and a life that `release` ends."""

from typing import TYPE_CHECKING, Self, TypeVar

from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime import diagnostics
from tilework.runtime.lifetimes import Resource

if TYPE_CHECKING:
    from tilework.runtime.discovery import Device

T = TypeVar("T")


def expect(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        code = ErrorCode.INVALID_NULL_HANDLE if value is None else ErrorCode.INVALID_ARGUMENT
        raise DeviceError(f"expected a {kind.__name__}, not {'None' if value is None else type(value).__name__}", code)
    return value


def expect_device(value: object) -> "Device":
    from tilework.runtime.discovery import Device  # which imports the classes that import this module

    device = expect(value, Device)
    device._check_process()
    return device


class Owned:
    def __init__(self, device: "Device", resource: Resource | None = None) -> None:
        self._device, self._resource, self._released = device, resource, False
        diagnostics.watch(self)

    @property
    def device(self) -> "Device":
        self._check_alive()
        return self._device

    def release(self) -> None:
        """End its use. The driver's object goes when the commands, lists and kernels that need it have gone."""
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

    def _check(self, device: "Device | None" = None) -> None:
        self.device._check_process()
        if device is not None and device is not self._device:
            raise DeviceError(f"{self!r} cannot be used on another device, {device.name}", ErrorCode.INVALID_DEVICE)

    def _use(self, device: "Device | None" = None) -> Resource:
        """Its handle, which stays valid while the result is held, even if another thread releases this object."""
        resource = self._resource
        self._check(device)
        assert resource is not None
        return resource
