"""Launches a kernel from Python: specialises it on its arguments, then compiles or interprets it."""

import functools
import inspect
import math
import operator
import os
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import CompileError, InputError
from tilework.core.forks import cached_property
from tilework.language.arguments import Arguments, ConstantKind, Kind, TupleKind, annotations
from tilework.language.compiled import CompiledKernel
from tilework.language.context import builder, setting
from tilework.language.debug import Messages, current_messages
from tilework.language.reads import Reads, current_reads
from tilework.language.shortcut import OPTIONS, Shortcut, make_shortcut, settings
from tilework.language.source import Source
from tilework.runtime.backend import Backend, FailedCheck
from tilework.tile import ir
from tilework.tile.interpreter import interpret
from tilework.tile.printer import to_text

Tracer = Callable[[Callable[[], dict[str, Any]], Sequence[int | None]], ir.Function]
Grid: TypeAlias = Sequence[Any] | Callable[[dict[str, Any]], Sequence[Any]]
_MOST_SHORTCUTS = 8
# While a user's operator is defined, this is offered each launch, and says whether it has taken it.
recorder: ContextVar[Callable[["Launcher", Any, dict[str, Any]], bool] | None] = ContextVar("recorder", default=None)


def is_interpreting() -> bool:
    return os.environ.get("TILEWORK_INTERPRET", "0") not in ("", "0")


@dataclass
class Specialisation:
    function: ir.Function
    reads: Reads
    messages: Messages
    written: set[str]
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


class Launcher:
    def __init__(self, kernel: Any, function: Callable[..., Any], trace: Tracer, source: Source) -> None:
        self.name, self.signature = function.__name__, inspect.signature(function)
        self.kernel, self.trace, self.source = kernel, trace, source
        self._specialisations: dict[Hashable, Specialisation] = {}
        self._shortcuts: dict[Hashable, tuple[Specialisation | None, Shortcut | None]] = {}
        self._recent: list[Shortcut] = []

    @cached_property
    def annotations(self) -> dict[str, Any]:
        return annotations(self.source.tree)

    def launch(self, grid: Grid, /, *arguments: Any, **keywords: Any) -> Any:
        for shortcut in self._recent:
            try:
                if compiled := shortcut(grid, *arguments, **keywords):
                    return compiled
            except TypeError:  # what is wrong with the call is found again below, and explained
                break
        given = self.bind(arguments, keywords)
        try:
            if (record := recorder.get()) and record(self, grid, given):
                return None
            launch = self.prepare(grid, given)
            launch.run()
        except CompileError as error:
            raise error.with_traceback(None) from None  # it names the kernel's lines, and the compiler's are no help
        if launch.arguments.backend.in_place and not is_interpreting():
            self._remember(launch, given)
        return launch.compiled

    def bind(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        """Every parameter's value by name. Triton's launch options are dropped, unless the kernel takes them."""
        wanted = {name: x for name, x in keywords.items() if name in self.signature.parameters or name not in OPTIONS}
        try:
            bound = self.signature.bind(*arguments, **wanted)
        except TypeError as error:
            raise InputError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        return bound.arguments

    def prepare(self, grid: Grid, given: dict[str, Any]) -> Launch:
        sizes = _check_grid(grid(dict(given)) if callable(grid) else grid)
        arguments = Arguments(given, self.annotations)
        found = self._specialise(arguments.kinds)
        for name in found.written & arguments.arrays.keys():
            if isinstance(arguments.arrays[name], np.ndarray) and not arguments.arrays[name].flags.writeable:
                raise InputError(f"{self.name} writes to '{name}', but that array is read-only")
        if arguments.backend not in found.compiled:
            found.compiled[arguments.backend] = CompiledKernel(found.function, arguments.backend)
        compiled, describe = found.compiled[arguments.backend], self.kernel._launch_metadata
        metadata = describe and functools.partial(describe, sizes, compiled, given)
        return Launch(sizes, arguments, found, compiled, metadata)

    def _specialise(self, kinds: dict[str, Kind]) -> Specialisation:
        def declare() -> dict[str, Any]:
            builder().integer = dtypes.int32
            return {name: kind.declare(name) for name, kind in kinds.items()}

        key = tuple(kinds.values())
        earlier = self._specialisations.get(key)
        if earlier and earlier.reads.surely_unchanged():
            return earlier
        with setting(current_reads, Reads()) as reads, setting(current_messages, Messages()) as messages:
            reads.note_value(_constants(key))
            function = self.trace(declare, [None] * ir.GRID_AXES)
        written = {memory.name for memory in function.written() if memory.scratch_bytes is None}
        compiled = earlier.compiled if earlier and to_text(earlier.function) == to_text(function) else {}
        fresh = self._specialisations[key] = Specialisation(function, reads, messages, written, compiled)
        return fresh

    def _remember(self, launch: Launch, given: dict[str, Any]) -> None:
        """A launch like this one may skip all of the above. The first time only counts, as many are never repeated."""
        layouts = [x.flags.c_contiguous for x in launch.arguments.arrays.values()]
        key = launch.compiled, *map(type, given.values()), *layouts, *settings()
        if key not in self._shortcuts:
            self._shortcuts[key] = None, None
            return
        specialisation, shortcut = self._shortcuts[key]
        others = [each for each in self._recent if each is not shortcut]
        if specialisation is not launch.specialisation or shortcut is None:
            shortcut = make_shortcut(self.signature, given, launch)
            self._shortcuts[key] = launch.specialisation, shortcut
        self._recent = [shortcut, *others][:_MOST_SHORTCUTS] if shortcut else others


def _constants(kinds: Sequence[Kind]) -> tuple[Any, ...]:
    own = [kind.value for kind in kinds if isinstance(kind, ConstantKind)]
    return *own, *(_constants(kind.items) for kind in kinds if isinstance(kind, TupleKind))


def _check_grid(grid: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, grid))
    except TypeError:
        sizes = ()
    if not 1 <= len(sizes) <= ir.GRID_AXES or min(sizes) < 0 or max(*sizes, math.prod(sizes)) > ir.MAX_PROGRAMS:
        raise InputError(f"a grid is a tuple of 1 to 3 sizes, with at most {ir.MAX_PROGRAMS} programs, not {grid!r}")
    return sizes + (1,) * (ir.GRID_AXES - len(sizes))
