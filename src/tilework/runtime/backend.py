"""The interface to a back end, which compiles tile IR for a device and runs tables of launches on it."""

from __future__ import annotations

import functools
import importlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.target import GRID_AXES, Target
from tilework.runtime.driver import DrivenBlock, Driver
from tilework.runtime.plan import Plan
from tilework.system.forks import lazy_imports
from tilework.system.shortage import memory_errors

if TYPE_CHECKING:  # a start from the cache needs none of these
    from tilework.runtime.guards import LaunchGuards
    from tilework.tile import ir

LAUNCH_HEADER = GRID_AXES + 2  # a launch's arguments start with its grid, its cost, and whether it is ordered
NO_BASE, WEIGHTS, ARENA, FIRST_TENSOR = range(4)  # an argument's base; the inputs, then the outputs, follow


@dataclass(frozen=True, eq=False)
class RunSetup:
    """Everything about a run that follows from the shapes of its inputs.

    `arguments` is int64. It holds, launch after launch: the grid, a rough cost in cycles, 1 if the launch is ordered
    and else 0, and a value for each parameter. That value is a scalar's bits, or a memory's offset from its base.

    In an *ordered* launch, which only a CPU has, all programs at one index of the grid's last axis end before any at
    the next index starts.
    """

    arguments: np.ndarray
    arena_size: int = 0
    arena_contents: Sequence[tuple[int, np.ndarray]] = ()  # small arrays to write first, by offset
    outputs: Sequence[tuple[Sequence[int], DType]] = ()
    work: np.ndarray | None = None  # for each launch: its flops, how many of them are on bytes, and the bytes it moves
    metadata: Callable[[], Mapping[str, Any]] | None = None  # what a kernel's author says of this launch
    keeps_outputs: bool = False  # they stay on the device, even if all inputs come from the host


# For some of a table's outputs, by position, a dense array on the device to write it in. It must overlap no input and
# no other. One that is None, or has another type or shape, is replaced by a new array on the device.
Destinations = Mapping[int, Any]


def fitting(destination: Any, shape: Sequence[int], dtype: DType) -> Any:
    """The destination if an output of this shape and type can be written in it, and otherwise None."""
    fits = destination is not None and destination.shape == tuple(shape) and dtypes.storage(destination.dtype) == dtype
    return destination if fits else None


class WeightPlace(NamedTuple):
    """Where a weight lies: in memory from `Backend.upload`, `shift` bytes after the offset that its launches give."""

    memory: Any
    shift: int


class FailedCheck(Exception):
    """A `tl.check` failed in a kernel. `launch` is its index in the table, and `detail` the value that it reported."""

    def __init__(self, launch: int, detail: int) -> None:
        super().__init__(launch, detail)
        self.launch, self.detail = launch, detail


class Context(ABC):
    """The working memory for runs of one launch table. It serves one run at a time."""

    needed = 0  # bytes that a run has needed beyond those that its setup shows

    @abstractmethod
    def run(
        self, setup: RunSetup, inputs: Sequence[Any], written: Sequence[int] = (), into: Destinations | None = None
    ) -> list[Any]:
        """Run every launch in order on contiguous arrays, and give the outputs. `written` inputs change in place."""


class Label(NamedTuple):
    """The names under which the profiler shows a launch."""

    kernel: str
    nodes: tuple[str, ...] = ()  # the ONNX nodes fused into the launch
    operator: str = ""  # the one that its time counts for
    module: str = ""  # the torch module of its first node


class Processor(NamedTuple):
    """The device that a launch table runs on, as the profiler describes it."""

    kind: str
    number: int
    description: str
    architecture: str


class LaunchTable(ABC):
    """A fixed sequence of kernel launches, with its code and weights loaded on the device."""

    processor: Processor
    launches: Sequence[tuple[Any, int]]  # each one's kernel, which has its binary as `code`, and number of parameters
    labels: Sequence[Label] = ()  # set by its owner, for a listener

    @abstractmethod
    def context(self) -> Context:
        """Make a new context to run the table in."""

    def guarded(self, guards: LaunchGuards) -> Callable[..., Any] | None:
        """Return a fast way to run a table of one launch, or None if the device has none.

        The function takes a grid, then the kernel's arguments. If the guards hold, it launches and returns their
        `result`. Otherwise it returns None.
        """
        return None


class Watch(ABC):
    """Receives the timings of one run of a launch table, on behalf of a `Listener`."""

    by_worker = False  # whether it wants `spans`

    @abstractmethod
    def launching(self, number: int) -> AbstractContextManager[object]:
        """A context manager that a GPU's run enters around the launch of this number."""

    @abstractmethod
    def finish(self, times: np.ndarray, spans: np.ndarray | None = None) -> None:
        """Take the run's timings. It is called once, however the run ends, and the next run overwrites the arrays.

        `times` has a row for each launch that ran: its start and end in nanoseconds, and how many workers shared it.
        `spans` is [worker, launch, 2]: when each worker began and ended its part, or zeros. The caller is worker 0.
        """


class Listener(ABC):
    """An observer of every run in the process. The profiler installs one as `hook.listener`."""

    @abstractmethod
    def watch(self, table: LaunchTable, setup: RunSetup | None) -> Watch | None:
        """Return a `Watch` for a run, or None to ignore it. The thread that is about to run the table calls this."""

    @abstractmethod
    def model_run(self, model: object) -> None:
        """Count one run of a model, on however many tables. The thread that makes the run calls this."""

    @abstractmethod
    def host_node(self, name: str, operator: str, has_body: bool) -> AbstractContextManager[object]:
        """A context manager to enter around a node that runs in Python. A node with a body runs tables of its own."""


class _Hook:
    listener: Listener | None = None


hook = _Hook()


def host_node(name: str, has_body: bool, operator: str = "") -> AbstractContextManager[object]:
    """Report a node that runs in Python to the listener, if there is one and the node has a name."""
    return listener.host_node(name, operator, has_body) if name and (listener := hook.listener) else nullcontext()


class UntracedKernel(NamedTuple):
    """A kernel to compile, whose tile IR is made only if it is needed."""

    trace: Callable[[], ir.Function]
    fingerprint: str | None = None  # a text that, with the package's source, decides all of that IR


class Backend(ABC):
    """A code generator and loader for one device."""

    description: str
    target: Target
    in_place = False  # whether it runs on the host's arrays where they are

    @abstractmethod
    def stages(self, function: ir.Function) -> dict[str, str]:
        """The text of each form that a function takes on its way to this device, by name."""

    @abstractmethod
    def compile(self, function: ir.Function, dump: Path | None = None) -> bytes:
        """Compile a function to a binary that `load` takes, in this process or another with the same target.

        With a `dump` folder, the cache is passed over and the text of each stage is written there.
        """

    def compile_all(self, kernels: Sequence[UntracedKernel], dump: Path | None = None) -> list[bytes]:
        """Trace and compile kernels. A back end may compile some while it traces others, and find some by name."""
        return [self.compile(each.trace(), dump) for each in kernels]

    def compiling(self) -> AbstractContextManager[object]:
        """A context manager to enter around reading, compiling and loading a model, for work that can overlap it."""
        return nullcontext()

    @abstractmethod
    def load(
        self,
        binaries: Sequence[bytes],
        launches: Sequence[tuple[int, int]],
        bases: Sequence[int],
        weights: Sequence[WeightPlace],
        threads: int | None,
    ) -> LaunchTable:
        """Load binaries on the device, as a table of launches that uses at most `threads` threads.

        `launches` gives each launch's binary and number of parameters, and `bases` the base of every argument.
        `weights` has a place for each argument whose base is `WEIGHTS`.
        """

    def driver(self, plan: Plan, blocks: Sequence[DrivenBlock]) -> Driver | None:
        """Make a driver for a plan whose blocks this back end has loaded, or return None if the device has none."""
        return None

    def host_memory(self, size: int) -> np.ndarray:
        """Allocate zeroed host memory that suits the weights."""
        return np.zeros(size, np.uint8)

    def upload(self, data: np.ndarray) -> Any:
        """Give the device bytes from `host_memory`, which then must not change. Returns its memory that has them."""
        return data

    def download(self, memory: Any, offset: int, size: int) -> np.ndarray:
        """Read some of the bytes that `upload` was given."""
        return np.asarray(memory[offset : offset + size])

    def zeros(self, shape: Sequence[int], dtype: DType) -> Any:
        """Make an array of zeros on the device, for a state."""
        return self.host_memory(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def workers(self, threads: int | None) -> int:
        """How many of the host's threads a run uses under this cap."""
        return 1

    def resident(self, value: object, strided: bool = False) -> Any:
        """Wrap a value that is already on the device as an array with a `shape` and `dtype`, or return None."""
        return None

    def is_resident(self, x: object) -> bool:
        """Whether `x` is an array in the device's own memory, from `resident` or from a run."""
        return False

    def holds(self, x: object) -> bool:
        """Whether `x` is a resident array of this back end's own kind, which a run can use as it is."""
        return False

    def join(self, parts: Sequence[Any], shape: Sequence[int]) -> Any:
        """Copy dense arrays of one type and shape, one after another, into a new array of `shape` on the device."""
        joined = np.empty(shape, parts[0].dtype)
        np.stack(parts, out=joined.reshape(len(parts), *parts[0].shape))
        return joined


@functools.cache
def _module(name: str) -> Any:
    """Import a module at first use. A program needs only its own device's back end, and the CPU needs no discovery."""
    with memory_errors(), lazy_imports():
        return importlib.import_module(name)


def find_backend(name: str | None) -> Backend:
    """Return the back end for the named device. The default is the device in TILEWORK_DEVICE, or else the CPU."""
    name = name or os.environ.get("TILEWORK_DEVICE") or "cpu"
    device = None if name == "cpu" else _module("tilework.runtime.discovery").device(name)
    if device is None or device.kind == "cpu":
        backend: Backend = _module("tilework.backends.cpu.backend").open_backend()
    else:
        backend = _module("tilework.backends.gpu.backend").open_backend(device)
    return backend
