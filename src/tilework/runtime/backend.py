"""What the compiler needs of a device: a code generator, and a way to run a table of launches."""

import functools
import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import tilework.runtime
from tilework.core.dtypes import DType
from tilework.core.shortage import memory_errors
from tilework.core.target import Target
from tilework.tile import ir

LAUNCH_HEADER = ir.GRID_AXES + 1  # a launch's words start with its grid and its cost
NO_BASE, WEIGHTS, ARENA, FIRST_TENSOR = range(4)  # what a word is an offset from; the inputs, then the outputs, follow


@dataclass(frozen=True, eq=False)
class Binding:
    """Everything about a run that follows from the shapes of its inputs.

    `words` is int64. It holds, launch after launch: the grid, a rough cost in processor cycles, and a word for each
    parameter, which is a scalar's bits or a memory's offset from its base.
    """

    words: np.ndarray
    arena_size: int = 0
    arena_contents: Sequence[tuple[int, np.ndarray]] = ()  # small arrays to write first, by offset
    outputs: Sequence[tuple[Sequence[int], DType]] = ()
    work: np.ndarray | None = None  # for each launch: its flops, how many of them are on bytes, and the bytes it moves
    metadata: Callable[[], Mapping[str, Any]] | None = None  # what a kernel's author says of this launch


class FailedCheck(Exception):
    """A `tl.check` failed in the launch of this number."""

    def __init__(self, launch: int, detail: int) -> None:
        super().__init__(launch, detail)
        self.launch, self.detail = launch, detail


class Context(ABC):
    """The memory that a table's runs write to. It serves one run at a time."""

    @abstractmethod
    def run(self, binding: Binding, inputs: Sequence[Any], written: Sequence[int] = ()) -> list[Any]:
        """Run every launch in order on contiguous arrays, and give the outputs. `written` inputs change in place."""

    def direct(self) -> tuple[memoryview, Callable[[], None]]:
        """Where a back end works `in_place`: words to fill in, with addresses for memories, and what runs them."""
        raise NotImplementedError


class Label(NamedTuple):
    kernel: str
    nodes: tuple[str, ...] = ()  # the ONNX nodes fused into the launch


class Processor(NamedTuple):
    kind: str
    number: int
    description: str
    architecture: str


class Table(ABC):
    """A fixed sequence of launches, with its code and weights on the device."""

    processor: Processor
    launches: Sequence[tuple[Any, int]]  # each one's kernel, which has its binary as `code`, and number of parameters
    labels: Sequence[Label] = ()  # set by its owner, for a listener

    @abstractmethod
    def context(self) -> Context: ...


class Watch(ABC):
    """One run of a table, as a listener follows it."""

    by_worker = False  # whether it wants `spans`

    @abstractmethod
    def launching(self, number: int) -> AbstractContextManager[object]:
        """A GPU's run enters this around each launch."""

    @abstractmethod
    def finish(self, times: np.ndarray, spans: np.ndarray | None = None) -> None:
        """Called once, however the run ends. The next run writes over the arrays.

        `times` has a row for each launch that ran: its start and end in nanoseconds, and how many workers shared it.
        `spans` is [worker, launch, 2]: when each worker began and ended its part, or zeros. The caller is worker 0.
        """


class Listener(ABC):
    @abstractmethod
    def watch(self, table: Table, binding: Binding | None) -> Watch | None:
        """Called by the thread that is about to run the table."""

    @abstractmethod
    def host_node(self, name: str, has_body: bool) -> AbstractContextManager[object]:
        """Entered around a node that runs in Python. One with a body runs tables of its own."""


class _Hook:
    listener: Listener | None = None


hook = _Hook()


def host_node(name: str, has_body: bool) -> AbstractContextManager[object]:
    return listener.host_node(name, has_body) if (listener := hook.listener) else nullcontext()


class Backend(ABC):
    description: str
    target: Target
    in_place = False  # whether it runs on the host's arrays where they are

    @abstractmethod
    def stages(self, function: ir.Function) -> dict[str, str]:
        """The text of each form that a function takes on its way to this device, by name."""

    @abstractmethod
    def compile(self, function: ir.Function) -> bytes:
        """A binary that `load` takes, here or in another process on the same target."""

    def compile_all(self, functions: Iterable[ir.Function], count: int) -> list[bytes]:
        """There are `count` of them. A back end may compile some while the rest are still being made."""
        return list(map(self.compile, functions))

    @abstractmethod
    def load(
        self,
        binaries: Sequence[bytes],
        launches: Sequence[tuple[int, int]],
        bases: Sequence[int],
        weights: np.ndarray,
        threads: int | None,
    ) -> Table:
        """`launches` gives each one's binary and number of parameters, and `bases` the base of every word."""

    def host_memory(self, size: int) -> np.ndarray:
        """Bytes to put the weights in."""
        return np.zeros(size, np.uint8)

    def workers(self, threads: int | None) -> int:
        """How many of the host's threads a run uses under this cap."""
        return 1

    def resident(self, value: object, strided: bool = False) -> Any:
        """`value` as an array with a `shape` and `dtype` that runs can use in place, if it is on the device."""
        return None


_module = functools.cache(memory_errors()(importlib.import_module))


def find_backend(name: str | None) -> Backend:
    """For the device of this name; without one, the device that TILEWORK_DEVICE names, or else the CPU."""
    name = name or os.environ.get("TILEWORK_DEVICE") or "cpu"
    device = None if name == "cpu" else tilework.runtime.device(name)
    if device is None or device.kind == "cpu":
        backend: Backend = _module("tilework.backends.cpu.backend").open_backend()
    else:
        backend = _module("tilework.backends.gpu.backend").open_backend(device)
    return backend
