"""A plan loaded on a device: binds shapes to it, and runs it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilework.core.errors import InputError
from tilework.engine.arithmetic import evaluator
from tilework.engine.plan import Compiled
from tilework.runtime import Buffer, CommandList, Device, Failure
from tilework.runtime.device import LAUNCH_HEADER
from tilework.tile.builder import MAX_PROGRAMS
from tilework.tile.ir import GRID_AXES


@dataclass(frozen=True)
class Binding:
    """Everything about a run that follows from the shapes of its inputs."""

    values: np.ndarray
    words: np.ndarray
    arena_size: int
    output_shapes: list[list[int]]
    size_tensors: list[tuple[int, np.ndarray]]


@dataclass
class _Context:
    """What one run at a time writes to."""

    commands: CommandList
    arena: Buffer


class Executable:
    def __init__(self, compiled: Compiled, device: Device, threads: int | None) -> None:
        plan = self.plan = compiled.plan
        self.weights, self.largest_arena = compiled.weights, 0
        self._device, self._threads = device, threads
        programs = [device.load(binary) for binary in compiled.binaries]
        self._launches = [(programs[binary], count) for binary, count in plan.launches]
        self._evaluate = evaluator(plan.arithmetic)
        self._words, self._bases = np.array(plan.words, np.intp), np.array(plan.bases, np.intp)
        lengths = np.array([LAUNCH_HEADER + count for _, count in plan.launches], np.intp)
        self._grids = (lengths.cumsum() - lengths)[:, None] + np.arange(GRID_AXES)
        self._output_types = [np.dtype(dtype) for _, dtype, _ in plan.outputs]
        self._idle = [self._new_context()]

    def bind(self, dimensions: dict[str, int]) -> Binding | None:
        """None if these sizes break an assumption that the plan was made under."""
        plan = self.plan
        numbers = self._evaluate([dimensions[name] for name in plan.dimensions])
        if any(numbers[at] != 0 if exact else numbers[at] < 0 for at, exact in plan.assumptions):
            return None
        try:
            values = np.array(numbers, np.int64)
        except OverflowError:
            raise InputError(f"the sizes {dimensions} are too large for this model") from None
        words = values[self._words]
        if words[self._grids].prod(axis=1, dtype=float).max(initial=0) > MAX_PROGRAMS:
            raise InputError(f"the sizes {dimensions} are too large for this model")
        shapes = [[numbers[at] for at in shape] for shape in plan.output_shapes]
        size_tensors = [(numbers[offset], values[elements]) for offset, elements in plan.size_tensors]
        return Binding(values, words, numbers[plan.arena_size], shapes, size_tensors)

    def run(self, binding: Binding, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = list(map(np.empty, binding.output_shapes, self._output_types))
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._new_context()
        try:
            if context.arena.size < binding.arena_size:
                # Pages that are never touched cost nothing, and room to spare keeps the ones that were.
                context.arena = self._device.allocate(max(binding.arena_size, 2 * context.arena.size))
            self.largest_arena = max(self.largest_arena, binding.arena_size)
            for offset, sizes in binding.size_tensors:
                context.arena.write(offset, sizes)
            tensors = [x.ctypes.data for x in (*inputs, *outputs)]
            bases = np.array([0, self.weights.address, context.arena.address, *tensors], np.int64)
            failure = context.commands.run(binding.words + bases[self._bases])
        finally:
            self._idle.append(context)
        if failure:
            raise self._bad_index(failure, binding)
        return outputs

    def _new_context(self) -> _Context:
        return _Context(self._device.command_list(self._launches, self._threads), self._device.allocate(0))

    def _bad_index(self, failure: Failure, binding: Binding) -> InputError:
        origin, limit = self.plan.origins[failure.launch], self.plan.index_limits[failure.launch]
        node = f" in the node {origin[0]!r}" if origin else ""
        axis = f" for an axis of size {binding.values[limit]}" if limit is not None else ""
        return InputError(f"index {failure.detail} is out of range{axis}{node}")
