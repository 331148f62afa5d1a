"""Writes the code in which each thread of a block evaluates its own elements of a tile.

A deferred value is computed at whatever coordinates it is wanted. A held one is in the registers of the threads that
own its elements, and passes through shared memory when other threads want it, as under a broadcast or a transpose.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tilework.backends.gpu import memory, scalars
from tilework.backends.gpu.layouts import Layouts, Shape
from tilework.backends.gpu.shared import EXCHANGE, Group, Shared, SharedTile
from tilework.backends.gpu.writer import Writer
from tilework.core.target import GpuTarget
from tilework.tile import ir


class Point(NamedTuple):
    """An element's coordinates. `slot` is its place in this thread's arrays, if this thread owns it."""

    at: tuple[str, ...] = ()
    slot: str | None = None


def is_uniform(shape: Shape) -> bool:
    """Whether a tile has a single element. Every thread then has a copy, so branches and loops never diverge."""
    return math.prod(shape) == 1


class Tiles:
    """Evaluates a function's values. `held` has the C variable of each value that is materialized so far."""

    def __init__(self, function: ir.Function, target: GpuTarget) -> None:
        self.target, self.layouts = target, Layouts(function, target)
        # Where threads are emulated and have no registers, unrolling gains nothing, and builds take many times longer.
        self.writer = Writer(function.location, unrolls=target.unrolls)
        self.shared = Shared(self.writer)
        self.held: dict[ir.Value, str] = {}
        self.pointers: dict[ir.Memory, str] = {}
        self._exchanged: dict[ir.Value, SharedTile] = {}

    def declare(self, value: ir.Value) -> str:
        """Declare the variable for this thread's part of a value, and return its name."""
        name, kind = self.writer.fresh("t"), scalars.value_ctype(value)
        self.writer.line(f"{kind} {name};" if is_uniform(value.shape) else f"{kind} {name}[{self.slots(value.shape)}];")
        return name

    def slots(self, shape: Shape) -> int:
        layout = self.layouts.of(shape)
        return layout.count * layout.width

    def finish_operation(self) -> None:
        self._exchanged.clear()
        self.shared.release()

    # Walking a tile

    @contextmanager
    def sweep(self, shape: Shape) -> Iterator[list[Point]]:
        """Write a loop over this thread's groups of elements of a tile, and yield the points of one group."""
        writer = self.writer
        if is_uniform(shape):
            with writer.block():
                yield [Point(("0",) * len(shape))]
            return
        layout = self.layouts.of(shape)
        with writer.repeat(layout.count) as group, ExitStack() as guards:
            coordinates, exists = layout.place(group)
            if exists:
                guards.enter_context(writer.block(f"if ({exists})"))
            *outer, last = [
                "0" if n == 1 else writer.value("i32", at) for at, n in zip(coordinates, shape, strict=True)
            ]
            columns = [writer.value("i32", f"{last} + {member}") if member else last for member in range(layout.width)]
            yield [Point((*outer, at), f"{group} * {layout.width} + {member}") for member, at in enumerate(columns)]

    def prepare(self, values: Iterable[ir.Value], shape: Shape | None, writes: Sequence[Group] = ()) -> None:
        """Make values ready to be read in a sweep of `shape`, or with None, at any coordinates.

        This copies to shared memory the held tiles that other threads need, and writes any barrier that these reads and
        the coming `writes` call for.
        """
        reads: set[Group] = set()
        seen: set[tuple[ir.Value, bool]] = set()
        pending = [(value, value.shape == shape) for value in values]
        while pending:
            value, owned = entry = pending.pop()
            if entry in seen:
                continue
            seen.add(entry)
            if value not in self.held:
                if isinstance(value, ir.Load):
                    reads.add(value.access.memory.group)
                stays = owned and not isinstance(value, ir.Rearrange)
                pending += [(operand, stays and operand.shape == shape) for operand in value.operands]
            elif not owned and not is_uniform(value.shape):
                reads.add(EXCHANGE)
                if value not in self._exchanged:
                    self._exchanged[value] = self.to_shared(value)
        self.shared.order(reads, writes)

    def to_shared(self, value: ir.Value) -> SharedTile:
        """Copy a prepared value to the exchange area. Rows are an odd length apart, so a column spans all the banks."""
        *outer, last = value.shape
        padded = [*outer, last | 1]
        strides = tuple(math.prod(padded[axis + 1 :]) for axis in range(len(padded)))
        tile = SharedTile(self.shared.borrow(value.dtype, math.prod(padded)), strides)
        self.write(tile, value)
        return tile

    def write(self, tile: SharedTile, value: ir.Value) -> None:
        """Copy a prepared value to a tile in shared memory."""
        with self.sweep(value.shape) as points:
            for point, element in zip(points, self.group(value, points), strict=True):
                self.writer.line("if (thread == 0) " * is_uniform(value.shape) + f"{tile.at(point.at)} = {element};")

    def assign(self, name: str, value: ir.Value) -> None:
        """Fill a declared variable with a prepared value."""
        with self.sweep(value.shape) as points:
            for point, element in zip(points, self.group(value, points), strict=True):
                self.writer.line(f"{name}[{point.slot}] = {element};" if point.slot else f"{name} = {element};")

    # Elements

    def group(self, value: ir.Value, points: Sequence[Point], shape: Shape | None = None) -> list[str]:
        """Return C expressions for the elements of `value` at points of a tile of `shape`, by default its own."""
        points = [_within(point, value.shape, value.shape if shape is None else shape) for point in points]
        writer, distinct = self.writer, list(dict.fromkeys(points))
        if isinstance(value, ir.Constant):
            return [scalars.literal(value.value)] * len(points)
        if value in self.held:
            return [self._read(value, point) for point in points]
        if any((value, point) not in writer.known for point in distinct):
            outer, writer.location = writer.location, value.location or writer.location
            writer.known.update(
                zip([(value, point) for point in distinct], self._compute(value, distinct), strict=True)
            )
            writer.location = outer
        return [writer.known[value, point] for point in points]

    def scalar(self, value: ir.Value) -> str:
        return self.group(value, [Point()])[0]

    def elements(self, access: ir.Access, points: Sequence[Point], shape: Shape) -> list[memory.Element]:
        """Evaluate the offset and bounds test of an access at each point."""
        writer = self.writer
        checks: list[list[str]] = [[] for _ in points]
        for bound in access.checks:
            unsigned = "(u32)" if scalars.is_narrow(bound.index) and scalars.is_narrow(bound.size) else "(u64)"
            for own, index in zip(checks, self.group(bound.index, points, shape), strict=True):
                own.append(writer.value("bool", f"{unsigned}{index} < {unsigned}{self.scalar(bound.size)}"))
        space = "TW_GLOBAL" if access.memory.scratch_bytes is None else "TW_LOCAL"
        pointer, elements = self.pointers[access.memory], []
        rows, columns = self.group(access.row, points, shape), self.group(access.column, points, shape)
        for row, column, own in zip(rows, columns, checks, strict=True):
            offset = writer.value("i64", scalars.operation("add", ir.INDEX, row, column))
            inside = writer.value("bool", " && ".join(own)) if own else None
            elements.append(memory.Element(space, pointer, access.dtype, offset, inside))
        return elements

    def _read(self, value: ir.Value, point: Point) -> str:
        if is_uniform(value.shape):
            return self.held[value]
        return f"{self.held[value]}[{point.slot}]" if point.slot else self._exchanged[value].at(point.at)

    def _compute(self, value: ir.Value, points: list[Point]) -> list[str]:
        match value:
            case ir.Iota():
                return [point.at[0] for point in points]
            case ir.Broadcast(x):
                return self.group(x, points, value.shape)
            case ir.Rearrange(x, axes):
                source = range(len(x.shape))
                return self.group(
                    x, [Point(tuple(p.at[axes.index(n)] if n in axes else "0" for n in source)) for p in points]
                )
            case ir.Load(access, fill):
                return memory.load(self.writer, self.elements(access, points, value.shape), self.scalar(fill))
            case ir.Cast(x, to, True):
                expressions = [scalars.from_bits(scalars.to_bits(each, x.dtype), to) for each in self.group(x, points)]
            case ir.Cast(x, to):
                expressions = [scalars.cast(each, x.dtype, to) for each in self.group(x, points)]
            case ir.Elementwise(_, arguments):
                operands = zip(*(self.group(x, points, value.shape) for x in arguments), strict=True)
                expressions = [scalars.elementwise(value, list(each)) for each in operands]
            case _:
                raise AssertionError(f"{type(value).__name__} is always held")
        return [self.writer.variable(f"const {scalars.value_ctype(value)}", each) for each in expressions]


def _within(point: Point, shape: Shape, whole: Shape) -> Point:
    """Map a point of a tile of shape `whole` to an operand of `shape` that broadcasts to it."""
    if shape == whole:
        return point
    return Point(tuple(at if size > 1 else "0" for at, size in zip(point.at, shape, strict=False)))
