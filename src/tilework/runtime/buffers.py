"""Memory on a device."""

from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime.base_device import BaseDevice
from tilework.runtime.lifetimes import Resource
from tilework.runtime.owned import Owned


class Buffer(Owned):
    """Bytes on a device, from `Device.allocate` or `Device.wrap`."""

    def __init__(self, device: BaseDevice, resource: Resource, size: int) -> None:
        self._size, self._address = size, device._adapter.address(resource.handle)
        super().__init__(device, resource)

    @property
    def size(self) -> int:
        self._check_alive()
        return self._size

    @property
    def address(self) -> int | None:
        """The device's pointer to it, or None where the driver has no pointers."""
        self._check_alive()
        return self._address

    def _label(self) -> str:
        return f"Buffer of {self._size} bytes"

    def _check_range(self, offset: int, size: int) -> None:
        if offset + size > self._size:
            raise DeviceError(
                f"{size} bytes at offset {offset} do not fit a buffer of {self._size} bytes", ErrorCode.INVALID_SIZE
            )
