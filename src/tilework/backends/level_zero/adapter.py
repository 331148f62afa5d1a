"""The runtime's adapter for Intel GPUs. Source is OpenCL C, the IL is SPIR-V, and a buffer is its address."""

from collections.abc import Sequence
from ctypes import c_char, c_char_p
from dataclasses import dataclass, field, replace

import numpy as np

from tilework.backends import binaries, spirv
from tilework.backends.level_zero import api, modules, ocloc
from tilework.backends.level_zero.device import Gpu, find_gpus
from tilework.backends.level_zero.lists import ClosedList, KernelHandle, ListRun, Queue, TimestampSlots
from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime.adapter import Adapter, Built, Command, Copy, Form, KernelInfo, Parameter
from tilework.system.libraries import loaded_copies

_ALIGNMENT = 256


@dataclass(frozen=True)
class _Object:
    """A program that is compiled but not yet linked."""

    spirv: bytes = field(repr=False)
    flags: Sequence[str]
    signatures: binaries.Signatures = field(repr=False)


@dataclass(frozen=True)
class _Program:
    module: int
    signatures: binaries.Signatures = field(repr=False)  # none for a binary from a vendor's tool


class LevelZeroAdapter(Adapter):
    kind, is_gpu = "level_zero", True

    def __init__(self, index: int, gpu: Gpu) -> None:
        self.index, self.description, self.limits = index, gpu.name, gpu.limits
        self._gpu, self._ze, self._stamps = gpu, gpu.ze, TimestampSlots(gpu)
        self.missing_compiler = ocloc.why_missing()

    def allocate(self, size: int) -> int:
        gpu, description = self._gpu, api.ze_device_mem_alloc_desc_t()
        return self._ze.create("zeMemAllocDevice", gpu.context, description, size, _ALIGNMENT, gpu.handle)

    def free(self, buffer: int) -> None:
        self._ze.call("zeMemFree", self._gpu.context, buffer)

    def wrap(self, address: int, size: int) -> int:
        return address

    def address(self, buffer: int) -> int:
        return buffer

    def build(self, form: Form, code: bytes, options: Sequence[str]) -> Built:
        if form == "binary":
            native, signatures, _ = binaries.unseal(self.kind, code)
            module, log = modules.from_native(self._gpu, native, options)
            return Built(_Program(module, signatures), log)
        compiled = self._translate(form, code, options)
        linked = self.link([compiled.handle], ())
        return replace(linked, log=f"{compiled.log}\n{linked.log}".strip())

    def compile(self, form: Form, code: bytes, options: Sequence[str]) -> Built:
        translate = self._translate if "link" in self.limits.features else super().compile
        return translate(form, code, options)

    def _translate(self, form: Form, code: bytes, options: Sequence[str]) -> Built:
        """Make source or SPIR-V into an object.

        For source, options that start with -ze- are kept for the driver, and the others go to ocloc.
        """
        log = ""
        if form == "source":
            others = [option for option in options if not option.startswith("-ze-")]
            code, log = ocloc.to_spirv(code.decode(), others, float64="float64" in self.limits.features)
            options = [option for option in options if option not in others]
        return Built(_Object(code, options, spirv.signatures(code)), log)

    def link(self, objects: Sequence[_Object], options: Sequence[str]) -> Built:
        module, log = modules.from_spirv(self._gpu, [(each.spirv, [*each.flags, *options]) for each in objects])
        signatures = {name: found for each in objects for name, found in each.signatures.items()}
        return Built(_Program(module, signatures), log)

    def binary(self, program: _Program) -> bytes:
        native = self._ze.array("zeModuleGetNativeBinary", program.module, of=c_char).raw
        return binaries.seal(self.kind, native, program.signatures)

    def kernel_names(self, program: _Program) -> list[str]:
        if program.signatures:  # a driver may list kernels of its own too
            return list(program.signatures)
        return [name.decode() for name in self._ze.array("zeModuleGetKernelNames", program.module, of=c_char_p)]

    def create_kernel(self, program: _Program, name: str) -> KernelInfo:
        handle = self._ze.create("zeKernelCreate", program.module, api.ze_kernel_desc_t(pKernelName=name.encode()))
        properties = self._ze.properties("zeKernelGetProperties", handle, api.ze_kernel_properties_t)
        return KernelInfo(
            KernelHandle(handle),
            program.signatures.get(name) or (Parameter(),) * properties.numKernelArgs,
            properties.maxSubgroupSize * properties.maxNumSubgroups or self.limits.max_threads,
            properties.requiredGroupSizeX or None,
        )

    def destroy_kernel(self, kernel: KernelHandle) -> None:
        self._ze.call("zeKernelDestroy", kernel.handle)

    def destroy_program(self, program: _Program | _Object) -> None:
        if isinstance(program, _Program):
            self._ze.call("zeModuleDestroy", program.module)

    def create_queue(self) -> Queue:
        gpu = self._gpu
        description = api.ze_command_queue_desc_t(ordinal=gpu.queue_group, mode=api.ZE.COMMAND_QUEUE_MODE_ASYNCHRONOUS)
        return Queue(self._ze.create("zeCommandQueueCreate", gpu.context, gpu.handle, description))

    def destroy_queue(self, queue: Queue) -> None:
        self._ze.call("zeCommandQueueDestroy", queue.handle)

    def write(self, queue: Queue, buffer: int, offset: int, host: np.ndarray) -> ListRun:
        return self.enqueue(queue, [Copy(buffer, offset, host.ctypes.data, 0, len(host))])

    def read(self, queue: Queue, buffer: int, offset: int, host: np.ndarray) -> ListRun:
        return self.enqueue(queue, [Copy(host.ctypes.data, 0, buffer, offset, len(host))])

    def enqueue(self, queue: Queue, commands: Sequence[Command]) -> ListRun:
        return ClosedList(self._gpu, self._stamps, commands, once=True).execute(queue)

    def record(self, commands: Sequence[Command]) -> ClosedList:
        return ClosedList(self._gpu, self._stamps, commands, once=False)

    def replay(self, queue: Queue, recording: ClosedList) -> ListRun:
        return recording.execute(queue)

    def destroy_recording(self, recording: ClosedList) -> None:
        recording.destroy()

    def wait(self, event: ListRun) -> None:
        event.wait()

    def is_done(self, event: ListRun) -> bool:
        return event.has_ended()

    def times(self, event: ListRun) -> tuple[int, int]:
        return event.times


def find_driver() -> list[str]:
    api.Loader()  # it loads no driver until zeInit
    return loaded_copies("libze_loader")


def adapters() -> list[Adapter]:
    found: list[Adapter] = [LevelZeroAdapter(index, gpu) for index, gpu in enumerate(find_gpus())]
    if not found:
        raise DeviceError(f"Level Zero lists no GPU; {api.INSTALL_HINT}", ErrorCode.DEVICE_NOT_FOUND)
    return found
