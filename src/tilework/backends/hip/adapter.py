"""The runtime's adapter for AMD GPUs. Source is HIP C++, and a binary is a code object."""

from collections.abc import Sequence

from tilework.backends.hip import api, compiler, metadata
from tilework.backends.hip.driver import HipDriver, Runtime
from tilework.backends.streams.adapter import CompilerOutput, Module, StreamAdapter
from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime.adapter import Adapter, BuildFailure, Built, Form, KernelInfo, Limits, Parameter

FEATURES = frozenset({"float16", "float64", "exact_division", "link"})
WITHOUT_INTEGER_DOT = ("gfx8", "gfx900", "gfx902", "gfx904", "gfx909", "gfx90c", "gfx1010", "gfx1013")


class HipAdapter(StreamAdapter):
    kind = "hip"
    elf_machine = metadata.EM_AMDGPU
    _driver: HipDriver

    def __init__(self, driver: HipDriver, index: int) -> None:
        super().__init__(driver)
        properties = driver.properties()
        # Code that says nothing of the settings after the colon ("gfx90a:sramecc+:xnack-") runs under any of them.
        architecture = properties.gcnArchName.decode().partition(":")[0]
        self.index = index
        self.description = properties.name.decode(errors="replace") or architecture
        self.limits = Limits(
            dialect="hip",
            architecture=architecture,
            # hipRTC's own version stays the same from one ROCm to the next.
            compiler="hipRTC {}.{}, HIP {}".format(*compiler.version(), driver.runtime.number("hipRuntimeGetVersion")),
            warp_widths=(properties.warpSize,),
            max_threads=properties.maxThreadsPerBlock,
            shared_bytes=properties.sharedMemPerBlock,
            compute_units=properties.multiProcessorCount,
            features=FEATURES if architecture.startswith(WITHOUT_INTEGER_DOT) else FEATURES | {"integer_dot"},
            max_grid=tuple(properties.maxGridSize),
        )

    def build(self, form: Form, code: bytes, options: Sequence[str]) -> Built:
        if form == "binary":
            metadata.kernels(code)  # so that damage fails the build, and not a later query
        return super().build(form, code, options)

    def translate(self, form: Form, code: bytes, options: Sequence[str], *, relocatable: bool) -> CompilerOutput:
        if form != "source":
            raise self.unsupported("build an intermediate language")
        return compiler.translate(code, self.limits.architecture, options, relocatable=relocatable)

    def combine(self, objects: Sequence[bytes], options: Sequence[str]) -> CompilerOutput:
        if options:
            raise BuildFailure(f"the linker takes no options, but got {' '.join(options)}")
        with self._driver.current():
            return compiler.link(objects)

    def kernel_names(self, program: Module) -> list[str]:
        return sorted(metadata.kernels(program.binary))

    def create_kernel(self, program: Module, name: str) -> KernelInfo:
        kernel = metadata.kernels(program.binary)[name]
        parameters = tuple(
            Parameter(is_buffer=argument[".value_kind"] == "global_buffer", size=argument[".size"])
            for argument in kernel.get(".args", ())
            if not argument[".value_kind"].startswith("hidden_")
        )
        with self._driver.current():
            function = self._driver.function(program.handle, name)
        return KernelInfo(function, parameters, kernel[".max_flat_workgroup_size"])


def find_driver() -> list[str]:
    return api.find_runtime()


def adapters() -> list[Adapter]:
    """Return an adapter for each AMD GPU. If there is none, raises a `DeviceError` that says what is missing."""
    runtime = Runtime()
    hint = "see whether rocminfo lists one, and that you may open /dev/kfd"
    try:
        count = runtime.number("hipGetDeviceCount")
    except DeviceError as error:
        raise DeviceError(f"HIP offers no GPU ({error}); {hint}", ErrorCode.DEVICE_NOT_FOUND) from None
    if not count:
        raise DeviceError(f"HIP offers no GPU; {hint}", ErrorCode.DEVICE_NOT_FOUND)
    return [HipAdapter(HipDriver(runtime, index), index) for index in range(count)]
