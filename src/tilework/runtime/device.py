"""The interface between the compiler and a device."""

import functools
import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilework.core.errors import DeviceError
from tilework.core.target import Target
from tilework.tile import ir

LAUNCH_HEADER = ir.GRID_AXES + 1  # a launch's words start with its grid and its cost
_BACK_ENDS = {"cpu": "tilework.backends.cpu.device"}


class Buffer(ABC):
    """Memory on a device, which lives as long as this object."""

    address: int
    size: int

    @abstractmethod
    def write(self, offset: int, data: np.ndarray) -> None: ...

    @abstractmethod
    def read(self) -> np.ndarray:
        """The contents as bytes, valid until the buffer changes."""


class Program(ABC):  # noqa: B024  What it holds is its back end's affair.
    """A loaded kernel, whose code lives as long as this object."""


@dataclass(frozen=True)
class Failure:
    """A `tl.check` failed in the launch of this number."""

    launch: int
    detail: int


class CommandList(ABC):
    """A fixed sequence of programs that can be run again and again, by one thread at a time."""

    @abstractmethod
    def run(self, words: np.ndarray) -> Failure | None:
        """Run every launch in order, stopping at a failure.

        `words` is int64. It holds, launch after launch: the grid, a rough cost in processor cycles, and one word
        for each parameter, which is a memory's address or a scalar's bits.
        """


class Device(ABC):
    name: str
    target: Target

    @abstractmethod
    def compile(self, function: ir.Function) -> bytes:
        """A binary that `load` takes, here or in another process on the same target."""

    @abstractmethod
    def load(self, binary: bytes) -> Program: ...

    @abstractmethod
    def allocate(self, size: int) -> Buffer: ...

    @abstractmethod
    def command_list(self, launches: Sequence[tuple[Program, int]], threads: int | None) -> CommandList:
        """`launches` gives each program with the number of its parameters. `threads` caps a CPU's workers."""

    @abstractmethod
    def launch(self, program: Program, grid: Sequence[int], arguments: Sequence[Any]) -> int | None:
        """Run one program on host arrays and NumPy scalars. Returns the detail of a failed check, or None."""

    @abstractmethod
    def workers(self, threads: int | None) -> int:
        """How many programs can run at once under this cap."""


def find_device(name: str | None) -> Device:
    """The device of this name; without one, the one that TILEWORK_DEVICE names, or else the CPU."""
    name = name or os.environ.get("TILEWORK_DEVICE") or "cpu"
    kind = "cpu" if name == "auto" else name
    if not isinstance(kind, str) or kind not in _BACK_ENDS:
        raise DeviceError(f"there is no back end for the device {name!r}; there is: {', '.join(_BACK_ENDS)}")
    device: Device = _opener(kind)()
    return device


@functools.cache
def _opener(kind: str) -> Any:
    return importlib.import_module(_BACK_ENDS[kind]).open_device
