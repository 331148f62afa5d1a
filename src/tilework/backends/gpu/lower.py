"""Lowers a function of the tile IR to a GPU kernel in C, in which one block of threads runs one program.

Launches are one-dimensional. The kernel takes the three sizes of the grid; then each scalar as 64 bits, and each memory
as a buffer and an offset in bytes; then, if it has checks, a buffer and an offset for two int64 of status.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from tilework.backends.gpu import memory, scalars
from tilework.backends.gpu.atomics import lower_atomic
from tilework.backends.gpu.dot import lower_dot
from tilework.backends.gpu.layouts import Layouts
from tilework.backends.gpu.reduce import lower_reduce
from tilework.backends.gpu.shared import ALIGNMENT, EXCHANGE, Group
from tilework.backends.gpu.tiles import Tiles, is_uniform
from tilework.core import dtypes
from tilework.core.errors import CompileError
from tilework.core.target import GpuTarget
from tilework.runtime import prelude
from tilework.tile import ir
from tilework.tile.legalize import legalize_dots
from tilework.tile.schedule import schedule


@dataclass(frozen=True)
class GpuSource:
    """A kernel as C text, with its name, its threads in a block, and whether it takes a status buffer."""

    text: str
    name: str
    threads: int
    checks: bool


def lower(function: ir.Function, target: GpuTarget) -> GpuSource:
    """Lower a tile function to the target's dialect. Dots are double-buffered if shared memory has room for that."""
    if not target.has("float64"):
        for op in function.body.walk():
            if any(value.dtype == dtypes.float64 for value in (op, *op.operands) if isinstance(value, ir.Value)):
                raise CompileError(f"{target.architecture} has no float64", op.location)
    layouts = Layouts(function, target)
    function = legalize_dots(function, lambda dot: layouts.fragments(dot) is not None)
    for double_buffers in (True, False):
        lowering = _Lowering(function, target, double_buffers)
        needed = sum(lowering.tiles.shared.sizes.values())
        if needed <= target.shared_bytes:
            return lowering.source()
    problem = f"{function.name} needs {needed} bytes of shared memory, and {target.name} has {target.shared_bytes}"
    raise CompileError(f"{problem}; use smaller tiles or less scratch", function.location)


class _Lowering:
    """Walks a function's operations in order, and writes each one that is not deferred."""

    def __init__(self, function: ir.Function, target: GpuTarget, double_buffers: bool) -> None:
        self.function, self.target, self.tiles = function, target, Tiles(function, target)
        self.writer, self.shared = self.tiles.writer, self.tiles.shared
        ops = list(function.body.walk())
        self.checks = any(isinstance(op, ir.Check) for op in ops)
        self.atomics = any(isinstance(op, ir.Atomic) for op in ops)
        # What a loop carries is computed where it is written, so that a load can be under way during a `dot`.
        carried = {value for op in ops if isinstance(op, ir.For) for value in op.body.yields}
        self.deferred = schedule(function, 0).deferred - carried
        pipelined = [op for op in ops if isinstance(op, ir.Dot) and _is_carried(op.a) and _is_carried(op.b)]
        self.parities = {dot: self.writer.variable("i32", "0") for dot in pipelined if double_buffers}
        self.parameters: list[str] = []
        self._declare_parameters({memory.group for memory in function.written()})
        self._block(function.body)

    def source(self) -> GpuSource:
        target, threads = self.target, self.tiles.layouts.threads
        name = "tw_" + re.sub(r"[^A-Za-z0-9_]", "_", self.function.name) + "_kernel"
        options = [f"#define TW_WARP {target.warp}", "#define TW_SUB_GROUPS" * target.shuffles]
        lines = [
            *(options if target.dialect == "opencl" else ()),
            prelude(target.dialect),
            *([resources.files(__package__).joinpath("preludes/atomics.h").read_text("utf-8")] if self.atomics else ()),
            f"TW_KERNEL({threads}) void {name}({', '.join(self.parameters)}) {{",
            *(f"    TW_SHARED u32x4 {area}[{size // ALIGNMENT}];" for area, size in self.shared.sizes.items() if size),
            f"    const u32 thread = (u32)tw_thread() % {threads};",
            *self.writer.lines,
        ]
        return GpuSource("\n".join(lines) + " }\n", name, threads, self.checks)

    def _declare_parameters(self, written: set[int]) -> None:
        function, tiles, writer = self.function, self.tiles, self.writer
        for number, parameter in enumerate([*function.grid, *function.parameters]):
            if isinstance(parameter, ir.Memory):
                self.parameters += [f"TW_GLOBAL u8 *buffer{number}", f"i64 offset{number}"]
                # With `restrict`, NVRTC keeps a value across a barrier, though another thread has written it. And where
                # there are atomics, other programs may write to anything under a lock.
                unchanging = parameter.group not in written and not self.atomics
                kind = "TW_GLOBAL u8 *const" + " TW_RESTRICT" * unchanging
                tiles.pointers[parameter] = writer.variable(kind, f"buffer{number} + offset{number}")
            else:
                self.parameters.append(f"i64 scalar{number}")
                fixed = parameter.interval and parameter.interval[0] == parameter.interval[1]
                bits = str(parameter.interval[0]) if parameter.interval and fixed else f"scalar{number}"
                tiles.held[parameter] = writer.value(
                    scalars.value_ctype(parameter), scalars.from_bits(bits, parameter.dtype)
                )
        if self.checks:
            self.parameters += ["TW_GLOBAL u8 *status", "i64 status_offset"]
        rest = "(u32)tw_block()"
        for variable, size in zip(function.program_ids, function.grid, strict=True):
            tiles.held[variable] = writer.value("i32", f"{rest} % (u32){tiles.held[size]}")
            rest = f"{rest} / (u32){tiles.held[size]}"
        for scratch in function.scratch:
            tiles.pointers[scratch] = self.shared.keep(scratch.scratch_bytes or 0)

    def _block(self, block: ir.Block) -> None:
        for op in block.ops:
            self.writer.location = op.location or self.writer.location
            self._operation(op)
            self.tiles.finish_operation()

    def _operation(self, op: ir.Op) -> None:
        tiles = self.tiles
        match op:
            case ir.Dot():
                tiles.held[op] = lower_dot(tiles, op, self.parities.get(op))
            case ir.Atomic():
                tiles.held[op] = lower_atomic(tiles, op)
            case ir.Reduce():
                tiles.held[op] = lower_reduce(tiles, op)
            case ir.Value() if not op.shape:
                tiles.prepare([op], ())
                tiles.held[op] = tiles.scalar(op)
            case ir.Value() if op not in self.deferred:
                tiles.held[op] = self._copy(op)
            case ir.Store():
                self._store(op)
            case ir.Check(condition, detail):
                status = "((TW_GLOBAL i64 *)(status + status_offset))"
                with self.writer.block(f"if (thread == 0 && !{tiles.scalar(condition)})"):
                    self.writer.line(f"{status}[0] = 1; {status}[1] = {tiles.scalar(detail)};")
            case ir.For():
                self._for(op)
            case ir.If():
                self._if(op)

    def _copy(self, value: ir.Value) -> str:
        name = self.tiles.declare(value)
        self._assign(name, value)
        return name

    def _assign(self, name: str, value: ir.Value) -> None:
        self.tiles.prepare([value], value.shape)
        self.tiles.assign(name, value)
        self.tiles.finish_operation()

    def _store(self, store: ir.Store) -> None:
        tiles = self.tiles
        tiles.prepare(store.operands, store.shape, [store.access.memory.group])
        with self.writer.block("if (thread == 0)" * is_uniform(store.shape)), tiles.sweep(store.shape) as points:
            values = tiles.group(store.value, points, store.shape)
            memory.store(self.writer, tiles.elements(store.access, points, store.shape), values)

    def _bind(self, variables: Sequence[ir.Variable]) -> list[str]:
        self.tiles.held.update((variable, self.tiles.declare(variable)) for variable in variables)
        return [self.tiles.held[variable] for variable in variables]

    def _for(self, loop: ir.For) -> None:
        tiles, writer, names = self.tiles, self.writer, self._bind(loop.carried)
        for name, value in zip(names, loop.initial, strict=True):
            self._assign(name, value)
        # An iteration may follow the one before it, so whatever the body touches counts as touched already.
        reads, writes = _touched(loop.body)
        before = self.shared.read | reads, self.shared.written | writes
        self.shared.read, self.shared.written = map(set, before)
        index = tiles.held[loop.index] = writer.fresh("i")
        narrow = all(map(scalars.is_narrow, (loop.start, loop.stop))) and _can_step(loop)
        condition = f"{index} {'<' if loop.step > 0 else '>'} {tiles.scalar(loop.stop)}"
        condition += f" && {names[0]}" if loop.guarded else ""
        start = f"{'i32' if narrow else 'i64'} {index} = {tiles.scalar(loop.start)}"
        writer.unroll(loop.unroll)
        with writer.block(f"for ({start}; {condition}; {index} += {loop.step})"):
            self._block(loop.body)
            # All are read before any is replaced, since they may swap.
            changes = [(x, y) for x, y in zip(loop.carried, loop.body.yields, strict=True) if x is not y]
            copies = [self._copy(value) for _, value in changes]
            for (variable, _), copy in zip(changes, copies, strict=True):
                tiles.held[stand_in := ir.Variable(variable.type)] = copy
                self._assign(tiles.held[variable], stand_in)
        self.shared.read, self.shared.written = before
        tiles.held.update(zip(loop.results, names, strict=True))

    def _if(self, branch: ir.If) -> None:
        shared, names = self.shared, self._bind(branch.results)
        before, reads, writes = (shared.read, shared.written), set[Group](), set[Group]()
        for header, block in ((f"if ({self.tiles.scalar(branch.condition)})", branch.then), ("else", branch.otherwise)):
            shared.read, shared.written = map(set, before)
            with self.writer.block(header):
                self._block(block)
                for name, value in zip(names, block.yields, strict=True):
                    self._assign(name, value)
            reads, writes = reads | shared.read, writes | shared.written
        shared.read, shared.written = reads, writes


def _is_carried(value: ir.Value) -> bool:
    """Whether a value is a loop's or branch's variable, perhaps cast or transposed, as in a pipelined matmul."""
    return _is_carried(value.x) if isinstance(value, ir.Cast | ir.Rearrange) else isinstance(value, ir.Variable)


def _can_step(loop: ir.For) -> bool:
    """Whether the index still fits in 32 bits one step past its last value."""
    return loop.index.interval is not None and max(map(abs, loop.index.interval)) + abs(loop.step) < 2**31


def _touched(block: ir.Block) -> tuple[set[Group], set[Group]]:
    """Return the alias groups that a block may read, and those that it may write."""
    ops = list(block.walk())
    reads: set[Group] = {op.access.memory.group for op in ops if isinstance(op, ir.Load)}
    return reads | {EXCHANGE}, {op.access.memory.group for op in ops if isinstance(op, ir.Store | ir.Atomic)}
