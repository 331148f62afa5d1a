"""A launch of a user's kernel as a step of the plan.

The kernel sees plain row-major arrays. If it writes only one, and only by storing, that one is the step's `out`, and
so takes an epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tilework.core import dtypes, symbolic
from tilework.core.dtypes import DType
from tilework.core.errors import ModelError
from tilework.core.forks import cached_property
from tilework.core.symbolic import Shape, Size, Symbolic
from tilework.engine.formulas import Formula, Job
from tilework.engine.steps import Step, Steps
from tilework.graph import nodes
from tilework.language.arguments import CONSTANT, is_always_constant, scalar_value
from tilework.language.arrays import Array, Index, Region, row_major
from tilework.language.compiled import program_cost
from tilework.language.context import builder
from tilework.language.descriptors import Described
from tilework.language.launch import Launcher
from tilework.language.tiles import Tile, as_tile, value_of
from tilework.tile import ir

_MOST_CYCLES = 1 << 16  # a program that may take longer counts as this, which is enough to have it shared out


class ArrayArgument(NamedTuple):
    """Arguments with one `number` are views of one tensor."""

    number: int
    dtype: DType
    shape: Shape


class UserLaunch:
    def __init__(self, launcher: Launcher, grid: Shape, given: dict[str, Any], filled: Sequence[bool]) -> None:
        """`filled` says for each tensor whether it has contents before the launch, and so is an operand of its node."""
        self.grid, self.filled = grid, filled
        self._launcher, self._given = launcher, given
        arrays = [x for x in given.values() if isinstance(x, ArrayArgument)]
        self.tensors = {x.number: x for x in arrays}
        sizes = [*given.values(), *(size for x in arrays for size in x.shape)]
        self.sizes = tuple(dict.fromkeys(size for size in sizes if isinstance(size, Symbolic)))
        self.results: WeakKeyDictionary[Steps, dict[tuple[Formula, ...], dict[int, Formula]]] = WeakKeyDictionary()
        self._try_out()

    def _try_out(self) -> None:
        """Trace the kernel once, to see how it uses each tensor."""
        memories: list[ir.Memory] = []
        made: list[tuple[int, Array]] = []

        def array(x: ArrayArgument, shape: list[Index]) -> Array:
            made.append((x.number, row_major(memories[x.number], x.dtype, shape)))
            return made[-1][1]

        def declare() -> dict[str, Any]:
            memories.extend(builder().memory_parameter(str(number), number) for number in range(len(self.filled)))
            return self._arguments([Tile(builder().scalar_parameter(ir.INDEX)) for _ in self.sizes], array)

        function = self._launcher.trace(declare, [None] * ir.GRID_AXES)
        self.cost = symbolic.product(self.grid) * min(program_cost(function.body), _MOST_CYCLES)
        self.written = [number for number, memory in enumerate(memories) if memory in function.written()]
        accesses = [op for op in function.body.walk() if isinstance(op, ir.Load | ir.Store | ir.Atomic)]
        for number, memory in enumerate(memories):
            if (
                not self.filled[number]
                and number not in self.written
                and any(op.access.memory is memory for op in accesses)
            ):
                raise ModelError(f"{function.name} reads a tensor that no kernel has written")
        self.fused: int | None = None
        if len(self.written) == 1 and not self.filled[number := self.written[0]]:
            own = [op for op in accesses if op.access.memory is memories[number]]
            views = [array for at, array in made if at == number]
            if len(views) == 1 and all(isinstance(op, ir.Store) and op.access.dtype == views[0].dtype for op in own):
                self.fused, self._by_pointer = number, "_flat" in vars(views[0])

    @property
    def out_shape(self) -> Shape:
        assert self.fused is not None
        shape = self.tensors[self.fused].shape
        return (symbolic.product(shape),) if self._by_pointer else shape

    def arrange(self, declared: dict[str, Any]) -> dict[str, Any]:
        """The kernel's arguments from the step's."""

        def array(x: ArrayArgument, shape: list[Index]) -> Array:
            if x.number == self.fused:
                return _Addressable(declared["out"], shape) if self._by_pointer else declared["out"]
            # The plan's array is plain memory, which a load from it names. That load is never used, so it is dropped.
            load = value_of(declared["tensors"][x.number].load([0]))
            assert isinstance(load, ir.Load)
            return row_major(load.access.memory, x.dtype, shape)

        return self._arguments(declared["sizes"], array)

    @cached_property
    def kernel(self) -> Any:
        return self._launcher.kernel._arranged(self.arrange)

    def _arguments(
        self, sizes: Sequence[Index], array: Callable[[ArrayArgument, list[Index]], Array]
    ) -> dict[str, Any]:
        builder().integer = dtypes.int32
        known: dict[Size, Index] = dict(zip(self.sizes, sizes, strict=True))

        def argument(name: str, x: Any) -> Any:
            annotation = self._launcher.annotations.get(name)
            if isinstance(x, ArrayArgument):
                return array(x, [size if isinstance(size, int) else known[size] for size in x.shape])
            if isinstance(x, Symbolic) and annotation is CONSTANT:
                raise ModelError(f"{name} is a constexpr, but {x} depends on a named dimension; fix that with shapes=")
            if annotation is CONSTANT or is_always_constant(x):
                return x
            return (
                as_tile(known[x], annotation) if isinstance(x, Symbolic) else as_tile(scalar_value(name, x, annotation))
            )

        return {name: argument(name, x) for name, x in self._given.items()}


class _Checked(Array):
    """A step's `out`, of one axis, behind pointers. Its epilogue reads other tensors, so offsets must stay inside."""

    def __init__(self, out: Array) -> None:
        super().__init__(out.dtype, out.shape)
        self._out = out

    @cached_property
    def _flat(self) -> Array:
        return self

    def _write(self, region: Region, value: Tile) -> None:
        inside = ir.Bound(value_of(region.indices[0]), value_of(self.shape[0], ir.INDEX))
        self._out._write(Region(region.indices, (*region.bounds, inside)), value)


class _Addressable(Described):
    def __init__(self, out: Array, shape: list[Index]) -> None:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        super().__init__(_Checked(out).pointer(), shape, strides)

    @cached_property
    def _flat(self) -> Array:
        return self._base.array


def select_custom(steps: Steps, node: nodes.Custom, *operands: Formula) -> Formula:
    """The nodes of one launch share its step."""
    launch: UserLaunch = node.launch
    known = launch.results.setdefault(steps, {})
    if operands not in known:
        known[operands] = _add_step(steps, launch, operands, node.origin)
    return known[operands][node.number].reshape(node.shape)


def _add_step(
    steps: Steps, launch: UserLaunch, operands: Sequence[Formula], origin: tuple[str, ...]
) -> dict[int, Formula]:
    remaining = iter(operands)
    tensors: list[Formula | None] = []
    for number, x in launch.tensors.items():
        flat = Formula.number(0, x.dtype, (symbolic.product(x.shape),))
        before = steps.reshape(next(remaining), flat.shape) if launch.filled[number] else None
        if before is not None and number not in launch.written:
            tensors.append(steps.row_major(before))
        else:
            tensors.append(None if number == launch.fused else steps.temporary(flat))
        if before is not None and number in launch.written:  # the kernel changes a copy
            steps.store(before, tensors[-1])  # type: ignore[arg-type]
    arguments = {"tensors": tuple(tensors), "sizes": launch.sizes}
    if launch.fused is None:
        steps.all.append(Step(launch.kernel, arguments, launch.grid, launch.cost, origin))
        return {number: x for number, x in enumerate(tensors) if x is not None}
    dtype = launch.tensors[launch.fused].dtype
    job = Job(launch.kernel, arguments, launch.grid, dtype, launch.out_shape, launch.cost, origin)
    return {launch.fused: Formula.of(job, dtype, job.shape)}
