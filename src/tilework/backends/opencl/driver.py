"""The calls to OpenCL, version 1.2 and newer.

Programs are PyOpenCL's thin `_Program`. Its public class adds a disk cache, an include path and warnings, and does not
keep the program of a failed build, which has the log.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyopencl as cl

from tilework.backends import binaries, spirv
from tilework.backends.opencl import describe
from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime.adapter import Adapter, BuildFailure, Built, Command, Copy, Form, Handle, KernelInfo
from tilework.system.forks import Lock, cached_property

_CODES = {
    cl.status_code.COMPILER_NOT_AVAILABLE: ErrorCode.COMPILER_NOT_AVAILABLE,
    cl.status_code.INVALID_ARG_SIZE: ErrorCode.INVALID_KERNEL_ARGUMENT_SIZE,
    cl.status_code.INVALID_ARG_VALUE: ErrorCode.INVALID_ARGUMENT,
    cl.status_code.INVALID_BUFFER_SIZE: ErrorCode.OUT_OF_DEVICE_MEMORY,
    cl.status_code.INVALID_MEM_OBJECT: ErrorCode.INVALID_ARGUMENT,
    cl.status_code.INVALID_WORK_GROUP_SIZE: ErrorCode.INVALID_WORK_GROUP_SIZE,
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE: ErrorCode.OUT_OF_DEVICE_MEMORY,
    cl.status_code.OUT_OF_HOST_MEMORY: ErrorCode.OUT_OF_HOST_MEMORY,
    cl.status_code.OUT_OF_RESOURCES: ErrorCode.OUT_OF_RESOURCES,
    cl.status_code.PROFILING_INFO_NOT_AVAILABLE: ErrorCode.PROFILING_INFO_NOT_AVAILABLE,
}


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """Raise PyOpenCL's errors as `DeviceError`."""
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"OpenCL: {error}", _CODES.get(error.code, ErrorCode.UNKNOWN)) from None


def list_devices() -> list[Any]:
    """List the usable devices, GPUs first, so that plain "opencl" means a GPU if there is one."""
    found = []
    with contextlib.suppress(cl.Error):  # the loader calls it an error to have no driver
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += [
                    each for each in platform.get_devices() if each.available and describe.version(each) >= (1, 2)
                ]
    return sorted(found, key=lambda device: not _is_gpu(device))


def _is_gpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.GPU) and not device.type & cl.device_type.CPU  # a simulator claims both


@dataclass(frozen=True)
class _Program:
    program: Any
    signatures: binaries.Signatures = field(repr=False)  # where the driver may not tell them


@dataclass(frozen=True)
class _KernelHandle:
    kernel: Any
    lock: Lock = field(default_factory=Lock, repr=False)  # held from setting arguments to the launch


class OpenClAdapter(Adapter):
    """An OpenCL device as a runtime device.

    An event is the first and the last of its commands' events. PyOpenCL releases whatever nothing refers to.
    """

    kind = "opencl"

    def __init__(self, index: int, device: Any) -> None:
        self.index, self.is_gpu, self._device, self._lock = index, _is_gpu(device), device, Lock()
        with _translated():
            self.description = f"{device.name.strip()} ({device.platform.name})"
            self.limits = describe.limits(device)
            if not device.compiler_available:  # OpenCL's embedded profile allows that
                self.missing_compiler = "its OpenCL driver has no compiler, and takes only binaries"

    @cached_property
    def _only_context(self) -> Any:
        return cl.Context([self._device])

    @property
    def _context(self) -> Any:
        with self._lock:
            return self._only_context

    @_translated()
    def allocate(self, size: int) -> Handle:
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)

    @_translated()
    def free(self, buffer: Handle) -> None:
        buffer.release()

    def build(self, form: Form, code: bytes, options: Sequence[str]) -> Built:
        return self._translate(form, code, options, lambda program, line: program._build(line, [self._device]))

    def compile(self, form: Form, code: bytes, options: Sequence[str]) -> Built:
        if "link" not in self.limits.features:
            return super().compile(form, code, options)
        return self._translate(form, code, options, lambda program, line: program.compile(line, [self._device], []))

    @_translated()
    def _translate(self, form: Form, code: bytes, options: Sequence[str], step: Callable[[Any, bytes], None]) -> Built:
        if form == "il" and "il" not in self.limits.features:
            raise self.unsupported("load SPIR-V")
        signatures: binaries.Signatures = spirv.signatures(code) if form == "il" else {}
        if form == "binary":
            code, signatures, _ = binaries.unseal(self.kind, code)
        context, program = self._context, None
        try:
            if form == "source":
                program = cl._cl._Program(context, code.decode())
                options = [*self._source_options(options), *options]
            elif form == "il":
                program = cl._cl._create_program_with_il(context, code)
            else:
                program = cl._cl._Program(context, [self._device], [code])
            step(program, _joined(options))
        except cl.Error as error:
            if error.code in _CODES:
                raise
            raise BuildFailure((program and self._log(program)) or str(error)) from None
        return Built(_Program(program, signatures), self._log(program))

    def _source_options(self, options: Sequence[str]) -> Iterator[str]:
        yield "-cl-kernel-arg-info"
        if "exact_division" in self.limits.features:
            yield "-cl-fp32-correctly-rounded-divide-sqrt"
        # A compiler takes OpenCL C 1.2, which has no sub-groups, unless it is asked for more.
        if self.limits.warp_widths and not any(option.startswith("-cl-std") for option in options):
            yield from {2: ["-cl-std=CL2.0"], 3: ["-cl-std=CL3.0"]}.get(describe.version(self._device)[0], [])

    def _log(self, program: Any) -> str:
        return str(program.get_build_info(self._device, cl.program_build_info.LOG)).strip()

    @_translated()
    def link(self, objects: Sequence[Handle], options: Sequence[str]) -> Built:
        # Not PyOpenCL's call, which after a failure loses the log and crashes the process.
        link, status = describe.LOADER["clLinkProgram"], c_int()
        link.restype = c_void_p
        link.argtypes = c_void_p, c_uint, c_void_p, c_char_p, c_uint, c_void_p, c_void_p, c_void_p, c_void_p
        inputs = (c_void_p * len(objects))(*(each.program.int_ptr for each in objects))
        made = link(self._context.int_ptr, 0, None, _joined(options), len(inputs), inputs, None, None, byref(status))
        program = made and cl._cl._Program.from_int_ptr(made, retain=False)
        if status.value:
            raise BuildFailure((program and self._log(program)) or cl.status_code.to_string(status.value, "status %d"))
        signatures = {name: found for each in objects for name, found in each.signatures.items()}
        return Built(_Program(program, signatures), self._log(program))

    @_translated()
    def binary(self, program: Handle) -> bytes:
        signatures = {name: self.create_kernel(program, name).parameters or () for name in self.kernel_names(program)}
        return binaries.seal(self.kind, bytes(program.program.get_info(cl.program_info.BINARIES)[0]), signatures)

    @_translated()
    def kernel_names(self, program: Handle) -> list[str]:
        return [name for name in program.program.get_info(cl.program_info.KERNEL_NAMES).split(";") if name]

    @_translated()
    def create_kernel(self, program: Handle, name: str) -> KernelInfo:
        kernel, info = cl.Kernel(program.program, name), cl.kernel_work_group_info
        return KernelInfo(
            _KernelHandle(kernel),
            program.signatures.get(name) or describe.parameters(kernel),
            kernel.get_work_group_info(info.WORK_GROUP_SIZE, self._device),
            kernel.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, self._device)[0] or None,
        )

    @_translated()
    def create_queue(self) -> Handle:
        return cl.CommandQueue(self._context, self._device, cl.command_queue_properties.PROFILING_ENABLE)

    @_translated()
    def write(self, queue: Handle, buffer: Handle, offset: int, host: np.ndarray) -> Handle:
        return _flushed(queue, [cl.enqueue_copy(queue, buffer, host, dst_offset=offset, is_blocking=False)])

    @_translated()
    def read(self, queue: Handle, buffer: Handle, offset: int, host: np.ndarray) -> Handle:
        return _flushed(queue, [cl.enqueue_copy(queue, host, buffer, src_offset=offset, is_blocking=False)])

    @_translated()
    def enqueue(self, queue: Handle, commands: Sequence[Command]) -> Handle:
        return _flushed(queue, [_enqueue(queue, command) for command in commands] or [cl.enqueue_marker(queue)])

    @_translated()
    def wait(self, event: Handle) -> None:
        event[1].wait()

    @_translated()
    def is_done(self, event: Handle) -> bool:
        if (status := event[1].command_execution_status) < 0:
            raise DeviceError(f"OpenCL: a command failed with status {status}", _CODES.get(status, ErrorCode.UNKNOWN))
        return bool(status == cl.command_execution_status.COMPLETE)

    @_translated()
    def times(self, event: Handle) -> tuple[int, int]:
        return event[0].profile.start, event[1].profile.end


def _joined(options: Sequence[str]) -> bytes:
    return " ".join(f'"{option}"' if " " in option else option for option in options).encode()


def _flushed(queue: Any, events: Sequence[Any]) -> Handle:
    """Start the queued commands, and return the runtime's event for them."""
    queue.flush()
    return events[0], events[-1]


def _enqueue(queue: Any, command: Command) -> Any:
    if isinstance(command, Copy):
        offsets = {"src_offset": command.source_offset, "dst_offset": command.destination_offset}
        return cl.enqueue_copy(queue, command.destination, command.source, byte_count=command.size, **offsets)
    (x, y, z), threads, kernel = command.grid, command.threads, command.kernel.kernel
    with command.kernel.lock:
        for number, argument in enumerate(command.arguments):
            kernel.set_arg(number, argument.tobytes() if isinstance(argument, np.generic) else argument)
        return cl.enqueue_nd_range_kernel(queue, kernel, (x * threads, y, z), (threads, 1, 1))
