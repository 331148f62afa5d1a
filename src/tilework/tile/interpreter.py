"""Runs the tile IR in NumPy. This defines what a kernel means, and checks the promises that compiled code trusts."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilework.core import dtypes, scalar
from tilework.core.errors import InputError
from tilework.tile import ir

_POISON = 0xFF  # scratch starts as NaN or -1, so that a read before a write shows


def interpret(function: ir.Function, grid: Sequence[int], arguments: Sequence[Any]) -> int | None:
    """Run every program of a launch. The argument for a memory is an array of bytes.

    Returns the detail of an `ir.Check` that failed, or None. Raises `InputError` for a broken promise.
    """
    machine = _Machine(dict(zip(function.parameters, map(np.asarray, arguments), strict=True)))
    machine.assign(function.grid, [np.int64(size) for size in grid])
    for ids in itertools.product(*map(range, reversed(grid))):
        machine.assign(function.program_ids, [np.int64(each) for each in reversed(ids)])
        for memory in function.scratch:
            machine.values[memory] = np.full(memory.scratch_bytes or 0, _POISON, np.uint8)
        machine.program = ids[::-1]
        machine.run(function.body)
    return machine.failure


class _Machine:
    """The state of the program that is running: the array for each value and memory."""

    def __init__(self, values: dict[Any, np.ndarray]) -> None:
        self.values = values
        self.failure: int | None = None
        self.program: tuple[int, ...] = ()

    def get(self, value: ir.Value) -> np.ndarray:
        return np.asarray(value.value) if isinstance(value, ir.Constant) else self.values[value]

    def assign(self, variables: Sequence[ir.Variable], values: Sequence[Any]) -> None:
        self.values.update(zip(variables, map(np.asarray, values), strict=True))

    def run(self, block: ir.Block) -> list[np.ndarray]:
        for op in block.ops:
            if isinstance(op, ir.Value):
                self.values[op] = self._compute(op)
            else:
                self._execute(op)
        return [self.get(value) for value in block.yields]

    def _execute(self, op: ir.Op) -> None:
        match op:
            case ir.Store(access, value):
                elements, offsets, inside = self._locate(access, op.shape, op)
                elements[offsets] = np.broadcast_to(self.get(value), op.shape)[inside]
            case ir.Check(condition, detail) if not self.get(condition):
                self.failure = int(self.get(detail))
            case ir.If():
                self.assign(op.results, self.run(op.then if self.get(op.condition) else op.otherwise))
            case ir.For():
                carried = [self.get(value) for value in op.initial]
                for index in range(int(self.get(op.start)), int(self.get(op.stop)), op.step):
                    if op.guarded and not carried[0]:
                        break
                    self.assign((op.index, *op.carried), [np.int64(index), *carried])
                    carried = self.run(op.body)
                self.assign(op.results, carried)

    def _compute(self, value: ir.Value) -> np.ndarray:
        match value:
            case ir.Iota(length):
                return np.arange(length, dtype=ir.INDEX)
            case ir.Elementwise(op, arguments):
                return scalar.compute(op, *map(self.get, arguments))
            case ir.Cast(x, to, bitwise):
                return self.get(x).copy().view(to) if bitwise else scalar.cast(self.get(x), to)
            case ir.Broadcast(x, sizes):
                return np.broadcast_to(self.get(x), sizes)
            case ir.Rearrange(x, axes):
                kept = [axis for axis in axes if axis is not None]
                dropped = [axis for axis in range(len(x.shape)) if axis not in kept]
                return self.get(x).transpose(kept + dropped).reshape(value.shape)
            case ir.Reduce(x, op, axis):
                return scalar.reduce(op, self.get(x), (axis,))
            case ir.Dot():
                return self._dot(value)
            case ir.Atomic():
                return self._atomic(value)
            case ir.Load(access, fill):
                elements, offsets, inside = self._locate(access, value.shape, value)
                result = np.full(value.shape, self.get(fill), value.dtype)
                result[inside] = elements[offsets].view(np.uint8) if value.dtype == dtypes.bool_ else elements[offsets]
                return result
        raise NotImplementedError(type(value).__name__)

    def _atomic(self, atomic: ir.Atomic) -> np.ndarray:
        elements, offsets, inside = self._locate(atomic.access, atomic.shape, atomic)
        values, expected = (np.broadcast_to(self.get(x), atomic.shape)[inside] for x in atomic.operands[-2:])
        found, waiting, bits = np.zeros_like(values), np.arange(len(offsets)), f"u{atomic.dtype.itemsize}"
        while len(waiting):  # each round does the first waiting update of each address
            first = np.unique(offsets[waiting], return_index=True)[1]
            served, waiting = waiting[first], np.delete(waiting, first)
            old, new = elements[offsets[served]], values[served]
            if atomic.op == "cas":
                new = np.where(old.view(bits) == expected[served].view(bits), new, old)
            elif atomic.op != "exchange":
                new = scalar.compute(atomic.op, old, new)
            found[served], elements[offsets[served]] = old, new
        result = np.zeros(atomic.shape, atomic.dtype)
        result[inside] = found
        return result

    def _dot(self, dot: ir.Dot) -> np.ndarray:
        """Multiply, unpacking words of integers and checking a `pairs_fit` promise."""
        a, b, acc = map(self.get, dot.operands)
        if dot.packing == 1:
            with np.errstate(all="ignore"):
                return np.asarray(acc + a.astype(dot.dtype, copy=False) @ b.astype(dot.dtype, copy=False))
        a, b = (x.copy().view(name).reshape(*x.shape, -1, 2) for x, name in ((a, dot.a_type), (b, dot.b_type)))
        pairs = (a[:, :, None].astype(np.int64) * b[None]).sum(axis=-1)
        runs = pairs.reshape(len(pairs), -1, max(dot.pairs_fit, 1), *pairs.shape[2:])
        if dot.pairs_fit and any((x != x.astype(np.int16)).any() for x in (runs, runs.cumsum(axis=2))):
            raise self._broken("a pair of products was promised to fit in int16, and does not", dot)
        return np.asarray(acc + pairs.sum(axis=(1, 3)).astype(np.int32))

    def _locate(self, access: ir.Access, shape: tuple[int, ...], op: ir.Op) -> tuple[np.ndarray, ...]:
        """Resolve an access to its memory as typed elements, the offsets that are in bounds, and the mask of those."""
        inside = np.ones(shape, bool)
        for bound in sorted(access.bounds, key=lambda bound: bound.promised):
            index, size = np.broadcast_to(self.get(bound.index), shape), self.get(bound.size)
            holds = (index >= 0) & (index < size)
            if bound.promised and not holds[inside].all():
                problem = f"index {index[inside & ~holds][0]} was promised to be inside an axis of {size}"
                raise self._broken(problem, op)
            inside = np.asarray(inside & holds)
        memory, width = self.values[access.memory], access.dtype.itemsize
        elements = memory[: len(memory) // width * width].view(access.dtype)
        offsets = np.broadcast_to(scalar.compute("add", self.get(access.row), self.get(access.column)), shape)
        if (outside := inside & ((offsets < 0) | (offsets >= len(elements)))).any():
            where = f", at {np.argwhere(outside)[0].tolist()} of the tile" if shape else ""
            extent = f"{access.memory.name!r}, which spans {len(elements)} elements"
            raise self._broken(f"index {offsets[outside][0]} is out of bounds for {extent}{where}", op)
        return elements, offsets[inside], inside

    def _broken(self, problem: str, op: ir.Op) -> InputError:
        message = f"{problem}, in program {self.program}"
        return InputError(f"{message}\n{op.location.excerpt()}" if op.location else message)
