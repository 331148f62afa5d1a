"""Lowers a function of the tile IR to an LLVM module.

The module's one function runs a range of programs:

    void kernel(int64 *arguments, int64 begin, int64 end, void *scratch, int64 *status)

`arguments` is as `RunSetup` describes, with addresses for memories. A failed check sets status[0] to 1 and status[1]
to its detail.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tilework.backends.cpu import memory
from tilework.backends.cpu.arithmetic import add_indices, binary, both, cast, select
from tilework.backends.cpu.atomics import lower_atomic
from tilework.backends.cpu.chunks import TRUE, Chunk, Index, Position, Register, constant, llvm_type
from tilework.backends.cpu.dot import lower_dot
from tilework.backends.cpu.emitter import Emitter, as_chunk
from tilework.backends.cpu.llvm import FEW_PASSES
from tilework.backends.cpu.reduce import lower_reduce
from tilework.backends.cpu.tiles import Held, InRegisters, InScratch, Tiles
from tilework.core import dtypes
from tilework.core.errors import CompileError
from tilework.core.target import CpuTarget
from tilework.runtime.backend import LAUNCH_HEADER
from tilework.tile import ir
from tilework.tile.intervals import interval
from tilework.tile.legalize import legalize_dots
from tilework.tile.schedule import updates_in_place

_MOST_SCRATCH_BYTES = 1 << 30
_MOST_UNROLLED_GATHER_LANES = 256
_LEAST_GEMM_ITERATIONS = 8


@dataclass(frozen=True)
class LlvmModule:
    """A kernel as LLVM IR text, with the bytes of scratch memory that each worker needs to run it."""

    text: str
    scratch_bytes: int


def lower(function: ir.Function, target: CpuTarget) -> LlvmModule:
    """Lower a tile function to LLVM IR with explicit vectors of the target's width."""
    legal = legalize_dots(function)
    lowering = _Lowering(Emitter(target, function.location), legal)
    lowering.programs()
    if rolled := lowering.too_long_to_unroll():
        lowering = _Lowering(Emitter(target, function.location), legal, rolled)
        lowering.programs()
    emit = lowering.emit
    emit.do("ret void")
    if emit.scratch_bytes > _MOST_SCRATCH_BYTES:
        problem = f"the tiles of {function.name} take {emit.scratch_bytes >> 20} MiB for each thread"
        raise CompileError(f"{problem}; loop over smaller ones", function.location)
    widths = " ".join(f'"{name}-vector-width"="{8 * target.vector_bytes}"' for name in ("prefer", "min-legal"))
    lines = [
        *([FEW_PASSES] if lowering.is_gemm else []),
        f'target triple = "{target.triple}"',
        f"define void @kernel(ptr noalias %arguments, i64 %begin, i64 %end, ptr noalias align 64 %scratch, "
        f"ptr %status) #0 !dbg {emit.metadata.kernel} {{",
        *emit.lines,
        "}",
        *emit.globals.values(),
        f'attributes #0 = {{ nounwind alignstack=64 "no-builtins" {widths} }}',
        emit.metadata.text(),
    ]
    return LlvmModule("\n".join(lines) + "\n", emit.scratch_bytes)


def _with_loop_depths(block: ir.Block, depth: int = 0) -> Iterator[tuple[ir.Op, int]]:
    """Yield every operation in a block, with the number of loops around it."""
    for op in block.ops:
        yield op, depth
        for inner in op.blocks:
            yield from _with_loop_depths(inner, depth + isinstance(op, ir.For))


def _is_short(loop: ir.For) -> bool:
    low, high = interval(loop.index)
    return (high - low) // abs(loop.step) + 1 < _LEAST_GEMM_ITERATIONS


def _is_loaded(x: ir.Value) -> bool:
    return _is_loaded(x.x) if isinstance(x, ir.Cast | ir.Broadcast) else isinstance(x, ir.Load)


class _Lowering:
    """Walks a function's operations in order, and emits each one that is not deferred."""

    def __init__(self, emit: Emitter, function: ir.Function, rolled: Collection[tuple[int, ...]] = ()) -> None:
        self.emit, self.function = emit, function
        self.tiles = Tiles(emit, function, rolled)
        self.is_gemm = emit.optimizes_loops = self._is_gemm()

    def _is_gemm(self) -> bool:
        """Whether the kernel's time goes to microkernels that multiply floats straight from memory.

        `dot.py` writes those as they should run, so of all that LLVM's optimizer does they need only simple care of
        their loops. The emitter takes that in a fraction of the time.
        """
        nested = list(_with_loop_depths(self.function.body))
        dots = {op: depth for op, depth in nested if isinstance(op, ir.Dot)}
        if not dots or max(dots.values()) < max(depth for _, depth in nested):
            return False
        if any(isinstance(op, ir.Reduce) or (isinstance(op, ir.For) and op.unroll > 1) for op, _ in nested):
            return False
        innermost = [op for op, depth in nested if isinstance(op, ir.For) and depth + 1 == max(dots.values())]
        if any(_is_short(loop) and not dots.keys().isdisjoint(loop.body.walk()) for loop in innermost):
            return False  # the code around the loop counts too
        in_registers = all(dtypes.is_float(dot.dtype) and self.tiles.is_small(dot.shape) for dot in dots)
        return in_registers and all(_is_loaded(x) for dot in dots for x in (dot.a, dot.b))

    def too_long_to_unroll(self) -> set[tuple[int, ...]]:
        """The shapes of the small tiles that `programs` has emitted too many masked gathers and scatters for.

        Most processors take those a lane at a time, with a branch for each, and LLVM's time grows with the square of
        their number. Beside that work a loop costs little, unless it takes a dot's sums out of registers.
        """
        tiles = self.tiles
        long = {shape for shape, lanes in tiles.masked_gathers.items() if lanes > _MOST_UNROLLED_GATHER_LANES}
        sums = {op.shape for op in self.function.body.walk() if isinstance(op, ir.Dot)} if long else set()
        return {shape for shape in long - sums if tiles.is_small(shape) and tiles.chunk_count(shape) > 1}

    def programs(self) -> None:
        """Emit the kernel's body: load the arguments, then loop over the programs from `begin` to `end`."""
        emit, function = self.emit, self.function
        for number, parameter in [*enumerate(function.grid), *enumerate(function.parameters, LAUNCH_HEADER)]:
            address = emit.value(f"getelementptr i64, ptr %arguments, i64 {number}")
            if isinstance(parameter, ir.Memory):
                self.tiles.pointers[parameter] = emit.value(f"load ptr, ptr {address}")
            elif parameter.interval and parameter.interval[0] == parameter.interval[1]:
                self._bind_scalar(parameter, Index(parameter.interval[0]))
            else:
                stored = dtypes.uint8 if parameter.dtype == dtypes.bool_ else parameter.dtype
                raw = Register(emit.value(f"load {llvm_type(stored)}, ptr {address}"), stored)
                self._bind_scalar(parameter, as_chunk(cast(emit, raw, parameter.dtype)))
        for scratch in function.scratch:
            self.tiles.pointers[scratch] = emit.reserve_scratch(scratch.scratch_bytes or 0)
        sizes = list(map(self.tiles.register, function.grid))
        rest, first_ids = Register("%begin", ir.INDEX), []
        for size in sizes:
            first_ids.append(binary(emit, "urem", rest, size))
            rest = binary(emit, "udiv", rest, size)

        def program(_: Index, ids: list[Register]) -> list[Register]:
            for variable, register in zip(function.program_ids, ids, strict=True):
                self._bind_scalar(variable, as_chunk(register))
            self._block(function.body)
            emit.location = function.location
            # Counting on with a carry spares each program three divisions.
            carry, following = TRUE, []
            for register, size in zip(ids, sizes, strict=True):
                if size.known == 1:
                    following.append(register)
                    continue
                raised = binary(emit, "add", register, cast(emit, carry, ir.INDEX))
                carry = binary(emit, "icmp eq", raised, size)
                following.append(select(emit, carry, constant(0, ir.INDEX), raised))
            return following

        emit.loop(Index(0, "%begin", 1), Index(0, "%end", 1), 1, first_ids, program)

    def _bind_scalar(self, variable: ir.Value, chunk: Chunk) -> None:
        self.tiles.held[variable] = InRegisters(variable.type, {Position(): chunk})

    def _block(self, block: ir.Block) -> None:
        for op in block.ops:
            self.emit.location = op.location or self.emit.location
            self._operation(op)

    def _operation(self, op: ir.Op) -> None:
        emit, tiles = self.emit, self.tiles
        match op:
            case ir.Value() if op in tiles.schedule.deferred:
                if op in tiles.schedule.hoisted and op.shape[-1] == 1 and tiles.is_small(op.shape):
                    for position in tiles.positions(op.shape):
                        tiles.chunk(op, position)
            case ir.Dot():
                tiles.held[op] = lower_dot(tiles, op)
            case ir.Atomic():
                tiles.held[op] = lower_atomic(tiles, op)
            case ir.Reduce():
                tiles.held[op] = lower_reduce(tiles, op)
            case ir.Value():
                tiles.held[op] = tiles.hold(op.type, lambda position: tiles.compute(op, position), op.operands, op)
            case ir.Store():
                self._store(op)
            case ir.Prefetch(source, offset):
                memory.prefetch(emit, tiles.pointers[source], tiles.chunk(offset))
            case ir.Check():
                self._check(op)
            case ir.For():
                self._for(op)
            case ir.If():
                self._if(op)

    def _check(self, check: ir.Check) -> None:
        emit, report = self.emit, [Index(1), self.tiles.chunk(check.detail)]

        def fail() -> None:
            status = memory.Place("%status", ir.INDEX, len(report), Index(), Index(stride=1))
            memory.store(emit, status, emit.from_lanes(report))

        emit.branch(self.tiles.register(check.condition), lambda: None, fail, likely=True)

    def _store(self, store: ir.Store) -> None:
        """Emit a store.

        A small tile gets two versions: unchecked for the interior, unrolled whole or in bands, and a loop for edges.
        """
        emit, tiles = self.emit, self.tiles

        def write(position: Position) -> None:
            memory.store(emit, tiles.place(store.access, position), tiles.chunk(store.value, position))

        def rolled() -> None:
            tiles.spill(store.operands)
            tiles.roll(store.shape, write, [store, *tiles.work(store.operands)])

        if not tiles.is_small(store.shape):
            rolled()
            return
        positions = list(tiles.positions(store.shape))
        loads = [x for x in tiles.dependencies([store.value]) if isinstance(x, ir.Load) and x not in tiles.held]
        accesses = [store.access, *(load.access for load in loads)] if len(positions) > 1 else []
        bounds = [bound for access in accesses for bound in access.checks]
        interior, covered = self._all_hold(bounds)

        def write_interleaved(chunks: Iterable[Position]) -> None:
            for position in tiles.interleaved(store.value, chunks):
                write(position)

        def band(first: Index, rows: int) -> None:
            from_top = tiles.positions((rows, store.shape[1]))
            write_interleaved(x.moved(0, add_indices(emit, first, x.at[0])) for x in from_top)

        def unrolled() -> None:
            emit.known.update(dict.fromkeys(covered))
            if rows := tiles.band_rows(store.value, store.shape):
                tiles.spill(store.operands)
                tiles.pieces(store.shape[0], rows, band)
            else:
                write_interleaved(positions)

        emit.branch(interior, unrolled, rolled, likely=True)

    def _all_hold(self, bounds: Sequence[ir.Bound]) -> tuple[Register, list[ir.Bound]]:
        """Emit one test of whether bounds hold for their whole tiles, and return it with the bounds that it covers.

        It covers only those that a few scalar comparisons decide.
        """
        result, covered = TRUE, []
        for bound in dict.fromkeys(bounds):
            chunks = [(self.tiles.chunk(bound.index, at), at.lanes) for at in self.tiles.positions(bound.index.shape)]
            ends: dict[str | None, list[Index]] = defaultdict(list)
            for chunk, lanes in chunks:
                if not isinstance(chunk, Index):
                    break
                ends[chunk.base] += [chunk.lane(0), chunk.lane(lanes - 1)]
            else:
                covered.append(bound)
                for end in [pick(each) for each in ends.values() for pick in (min, max)]:
                    result = both(self.emit, result, memory.within(self.emit, end, self.tiles.chunk(bound.size)))
        return result, covered

    # A small tile crosses the edge of a loop or branch in registers. A large one has a home in scratch.

    def _homes(self, variables: Sequence[ir.Variable]) -> list[InScratch | None]:
        """Allocate scratch for each large variable of a loop or branch. A small one gets None."""
        return [None if self.tiles.is_small(x.shape) else self.tiles.allocate(x.type) for x in variables]

    def _send(
        self, values: Sequence[ir.Value], homes: Sequence[InScratch | None], again: bool = False
    ) -> list[Register]:
        """Pass values across the edge of a loop or branch.

        Large ones are written to their homes, and the registers of the others are returned. `again` says that the
        values may be computed from what the homes hold now, as at the end of an iteration.
        """
        tiles, registers = self.tiles, []
        moves: list[tuple[Held, InScratch]] = []
        for value, home in zip(values, homes, strict=True):
            if home is None:
                registers += [tiles.register(value, position) for position in tiles.positions(value.shape)]
                continue
            held = tiles.held.get(value)
            if held is None and (not again or tiles.destinations.get(value) is home):
                held = tiles.evaluate_into(value, home)
            elif held is None or (held is not home and held in homes):  # a home may be overwritten by an earlier move
                held = tiles.evaluated(value)
            moves += [(held, home)] if held is not home else []
        for held, home in moves:
            tiles.copy(held, home)
        return registers

    def _receive(
        self, variables: Sequence[ir.Variable], homes: Sequence[InScratch | None], sent: list[Register]
    ) -> None:
        """Bind variables to what `_send` passed."""
        registers = map(as_chunk, sent)
        for variable, home in zip(variables, homes, strict=True):
            chunks = {} if home else {at: next(registers) for at in self.tiles.positions(variable.shape)}
            self.tiles.held[variable] = home or InRegisters(variable.type, chunks)

    def _for(self, loop: ir.For) -> None:
        homes = self._homes(loop.carried)
        for variable, value, home in zip(loop.carried, loop.body.yields, homes, strict=True):
            if home and updates_in_place(loop, variable, value):
                self.tiles.destinations[value] = home

        def body(index: Index, carried: list[Register]) -> list[Register]:
            self._bind_scalar(loop.index, index)
            self._receive(loop.carried, homes, carried)
            self._block(loop.body)
            return self._send(loop.body.yields, homes, again=True)

        start, stop = self.tiles.index(loop.start), self.tiles.index(loop.stop)
        initial = self._send(loop.initial, homes)
        final = self.emit.loop(start, stop, loop.step, initial, body, loop.unroll, loop.guarded)
        self._receive(loop.results, homes, final)

    def _if(self, branch: ir.If) -> None:
        homes = self._homes(branch.results)

        def side(block: ir.Block) -> list[Register]:
            self._block(block)
            return self._send(block.yields, homes)

        condition = self.tiles.register(branch.condition)
        merged = self.emit.branch(condition, lambda: side(branch.then), lambda: side(branch.otherwise))
        self._receive(branch.results, homes, merged)
