"""Software pipelining: copies the operands of a loop's dots to shared memory some iterations before they are used.

The copies run as a second instance of the loop, ahead of the first, with its own index and its own carried scalars.
Shared memory holds a ring of stages, and an iteration has one barrier:

    wait for the oldest stage; barrier; start to fill the stage that the last iteration read; the body

A plain load goes straight to shared memory where the GPU has asynchronous copies. Any other operand is read into
registers before the body, and written to shared memory after it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tilework.backends.gpu import memory, scalars
from tilework.backends.gpu.alignment import Alignment
from tilework.backends.gpu.fragments import matrix_unit
from tilework.backends.gpu.hoisting import ZERO, split_offset
from tilework.backends.gpu.layouts import ThreadLayout, is_uniform
from tilework.backends.gpu.operands import Operand
from tilework.backends.gpu.shared import EXCHANGE, SharedTile
from tilework.backends.gpu.tiles import Held, HoistedLoad, Tiles
from tilework.tile import ir

_MOST_TILE_OPS = 150  # behind an operand, since they are evaluated by recursion
_SMALL_STAGE_BYTES = 16 << 10


@dataclass(frozen=True)
class _Copy:
    """How one operand gets to shared memory."""

    operand: Operand
    sides: list[ir.Value]  # the value as it is stored, or if a branch chooses it, that of each side
    branch: ir.If | None
    layout: ThreadLayout
    tile: SharedTile
    hoisted: list[ir.Load]  # the loads behind it whose runs are proved whole
    is_asynchronous: bool


class Pipeline:
    """The pipeline of one loop. It has no `copies` if none of the operands can be read ahead."""

    def __init__(self, tiles: Tiles, loop: ir.For, operands: Sequence[Operand], alignment: Alignment) -> None:
        self._tiles, self._loop, self._alignment = tiles, loop, alignment
        self._inside = set(loop.body.walk())
        branches = [op for op in loop.body.ops if isinstance(op, ir.If) and len(op.results) == 1]
        self._branches: dict[ir.Value, ir.If] = {branch.results[0]: branch for branch in branches}
        self._written = {op.access.memory.group for op in self._inside if isinstance(op, ir.Store)}
        self._ahead: set[ir.Value] = set()  # the loop's values that the copies need
        self.copies: list[_Copy] = []
        self._sources: dict[Operand, Operand] = {}  # whose copy each operand reads; dots may share one
        if loop.guarded or any(isinstance(op, ir.For | ir.Atomic) for op in self._inside):
            return
        for operand in operands:
            if not is_uniform(operand.value.shape) and (needed := self._needs(operand.value)):
                self._ahead |= needed
                copy = self._plan(operand)
                same = [x for x in self.copies if (x.operand.value, x.tile) == (operand.value, copy.tile)]
                self.copies += [] if same else [copy]
                self._sources[operand] = (same[0] if same else copy).operand
        self._stage_bytes = sum(copy.tile.size for copy in self.copies)
        self._is_asynchronous = any(copy.is_asynchronous for copy in self.copies)

    def stages(self, asked: int | None) -> int:
        """How many stages to use. Registers hold only one iteration's operands, so more than two gain them nothing."""
        if not self._is_asynchronous:
            return min(asked or 2, 2)
        return asked or (4 if self._stage_bytes <= _SMALL_STAGE_BYTES else 3)

    def _needs(self, operand: ir.Value) -> set[ir.Value] | None:
        """The loop's values that an operand is computed from, or None if they cannot be computed early."""
        loop, needed, seen, pending = self._loop, set[ir.Value](), set[ir.Value](), [operand]
        if branch := self._branches.get(operand):
            pending = [branch.condition, *branch.then.yields, *branch.otherwise.yields]
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            if isinstance(value, ir.Variable) and value in loop.carried:
                if value.shape:
                    return None
                needed.add(value)
                pending.append(loop.body.yields[loop.carried.index(value)])
            elif value in self._tiles.held:
                if not is_uniform(value.shape):
                    return None
            elif value is not loop.index:
                if isinstance(value, ir.Variable | ir.Dot | ir.Reduce) or self._may_change(value):
                    return None
                needed |= {value} & self._inside
                pending += value.operands
        has_loads = any(isinstance(value, ir.Load) for value in needed)
        return needed if has_loads and sum(bool(value.shape) for value in seen) <= _MOST_TILE_OPS else None

    def _may_change(self, value: ir.Value) -> bool:
        if not isinstance(value, ir.Load):
            return False
        return value.access.memory.group in self._written or value.access.memory.scratch_bytes is not None

    def _plan(self, operand: Operand) -> _Copy:
        tiles, branch = self._tiles, self._branches.get(operand.value)
        values = [block.yields[0] for block in branch.blocks] if branch else [operand.value]
        sides = [operand.stored(tiles, value) for value in values]
        layout = operand.layout(tiles, sides[0])
        assert layout is not None
        hoisted = []
        for load, wanted in tiles.sources(sides, operand.value.shape, layout):
            if isinstance(load, ir.Load) and wanted == layout and load.shape == operand.value.shape:
                length = min(layout.width, memory.WIDE_BYTES // load.dtype.itemsize)
                axis = [axis for axis, size in enumerate(load.shape) if size > 1][layout.axis]
                if memory.can_be_wide(length, load.dtype) and self._alignment.prove(load.access, axis, length):
                    hoisted.append(load)
        tile, unit = operand.tile(tiles, layout), matrix_unit(tiles.target)
        in_chunks = layout.width * operand.dtype.itemsize >= memory.WIDE_BYTES and 1 not in operand.value.shape
        is_plain = sides[0] in hoisted and in_chunks and layout.axis == tile.inner
        return _Copy(operand, sides, branch, layout, tile, hoisted, bool(unit and unit.is_nvidia and is_plain))

    @contextmanager
    def started(self, stages: int, index_type: str) -> Iterator[None]:
        """Fill all stages but one. The loop is to be written within this context, once its carried values are set."""
        tiles, writer, loop = self._tiles, self._tiles.writer, self._loop
        self._count = stages
        self._own = {loop.index: Held(writer.variable(index_type, tiles.scalar(loop.start)))}
        for variable in loop.carried:
            if variable in self._ahead:
                self._own[variable] = Held(writer.variable(scalars.value_ctype(variable), tiles.scalar(variable)))
        reads = [value.access.memory.group for value in self._ahead if isinstance(value, ir.Load)]
        tiles.shared.order(reads=reads)
        for copy in self.copies:
            for load in copy.hoisted:
                tiles.hoisted[load, copy.layout] = self._hoist(load, copy)
        with tiles.shared.reserved(stages * self._stage_bytes) as self._start:
            with writer.repeat(stages - 1, 1) as stage, self._filling(f"{stage} * {self._stage_bytes}"):
                pass
            self._reading = writer.variable("u32", "0")
            self._writing = writer.variable("u32", str((stages - 1) * self._stage_bytes))
            yield

    @contextmanager
    def iteration(self) -> Iterator[dict[Operand, SharedTile]]:
        """Write what surrounds the loop's body, and yield where its dots find their operands."""
        writer, end = self._tiles.writer, self._count * self._stage_bytes
        if self._is_asynchronous:
            writer.line(f"tw_wait_for_copies<{self._count - 2}>();")
        self._tiles.shared.barrier()
        with self._filling(self._writing):
            places = {copy.operand: tile for copy, tile in self._stage(self._reading)}
            yield {operand: places[source] for operand, source in self._sources.items()}
        following = f"{self._reading} + {self._stage_bytes}"
        writer.line(f"{self._writing} = {self._reading}; {self._reading} = {following} == {end} ? 0 : {following};")

    def _hoist(self, load: ir.Load, copy: _Copy) -> HoistedLoad:
        """Write the part of a load's addresses that is the same in every iteration."""
        tiles, access, layout, name = self._tiles, load.access, copy.layout, self._tiles.writer.fresh("t")
        fixed, moving = split_offset(access, self._loop)
        pieces = list(memory.pieces(layout.width, load.dtype))
        tiles.writer.line(f"TW_GLOBAL u8 *{name}[{layout.count * len(pieces)}];")
        with tiles.sweep(load.shape, layout) as points:
            for run, offset in enumerate(tiles.group(fixed, [points[piece][0] for piece in pieces], load.shape)):
                address = f"{tiles.pointers[access.memory]} + (i64){offset} * {load.dtype.itemsize}"
                address = f"tw_pinned({address})" if copy.is_asynchronous and load in copy.sides else address
                tiles.writer.line(f"{name}[{points[0].group} * {len(pieces)} + {run}] = {address};")
        return HoistedLoad(name, replace(access, row=moving, column=ZERO))

    def _stage(self, offset: str) -> Iterator[tuple[_Copy, SharedTile]]:
        start = self._start
        for copy in self.copies:
            yield copy, copy.tile.placed(EXCHANGE, f"{start} + {offset}")
            start += copy.tile.size

    @contextmanager
    def _filling(self, offset: str) -> Iterator[None]:
        """Start to fill the stage at an offset, and finish after whatever is written within this context."""
        tiles, writer, loop = self._tiles, self._tiles.writer, self._loop
        index = self._own[loop.index].name
        remains = writer.variable("const bool", f"{index} {'<' if loop.step > 0 else '>'} {tiles.scalar(loop.stop)}")
        # Registers take the whole type, since one side of a branch may be known to fit in 32 bits and the other not.
        waiting = {
            copy.operand: tiles.declare(ir.Variable(copy.sides[0].type), copy.layout)
            for copy in self.copies
            if not copy.is_asynchronous
        }
        outer, tiles.held = tiles.held, tiles.held | self._own
        with writer.block(f"if ({remains})"):
            self._compute_scalars(loop.body)
            for copy, tile in self._stage(offset):
                self._start_copy(copy, tile, waiting.get(copy.operand))
            pairs = zip(loop.carried, loop.body.yields, strict=True)
            # All are read before any is replaced, since they may swap.
            following = {
                x: writer.variable(scalars.value_ctype(x), tiles.scalar(y)) for x, y in pairs if x in self._own
            }
            for variable, value in following.items():
                writer.line(f"{self._own[variable].name} = {value};")
            writer.line(f"{index} += {loop.step};")
        tiles.held = outer
        if self._is_asynchronous:
            writer.line("tw_commit_copies();")  # even of none, since a wait counts the groups
        yield
        if waiting:
            with writer.block(f"if ({remains})"):
                for copy, tile in self._stage(offset):
                    if copy.operand in waiting:
                        tiles.write(tile, tiles.stand_in(waiting[copy.operand], copy.sides[0]), copy.layout)

    def _compute_scalars(self, block: ir.Block) -> None:
        for op in block.ops:
            if isinstance(op, ir.Value) and op in self._ahead and not op.shape:
                self._tiles.held[op] = Held(self._tiles.scalar(op))

    def _start_copy(self, copy: _Copy, tile: SharedTile, registers: Held | None) -> None:
        tiles, writer = self._tiles, self._tiles.writer

        def start(value: ir.Value) -> None:
            if registers:
                tiles.assign(registers, value)
            elif isinstance(value, ir.Load) and value in copy.hoisted:
                _copy_asynchronously(tiles, value, copy.layout, tile)
            else:  # the rare side of a branch, so small code matters more than speed
                tiles.write(tile, value, copy.layout, unroll=1)

        if copy.branch is None:
            return start(copy.sides[0])
        headers = f"if ({tiles.scalar(copy.branch.condition)})", "else"
        for header, block, value in zip(headers, copy.branch.blocks, copy.sides, strict=True):
            outer, tiles.held = tiles.held, dict(tiles.held)  # a side's scalars end with its scope in C
            with writer.block(header):
                self._compute_scalars(block)
                start(value)
            tiles.held = outer
        return None


def _copy_asynchronously(tiles: Tiles, load: ir.Load, layout: ThreadLayout, tile: SharedTile) -> None:
    writer, fill = tiles.writer, tiles.scalar(load.fill)
    is_zero = isinstance(load.fill, ir.Constant) and not any(load.fill.value.tobytes())
    (word,) = memory.packed([fill] * (4 // load.dtype.itemsize), load.dtype)
    outer, writer.location = writer.location, load.location or writer.location
    calls = ["tw_copy({}, &{from_}, {inside});"]
    if load.access.checks and not is_zero:  # in two passes, since NVRTC branches around a copy that follows a store
        calls = ["tw_copy_if({}, &{from_}, {inside});", f"tw_fill_unless({{}}, {word}, {{inside}});"]
    for call in calls:
        with tiles.sweep(load.shape, layout) as points:
            for point, element in tiles.runs(load, points):
                to = f"{tile.area}, {tile.offset(point.at)}"
                writer.line(call.format(to, from_=element.lvalue, inside=element.inside or "true"))
    writer.location = outer
