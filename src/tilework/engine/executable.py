"""A plan loaded on a device: binds shapes to it, and runs it."""

import itertools
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import InputError, ModelError
from tilework.core.limits import check_tensor
from tilework.core.storage import Codes
from tilework.engine.arithmetic import evaluator
from tilework.engine.contexts import ContextPool, Trimmer
from tilework.engine.plan import Compiled
from tilework.engine.signature import TensorInfo
from tilework.runtime.backend import LAUNCH_HEADER, Backend, Binding, FailedCheck, Label
from tilework.tile.ir import GRID_AXES, MAX_PROGRAMS


def checked_threads(threads: object) -> int | None:
    if threads is None:
        return None
    if not isinstance(threads, Integral) or int(threads) < 1:
        raise InputError(f"threads must be a positive integer or None, not {threads!r}")
    return int(threads)


@dataclass(frozen=True)
class BoundShapes:
    binding: Binding
    values: np.ndarray  # of the plan's arithmetic


class Executable:
    def __init__(
        self, compiled: Compiled, backend: Backend, threads: int | None, trimmer: Trimmer | None = None
    ) -> None:
        plan = self.plan = compiled.plan
        self.backend, self.weight_bytes, self.largest_arena = backend, len(compiled.weights), 0
        self._table = backend.load(compiled.binaries, plan.launches, plan.bases, compiled.weights, threads)
        self._table.labels = list(map(Label, plan.kernels, map(tuple, plan.origins)))
        self._work = np.array(plan.work, np.intp).reshape(-1, 3)
        self._evaluate = evaluator(plan.arithmetic)
        self._words = np.array(plan.words, np.intp)
        lengths = np.array([LAUNCH_HEADER + count for _, count in plan.launches], np.intp)
        self._grids = (lengths.cumsum() - lengths)[:, None] + np.arange(GRID_AXES)
        self.inputs, self.outputs = (
            [TensorInfo(name, dtypes.named(dtype), tuple(shape)) for name, dtype, shape in declarations]
            for declarations in (plan.inputs, plan.outputs)
        )
        self._declared = [info.dtype for info in self.outputs]
        self._output_types = list(map(dtypes.storage, self._declared))
        self._has_codes = any(info.dtype not in dtypes.SUPPORTED for info in self.inputs + self.outputs)
        self._runs = itertools.count()
        self.contexts = ContextPool(self._table, backend.in_place, trimmer)

    def bind(self, dimensions: dict[str, int]) -> BoundShapes | None:
        """None if these sizes break an assumption that the plan was made under."""
        plan = self.plan
        numbers = self._evaluate([dimensions[name] for name in plan.dimensions])
        if not all(_holds(numbers[at], exact) for at, exact, _ in plan.assumptions):
            return None
        if (values := self._in_64_bits(numbers)) is None:
            raise InputError(f"the sizes {dimensions} are too large for this model")
        words = values[self._words]
        if (grids := words[self._grids]).min(initial=0) < 0:  # the pool would count its programs down for ever
            if plan.dimensions:
                return None
            raise ModelError("one of its tensors has a negative size")
        if grids.prod(axis=1, dtype=float).max(initial=0) > MAX_PROGRAMS:
            raise InputError(f"the sizes {dimensions} are too large for this model")
        shapes = [[numbers[at] for at in shape] for shape in plan.output_shapes]
        try:
            for info, shape in zip(self.outputs, shapes, strict=True):
                check_tensor(f"the output {info.name!r}", shape, info.dtype.itemsize)
        except ModelError as error:
            raise InputError(f"the sizes {dimensions} do not suit this model: {error}") from None
        contents = [(numbers[offset], values[elements]) for offset, elements in plan.size_tensors]
        self.largest_arena = max(self.largest_arena, numbers[plan.arena_size])
        outputs = list(zip(shapes, self._output_types, strict=True))
        return BoundShapes(Binding(words, numbers[plan.arena_size], contents, outputs, values[self._work]), values)

    def _in_64_bits(self, numbers: list[int]) -> np.ndarray | None:
        """A step on the way to a size may overflow, as a product by a scale's numerator does. It becomes 0."""
        try:
            return np.array(numbers, np.int64)
        except OverflowError:
            fits = [-(2**63) <= number < 2**63 for number in numbers]
        plan = self.plan
        needed = itertools.chain(plan.words, *plan.work, *(elements for _, elements in plan.size_tensors))
        return np.array(list(map(operator.mul, numbers, fits)), np.int64) if all(fits[at] for at in needed) else None

    def guessed_wrong(self, dimensions: dict[str, int]) -> bool:
        numbers = self._evaluate([dimensions[name] for name in self.plan.dimensions])
        return not all(_holds(numbers[at], exact) for at, exact, guessed in self.plan.assumptions if guessed)

    def bound_to(self, dimensions: dict[str, int]) -> BoundShapes:
        """`bind`, for sizes that are known to suit the plan."""
        bound = self.bind(dimensions)
        assert bound is not None
        return bound

    def run(self, bound: BoundShapes, inputs: Sequence[Any]) -> list[Any]:
        if self.plan.draws:
            inputs = [*inputs, np.array([int.from_bytes(os.urandom(8)), next(self._runs)], np.uint64)]
        if not self._has_codes:
            return self.run_stored(bound, inputs)
        codes = Codes()
        return codes.restored(self.run_stored(bound, codes.stored(inputs)), self._declared)

    def run_stored(self, bound: BoundShapes, inputs: Sequence[Any]) -> list[Any]:
        try:
            return self.contexts.run(bound.binding, inputs)
        except FailedCheck as failure:
            origin, limit = self.plan.origins[failure.launch], self.plan.index_limits[failure.launch]
            node = f" in the node {origin[0]!r}" if origin else ""
            if limit is None:
                raise InputError(f"a check failed{node}, reporting {failure.detail}") from None
            if name := self.plan.index_names[failure.launch]:
                highest = bound.values[limit] - 1
                value = failure.detail + (highest + 1 if failure.detail < 0 else 0)
                raise InputError(f"the {name} {value} is not between 0 and {highest}{node}") from None
            raise InputError(
                f"index {failure.detail} is out of range for an axis of size {bound.values[limit]}{node}"
            ) from None


def _holds(value: int, exact: bool) -> bool:
    return value == 0 if exact else value >= 0
