"""Finds Level Zero's GPUs, and describes what each can do."""

from collections.abc import Iterator
from ctypes import c_void_p

from tilework.backends.level_zero import api, ocloc
from tilework.backends.level_zero.api import ZE
from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime.adapter import Limits
from tilework.system.forks import Lock, cached_property

_FEATURES = {
    ZE.DEVICE_MODULE_FLAG_FP16: "float16",
    ZE.DEVICE_MODULE_FLAG_FP64: "float64",
    ZE.DEVICE_MODULE_FLAG_DP4A: "integer_dot",
}


class Gpu:
    """One device, with its limits and a context that is made at first use."""

    def __init__(self, ze: api.Loader, driver: int, handle: int, properties: api.ze_device_properties_t) -> None:
        self.ze, self.handle, self.properties, self._driver, self._lock = ze, handle, properties, driver, Lock()
        self.name: str = properties.name.decode(errors="replace")
        groups = ze.array("zeDeviceGetCommandQueueGroupProperties", handle, of=api.ze_command_queue_group_properties_t)
        computing = (n for n, group in enumerate(groups) if group.flags & ZE.COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE)
        self.queue_group = next(computing, 0)
        self.limits = self._describe()

    @property
    def context(self) -> int:
        with self._lock:
            return self._only_context

    @cached_property
    def _only_context(self) -> int:
        return self.ze.create("zeContextCreate", self._driver, api.ze_context_desc_t())

    def _describe(self) -> Limits:
        ze = self.ze
        driver = ze.properties("zeDriverGetProperties", self._driver, api.ze_driver_properties_t)
        extensions = ze.array("zeDriverGetExtensionProperties", self._driver, of=api.ze_driver_extension_properties_t)
        compute = ze.properties("zeDeviceGetComputeProperties", self.handle, api.ze_device_compute_properties_t)
        modules = ze.properties("zeDeviceGetModuleProperties", self.handle, api.ze_device_module_properties_t)
        features = {"il", *(feature for flag, feature in _FEATURES.items() if modules.flags & flag)}
        if modules.fp32flags & ZE.DEVICE_FP_FLAG_ROUNDED_DIVIDE_SQRT:
            features.add("exact_division")
        if any(extension.name == api.LINK_EXTENSION for extension in extensions):
            features.add("link")
        widths = compute.subGroupSizes[: compute.numSubGroupSizes]
        return Limits(
            dialect="opencl",
            architecture=f"{self.name} {self.properties.deviceId:#06x}",  # different chips can share a name
            compiler=f"Level Zero driver {driver.driverVersion:#x}, {ocloc.version()}",
            warp_widths=tuple(sorted(widths, key=lambda width: (width != 32, -width))),
            max_threads=min(compute.maxTotalGroupSize, compute.maxGroupSizeX),
            shared_bytes=compute.maxSharedLocalMemory,
            compute_units=self.properties.numSlices * self.properties.numSubslicesPerSlice,
            features=frozenset(features),
            max_grid=(compute.maxGroupCountX, compute.maxGroupCountY, compute.maxGroupCountZ),
        )


def find_gpus() -> Iterator[Gpu]:
    ze = api.Loader()
    try:
        ze.call("zeInit", 0)  # the first call's flags hold for every library in the process, so they rule nothing out
        drivers = ze.array("zeDriverGet", of=c_void_p)
    except DeviceError as error:
        message = f"no Level Zero driver has a device ({error}); {api.INSTALL_HINT}"
        raise DeviceError(message, ErrorCode.DEVICE_NOT_FOUND) from None
    for driver in drivers:
        for handle in ze.array("zeDeviceGet", driver, of=c_void_p):
            properties = ze.properties("zeDeviceGetProperties", handle, api.ze_device_properties_t)
            if properties.type == ZE.DEVICE_TYPE_GPU:  # Intel's NPUs are listed too, and take no SPIR-V
                yield Gpu(ze, driver, handle, properties)
