"""Lays a plan and its blocks out as the tables of `native.plan_tables`."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilework.backends.cpu.native.plan_tables import (
    NEVER,
    SEED,
    BlockRow,
    CallRow,
    ComparisonRow,
    InputRow,
    OutputRow,
    PlanTable,
    SizeOp,
)
from tilework.core import dtypes
from tilework.runtime.backend import FIRST_TENSOR
from tilework.runtime.block import Block
from tilework.runtime.plan import Call, Comparison, Op, Plan
from tilework.system.stored_types import array_from_json, dtype_named

_SMALLEST_LENT = 256 << 10  # bytes; copying a smaller result costs less than waiting for the GIL in mid-run may
_SIZE_OPS = {op.name.lower(): int(op) for op in SizeOp}


class TableMemory:
    """Keeps arrays in this process, for native code to read."""

    def __init__(self) -> None:
        self._owned: list[object] = []

    def words(self, numbers: Any) -> int:
        """Keep numbers, or rows of them, as int64s, and return their address."""
        self._owned.append(array := np.array(numbers, np.int64, order="C"))
        return int(array.ctypes.data)

    def rows(self, kind: Any, rows: Sequence[Any]) -> int:
        """Keep values of a ctypes type, and return their address."""
        self._owned.append(array := (kind * len(rows))(*rows))
        return ctypes.addressof(array)


class PlanLayout:
    """A `PlanTable`, whose arrays are in `memory`. For each block, `weights` has every `ArgumentRow.address`."""

    def __init__(self, plan: Plan, blocks: Sequence[Block], weights: Sequence[np.ndarray], memory: TableMemory) -> None:
        self._plan, self._words, self._rows = plan, memory.words, memory.rows
        self._numbers: list[int] = []
        self._argument_count = self._step_count = 0
        self._registers = {name: at for at, name in enumerate(plan.dimensions)}
        self._register_count = plan.registers
        self.is_one_block = [each.op for each in plan.code] == [Op.CALL, Op.JUMP, Op.MISS]
        rows = [self._block(*each) for each in zip(blocks, weights, strict=True)]
        shapes = [shape or () for _, _, shape, *_ in plan.inputs]
        inputs = [self._input(x.slot, shape) for x, shape in zip(plan.arguments, shapes, strict=True)]
        self.table = PlanTable(
            code=self._words(plan.code),
            code_length=len(plan.code),
            calls=self._rows(CallRow, [self._call(each, blocks[each.block]) for each in plan.calls]),
            comparisons=self._rows(ComparisonRow, list(map(self._comparison, plan.comparisons))),
            blocks=self._rows(BlockRow, rows),
            block_count=len(rows),
            inputs=self._rows(InputRow, inputs),
            input_count=len(inputs),
            register_count=self._register_count,
            slot_count=plan.slots,
            numbers=self._words(self._numbers),
            value_count=len(self._numbers),
            argument_count=self._argument_count,
        )

    def _block(self, block: Block, weights: np.ndarray) -> BlockRow:
        first_value, sizes = len(self._numbers), []
        for at, (kind, a, b) in enumerate(block.size_program):
            fits = kind == "number" and -(2**63) <= a < 2**63
            self._numbers.append(a if fits else 0)
            if kind in _SIZE_OPS:
                sizes.append((_SIZE_OPS[kind], at, a, b))
            elif kind == "number" and not fits:
                sizes.append((SizeOp.OVERFLOW, at, at, at))
        values, bases = np.array(block.arguments, np.int64), np.array(block.bases, np.int64)
        patches = np.flatnonzero(bases >= FIRST_TENSOR)
        elements = [(offset, *each) for offset, tensor in block.size_tensors for each in enumerate(tensor)]
        outputs = [
            OutputRow(dtypes.storage(dtype_named(dtype)).itemsize, len(shape), self._words(shape))
            for (_, dtype, _), shape in zip(block.outputs, block.output_shapes, strict=True)
        ]
        row = BlockRow(
            first_value=first_value,
            first_argument=self._argument_count,
            first_step=self._step_count,
            step_count=len(block.launches),
            sizes=self._words(sizes),
            size_count=len(sizes),
            guards=self._words([(at, exact) for at, exact, _ in block.guards]),
            guard_count=len(block.guards),
            arguments=self._words(np.stack([values, bases, weights], axis=1)),
            argument_count=len(values),
            patches=self._words(patches),
            patch_count=len(patches),
            size_elements=self._words(elements),
            size_element_count=len(elements),
            outputs=self._rows(OutputRow, outputs),
            output_count=len(outputs),
            arena_size=block.arena_size,
            takes_seed=block.takes_random_seed,
        )
        self._argument_count += len(values)
        self._step_count += len(block.launches)
        return row

    def _call(self, call: Call, block: Block) -> CallRow:
        dimensions = [
            (call.dimensions[block.dimensions[position]], at)
            for at, (kind, position, _) in enumerate(block.size_program)
            if kind == "dimension"
        ]
        gives_results = call.loop is None and any(each.slot in call.outputs for each in self._plan.results)
        return CallRow(
            block=call.block,
            dimensions=self._words(dimensions),
            dimension_count=len(dimensions),
            operands=self._words([*call.inputs, *[SEED] * block.takes_random_seed, *call.outputs]),
            outputs=self._words(call.outputs),
            is_in_loop=call.loop is not None,
            borrows_from=0 if self.is_one_block else _SMALLEST_LENT if gives_results else NEVER,
        )

    def _comparison(self, comparison: Comparison) -> ComparisonRow:
        constant = array_from_json(comparison.constant)
        data = np.frombuffer(constant.tobytes() + bytes(-constant.nbytes % 8), np.int64)
        shape = self._words(constant.shape)
        return ComparisonRow(comparison.slot, constant.ndim, shape, self._words(data), constant.nbytes)

    def _input(self, slot: int, shape: Sequence[int | str]) -> InputRow:
        axes = [-1 - self._register(size) if isinstance(size, str) else size for size in shape]
        return InputRow(slot, len(axes), self._words(axes))

    def _register(self, name: str) -> int:
        """A named dimension's register. One that no instruction reads gets a new one, so that its axes must agree."""
        if name not in self._registers:
            self._registers[name] = self._register_count
            self._register_count += 1
        return self._registers[name]
