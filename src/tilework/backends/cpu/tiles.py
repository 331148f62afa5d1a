"""Emits the code for a CPU's tiles chunk by chunk, reading each where it is held or computing it from its operands.

A small tile is unrolled, and held in registers. A large one is walked by loops, and held in scratch memory, so the size
of the code does not grow with it.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tilework.backends.cpu import memory
from tilework.backends.cpu.arithmetic import add_indices, cast, elementwise, scale_index
from tilework.backends.cpu.chunks import SCALAR, TRUE, Chunk, Index, Position, Register, constant, is_uniform
from tilework.backends.cpu.contraction import multiply_adds
from tilework.backends.cpu.emitter import Emitter, as_chunk
from tilework.backends.cpu.long_rows import LongRows
from tilework.backends.cpu.quantizing import as_quantization, quantize
from tilework.backends.cpu.tables import LOOKUP_LANES, as_lookup, look_up
from tilework.tile import ir
from tilework.tile.intervals import interval
from tilework.tile.schedule import is_table_lookup, schedule

MAX_UNROLLED_CHUNKS = 32
_LONG_CHAIN, _CHAINS_AT_ONCE = 5, 6
_POLYNOMIAL_STEPS = 5  # the multiply-adds of the shortest one, for exp2
_HELD = ir.Op()  # in a list of work, this stands for reading a tile that is held
Producer = Callable[[Position], Chunk]


@dataclass(eq=False)
class InRegisters:
    """A small tile that is held in registers, one for each chunk."""

    type: ir.TileType
    chunks: dict[Position, Chunk]


@dataclass(eq=False)
class InScratch:
    """A tile that is held in scratch memory, in row-major order."""

    type: ir.TileType
    pointer: str
    pitch: int  # the elements from one row to the next


Held = InRegisters | InScratch


@functools.lru_cache(256)
def _positions(shape: tuple[int, ...], lanes: int) -> tuple[Position, ...]:
    if not shape:
        return (SCALAR,)
    starts = itertools.product(*map(range, shape[:-1]), range(0, shape[-1], lanes))
    return tuple(Position.run(list(map(Index, start)), min(lanes, shape[-1] - start[-1])) for start in starts)


class Tiles:
    """Evaluates a function's values, by chunks or whole. `held` has the values that are materialized so far."""

    def __init__(self, emit: Emitter, function: ir.Function, rolled: Collection[tuple[int, ...]] = ()) -> None:
        """`rolled` lists shapes that count as large, however few chunks they have."""
        self.emit, self.lanes = emit, emit.target.lanes
        self.schedule = schedule(function, self.lanes)
        self._multiply_adds = multiply_adds(function, self.schedule.deferred)
        self._table_offsets = {
            op.access.column for op in function.body.walk() if isinstance(op, ir.Load) and is_table_lookup(op)
        }
        self.held: dict[ir.Value, Held] = {}
        self._rolled = rolled
        self.masked_gathers: Counter[tuple[int, ...]] = Counter()  # their lanes so far, with scatters, by tile shape
        self.pointers: dict[ir.Memory, str] = {}
        self.destinations: dict[ir.Value, InScratch] = {}  # where a large tile must end up, if it can be made there

    # Single chunks

    def is_small(self, shape: tuple[int, ...]) -> bool:
        """Whether a tile has few enough chunks to be unrolled and held in registers."""
        return self.chunk_count(shape) <= MAX_UNROLLED_CHUNKS and shape not in self._rolled

    def chunk_count(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[:-1]) * -(-shape[-1] // self.lanes) if shape else 1

    def positions(self, shape: tuple[int, ...]) -> Sequence[Position]:
        """The position of each chunk of a small tile."""
        return _positions(shape, self.lanes)

    def pieces(self, size: int, step: int, visit: Callable[[Index, int], None]) -> None:
        """Cut an axis into pieces of length `step`, and call `visit` with the start and length of each.

        The whole pieces share one emitted loop, and the remainder comes after it.
        """
        whole = size - size % step
        if whole == step:
            visit(Index(), step)
        elif whole:
            self.emit.loop(Index(), Index(whole), step, [], lambda start, _: visit(start, step))
        if whole < size:
            visit(Index(whole), size - whole)

    def chunk(self, value: ir.Value, position: Position = SCALAR) -> Chunk:
        """Return the chunk of `value` at a position in a tile that it broadcasts to, computing it at most once."""
        if isinstance(value, ir.Constant):
            number = value.value.item()
            return Index(int(number)) if value.dtype == ir.INDEX else constant(number, value.dtype)
        if value in self.emit.known:  # a mask that holds for all of this row
            return TRUE
        position = position.within(value.shape)
        if value in self.held:
            return self.read(self.held[value], position)
        key = value, position
        if key not in self.emit.known:
            self.emit.known[key] = self.compute(value, position)
        chunk: Chunk = self.emit.known[key]
        return chunk

    def register(self, value: ir.Value, position: Position = SCALAR) -> Register:
        return self.emit.register(self.chunk(value, position), position.lanes)

    def index(self, value: ir.Value) -> Index:
        chunk = self.chunk(value)
        assert isinstance(chunk, Index)
        return chunk

    def compute(self, value: ir.Value, position: Position) -> Chunk:
        """Emit a value's own operation for one chunk."""
        emit, outer = self.emit, self.emit.location
        emit.location = value.location or outer
        match value:
            case ir.Iota():
                result: Chunk = position.at[0]._replace(stride=int(position.lanes > 1))
            case ir.Broadcast(x):
                result = self.chunk(x, position)
            case ir.Rearrange(x, axes):
                at = tuple(position.at[axes.index(axis)] if axis in axes else Index() for axis in range(len(x.shape)))
                result = self.chunk(
                    x, Position(at, None if position.axis is None else axes[position.axis], position.lanes)
                )
            case ir.Cast() if found := as_quantization(value, emit.target, position.lanes, self.held):
                zero = self.register(found.zero, position) if found.zero is not None else None
                result = quantize(emit, self.register(found.x, position), zero)
            case ir.Cast(x, to, bitwise):
                chunk = self.chunk(x, position)
                source = emit.register(chunk, 1 if is_uniform(chunk) else position.lanes)
                if value in self._table_offsets and source.lanes % 8 == 0:
                    result = memory.byte_offsets(emit, source)
                else:
                    result = as_chunk(emit.bitcast(source, to) if bitwise else cast(emit, source, to))
            case ir.Elementwise() if value in self._multiply_adds:
                operands, negated = self._multiply_adds[value]
                chunks = [self.chunk(x, position) for x in operands]
                if negated is not None:
                    chunks[negated] = elementwise(emit, "neg", [chunks[negated]], position.lanes)
                result = elementwise(emit, "fma", chunks, position.lanes)
            case ir.Elementwise(op, arguments):
                non_negative = op in ("div", "rem") and all(interval(x)[0] >= 0 for x in arguments)
                result = elementwise(
                    emit, op, [self.chunk(x, position) for x in arguments], position.lanes, non_negative
                )
            case ir.Load(access, fill):
                result = memory.load(emit, self.place(access, position), self.chunk(fill))
            case _:
                raise AssertionError(f"{type(value).__name__} is always held")
        emit.location = outer
        return result

    def place(self, access: ir.Access, position: Position) -> memory.Place:
        """Evaluate the offsets and bounds of one chunk of an access."""
        checks = [bound for bound in access.checks if bound not in self.emit.known]
        bounds = [(self.chunk(bound.index, position), self.chunk(bound.size)) for bound in checks]
        row, column = self.chunk(access.row, position), self.chunk(access.column, position)
        pointer, large = self.pointers[access.memory], bool(bounds) and not self.is_small(access.shape)
        is_run = isinstance(row, Index) and isinstance(column, Index) and row.stride + column.stride == 1
        if not is_run and not all(is_uniform(index) for index, _ in bounds):
            self.masked_gathers[access.shape] += position.lanes
        return memory.Place(pointer, access.dtype, position.lanes, row, column, bounds, access.row_length, large)

    def read(self, held: Held, position: Position) -> Chunk:
        """Read a chunk of a held tile. Reading registers at a run-time position needs `spill` first."""
        if isinstance(held, InRegisters):
            if position in held.chunks:
                return held.chunks[position]
            if all(index.base is None for index in position.at):
                if held.type.shape == (self.lanes, self.lanes) and position.axis == 0 and position.lanes == self.lanes:
                    return self._columns(held)[position.at[1].offset]
                return self.emit.from_lanes([self._element(held, position, lane) for lane in range(position.lanes)])
            held = self.emit.known[held]
        assert isinstance(held, InScratch)
        return memory.load(self.emit, self._scratch_place(held, position), constant(0, held.type.dtype))

    def _columns(self, square: InRegisters) -> list[Register]:
        """Transpose a square of registers: first each block of 4 x 4, and then the blocks.

        Every shuffle is then one instruction on x86, where few can move single elements across 128 bits.
        """
        emit, lanes = self.emit, self.lanes
        if (square, "columns") not in emit.known:
            rows = [emit.register(chunk, lanes) for chunk in square.chunks.values()]
            rows = [row for start in range(0, lanes, 4) for row in self._transposed(rows[start : start + 4], 1)]
            blocks = [self._transposed(rows[start::4], 4) for start in range(4)]
            emit.known[square, "columns"] = [blocks[column % 4][column // 4] for column in range(lanes)]
        columns: list[Register] = emit.known[square, "columns"]
        return columns

    def _transposed(self, rows: list[Register], unit: int) -> list[Register]:
        """Transpose each square of runs of `unit` elements, by interleaving the two halves of the rows log2 times."""
        half, span = len(rows) // 2, len(rows) * unit

        def source(lane: int, start: int) -> int:
            run = lane % span // unit
            return lane - lane % span + (start + run // 2) * unit + lane % unit + run % 2 * self.lanes

        picks = [[source(lane, start) for lane in range(self.lanes)] for start in (0, half)]
        for _ in range(half.bit_length()):
            rows = [self.emit.shuffle(rows[row], rows[row + half], each) for row in range(half) for each in picks]
        return rows

    def _element(self, held: InRegisters, position: Position, lane: int) -> Chunk:
        *outer, last = (index.offset + lane * (axis == position.axis) for axis, index in enumerate(position.at))
        start = last - last % self.lanes
        owner = Position.run([*map(Index, outer), Index(start)], min(self.lanes, held.type.shape[-1] - start))
        return self.emit.lane(held.chunks[owner], last - start)

    def _scratch_place(self, held: InScratch, position: Position) -> memory.Place:
        offset = Index()
        sizes = (*held.type.shape[:-1], held.pitch)
        for axis, (index, size) in enumerate(zip(position.at, sizes, strict=True)):
            index = index._replace(stride=int(axis == position.axis))
            offset = add_indices(self.emit, scale_index(self.emit, offset, size), index)
        return memory.Place(held.pointer, held.type.dtype, position.lanes, Index(), offset)

    # Whole tiles

    def rows(self, shape: tuple[int, ...], visit: Callable[[tuple[Index, ...]], None], *at: Index) -> None:
        """Emit loops over every axis but the last, and call `visit` with the coordinates of a row."""
        if len(at) == len(shape) - 1:
            visit(at)
        else:
            self.pieces(shape[len(at)], 1, lambda index, _: self.rows(shape, visit, *at, index))

    def roll(self, shape: tuple[int, ...], visit: Callable[[Position], None], work: Sequence[ir.Op] = ()) -> None:
        """Emit loops that visit every chunk of a tile. Call `spill` first on whatever the visit reads.

        `work` lists what a visit computes, from which `LongRows` decides whether to add a fast path.
        """
        long_rows = LongRows(self, shape, work)

        def row(at: tuple[Index, ...]) -> None:
            def checked() -> None:
                self.pieces(shape[-1], self.lanes, lambda start, lanes: visit(Position.run([*at, start], lanes)))

            if long_rows.is_worthwhile:
                self.emit.branch(long_rows.is_inside(at), lambda: long_rows.walk(at, visit), checked, likely=True)
            else:
                checked()

        self.rows(shape, row)

    def work(self, values: Iterable[ir.Value]) -> list[ir.Op]:
        """List the tile operations that evaluating these values takes. Reading a held tile counts as one."""
        return [_HELD if x in self.held else x for x in self.dependencies(values) if x.shape]

    def hold(self, kind: ir.TileType, produce: Producer, reads: Iterable[ir.Value], of: ir.Value | None = None) -> Held:
        """Materialize a tile whose chunks come from `produce`, which reads the values in `reads`.

        `of` is the value that `produce` computes, if it does so element by element.
        """
        if self.is_small(kind.shape):
            return InRegisters(kind, {position: produce(position) for position in self.positions(kind.shape)})
        held = self.room_for(of) if of else self.allocate(kind)
        self.spill(reads)
        self.roll(kind.shape, lambda at: self.write(held, at, produce(at)), self.work([of]) if of else ())
        return held

    def evaluated(self, value: ir.Value) -> Held:
        """Materialize a fresh copy of a value."""
        if self.is_small(value.shape):
            return self.hold(value.type, lambda position: self.chunk(value, position), ())
        return self.evaluate_into(value, self.allocate(value.type))

    def evaluate_into(self, value: ir.Value, held: InScratch) -> InScratch:
        self.spill([value])
        self.roll(value.shape, lambda at: self.write(held, at, self.chunk(value, at)), self.work([value]))
        return held

    def copy(self, source: Held, destination: InScratch) -> None:
        self.roll(source.type.shape, lambda at: self.write(destination, at, self.read(source, at)), [_HELD])

    def room_for(self, value: ir.Value) -> InScratch:
        """Return the scratch for a value: its destination if it has one, and otherwise new space."""
        return self.destinations.get(value) or self.allocate(value.type)

    def allocate(self, kind: ir.TileType) -> InScratch:
        (*outer, pitch), line = kind.shape, self.emit.target.cache_line_bytes
        # Rows a large power of two apart would put a whole column in a few sets of the cache.
        if outer and not self.is_small(kind.shape) and pitch * kind.dtype.itemsize % (4 * line) == 0:
            pitch += line // kind.dtype.itemsize
        return InScratch(kind, self.emit.reserve_scratch(math.prod(outer) * pitch * kind.dtype.itemsize), pitch)

    def write(self, held: InScratch, position: Position, chunk: Chunk) -> None:
        memory.store(self.emit, self._scratch_place(held, position), chunk)

    def dependencies(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """List these values and all that they are computed from, stopping at those that are held."""
        found: dict[ir.Value, None] = {}
        pending = list(values)
        while pending:
            value = pending.pop()
            if value not in found:
                found[value] = None
                pending += value.operands if value not in self.held else ()
        return list(found)

    def spill(self, values: Iterable[ir.Value]) -> None:
        """Copy to scratch the tiles in registers that these values depend on, so that a loop can index them."""
        for value in self.dependencies(values):
            held = self.held.get(value)
            if isinstance(held, InRegisters) and math.prod(value.shape) > 1 and held not in self.emit.known:
                copy = self.emit.known[held] = self.allocate(held.type)
                for position, chunk in held.chunks.items():
                    self.write(copy, position, chunk)

    def interleaved(self, value: ir.Value, positions: Iterable[Position]) -> Iterator[Position]:
        """Yield these positions, having emitted the value's arithmetic for a few at a time, operation by operation.

        A processor's out-of-order window is short. Given one long dependency chain after another, it would wait out
        their latencies.
        """
        chain, pending = self._chain(value), list(positions)
        for x in self.dependencies([value]):
            if x.shape == value.shape and x not in self.held and (found := as_lookup(x, self.emit.target)):
                self._look_up_together(*found, pending)
        groups = math.ceil(len(pending) / _CHAINS_AT_ONCE) if len(chain) >= _LONG_CHAIN else len(pending)
        size = math.ceil(len(pending) / groups)
        # LLVM would undo the order to save registers. That is right only where the tile leaves few of them.
        is_enforced = size > 1 and len(pending) <= self.emit.target.registers // 2
        for start in range(0, len(pending), size):
            group = pending[start : start + size]
            for x in chain:
                chunks = [self.chunk(x, position) for position in group]
                if is_enforced and x in self._multiply_adds:
                    self.emit.scheduling_barrier([each for each in chunks if isinstance(each, Register)])
            yield from group

    def _look_up_together(self, lookup: ir.Load, index: ir.Value, positions: Sequence[Position]) -> None:
        """Emit a lookup in a table for the whole chunks that lack it, as many at once as `look_up` takes."""
        emit, outer, count = self.emit, self.emit.location, LOOKUP_LANES // self.lanes
        whole = [at for at in positions if at.lanes == self.lanes]
        if not (positions := [at for at in whole if (lookup, at.within(lookup.shape)) not in emit.known]):
            return
        chunks = {at: self.register(index, at) for at in self.interleaved(index, positions)}
        groups = [positions[start : start + count] for start in range(0, len(positions), count)]
        emit.location = lookup.location or outer
        indices = [emit.shuffle(chunks[group[0]], chunks[group[-1]], range(LOOKUP_LANES)) for group in groups]
        emit.scheduling_barrier(indices)
        for group, joined in zip(groups, indices, strict=True):
            entries = emit.bitcast(look_up(emit, self.pointers[lookup.access.memory], joined), lookup.dtype)
            for start, at in zip(range(0, LOOKUP_LANES, self.lanes), group, strict=False):
                own = emit.shuffle(entries, entries, range(start, start + self.lanes))
                emit.known[lookup, at.within(lookup.shape)] = own
        emit.location = outer

    def band_rows(self, value: ir.Value, shape: tuple[int, ...]) -> int | None:
        """How many rows of a small tile each iteration of a loop should compute, or None to unroll all of them.

        A tile that fills the registers leaves none in which to interleave the steps of a polynomial. Parked in scratch,
        and read back a band at a time, it does.
        """
        steps = sum(x in self._multiply_adds for x in self._chain(value))
        most = self.emit.target.registers // 2
        if len(shape) != 2 or steps < _POLYNOMIAL_STEPS or self.chunk_count(shape) <= most:
            return None
        fitting = range(most // self.chunk_count(shape[1:]), 0, -1)
        return next((rows for rows in fitting if shape[0] % rows == 0), None)

    def _chain(self, value: ir.Value) -> list[ir.Value]:
        """The arithmetic of the value's own shape that computing it takes, operands first."""
        chain: dict[ir.Value, None] = {}

        def follow(x: ir.Value) -> None:
            is_arithmetic = isinstance(x, ir.Elementwise | ir.Cast) and x not in self.held
            if is_arithmetic and x not in chain and x.shape == value.shape:
                for operand in x.operands:
                    follow(operand)
                chain[x] = None

        follow(value)
        return list(chain)
