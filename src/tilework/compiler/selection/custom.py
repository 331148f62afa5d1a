"""The specification of a kernel that a custom operator launches.

The kernel sees plain row-major arrays. If it writes only one, and only by storing, that one is the launch's `out`, and
so takes an epilogue. The configurations of an `@autotune` kernel are the specification's candidates.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from tilework.compiler.dataflow import Dataflow, temporary
from tilework.compiler.expressions import Expr
from tilework.compiler.selection.spec import Candidate, KernelSpec
from tilework.core import dtypes, symbolic
from tilework.core.dtypes import DType
from tilework.core.errors import ModelError
from tilework.core.options import CompileOptions, Configuration
from tilework.core.symbolic import Shape, Size, Symbolic
from tilework.core.target import GRID_AXES, GpuTarget, Target
from tilework.graph import nodes
from tilework.language.arguments import CONSTANT, is_always_constant, scalar_value
from tilework.language.arrays import Array, Index, Region
from tilework.language.compiled import program_cost
from tilework.language.context import builder
from tilework.language.descriptors import Described
from tilework.language.jit import Kernel, trace
from tilework.language.launch import Hints
from tilework.language.strided import row_major
from tilework.language.tiles import Tile, as_tile, value_of
from tilework.system.forks import cached_property
from tilework.tile import ir
from tilework.tile.printer import to_text

if TYPE_CHECKING:
    from tilework.language.tuning import Autotuner, Config

METHOD = "custom"  # of a plain launch; an autotuned one adds its kernel's name, as in "custom.swish"
_OPERATIONS_PER_CYCLE = 16  # a rough estimate, which only orders the layers to tune
_MOST_CYCLES = 1 << 16  # a program that may take longer counts as this, which is enough to have it shared out


def is_autotuned_method(method: str) -> bool:
    """Whether a method's name is that of an `@autotune` kernel's launch."""
    return method.startswith(f"{METHOD}.")


class ArrayArgument(NamedTuple):
    """A tensor that is passed to a user's kernel. Arguments with one `number` are views of one tensor."""

    number: int
    dtype: DType
    shape: Shape


class TracedLaunch:
    """A user's launch under one configuration, with what tracing its kernel shows of how it uses each tensor."""

    def __init__(self, kernel: Kernel[..., Any], grid: Shape, given: dict[str, Any], filled: Sequence[bool]) -> None:
        """Trace a launch.

        `filled` says for each tensor whether it has contents before the launch, and so is an operand of its node.
        """
        self.grid, self.filled = grid, filled
        self.config: Config | None = None  # of its `@autotune`
        self.settings: Configuration = {}  # that configuration as tuning records and bindings spell it
        self.options: Configuration = {}  # its `num_warps` and `num_stages`, unchecked, since a CPU ignores them
        self._kernels: dict[Hints, Any] = {}
        self._launched, self._given = kernel, given
        arrays = [x for x in given.values() if isinstance(x, ArrayArgument)]
        self.tensors = {x.number: x for x in arrays}
        sizes = [*given.values(), *(size for x in arrays for size in x.shape)]
        self.sizes = tuple(dict.fromkeys(size for size in sizes if isinstance(size, Symbolic)))
        self._trace()

    def _trace(self) -> None:
        """Trace the kernel once, to see how it uses each tensor."""
        memories: list[ir.Memory] = []
        made: list[tuple[int, Array]] = []

        def array(x: ArrayArgument, shape: list[Index]) -> Array:
            made.append((x.number, row_major(memories[x.number], x.dtype, shape)))
            return made[-1][1]

        def declare() -> dict[str, Any]:
            memories.extend(builder().memory_parameter(str(number), number) for number in range(len(self.filled)))
            return self._arguments([Tile(builder().scalar_parameter(ir.INDEX)) for _ in self.sizes], array)

        function = self._function = trace(self._launched, declare, [None] * GRID_AXES)
        self.cost = symbolic.product(self.grid) * min(program_cost(function.body), _MOST_CYCLES)
        self.written = [number for number, memory in enumerate(memories) if memory in function.written()]
        self.by_pointer = {number for number, array in made if "_flat" in vars(array)}  # not only as arrays
        accesses = [op for op in function.body.walk() if isinstance(op, ir.Load | ir.Store | ir.Atomic)]
        for number, memory in enumerate(memories):
            if (
                not self.filled[number]
                and number not in self.written
                and any(op.access.memory is memory for op in accesses)
            ):
                raise ModelError(f"{function.name} reads a tensor that no kernel has written")
        first = {op.access.memory: op for op in reversed(accesses)}
        new = [first[memories[number]] for number in self.written if not self.filled[number]]
        self.reads_unfilled = not all(isinstance(op, ir.Store) for op in new)  # as a sum into its result does
        self.fused: int | None = None  # the tensor that is the launch's `out`
        if len(self.written) == 1 and not self.filled[number := self.written[0]]:
            own = [op for op in accesses if op.access.memory is memories[number]]
            views = [array for at, array in made if at == number]
            if len(views) == 1 and all(isinstance(op, ir.Store) and op.access.dtype == views[0].dtype for op in own):
                self.fused = number

    @cached_property
    def digest(self) -> str:
        """A hash of the launch's code, grid and tensors."""
        parts = to_text(self._function), self.grid, self.tensors, self.sizes, self.filled
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    @property
    def out_shape(self) -> Shape:
        """The shape of the launch's `out`, which is flat if the kernel addresses it by pointers."""
        assert self.fused is not None
        shape = self.tensors[self.fused].shape
        return (symbolic.product(shape),) if self.fused in self.by_pointer else shape

    def arrange(self, declared: dict[str, Any]) -> dict[str, Any]:
        """Make the arguments of the user's kernel from those that the plan passes."""

        def array(x: ArrayArgument, shape: list[Index]) -> Array:
            if x.number == self.fused:
                return _Addressable(declared["out"], shape) if self.fused in self.by_pointer else declared["out"]
            # The plan's array is plain memory, which a load from it names. That load is never used, so it is dropped.
            load = value_of(declared["tensors"][x.number].load([0]))
            assert isinstance(load, ir.Load)
            return row_major(load.access.memory, x.dtype, shape)

        return self._arguments(declared["sizes"], array)

    def kernel(self, target: Target) -> Any:
        """The user's kernel, adapted to take the arguments that the plan passes."""
        hints = Hints.among(self.options) if isinstance(target, GpuTarget) else Hints()
        if hints not in self._kernels:
            self._kernels[hints] = self._launched._arranged(self.arrange, hints)
        return self._kernels[hints]

    def _arguments(
        self, sizes: Sequence[Index], array: Callable[[ArrayArgument, list[Index]], Array]
    ) -> dict[str, Any]:
        """The kernel's arguments while it is traced, given its symbolic sizes and a maker of its arrays."""
        builder().integer = dtypes.int32
        known: dict[Size, Index] = dict(zip(self.sizes, sizes, strict=True))

        def argument(name: str, x: Any) -> Any:
            annotation = self._launched._annotations.get(name)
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


class UserLaunch:
    """A launch that a custom operator made. If autotuned, it is traced once for each configuration.

    All its traces take the same tensors, and write the same ones of them.
    """

    def __init__(
        self, traces: Sequence[TracedLaunch], method: str = METHOD, autotuner: Autotuner | None = None
    ) -> None:
        self.traces, self.method, self.autotuner = traces, method, autotuner
        self.results: WeakKeyDictionary[Dataflow, dict[tuple[Expr, ...], dict[int, Expr]]] = WeakKeyDictionary()

    @property
    def operations(self) -> Size:
        """A rough count of the launch's arithmetic operations."""
        return self.traces[0].cost * _OPERATIONS_PER_CYCLE

    @cached_property
    def fingerprint(self) -> tuple[object, ...]:
        """What a tuning record depends on, so that it goes stale when the kernel or its configurations change."""
        return self.method, [(each.settings, each.digest) for each in self.traces]

    def trace_for(self, settings: Configuration) -> TracedLaunch:
        return next(each for each in self.traces if each.settings == settings)

    def user_config(self, settings: Configuration) -> Config:
        """The `tilework.Config` that a candidate came from."""
        config = self.trace_for(settings).config
        assert config is not None
        return config


class _Checked(Array):
    """A launch's `out` as one axis, for pointers. Its epilogue reads other tensors, so offsets must stay inside."""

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
    """A launch's `out` in the user's shape, on which pointer arithmetic works."""

    def __init__(self, out: Array, shape: list[Index]) -> None:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        super().__init__(_Checked(out).pointer(), shape, strides)

    @cached_property
    def _flat(self) -> Array:
        return self._base.array


class CustomKernel(KernelSpec[nodes.Custom, Target]):
    """The specification of a launch in a custom operator.

    It has a node for each tensor that it writes, and they share one call.
    """

    method = METHOD
    takes_only_candidates = True

    def __init__(self, node: nodes.Custom, operands: Sequence[Expr], target: Target, options: CompileOptions) -> None:
        super().__init__(node, operands, target, options)
        self._launch: UserLaunch = node.launch
        self.method = self._launch.method

    def candidates(self) -> list[Candidate]:
        """The configurations in the user's order, since nothing estimates their cost."""
        return [Candidate(self.method, each.settings, rank) for rank, each in enumerate(self._launch.traces)]

    def call(self, flow: Dataflow, config: Configuration) -> Expr:
        known, operands = self._launch.results.setdefault(flow, {}), tuple(self.operands)
        if operands not in known:
            known[operands] = _call(flow, self._launch.trace_for(config), operands)
        return known[operands][self.node.number].reshape(self.node.shape)


def _call(flow: Dataflow, launch: TracedLaunch, operands: Sequence[Expr]) -> dict[int, Expr]:
    """Call a user's kernel. Returns each tensor that it writes, by number."""
    remaining = iter(operands)
    tensors: dict[int, Expr] = {}
    for number, x in launch.tensors.items():
        flat = Expr.number(0, x.dtype, (symbolic.product(x.shape),))
        before = flow.reshape(next(remaining), flat.shape) if launch.filled[number] else None
        if before is not None and number not in launch.written:
            tensors[number] = flow.row_major(before)
        elif number != launch.fused:
            tensors[number] = temporary(flat)
            if before is not None:  # the kernel changes a copy
                flow.store(before, tensors[number])
    arguments = {"tensors": tuple(map(tensors.get, launch.tensors)), "sizes": launch.sizes}
    kernel = launch.kernel(flow.target)
    if launch.fused is not None:
        dtype = launch.tensors[launch.fused].dtype
        return {launch.fused: flow.call(kernel, arguments, launch.grid, dtype, launch.out_shape, launch.cost)}
    written = {number: tensors[number] for number in launch.written}
    first = written[launch.written[0]]
    flow.run(flow.call(kernel, arguments, launch.grid, first.dtype, first.shape, launch.cost), [*written.values()])
    return written
