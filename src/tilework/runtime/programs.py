"""Code for a device, and the kernels in it."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, Self, TypeAlias

from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime import validation
from tilework.runtime.adapter import BuildFailure, Built, Form
from tilework.runtime.base_device import BaseDevice
from tilework.runtime.lifetimes import Resource
from tilework.runtime.owned import Owned, expect, expect_device
from tilework.system.forks import Lock

Options: TypeAlias = str | Sequence[str] | None
_QUERIES = ("source", "il", "binary", "kernel_names", "device", "build_status", "build_options", "build_log")


class BuildStatus(StrEnum):
    NONE = "none"
    ERROR = "error"
    COMPILED = "compiled"  # ready to link
    SUCCESS = "success"


class Program(Owned):
    """Code for one device. Make it with `from_source`, `from_il` or `from_binary`, then `build` it."""

    def __init__(self, device: BaseDevice, form: Form | None, code: bytes) -> None:
        if form is not None and not code:
            raise DeviceError(f"the {'IL' if form == 'il' else form} is empty", ErrorCode.INVALID_SIZE)
        self._form, self._code, self._lock = form, code, Lock()
        self._status, self._options, self._log = BuildStatus.NONE, "", ""
        super().__init__(device)

    @classmethod
    def from_source(cls, device: BaseDevice, text: str) -> Self:
        """Make a program from source text, in the dialect that `device.limits` names."""
        return cls(expect_device(device), "source", validation.text(text, "the source"))

    @classmethod
    def from_il(cls, device: BaseDevice, data: bytes) -> Self:
        """Make a program from the driver's intermediate language, such as PTX or SPIR-V."""
        return cls(expect_device(device), "il", validation.host_bytes(data, "the IL").tobytes())

    @classmethod
    def from_binary(cls, device: BaseDevice, data: bytes) -> Self:
        """Make a program from the `binary` of one that was built earlier."""
        return cls(expect_device(device), "binary", validation.host_bytes(data, "the binary").tobytes())

    def build(self, options: Options = "") -> Self:
        """Compile and load the program, so that its kernels can run. Kernels from an earlier build keep their code."""
        return self._translate(self._device._adapter.build, options, BuildStatus.SUCCESS)

    def compile(self, options: Options = "") -> Self:
        """Compile the program for `link`. It may use functions that another program defines."""
        self._check()
        if self._form == "binary":
            raise DeviceError("a binary is already compiled; build it instead", ErrorCode.INVALID_OPERATION)
        return self._translate(self._device._adapter.compile, options, BuildStatus.COMPILED)

    @classmethod
    def link(cls, programs: Sequence["Program"], options: Options = "") -> Self:
        """Link compiled programs into a new, built one."""
        if programs is None:
            raise DeviceError("the programs to link are missing", ErrorCode.INVALID_NULL_POINTER)
        if not isinstance(programs, Sequence):
            raise DeviceError("the programs to link must be in a list", ErrorCode.INVALID_ARGUMENT)
        if not programs:
            raise DeviceError("there are no programs to link", ErrorCode.INVALID_SIZE)
        device = expect(programs[0], Program).device
        objects = [expect(program, Program)._compiled(device) for program in programs]
        line, flags = validation.options(options)
        try:
            built = device._adapter.link([each.handle for each in objects], flags)
        except BuildFailure as failure:
            raise DeviceError(f"cannot link on {device.name}:\n{failure.log}", ErrorCode.PROGRAM_LINK_FAILURE) from None
        linked = cls(device, None, b"")
        linked._options = line
        linked._accept(built, BuildStatus.SUCCESS)
        return linked

    def kernel(self, name: str) -> "Kernel":
        """Look up a kernel of the built program."""
        with self._lock:
            program = self._executable()
            validation.text(name, "the kernel's name")
            if name not in (names := self.kernel_names):
                message = f"the program has no kernel {name!r}; it has: {', '.join(names) or 'none'}"
                raise DeviceError(message, ErrorCode.INVALID_KERNEL_NAME)
            return Kernel(self._device, program, name)

    @property
    def source(self) -> str | None:
        self._check_alive()
        return self._code.decode() if self._form == "source" else None

    @property
    def il(self) -> bytes | None:
        self._check_alive()
        return self._code if self._form == "il" else None

    @property
    def binary(self) -> bytes | None:
        """The built code, or None until there is any. `from_binary` takes it, on the same kind of device and driver."""
        with self._lock:
            self._check_alive()
            if self._form == "binary":
                return self._code
            if self._status is not BuildStatus.SUCCESS:
                return None
            program = self._executable()
            return self._device._adapter.binary(program.handle)

    @property
    def kernel_names(self) -> list[str]:
        program = self._executable()
        return self._device._adapter.kernel_names(program.handle)

    @property
    def build_status(self) -> BuildStatus:
        self._check_alive()
        return self._status

    @property
    def build_options(self) -> str:
        self._check_alive()
        return self._options

    @property
    def build_log(self) -> str:
        self._check_alive()
        return self._log

    def query(self, name: str, destination: Any = None) -> int:
        """Return the size in bytes of the property `name`, and write its value to `destination` if there is one.

        Text is UTF-8, kernel names are joined by semicolons, a device is its name, and None is no bytes.
        """
        self._check_alive()
        if not isinstance(name, str) or name not in _QUERIES:
            message = f"a program has no property {name!r}; it has: {', '.join(_QUERIES)}"
            raise DeviceError(message, ErrorCode.INVALID_ENUMERATION)
        value = self._device.name if name == "device" else getattr(self, name)
        value = ";".join(value) if isinstance(value, list) else value
        data = value.encode() if isinstance(value, str) else value or b""
        if destination is not None:
            room = validation.host_bytes(destination, "the destination", written=True)
            if len(room) < len(data):
                message = f"{name} takes {len(data)} bytes, but the destination has {len(room)}"
                raise DeviceError(message, ErrorCode.INVALID_SIZE)
            room.data[: len(data)] = data
        return len(data)

    def release(self) -> None:
        with self._lock:
            super().release()

    def _translate(
        self, step: Callable[[Form, bytes, Sequence[str]], Built], options: Options, status: BuildStatus
    ) -> Self:
        with self._lock:
            self._check()
            if self._form is None:
                raise DeviceError("a linked program is already built", ErrorCode.INVALID_OPERATION)
            line, flags = validation.options(options)
            try:
                built = step(self._form, self._code, flags)
            except BuildFailure as failure:
                self._status, self._options, self._log, self._resource = BuildStatus.ERROR, line, failure.log, None
                code = ErrorCode.INVALID_BINARY if self._form == "binary" else ErrorCode.PROGRAM_BUILD_FAILURE
                raise DeviceError(f"cannot build on {self._device.name}:\n{failure.log}", code) from None
            self._options = line
            self._accept(built, status)
        return self

    def _accept(self, built: Built, status: BuildStatus) -> None:
        self._resource = self._device._own(built.handle, self._device._adapter.destroy_program)
        self._status, self._log = status, built.log

    def _executable(self) -> Resource:
        with self._lock:
            if self.build_status is not BuildStatus.SUCCESS:
                message = f"the program has no kernels until it is built; its build status is '{self._status}'"
                raise DeviceError(message, ErrorCode.INVALID_PROGRAM_EXECUTABLE)
            return self._use()

    def _compiled(self, device: BaseDevice) -> Resource:
        with self._lock:
            self._check(device)
            if self._status is not BuildStatus.COMPILED:
                raise DeviceError("call compile() on each program before linking", ErrorCode.INVALID_OPERATION)
            return self._use()


class Kernel(Owned):
    """A function of a built program, which a queue can launch. It stays valid if the program is released or rebuilt."""

    def __init__(self, device: BaseDevice, program: Resource, name: str) -> None:
        info = device._adapter.create_kernel(program.handle, name)
        self._name, self._parameters, self._required_threads = name, info.parameters, info.required_threads
        self._shared_bytes = 0
        self._max_threads = min(info.max_threads, device.limits.max_threads)
        super().__init__(device, device._own(info.handle, device._adapter.destroy_kernel, program))

    @property
    def name(self) -> str:
        self._check_alive()
        return self._name

    @property
    def max_threads(self) -> int:
        """The largest work group that the kernel can run in. Its registers may put this below the device's limit."""
        self._check_alive()
        return self._max_threads

    def _reserve_shared(self, size: int) -> None:
        """Give each launch `size` bytes of dynamic shared memory."""
        self._check_alive()
        assert self._resource is not None
        self._device._adapter.reserve_shared(self._resource.handle, size)
        self._shared_bytes = size

    def _label(self) -> str:
        return f"Kernel {self._name}"
