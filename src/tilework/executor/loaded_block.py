"""A block that is loaded on a device, ready to bind sizes and run."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import InputError, ModelError
from tilework.core.target import GRID_AXES, MAX_PROGRAMS
from tilework.executor.contexts import ContextPool, Trimmer
from tilework.executor.signature import TensorInfo
from tilework.executor.variants import REMEMBERED_SHAPES
from tilework.executor.weights import WeightStore
from tilework.runtime.backend import LAUNCH_HEADER, Backend, Context, Destinations, FailedCheck, Label, RunSetup
from tilework.runtime.block import CompiledBlock
from tilework.runtime.driver import DrivenBlock
from tilework.runtime.seeds import SeedSeries
from tilework.runtime.size_program import evaluator
from tilework.system.bounded_cache import BoundedCache
from tilework.system.forks import cached_property
from tilework.system.limits import check_tensor
from tilework.system.stored_types import StorageCodec, dtype_named


def checked_threads(threads: object) -> int | None:
    """Validate a user's `threads` argument."""
    if threads is None:
        return None
    if not isinstance(threads, Integral) or int(threads) < 1:
        raise InputError(f"threads must be a positive integer or None, not {threads!r}")
    return int(threads)


@dataclass(frozen=True)
class BoundShapes:
    """The result of binding sizes to a block. It serves every run with those sizes."""

    setup: RunSetup
    values: np.ndarray  # the result of each instruction of the block's size program

    @cached_property
    def largest_output(self) -> int:
        """The bytes that the largest output takes."""
        return max((math.prod(shape) * dtype.itemsize for shape, dtype in self.setup.outputs), default=0)


class LoadedBlock:
    """A block with its code and weights loaded on a device. Any number of threads may run it at once."""

    def __init__(
        self,
        compiled: CompiledBlock,
        backend: Backend,
        threads: int | None,
        trimmer: Trimmer | None = None,
        weights: WeightStore | None = None,
    ) -> None:
        block = self.block = compiled.block
        self.backend, self.weight_bytes, self.largest_arena = backend, len(compiled.weights), 0
        launches = [(each.binary, len(each.arguments) - LAUNCH_HEADER) for each in block.launches]
        places, self._weights = (weights or WeightStore()).place(compiled.weights, block.weights, backend)
        used = [places[number] for number in block.weight_numbers]
        self._table = backend.load(compiled.binaries, launches, block.bases, used, threads)
        self._table.labels = [Label(x.kernel, tuple(x.origin), x.operator, x.module) for x in block.launches]
        self._work = np.array([each.work for each in block.launches], np.intp).reshape(-1, 3)
        self._evaluate = evaluator(block.size_program)
        self._arguments = np.array(block.arguments, np.intp)
        lengths = np.array([len(each.arguments) for each in block.launches], np.intp)
        self._grids = (lengths.cumsum() - lengths)[:, None] + np.arange(GRID_AXES)
        self.inputs, self.outputs = (
            [TensorInfo(name, dtype_named(dtype), tuple(shape)) for name, dtype, shape in declarations]
            for declarations in (block.inputs, block.outputs)
        )
        self._declared = [info.dtype for info in self.outputs]
        self._output_types = list(map(dtypes.storage, self._declared))
        self._needs_codec = any(info.dtype not in dtypes.SUPPORTED for info in self.inputs + self.outputs)
        self._bound: BoundedCache[tuple[tuple[str, int], ...], BoundShapes] = BoundedCache(REMEMBERED_SHAPES)
        self._contexts = ContextPool(self._table.context, trimmer)
        if not backend.in_place:
            self._contexts.add_idle()

    def driven(self) -> DrivenBlock | None:
        """The block for a driver, or None if its runs must go through `run_stored`."""
        return DrivenBlock(self.block, self._table)

    def bind(self, dimensions: dict[str, int]) -> BoundShapes | None:
        """Bind sizes to the block. Returns None if they fail a shape guard."""
        block = self.block
        numbers = self._evaluate([dimensions[name] for name in block.dimensions])
        if not all(_holds(numbers[at], exact) for at, exact, _ in block.guards):
            return None
        if (values := self._in_64_bits(numbers)) is None:
            raise InputError(f"the sizes {dimensions} are too large for this model")
        arguments = values[self._arguments]
        if (grids := arguments[self._grids]).min(initial=0) < 0:  # the pool would count its programs down for ever
            if block.dimensions:
                return None
            raise ModelError("one of its tensors has a negative size")
        if grids.prod(axis=1, dtype=float).max(initial=0) > MAX_PROGRAMS:
            raise InputError(f"the sizes {dimensions} are too large for this model")
        shapes = [[numbers[at] for at in shape] for shape in block.output_shapes]
        try:
            for info, shape in zip(self.outputs, shapes, strict=True):
                check_tensor(f"the output {info.name!r}", shape, info.dtype.itemsize)
        except ModelError as error:
            raise InputError(f"the sizes {dimensions} do not suit this model: {error}") from None
        contents = [(numbers[offset], values[elements]) for offset, elements in block.size_tensors]
        self.largest_arena = max(self.largest_arena, numbers[block.arena_size])
        outputs = list(zip(shapes, self._output_types, strict=True))
        setup = RunSetup(arguments, numbers[block.arena_size], contents, outputs, values[self._work])
        return BoundShapes(setup, values)

    def _in_64_bits(self, numbers: list[int]) -> np.ndarray | None:
        """Convert the size program's results to int64. Returns None if one that a run needs does not fit.

        An intermediate result may overflow harmlessly, as a product by a scale's numerator does. It becomes 0.
        """
        try:
            return np.array(numbers, np.int64)
        except OverflowError:
            fits = [-(2**63) <= number < 2**63 for number in numbers]
        needed = itertools.chain(self._arguments, *self._work, *(elements for _, elements in self.block.size_tensors))
        return np.array(list(map(operator.mul, numbers, fits)), np.int64) if all(fits[at] for at in needed) else None

    def speculation_fails(self, dimensions: dict[str, int]) -> bool:
        """Whether these sizes fail a speculative shape guard."""
        numbers = self._evaluate([dimensions[name] for name in self.block.dimensions])
        return not all(_holds(numbers[at], exact) for at, exact, speculative in self.block.guards if speculative)

    def bound_to(self, dimensions: dict[str, int]) -> BoundShapes:
        """Bind sizes that are known to pass the block's shape guards."""
        bound = self.bind(dimensions)
        assert bound is not None
        return bound

    def bound_within_plan(self, dimensions: dict[str, int]) -> BoundShapes | None:
        """Like `bind`, for a call from a plan. The result is remembered, and its runs leave outputs on the device."""
        if (bound := self._bound.get(key := tuple(dimensions.items()))) is None and (bound := self.bind(dimensions)):
            self._bound.put(key, bound := replace(bound, setup=replace(bound.setup, keeps_outputs=True)))
        return bound

    def run(
        self,
        bound: BoundShapes,
        inputs: Sequence[Any],
        seeds: SeedSeries | None = None,
        into: Destinations | None = None,
    ) -> list[Any]:
        """Run on arrays of the model's declared types, and return the outputs in order."""
        if self.block.takes_random_seed:
            inputs = [*inputs, (seeds or SeedSeries()).take().for_call(0)]
        if not self._needs_codec:
            return self.run_stored(bound, inputs, into)
        codec = StorageCodec()
        return codec.restored(self.run_stored(bound, codec.stored(inputs), into), self._declared)

    def run_stored(self, bound: BoundShapes, inputs: Sequence[Any], into: Destinations | None = None) -> list[Any]:
        """Run on arrays of the types that kernels see. A check that fails in a kernel becomes an `InputError`."""
        setup = bound.setup
        size = setup.arena_size if self.backend.in_place else setup.arena_size + _staged_bytes(setup, inputs)
        try:
            return self._contexts.run(_run_table, (setup, inputs, (), into), size, may_retry=into is None)
        except FailedCheck as failure:
            raise self.explain(failure, bound) from None

    def explain(self, failure: FailedCheck, bound: BoundShapes) -> InputError:
        """Make the error for a check that has failed in one of the block's kernels."""
        launch = self.block.launches[failure.launch]
        if launch.index_limit is None:
            return InputError(launch.failure_format % failure.detail)
        value, limit = failure.detail, int(bound.values[launch.index_limit])
        if launch.index_name:
            value, limit = value + (limit if value < 0 else 0), limit - 1
        return InputError(launch.failure_format % (value, limit))


def _run_table(
    context: Context, request: tuple[RunSetup, Sequence[Any], Sequence[int], Destinations | None]
) -> list[Any]:
    return context.run(*request)


def _staged_bytes(setup: RunSetup, inputs: Sequence[Any]) -> int:
    """The bytes that a device with its own memory needs for copies of the inputs and outputs."""
    outputs = sum(math.prod(shape) * dtype.itemsize for shape, dtype in setup.outputs)
    return outputs + sum(int(x.nbytes) for x in inputs)


def _holds(value: int, exact: bool) -> bool:
    return value == 0 if exact else value >= 0
