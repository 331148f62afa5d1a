"""Turns formulas into steps: decides what is stored, in which memory order, and with which epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilework.core.symbolic import Shape, Size, ceil_div, exact_div
from tilework.core.target import Target
from tilework.engine.formulas import Formula, Job, Leaf, Storage
from tilework.engine.layouts import Layout, typical
from tilework.engine.operands import Output
from tilework.graph.graph import Refusal
from tilework.kernels import movement
from tilework.language.jit import Kernel

_SPAN = 4096  # the columns that one program of an element-wise kernel takes
_VECTORS_PER_TILE = 4
_SQUARES_PER_PROGRAM = 16
_SMALLEST_STORE = 16  # bytes
_COSTLY_CYCLES = dict.fromkeys(("exp", "log", "tanh", "erf", "sigmoid", "gelu", "lookup"), 10) | {"div": 4, "sqrt": 4}
_COSTLY_CYCLES |= dict.fromkeys(("sin", "cos", "pow", "rem"), 200)


@dataclass(frozen=True)
class Step:
    kernel: Kernel[..., None]
    arguments: dict[str, Any]
    grid: Shape
    cost: Size
    origin: tuple[str, ...]
    index_limit: Size | None = None
    index_name: str = ""
    flops: Size = 0  # as in `Job`
    on_bytes: bool = False

    @property
    def name(self) -> str:
        return self.kernel._launcher.name


def inverse(order: Sequence[int]) -> list[int]:
    return [list(order).index(axis) for axis in range(len(order))]


def is_cheap(formula: Formula) -> bool:
    """Whether computing it again at every use costs less than storing it would."""
    arithmetic = [op for op in formula.operations if op != "cast"]
    return formula.job is None and len(arithmetic) <= 2 and not _COSTLY_CYCLES.keys() & arithmetic


def code_size(formula: Formula) -> int:
    """In plain operations. A function such as `exp` is written out as a dozen of them."""
    return len(formula.terms) + sum(min(_COSTLY_CYCLES.get(op, 0), 10) for op in formula.operations)


class Steps:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.all: list[Step] = []
        # Jobs that several unfinished formulas refer to. Fusing one into any of them would launch it twice.
        self.shared: set[Job] = set()
        self.refusals: list[Refusal] = []
        self._copies: dict[tuple[Formula, Layout], Formula] = {}

    def constant(self, value: np.ndarray) -> Formula:
        return Formula.of(Storage("constant", value.nbytes, value), value.dtype, value.shape)

    def block(self, length: Size) -> int:
        """How many elements of a row to take at a time: few enough for registers, and if possible with none left."""
        lanes = self.target.lanes
        if not isinstance(length, int):
            return _VECTORS_PER_TILE * lanes
        if length <= _VECTORS_PER_TILE * lanes:
            return max(length, 1)
        even = [count * lanes for count in range(_VECTORS_PER_TILE, 1, -1) if length % (count * lanes) == 0]
        return even[0] if even else _VECTORS_PER_TILE * lanes

    def cost(self, formula: Formula) -> Size:
        return formula.size * (1 + sum(_COSTLY_CYCLES.get(op, 1) for op in formula.operations)) // self.target.lanes

    # Views, which store their operand first where they cannot be expressed on it

    def transpose(self, formula: Formula, order: Sequence[int]) -> Formula:
        return self._viewed(formula, lambda x: x.transpose(order))

    def broadcast(self, formula: Formula, sizes: Shape) -> Formula:
        if formula.shape == sizes:
            return formula
        formula = formula if is_cheap(formula) else self.stored(formula)
        return self._viewed(formula, lambda x: x.moved(sizes, lambda layout: layout.broadcast(x.shape, sizes)))

    def slice(self, formula: Formula, starts: Shape, steps: Sequence[int], sizes: Shape) -> Formula:
        formula = self.stored(formula) if formula.job else formula
        return self._viewed(
            formula, lambda x: x.moved(sizes, lambda layout: layout.slice(x.shape, starts, steps, sizes))
        )

    def reshape(self, formula: Formula, sizes: Shape) -> Formula:
        reshaped = formula.reshape(sizes)
        if reshaped.size == formula.size:
            return reshaped
        # The two sizes are equal only by an assumption, which layouts cannot follow.
        (leaf,) = self.row_major(formula).leaves
        return Formula.of(leaf.source, leaf.dtype, sizes, replace(Layout.dense(sizes), offset=leaf.layout.offset))

    def _viewed(self, formula: Formula, view: Callable[[Formula], Formula | None]) -> Formula:
        result = view(formula) or view(self.row_major(formula))
        assert result is not None, "every view can be expressed on a row-major tensor"
        return result

    # What a kernel can ask of its operands

    def readable(self, formula: Formula, shape: Shape) -> Formula:
        """`formula` as an array of this shape that is quick to read along its last axis. It may keep a prologue."""
        formula = self.stored(formula) if formula.job else formula
        return (formula if self._fits(formula, shape, True) else self.row_major(formula)).reshape(shape)

    def in_memory(self, formula: Formula, shape: Shape) -> Formula:
        """`formula` as a plain array of this shape, contiguous along its last axis."""
        plain = formula.view and self._fits(formula, shape, True) and formula.view.layout.split(shape)
        usable = plain and Layout(plain[-1]).is_row_major(shape[-1:])
        return (formula if usable else self.row_major(formula)).reshape(shape)

    def row_major(self, formula: Formula) -> Formula:
        if formula.view and formula.view.layout.is_row_major(formula.shape):
            return formula
        return self._copy(formula, Layout.dense(formula.shape))

    def stored(self, formula: Formula) -> Formula:
        """`formula` in memory, in the order in which it is produced. That is how channels-last spreads."""
        return (
            formula if formula.view else self._copy(formula, Layout.dense(formula.shape, self.natural_order(formula)))
        )

    def natural_order(self, formula: Formula) -> list[int]:
        def weight(leaf: Leaf) -> tuple[bool, int]:
            elements = math.prod(typical(mode.size) for mode in leaf.layout.modes if mode.stride != 0)
            return isinstance(leaf.source, Job), elements

        guide = max(formula.leaves, key=weight, default=None)
        return (guide and guide.layout.natural_order(formula.shape)) or list(range(len(formula.shape)))

    def temporary(self, like: Formula, layout: Layout | None = None) -> Formula:
        return Formula.of(Storage("temporary", like.size * like.dtype.itemsize), like.dtype, like.shape, layout)

    def _copy(self, formula: Formula, layout: Layout) -> Formula:
        if (formula, layout) not in self._copies:
            self.store(formula, copy := self.temporary(formula, layout))
            self._copies[formula, layout] = copy  # not before it is filled, or the store itself could read it
        return self._copies[formula, layout]

    # Storing

    def store(self, formula: Formula, destination: Formula) -> None:
        if formula.size == 0:
            return
        job = formula.job
        if job and (job.stored or job in self.shared or not self._fuse(job, formula, destination)):
            if formula.operations:
                shared = job.stored or job in self.shared
                reason = "other nodes read its result too" if shared else "they take its elements in another order"
                self.refusals.append(Refusal("epilogue", job.origin, f"the nodes after it run apart: {reason}"))
            formula = self.without_job(formula)
        elif job:
            return
        self._store_elementwise(formula, destination)

    def in_place(self, job: Job, result: Formula) -> Formula:
        """Launch a job that reads what it writes, and so takes no epilogue. It reads `result` as `old`."""
        self._launch(replace(job, arguments=job.arguments | {"old": result}), Output(None, result), 0, ())
        return result

    def without_job(self, formula: Formula) -> Formula:
        """Launch the formula's job with no epilogue, and refer to its result."""
        job = formula.job
        assert job is not None
        if job.stored is None:
            destination = self.temporary(Formula.of(job, job.dtype, job.shape))
            self._launch(job, Output(None, destination), 0, ())
            job.stored = destination.leaves[0].source  # type: ignore[assignment]
        return formula.with_leaves(lambda leaf: leaf._replace(source=job.stored) if leaf.source is job else leaf)

    def _fuse(self, job: Job, formula: Formula, destination: Formula) -> bool:
        """Launch the job with the formula as its epilogue, if every other leaf can follow the job's own order."""
        results = [leaf for leaf in formula.leaves if leaf.source is job]
        if len(results) > 1:
            return False
        shape, order = results[0].layout.undo()
        epilogue, target = formula.reshape(shape).transpose(order), destination.reshape(shape).transpose(order)
        if not (epilogue and target and self._fits(epilogue, job.shape, False)):
            return False
        piece = None
        if not self._fits(target, job.shape, True):
            # A blocked destination can take parts of vectors, but an epilogue then runs at their width.
            piece = _SMALLEST_STORE // target.dtype.itemsize
            if len(formula.operations) > 2 or not self._fits(target, job.shape, True, piece):
                return False
        out = Output(epilogue.reshape(job.shape), target.reshape(job.shape), piece)
        self._launch(job, out, self.cost(formula), formula.origin)
        return True

    def _launch(self, job: Job, out: Output, cost: Size, origin: tuple[str, ...]) -> None:
        inputs = [value.origin for value in job.arguments.values() if isinstance(value, Formula)]
        names = tuple(dict.fromkeys(name for names in (job.origin, *inputs, origin) for name in names))
        self.all.append(
            Step(
                job.kernel,
                job.arguments | {"out": out},
                job.grid,
                job.cost + cost,
                names,
                job.index_limit,
                job.index_name,
                job.flops,
                job.on_bytes,
            )
        )

    def _fits(self, formula: Formula, shape: Shape, contiguous: bool, width: int | None = None) -> bool:
        """Whether every leaf has these axes, and no vector along the last one would straddle two of its modes."""
        for leaf in formula.leaves:
            axes = leaf.layout.split(shape)
            if axes is None:
                return False
            last = axes[-1] if axes else ()
            if len(last) > 1 and exact_div(last[-1].size, width or self.target.granule) is None:
                return False
            if contiguous and last and last[-1].stride not in (0, 1) and typical(shape[-1]) >= self.target.square:
                return False
        return True

    def _store_elementwise(self, formula: Formula, destination: Formula) -> None:
        # A transpose may need a row-major copy, so making that copy must need no transpose.
        layout = destination.leaves[0].layout
        if not layout.is_row_major(destination.shape) and (order := layout.memory_order(destination.shape)):
            formula, destination = self.transpose(formula, order), self.transpose(destination, order)
        if self._store_transposed(formula, destination):
            return
        layouts = [leaf.layout for leaf in (*formula.leaves, *destination.leaves)]
        runs = {layout.modes[-1].size for layout in layouts if layout.modes}
        candidates = [*runs, math.gcd(*(run for run in runs if isinstance(run, int))) or 1, 1]
        columns = next(each for each in candidates if all(exact_div(run, each) is not None for run in runs))
        shape = (formula.size // columns, columns)
        width = self.block(columns)
        height = max(1, _VECTORS_PER_TILE * self.target.lanes // max(width, self.target.granule))
        height, span = min(height, max(typical(shape[0]), 1)), _SPAN // width * width
        arguments = {"x": formula.reshape(shape), "out": Output(None, destination.reshape(shape))}
        arguments |= {"ROWS": height, "COLUMNS": width, "SPAN": span}
        grid = ceil_div(columns, span), ceil_div(shape[0], height)
        self.all.append(Step(movement.copy, arguments, grid, self.cost(formula), formula.origin))

    def _store_transposed(self, formula: Formula, destination: Formula) -> bool:
        """Store by squares if the largest leaf is contiguous along the mode just outside the destination's last."""
        side = self.target.square
        for leaf in formula.leaves:
            *_, rows, columns = (None, None, *leaf.layout.modes)
            if not (rows and columns and rows.stride == 1 and columns.stride != 0):
                continue
            shape = (formula.size // (rows.size * columns.size), rows.size, columns.size)
            source = formula.reshape(shape).transpose((0, 2, 1))
            large = min(typical(rows.size), typical(columns.size)) >= side
            if large and source and self._fits(source, source.shape, True) and self._fits(destination, shape, True):
                arguments = {"x": source, "out": Output(None, destination.reshape(shape)), "SIDE": side}
                arguments["SPAN"] = span = _SQUARES_PER_PROGRAM * side
                grid = ceil_div(rows.size, side), ceil_div(columns.size, span), shape[0]
                self.all.append(Step(movement.transpose, arguments, grid, 4 * self.cost(formula), formula.origin))
                return True
        return False
