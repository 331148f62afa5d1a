"""ONNX Runtime's descriptions of where memory lies, and Tilework's devices for them."""

from dataclasses import dataclass
from enum import IntEnum

from tilework import runtime
from tilework.compat.onnxruntime.errors import BindingError
from tilework.core.errors import DeviceError


class OrtDeviceVendorId(IntEnum):
    """The PCI numbers of the makers of devices."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


_CPU, _GPU = 0, 1
_KINDS: dict[int, str] = {OrtDeviceVendorId.NVIDIA: "cuda", OrtDeviceVendorId.AMD: "hip"}


@dataclass(frozen=True)
class OrtDevice:
    """A place for tensors: the host, or a GPU."""

    _type: int
    _vendor: int
    _number: int

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> "OrtDevice":
        """Describe "cpu", "cuda", or "gpu" with a vendor."""
        if ort_device_name == "cpu":
            return HOST
        if ort_device_name not in ("cuda", "gpu"):
            raise BindingError(f"a tensor can be on 'cpu', 'cuda' or 'gpu', not on {ort_device_name!r}")
        return OrtDevice(_GPU, int(OrtDeviceVendorId.NVIDIA if vendor_id < 0 else vendor_id), device_id)

    def device_id(self) -> int:
        return self._number

    def device_type(self) -> int:
        return self._type

    def device_vendor_id(self) -> int:
        return self._vendor

    def device_mem_type(self) -> int:
        return 0

    def _opened(self) -> runtime.Device | None:
        """Tilework's device, or None for the host."""
        if self._type == _CPU:
            return None
        if self._vendor not in _KINDS:
            raise BindingError(f"tensors can be on the GPUs of NVIDIA and AMD, not of the vendor {self._vendor:#x}")
        try:
            return runtime.device(f"{_KINDS[self._vendor]}:{self._number}")
        except DeviceError as error:
            raise BindingError(str(error)) from None


HOST = OrtDevice(_CPU, 0, 0)


def device_named(name: str, number: int, vendor: int = -1) -> runtime.Device | None:
    """Tilework's device for ONNX Runtime's name, or None for the host."""
    return None if name == "cpu" else OrtDevice.make(name, number, vendor)._opened()
