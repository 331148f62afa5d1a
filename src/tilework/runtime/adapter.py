"""The private interface between the runtime and a driver: thin calls on opaque handles.

`tilework.backends.<kind>.adapter` has a function `adapters() -> list[Adapter]`, which gives one adapter for each device
or raises `DeviceError` saying why there is none and what to install. Contexts are made on first use. A GPU's module
also has `find_driver() -> list[str]`, which starts no driver. It raises `DeviceError` if the driver is plainly not
installed, and gives the libraries that another process must load first to meet the same one.

The public classes check everything first, so an adapter validates nothing, and it can rely on this:

- Handles are live and its own, ranges are in bounds and not empty, and arguments fit `KernelInfo.parameters`.
- A handle is destroyed once, after every command that uses it has ended and everything made from it is destroyed.
- Calls come from any thread. Those that take a queue are serialised for that queue, but a kernel or a recording may be
  in use on two queues at once.
- The garbage collector calls `free` and `destroy_*`, perhaps in the middle of another call on the same thread, so they
  must not take a lock that is not reentrant. They are not called while the interpreter exits. A handle that
  frees itself needs none of them: the runtime drops its reference at the same moment.
- Nothing is called in a child of `fork`, unless `survives_fork` is set.

A failure is a `DeviceError` with the nearest `ErrorCode` and the driver's own name for it in the message.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from tilework.core.errors import DeviceError, ErrorCode

Handle: TypeAlias = Any
Form: TypeAlias = Literal["source", "il", "binary"]


@dataclass(frozen=True)
class Limits:
    """What a compiler needs to know of a device."""

    dialect: str  # of source text: "llvm", "cuda", "hip" or "opencl"
    architecture: str  # "sm_90", "gfx942", or the device's name
    compiler: str  # the versions of whatever turns source into a binary
    warp_widths: tuple[int, ...]  # the preferred first; empty without shuffles
    max_threads: int  # in a work group
    shared_bytes: int  # for a work group
    compute_units: int
    features: frozenset[str]  # "float16", "float64", "exact_division", "integer_dot", "il", "link"
    max_grid: tuple[int, int, int] = (2**31 - 1, 2**31 - 1, 2**31 - 1)  # work groups along each axis


@dataclass(frozen=True)
class Parameter:
    """What the driver reports about a kernel's parameter. None means unknown."""

    is_buffer: bool | None = None
    size: int | None = None  # in bytes
    dtype: np.dtype[Any] | None = None  # of a scalar. Any integer type of the same size is taken for an integer.


@dataclass(frozen=True)
class KernelInfo:
    """A kernel's handle, and what the driver reports about it."""

    handle: Handle
    parameters: tuple[Parameter, ...] | None  # None if not even their number is known
    max_threads: int
    required_threads: int | None = None  # if the kernel declares its work-group size


@dataclass(frozen=True)
class Built:
    """The handle of a compiled or linked program, with the compiler's log."""

    handle: Handle
    log: str


class BuildFailure(Exception):
    """A compiler, linker or loader refused a program. `log` is its message."""

    def __init__(self, log: str) -> None:
        super().__init__(log)
        self.log = log


@dataclass(frozen=True, slots=True)
class Launch:
    """A command that runs a kernel."""

    kernel: Handle
    grid: tuple[int, int, int]  # work groups, at least one along each axis
    threads: int  # in a work group, along the first axis
    arguments: tuple[np.generic | Handle, ...]  # a NumPy scalar, or else the handle of a buffer
    shared_bytes: int = 0  # beyond what the kernel declares, as granted by `reserve_shared`


@dataclass(frozen=True, slots=True)
class Copy:
    """A command that copies bytes between buffers."""

    destination: Handle
    destination_offset: int
    source: Handle
    source_offset: int
    size: int


Command: TypeAlias = Launch | Copy


class Adapter(ABC):
    """One device of one driver."""

    kind: str  # "cpu", "cuda", "hip", "opencl" or "level_zero"
    index: int
    description: str
    limits: Limits
    is_gpu: bool
    survives_fork = False
    missing_compiler: str | None = None  # why no source can be built for it, and what to do. Binaries may still run.

    def unsupported(self, what: str) -> DeviceError:
        return DeviceError(f"{self.kind}:{self.index} cannot {what}", ErrorCode.UNSUPPORTED_FEATURE)

    # Memory

    @abstractmethod
    def allocate(self, size: int) -> Handle:
        """Allocate `size` bytes, which is at least 1."""

    def free(self, buffer: Handle) -> None:
        """Free a buffer from `allocate`. It is never called for one from `wrap`."""
        return None

    def wrap(self, address: int, size: int) -> Handle:
        """Make a buffer over device memory that something else owns."""
        raise self.unsupported("use memory by its address")

    def address(self, buffer: Handle) -> int | None:
        return None

    # Programs

    @abstractmethod
    def build(self, form: Form, code: bytes, options: Sequence[str]) -> Built:
        """Build and load a program, or raise `BuildFailure`.

        Source is UTF-8. Float32 division and roots must be correctly rounded.
        """

    def compile(self, form: Form, code: bytes, options: Sequence[str]) -> Built:
        """Compile an object for `link`, or raise `BuildFailure`.

        `form` is never "binary". The result is destroyed with `destroy_program`.
        """
        raise self.unsupported("compile and link separately")

    def link(self, objects: Sequence[Handle], options: Sequence[str]) -> Built:
        """Link objects into a loaded program that can outlive them, or raise `BuildFailure`."""
        raise self.unsupported("compile and link separately")

    @abstractmethod
    def binary(self, program: Handle) -> bytes:
        """A loaded program's binary, in the form that `build` takes."""

    @abstractmethod
    def kernel_names(self, program: Handle) -> list[str]:
        """The names of a loaded program's kernels."""

    @abstractmethod
    def create_kernel(self, program: Handle, name: str) -> KernelInfo:
        """Look up a kernel in a loaded program."""

    def reserve_shared(self, kernel: Handle, size: int) -> None:
        """Let a kernel's launches ask for `size` bytes of shared memory that its source does not declare."""
        raise self.unsupported("size shared memory at a launch")

    def destroy_kernel(self, kernel: Handle) -> None:
        return None

    def destroy_program(self, program: Handle) -> None:
        return None

    # Queues. Each command gives an event, and must get to the device without any further call.

    @abstractmethod
    def create_queue(self) -> Handle:
        """Create an in-order queue."""

    def destroy_queue(self, queue: Handle) -> None:
        return None

    def synchronize(self) -> None:
        """Wait for all of the device's work, other libraries' too. Only a device with DLPack support needs this."""
        raise self.unsupported("wait for another library's work")

    def stream(self, queue: Handle) -> int | None:
        """The driver's own handle for a queue, as DLPack passes it, or None."""
        return None

    @abstractmethod
    def write(self, queue: Handle, buffer: Handle, offset: int, host: np.ndarray) -> Handle:
        """Queue a copy to the device. `host` is contiguous uint8 of one axis, and lives until the command ends."""

    @abstractmethod
    def read(self, queue: Handle, buffer: Handle, offset: int, host: np.ndarray) -> Handle:
        """Queue a copy from the device. `host` is as for `write`."""

    @abstractmethod
    def enqueue(self, queue: Handle, commands: Sequence[Command]) -> Handle:
        """Queue commands, and return one event for them all. With no commands, the event marks a place in the queue."""

    def record(self, commands: Sequence[Command]) -> Handle:
        """Record one or more commands for `replay`, as a native graph or list where the driver has one."""
        return commands

    def replay(self, queue: Handle, recording: Handle) -> Handle:
        return self.enqueue(queue, recording)

    def destroy_recording(self, recording: Handle) -> None:
        return None

    # Events

    @abstractmethod
    def wait(self, event: Handle) -> None: ...

    @abstractmethod
    def is_done(self, event: Handle) -> bool: ...

    @abstractmethod
    def times(self, event: Handle) -> tuple[int, int]:
        """When a finished command started and ended, in nanoseconds on one clock for all of the device's queues."""

    def destroy_event(self, event: Handle) -> None:
        return None
