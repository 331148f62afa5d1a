"""Launches a kernel from Python: specialises it on its arguments, then compiles or interprets it."""

import ast
import inspect
import math
import operator
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.errors import InputError
from tilework.language.arrays import StridedArray
from tilework.language.context import builder
from tilework.language.reads import Reads, recording_reads
from tilework.language.source import Source
from tilework.language.tiles import Tile
from tilework.runtime.backend import (
    FIRST_TENSOR,
    LAUNCH_HEADER,
    NO_BASE,
    Backend,
    Binding,
    FailedCheck,
    Table,
    find_backend,
)
from tilework.tile import ir
from tilework.tile.interpreter import interpret
from tilework.tile.printer import to_text

Tracer = Callable[[Callable[[], dict[str, Any]], Sequence[int | None]], ir.Function]
_SIZE_RANGE = (0, 2**48)
_UNKNOWN_COST = 1 << 40
_NO_WEIGHTS = np.zeros(0, np.uint8)


@dataclass(frozen=True)
class _ArrayKind:
    dtype: DType
    rank: int
    unit_stride: bool
    group: int

    def declare(self, name: str) -> StridedArray:
        def scalars(count: int, known: ir.Interval | None = None) -> list[Tile]:
            return [Tile(builder().scalar_parameter(ir.INDEX, known)) for _ in range(count)]

        memory = builder().memory_parameter(name, self.group)
        (offset,), shape, strides = scalars(1), scalars(self.rank, _SIZE_RANGE), scalars(self.rank)
        return StridedArray(memory, self.dtype, shape, [*strides[:-1], 1] if self.unit_stride else strides, offset)


@dataclass(frozen=True)
class _ScalarKind:
    dtype: DType

    def declare(self, name: str) -> Tile:
        return Tile(builder().scalar_parameter(self.dtype))


@dataclass(frozen=True)
class _ConstantKind:
    value: Hashable
    spelling: str  # tells apart what compares equal: 1, 1.0 and True, or the two zeros

    def declare(self, name: str) -> Any:
        return self.value


@dataclass
class _Specialisation:
    function: ir.Function
    reads: Reads
    written: set[str]
    tables: dict[Backend, Table] = field(default_factory=dict)

    def run(self, backend: Backend, grid: Sequence[int], values: list[Any]) -> int | None:
        """A launch is a table of one step, whose inputs are the arrays. Returns the detail of a failed check."""
        memories = [x for x in self.function.parameters if isinstance(x, ir.Memory)]
        if backend not in self.tables:
            bases = [FIRST_TENSOR + memories.index(x) if x in memories else NO_BASE for x in self.function.parameters]
            binaries, launches = [backend.compile(self.function)], [(0, len(bases))]
            self.tables[backend] = backend.load(
                binaries, launches, [NO_BASE] * LAUNCH_HEADER + bases, _NO_WEIGHTS, None
            )
        words = [int.from_bytes(x.tobytes(), "little") if isinstance(x, np.generic) else 0 for x in values]
        binding = Binding(np.array([*grid, _UNKNOWN_COST, *words], np.uint64).view(np.int64))
        written = [at for at, memory in enumerate(memories) if memory.name in self.written]
        try:
            self.tables[backend].context().run(binding, [x for x in values if not isinstance(x, np.generic)], written)
        except FailedCheck as failure:
            return failure.detail
        return None


class Launcher:
    def __init__(self, function: Callable[..., Any], trace: Tracer, source: Source) -> None:
        self._name, self._signature = function.__name__, inspect.signature(function)
        self._trace, self._source = trace, source
        self._constants: set[str] | None = None
        self._specialisations: dict[Hashable, _Specialisation] = {}

    def launch(self, grid: Sequence[int], /, *arguments: Any, **keywords: Any) -> None:
        try:
            bound = self._signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise InputError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        sizes = _check_grid(grid)
        kinds, values = self._describe(bound.arguments)
        kernel = self._specialise(kinds)
        for name in kernel.written:
            if not bound.arguments[name].flags.writeable:
                raise InputError(f"{self._name} writes to '{name}', but that array is read-only")
        if os.environ.get("TILEWORK_INTERPRET", "0") not in ("", "0"):
            failure = interpret(kernel.function, sizes, values)
        else:
            failure = kernel.run(find_backend(None), sizes, values)
        if failure is not None:
            raise InputError(f"a check in {self._name} failed, reporting {failure}")

    def _describe(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
        """What the code depends on, by argument name, and the values of the compiled function's parameters."""
        if self._constants is None:
            self._constants = _constant_parameters(self._source.tree)
        kinds: dict[str, Any] = {}
        values: list[Any] = []
        groups = _overlap_groups({name: x for name, x in arguments.items() if isinstance(x, np.ndarray)})
        for name, x in arguments.items():
            if name in self._constants or x is None:
                kinds[name] = _ConstantKind(_hashable(name, x), repr(x))
            elif isinstance(x, np.ndarray):
                if x.dtype not in dtypes.SUPPORTED or not x.flags.aligned or any(s % x.itemsize for s in x.strides):
                    raise InputError(f"argument '{name}' must be an aligned array of plain numbers, not of {x.dtype}")
                memory, offset = _bytes_under(np.asarray(x))
                strides = [stride // x.itemsize for stride in x.strides]
                kinds[name] = _ArrayKind(x.dtype, x.ndim, strides[-1:] == [1], groups[name])
                values += [memory, *map(np.int64, (offset, *x.shape, *strides))]
            else:
                values.append(_scalar(name, x))
                kinds[name] = _ScalarKind(values[-1].dtype)
        return kinds, values

    def _specialise(self, kinds: dict[str, Any]) -> _Specialisation:
        key = tuple(kinds.values())
        earlier = self._specialisations.get(key)
        if earlier and earlier.reads.surely_unchanged():
            return earlier
        with recording_reads() as reads:
            reads.note_value(tuple(kind.value for kind in key if isinstance(kind, _ConstantKind)))
            function = self._trace(lambda: {n: kind.declare(n) for n, kind in kinds.items()}, [None] * ir.GRID_AXES)
        stored = {op.access.memory for op in function.body.walk() if isinstance(op, ir.Store)}
        written = {memory.name for memory in stored if memory.scratch_bytes is None}
        tables = earlier.tables if earlier and to_text(earlier.function) == to_text(function) else {}
        fresh = self._specialisations[key] = _Specialisation(function, reads, written, tables)
        return fresh


def _constant_parameters(tree: ast.FunctionDef) -> set[str]:
    parameters = [*tree.args.posonlyargs, *tree.args.args, *tree.args.kwonlyargs]
    return {p.arg for p in parameters if p.annotation and ast.unparse(p.annotation).strip("'").endswith("constexpr")}


def _check_grid(grid: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, grid))
    except TypeError:
        sizes = ()
    if not 1 <= len(sizes) <= ir.GRID_AXES or min(sizes) < 0 or max(*sizes, math.prod(sizes)) > ir.MAX_PROGRAMS:
        raise InputError(f"a grid is a tuple of 1 to 3 sizes, with at most {ir.MAX_PROGRAMS} programs, not {grid!r}")
    return sizes + (1,) * (ir.GRID_AXES - len(sizes))


def _hashable(name: str, x: Any) -> Hashable:
    if isinstance(x, list) or type(x) is tuple:  # a named tuple keeps its names
        return tuple(_hashable(name, item) for item in x)
    try:
        hash(x)
    except TypeError as error:
        raise InputError(f"argument '{name}' is a constexpr, so it must be hashable ({error})") from None
    value: Hashable = x
    return value


def _scalar(name: str, x: Any) -> np.generic:
    if isinstance(x, np.generic) and x.dtype in dtypes.SUPPORTED:
        return x
    if isinstance(x, bool | float) or (isinstance(x, int) and -(2**63) <= x < 2**63):
        with np.errstate(over="ignore"):
            return np.bool_(x) if isinstance(x, bool) else np.float32(x) if isinstance(x, float) else np.int64(x)
    raise InputError(f"argument '{name}' must be a NumPy array or a number that fits in 64 bits, not {x!r:.60}")


def _overlap_groups(arrays: dict[str, np.ndarray]) -> dict[str, int]:
    """A number for each array, the same for any two that may share memory."""
    groups: dict[str, int] = {}
    for number, (name, x) in enumerate(arrays.items()):
        touched = {group for other, group in groups.items() if np.may_share_memory(x, arrays[other])}
        groups = {other: number if group in touched else group for other, group in groups.items()} | {name: number}
    return groups


def _bytes_under(x: np.ndarray) -> tuple[np.ndarray, int]:
    """The bytes from an array's lowest element to its highest, and the element offset of its first."""
    if x.flags.c_contiguous:
        return x.reshape(-1).view(np.uint8), 0
    reaches = [(size - 1) * stride // x.itemsize for size, stride in zip(x.shape, x.strides, strict=True)]
    forward = x[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in x.strides)]
    run = np.lib.stride_tricks.as_strided(forward, (sum(map(abs, reaches)) + 1,), (x.itemsize,))
    return run.view(np.uint8), -sum(reach for reach in reaches if reach < 0)
