"""One launch of a kernel, with its grid and arguments checked and its code chosen."""

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilework.core.errors import InputError
from tilework.language.arguments import Arguments
from tilework.language.compiled import CompiledKernel
from tilework.language.messages import Messages
from tilework.language.reads import Reads
from tilework.runtime.backend import Backend, FailedCheck
from tilework.tile import ir
from tilework.tile.interpreter import interpret

Grid: TypeAlias = Sequence[Any] | Callable[[dict[str, Any]], Sequence[Any]]
# The options that a Triton launch takes beside the kernel's parameters. Only those in `Hints` act.
OPTIONS = (
    *("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "launch_pdl", "launch_cooperative_grid"),
    *("waves_per_eu", "matrix_instr_nonkdim", "kpack", "debug", "sanitize_overflow"),
)


class Hints(NamedTuple):
    """The launch options that shape a GPU's code. A CPU ignores them."""

    num_warps: int | None = None
    num_stages: int | None = None

    @staticmethod
    def among(keywords: Mapping[str, Any]) -> "Hints":
        """Pick them from a launch's keywords. In Triton no stages and one stage are the same."""
        found = {name: keywords[name] for name in Hints._fields if keywords.get(name) is not None}
        for name, value in found.items():
            least = int(name == "num_warps")
            if not isinstance(value, numbers.Integral) or value < least:
                raise InputError(f"{name} must be an integer of at least {least}, not {value!r}")
        return Hints(**{name: max(int(value), 1) for name, value in found.items()})


def settings() -> dict[str, str | None]:
    """Return the environment variables that decide where a launch runs."""
    return {name: os.environ.get(name) for name in ("TILEWORK_DEVICE", "TILEWORK_CPU", "TILEWORK_INTERPRET")}


def is_interpreting() -> bool:
    """Whether TILEWORK_INTERPRET asks for launches to run in the NumPy interpreter."""
    return os.environ.get("TILEWORK_INTERPRET", "0") not in ("", "0")


@dataclass
class Specialisation:
    """A kernel's IR for one combination of argument kinds, and its compiled code for each device."""

    function: ir.Function
    reads: Reads
    messages: Messages
    written: set[str]  # the names of the arrays that it writes
    compiled: dict[Backend, CompiledKernel] = field(default_factory=dict)


@dataclass(frozen=True)
class Launch:
    """A launch that is ready to run, as often as wanted."""

    grid: tuple[int, ...]
    arguments: Arguments
    specialisation: Specialisation
    compiled: CompiledKernel
    metadata: Callable[[], Any] | None  # for the profiler's hook

    def run(self) -> None:
        """Run the kernel and wait for it, then print its output. Raises InputError if a check failed."""
        function, messages = self.specialisation.function, self.specialisation.messages
        values = self.arguments.values + ([messages.empty_log()] if messages.log else [])
        try:
            if not is_interpreting():
                self.compiled._run(self.grid, values, self.metadata)
            elif not all(isinstance(x, np.ndarray) for x in self.arguments.arrays.values()):
                raise InputError("TILEWORK_INTERPRET is set, and the interpreter cannot reach arrays on a GPU")
            elif (detail := interpret(function, self.grid, values)) is not None:
                raise FailedCheck(0, detail)
        except FailedCheck as failure:
            raise InputError(messages.failure(function.name, failure.detail, self.grid)) from None
        finally:
            for line in messages.lines(values[-1], self.grid) if messages.log else ():
                print(line)
