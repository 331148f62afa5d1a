"""Writes the code in which each thread of a block evaluates its own elements of a tile.

A deferred value is computed at whatever coordinates it is wanted. A held one is in the registers of the threads that
own its elements, and passes through shared memory when it is wanted in another layout, as under a transpose.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from tilework.backends.gpu import memory, scalars
from tilework.backends.gpu.assignment import Layouts, keeps_order
from tilework.backends.gpu.layouts import Line, Product, Shape, ThreadLayout, is_uniform, projected, spanned_axis
from tilework.backends.gpu.shared import EXCHANGE, Group, Shared, SharedTile
from tilework.backends.gpu.writer import Writer
from tilework.core.target import GpuTarget
from tilework.tile import ir


class Point(NamedTuple):
    """An element's coordinates. If this thread has it in some `layout`, it is the `member` of a `group` there."""

    at: tuple[str, ...] = ()
    layout: ThreadLayout | None = None
    group: str = "0"
    member: int = 0

    def of(self, name: str) -> str:
        """The element, in the variable that holds this thread's part of a tile."""
        return f"{name}[{self.group} * {self.layout.width} + {self.member}]" if self.layout else name


class Held(NamedTuple):
    """The C variable that holds this thread's part of a value, in a layout. A single element has none."""

    name: str
    layout: ThreadLayout | None = None


class HoistedLoad(NamedTuple):
    """A load in a loop whose runs are proved whole, with the invariant part of their addresses hoisted out of it."""

    pointers: str  # the C array that holds that part, for each of this thread's runs
    access: ir.Access  # the load's own, with only the part that changes


class Tiles:
    """Evaluates a function's values. `held` has those that are materialized so far."""

    def __init__(self, function: ir.Function, target: GpuTarget, layouts: Layouts) -> None:
        self.target, self.layouts = target, layouts
        # Where threads are emulated and have no registers, unrolling gains nothing, and builds take many times longer.
        self.writer = Writer(function.location, unrolls=target.unrolls)
        self.shared = Shared(self.writer)
        self.held: dict[ir.Value, Held] = {}
        self.pointers: dict[ir.Memory, str] = {}
        self.hoisted: dict[tuple[ir.Load, ThreadLayout | None], HoistedLoad] = {}
        self._exchanged: dict[ir.Value, SharedTile] = {}

    def declare(self, value: ir.Value, layout: ThreadLayout | None = None) -> Held:
        """Declare the variable for this thread's part of a value, by default in the value's own layout."""
        name, kind, layout = self.writer.fresh("t"), scalars.value_ctype(value), layout or self.layouts.of(value)
        self.writer.line(f"{kind} {name}[{layout.count * layout.width}];" if layout else f"{kind} {name};")
        return Held(name, layout)

    def finish_operation(self) -> None:
        self._exchanged.clear()
        self.shared.release()

    # Walking a tile

    @contextmanager
    def sweep(
        self, shape: Shape, layout: ThreadLayout | None, once: bool = False, unroll: int | None = None
    ) -> Iterator[list[Point]]:
        """Write a loop over this thread's groups of elements of a tile, and yield the points of one group.

        With `once`, an element that several threads hold is visited by only one of them.
        """
        writer = self.writer
        if layout is None:
            with writer.block("if (thread == 0)" * once):
                yield [Point(("0",) * len(shape))]
            return
        long_axes = [axis for axis, size in enumerate(shape) if size > 1]
        with writer.repeat(layout.count, unroll) as group, ExitStack() as guards:
            coordinates, exists = layout.place(group)
            for condition in filter(None, (exists, once and layout.owner)):
                guards.enter_context(writer.block(f"if ({condition})"))
            at, along = ["0"] * len(shape), long_axes[layout.axis]
            for axis, coordinate in zip(long_axes, coordinates, strict=True):
                at[axis] = writer.value("i32", coordinate)
            run = [writer.value("i32", f"{at[along]} + {n}") if n else at[along] for n in range(layout.width)]
            yield [Point((*at[:along], x, *at[along + 1 :]), layout, group, n) for n, x in enumerate(run)]

    def sources(
        self, values: Iterable[ir.Value], shape: Shape, layout: ThreadLayout | None
    ) -> Iterator[tuple[ir.Value, ThreadLayout | None]]:
        """Yield the loads and held tiles that a sweep of these values reads, each with the layout it is read in."""
        seen: set[tuple[ir.Value, ThreadLayout | None]] = set()
        pending = [(value, projected(layout, value.shape, shape)) for value in values]
        while pending:
            value, wanted = entry = pending.pop()
            if entry in seen or (value in self.held and is_uniform(value.shape)):
                continue
            seen.add(entry)
            if value in self.held or isinstance(value, ir.Load):
                yield entry
            if isinstance(value, ir.Rearrange) and value not in self.held:
                pending.append((value.x, wanted if keeps_order(value) else None))
            elif value not in self.held:
                pending += [(x, projected(wanted, x.shape, value.shape)) for x in value.operands]

    def prepare(
        self, values: Iterable[ir.Value], shape: Shape, layout: ThreadLayout | None, writes: Sequence[Group] = ()
    ) -> None:
        """Make values ready to be read in a sweep of a shape and layout, or with no layout, at any coordinates.

        This copies to shared memory the held tiles that other threads need, and writes any barrier that these reads and
        the coming `writes` call for.
        """
        reads: set[Group] = set()
        for value, wanted in list(self.sources(values, shape, layout)):
            if isinstance(value, ir.Load) and value not in self.held:
                reads.add(value.access.memory.group)
            elif self.held[value].layout != wanted:
                reads.add(EXCHANGE)
                if value not in self._exchanged:
                    self._exchanged[value] = self.to_shared(value, self.held[value].layout)
        self.shared.order(reads, writes)

    def exchange_tile(self, value: ir.Value, layout: ThreadLayout | None) -> SharedTile:
        """The form in which a value goes from this layout to the exchange area."""
        if isinstance(layout, Product) and len(value.shape) == 2:  # it is written in pairs or fours, and read in runs
            return SharedTile.in_lines(value.dtype, value.shape, 1, may_swizzle=False)
        return SharedTile.plain(value.dtype, value.shape, value.shape[-1] | 1)  # so that a column spans all the banks

    def to_shared(self, value: ir.Value, layout: ThreadLayout | None) -> SharedTile:
        """Copy a value that is prepared for a layout to the exchange area."""
        tile = self.shared.borrow(self.exchange_tile(value, layout))
        self.write(tile, value, layout)
        return tile

    def write(self, tile: SharedTile, value: ir.Value, layout: ThreadLayout | None, unroll: int | None = None) -> None:
        """Copy a value that is prepared for a layout to a tile in shared memory."""
        with self.sweep(value.shape, layout, once=True, unroll=unroll) as points:
            elements = self.group(value, points)
            in_line = tile.inner is not None and points[0].at[tile.inner] != points[-1].at[tile.inner]
            for piece in memory.pieces(len(points), value.dtype):
                if in_line and memory.can_be_wide(len(points[piece]), value.dtype):
                    first = tile.at(points[piece][0].at)
                    memory.store_whole(self.writer, "TW_LOCAL", first, elements[piece], value.dtype)
                    continue
                for point, element in zip(points[piece], elements[piece], strict=True):
                    self.writer.line(f"{tile.at(point.at)} = {element};")

    def assign(self, variable: Held, value: ir.Value) -> None:
        """Fill a declared variable with a value that is prepared for its layout."""
        with self.sweep(value.shape, variable.layout) as points:
            for point, element in zip(points, self.group(value, points), strict=True):
                self.writer.line(f"{point.of(variable.name)} = {element};")

    def materialize(self, variable: Held, value: ir.Value) -> Held:
        """Prepare a value and assign it to a declared variable, as a whole operation. Returns the variable."""
        self.prepare([value], value.shape, variable.layout)
        self.assign(variable, value)
        self.finish_operation()
        return variable

    def stand_in(self, variable: Held, like: ir.Value) -> ir.Value:
        """Make a value of the same type as `like` that reads a variable."""
        self.held[value := ir.Variable(like.type)] = variable
        return value

    # Elements

    def group(self, value: ir.Value, points: Sequence[Point], shape: Shape | None = None) -> list[str]:
        """Return C expressions for the elements of `value` at points of a tile of `shape`, by default its own."""
        points = [within(point, value.shape, value.shape if shape is None else shape) for point in points]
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
        name, layout = self.held[value]
        if layout is None:
            return name
        return point.of(name) if point.layout == layout else self._exchanged[value].at(point.at)

    def _exponent(self, value: ir.Elementwise) -> ir.Value | None:
        """Match `where(x < -126, 0, 2 ** x)` in float32, which is one instruction on NVIDIA's GPUs, and return `x`."""
        match value.op, value.arguments:
            case "where", (
                ir.Elementwise("lt", (x, ir.Constant(-126))) as test,
                ir.Constant(zero),
                ir.Elementwise("pow", (ir.Constant(2), exponent)),
            ) if x is exponent and zero.tobytes() == bytes(4) and test not in self.held:
                return x
        return None

    def runs(self, load: ir.Load, points: Sequence[Point]) -> list[tuple[Point, memory.Element]]:
        """The first point and element of each run in one group of a hoisted load."""
        pointers, access = self.hoisted[load, points[0].layout]
        firsts = [points[piece][0] for piece in memory.pieces(len(points), load.dtype)]
        return [
            (point, replace(element, memory=f"{pointers}[{point.group} * {len(firsts)} + {run}]"))
            for run, (point, element) in enumerate(zip(firsts, self.elements(access, firsts, load.shape), strict=True))
        ]

    def _load(self, load: ir.Load, points: list[Point]) -> list[str]:
        fill, layout = self.scalar(load.fill), points[0].layout
        if (load, layout) not in self.hoisted:
            if isinstance(layout, Product | Line) and layout.width < 4:
                return self._load_fragments(load, points, fill)
            return memory.load(self.writer, self.elements(load.access, points, load.shape), fill)
        runs = self.runs(load, points)
        return [x for _, first in runs for x in memory.load_whole(self.writer, first, len(points) // len(runs), fill)]

    def _load_fragments(self, load: ir.Load, points: list[Point], fill: str) -> list[str]:
        """Load one group of a tile that meets a dot's result. It is too short to be worth a test for a wide access."""
        first, access, alignment = points[0], load.access, self.layouts.alignment
        elements, layout = self.elements(access, points, load.shape), first.layout
        is_matrix = isinstance(layout, Product) and access.shape == layout.shape and 1 not in layout.shape
        if isinstance(layout, Product) and is_matrix and alignment.is_contiguous(access, 1):
            # A row then has one address, and each distance from that folds into its instruction.
            group, column, distance = layout.row_start(first.group)
            start = Point((first.at[0], self.writer.value("i32", column)), layout, group)
            (origin,) = self.elements(access, [start], load.shape)
            row = f"({origin.memory} + {origin.offset} * {load.dtype.itemsize})"
            pairs = zip(points, elements, strict=True)
            elements = [replace(element, memory=row, offset=f"{distance} + {x.member}") for x, element in pairs]
            is_pair = origin.space == "TW_GLOBAL" and memory.can_be_wide(len(points), load.dtype)
            if is_pair and alignment.prove_for_all_sizes(access, 1, len(points)):
                return memory.load_whole(self.writer, elements[0], len(points), fill)
        return memory.load_singly(self.writer, elements, fill)

    def _compute(self, value: ir.Value, points: list[Point]) -> list[str]:
        match value:
            case ir.Iota():
                return [point.at[0] for point in points]
            case ir.Broadcast(x):
                return self.group(x, points, value.shape)
            case ir.Rearrange(x, axes):
                places = [tuple(p.at[axes.index(n)] if n in axes else "0" for n in range(len(x.shape))) for p in points]
                owned = points if keeps_order(value) else [Point()] * len(points)
                return self.group(x, [point._replace(at=at) for point, at in zip(owned, places, strict=True)])
            case ir.Load():
                return self._load(value, points)
            case ir.Cast(x, to, True):
                expressions = [scalars.from_bits(scalars.to_bits(each, x.dtype), to) for each in self.group(x, points)]
            case ir.Cast(x, to):
                expressions = [scalars.cast(each, x.dtype, to) for each in self.group(x, points)]
            case ir.Elementwise() if exponent := self._exponent(value):
                expressions = [f"tw_exp2_normal({each})" for each in self.group(exponent, points, value.shape)]
            case ir.Elementwise(_, arguments):
                operands = zip(*(self.group(x, points, value.shape) for x in arguments), strict=True)
                expressions = [scalars.elementwise(value, list(each)) for each in operands]
            case _:
                raise AssertionError(f"{type(value).__name__} is always held")
        return [self.writer.variable(f"const {scalars.value_ctype(value)}", each) for each in expressions]


def within(point: Point, shape: Shape, whole: Shape) -> Point:
    """Map a point of a tile of shape `whole` to an operand of `shape` that broadcasts to it."""
    if shape == whole:
        return point
    at = tuple(at if size > 1 else "0" for at, size in zip(point.at, shape, strict=False))
    line, axis = projected(point.layout, shape, whole), spanned_axis(shape, whole)
    if line is None or axis is None or not isinstance(point.layout, Product):
        return Point(at)
    return Point(at, line, point.layout.part(point.group, axis), point.member * axis)
