"""Layout assignment: chooses a function's number of threads, and a layout for each of its tiles.

Tiles that meet element by element form a family with one layout, so that such work moves no data. A family takes the
layout of its dot, or a line of the layout that it is reduced from or broadcast into, or else one that suits its loads
and stores.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set

from tilework.backends.gpu.alignment import Alignment
from tilework.backends.gpu.fragments import SIDE, Fragments, divide, matrix_unit
from tilework.backends.gpu.layouts import Line, Linear, Shape, ThreadLayout, blocked, is_uniform, projected, squeezed
from tilework.backends.gpu.memory import WIDE_BYTES
from tilework.core.target import GpuTarget
from tilework.tile import ir
from tilework.tile.simplify import narrow_dot

_PLAIN_WIDTH = 4  # of a group, where no access is known to suit another
_LEAST_SUMS, _MOST_SUMS = 16, 128  # in a thread's registers
_SCHEDULERS = 4  # a multiprocessor of NVIDIA's needs this many warps to use all of its matrix units
Member = ir.Value | ir.Store


def keeps_order(value: ir.Rearrange) -> bool:
    """Whether a rearrangement only adds, drops or moves axes of size 1."""
    moved = [axis for axis in value.axes if axis is not None and value.x.shape[axis] > 1]
    return moved == sorted(moved)


class Warps:
    """A function's number of `threads`, and the division of its dots among their warps."""

    def __init__(self, function: ir.Function, target: GpuTarget) -> None:
        body = function.body
        dots = [narrow_dot(op) for op in body.walk() if isinstance(op, ir.Dot) and not is_uniform(op.shape)]
        self.warp = target.warp
        self._target, self._whole_rows = target, any(_follows_a_dot(dot.a) for dot in dots)
        self.threads = self._rounded(function.warps * target.warp if function.warps else self._wanted(body, dots))
        # Fewer warps are better than doing without the matrix instruction.
        largest = max(dots, key=lambda dot: math.prod(dot.shape), default=None)
        while largest and divide(largest, target, 1) and not self.fragments(largest):
            self.threads //= 2

    def fragments(self, dot: ir.Dot) -> Fragments | None:
        """The dot's division for the target's matrix instruction, or None if that does not fit."""
        return divide(dot, self._target, self.threads // self._target.warp, self._whole_rows)

    def _rounded(self, threads: int) -> int:
        return max(self._target.warp, min(1 << (max(threads, 1) - 1).bit_length(), self._target.threads))

    def _wanted(self, body: ir.Block, dots: list[ir.Dot]) -> int:
        if not dots:
            return _threads_to_move(list(body.walk()))
        target, sizes = self._target, [math.prod(dot.shape) for dot in dots]
        most, unit = max(sizes) // _LEAST_SUMS, matrix_unit(target)
        if not (unit and unit.is_nvidia and all(divide(dot, target, 1) for dot in dots)):
            return most
        if self._whole_rows:
            most = min(most, min(dot.shape[0] for dot in dots) // SIDE * target.warp)
        # The fewer the warps, the more products each makes of a fragment that it has read.
        most = min(most, _SCHEDULERS * target.warp)
        return max(most, _sums_at_once(body) // _MOST_SUMS)


def _sums_at_once(block: ir.Block) -> int:
    """How many sums a block's dots may hold at one time. Those of two loops in a row never meet."""
    own = sum(math.prod(op.shape) for op in block.ops if isinstance(op, ir.Dot) and not isinstance(op.acc, ir.Dot))
    return own + max((_sums_at_once(inner) for op in block.ops for inner in op.blocks), default=0)


def _threads_to_move(ops: Sequence[ir.Op]) -> int:
    """How many threads move a function's largest tile with one wide access each."""
    largest = max((math.prod(op.shape) for op in ops if isinstance(op, Member)), default=1)
    accesses = [op.access for op in ops if isinstance(op, ir.Load | ir.Store) and math.prod(op.shape) == largest]
    widest = max((access.dtype.itemsize for access in accesses), default=4)
    return largest // max(WIDE_BYTES // widest, _PLAIN_WIDTH)


def _follows_a_dot(value: ir.Value) -> bool:
    """Whether a value is computed from a dot's result, as attention's weights are."""
    seen, pending = set(), [value]
    while pending:
        if isinstance(value := pending.pop(), ir.Dot):
            return True
        if value.shape and value not in seen:
            seen.add(value)
            pending += value.operands
    return False


class Layouts:
    """The layout of each tile and store of a function."""

    def __init__(self, function: ir.Function, deferred: Set[ir.Value], warps: Warps, alignment: Alignment) -> None:
        self.threads, self.fragments, self.alignment = warps.threads, warps.fragments, alignment
        ops = list(function.body.walk())
        self._parents: dict[Member, Member] = {}
        free = _computed_anywhere(ops, deferred)
        for a, b in _corresponding(ops):
            if a not in free and b not in free:
                self._parents[self._family(a)] = self._family(b)
        self._accesses: dict[Member, list[ir.Access]] = defaultdict(list)
        self._chosen: dict[Member, ThreadLayout] = {}
        dots = [op for op in ops if isinstance(op, ir.Dot) and not is_uniform(op.shape)]
        for dot in sorted(dots, key=lambda dot: self.fragments(dot) is None):
            self._chosen.setdefault(self._family(dot), self._of_dot(dot))
        # An atomic must not be done by several threads, so its family takes no line.
        atomic = {self._family(op) for op in ops if isinstance(op, ir.Atomic)}
        for line, whole in _lines(ops):
            layout = projected(self._chosen.get(self._family(whole)), line.shape, whole.shape)
            # A line takes many registers, which pays only where shuffles can reduce to it.
            if isinstance(layout, Line) and layout.lies_in_warps(warps.warp) and self._family(line) not in atomic:
                self._chosen.setdefault(self._family(line), layout)
        for op in ops:
            if isinstance(op, ir.Load | ir.Store) and op.access.shape == op.shape:
                self._accesses[self._family(op)].append(op.access)

    def of(self, member: Member) -> ThreadLayout | None:
        """The layout of a tile or store, or None if it has a single element."""
        if is_uniform(member.shape):
            return None
        if isinstance(member, ir.Dot):
            return self._of_dot(member)
        family = self._family(member)
        if family not in self._chosen:
            self._chosen[family] = self.suiting(member.shape, self._accesses[family])
        return self._chosen[family]

    def suiting(self, shape: Shape, accesses: Sequence[ir.Access], may_idle: bool = False) -> Linear:
        """The layout whose groups make the widest of these accesses. If threads `may_idle`, width comes before them."""
        sizes, narrowest = squeezed(shape), min((each.dtype.itemsize for each in accesses), default=4)
        widths = [width for width in (16, 8, _PLAIN_WIDTH) if width <= max(WIDE_BYTES // narrowest, _PLAIN_WIDTH)]
        if not may_idle:
            share = -(-math.prod(sizes) // self.threads)
            widths = [width for width in widths if share >= width or (width == _PLAIN_WIDTH and share > 1)]
        # A store comes last, and decides the axis: the cache makes up for scattered loads better.
        for access in reversed(accesses):
            long_axes = [axis for axis, size in enumerate(access.shape) if size > 1]
            for width in widths:
                for position, axis in reversed(list(enumerate(long_axes))):
                    if self.alignment.is_likely(access, axis, width):
                        return Linear(sizes, self.threads, width, position)
        width = _PLAIN_WIDTH if sizes[-1] % _PLAIN_WIDTH == 0 and _PLAIN_WIDTH in widths else 1
        return Linear(sizes, self.threads, width, len(sizes) - 1)

    def _of_dot(self, dot: ir.Dot) -> ThreadLayout:
        fragments = self.fragments(dot)
        return fragments.layout if fragments else blocked(dot.shape, self.threads)

    def _family(self, member: Member) -> Member:
        """The member that stands for a whole family, by union-find."""
        while (parent := self._parents.get(member, member)) is not member:
            self._parents[member] = self._parents.get(parent, parent)
            member = parent
        return member


def _computed_anywhere(ops: Iterable[ir.Op], deferred: Set[ir.Value]) -> set[ir.Op]:
    """The deferred tiles that are made only of scalars and ranges. They suit any layout, so they join no family."""
    free: set[ir.Op] = set()
    for op in ops:
        if op in deferred and not isinstance(op, ir.Load) and all(x in free or not x.shape for x in op.operands):
            free.add(op)
    return free


def _corresponding(ops: Iterable[ir.Op]) -> Iterator[tuple[Member, Member]]:
    """Yield the pairs of tiles whose elements correspond one to one."""
    for op in ops:
        match op:
            case ir.For():
                for others in (op.initial, op.body.yields, op.results):
                    yield from zip(op.carried, others, strict=True)
            case ir.If():
                for block in op.blocks:
                    yield from zip(op.results, block.yields, strict=True)
            case ir.Dot():
                yield op, op.acc
            case ir.Rearrange():
                yield from [(op, op.x)] * keeps_order(op)
            case ir.Value() | ir.Store():
                yield from ((op, x) for x in op.operands if x.shape == op.shape)


def _lines(ops: Sequence[ir.Op]) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Yield each tile with one that it is reduced from, and then each with one that it is broadcast into."""
    yield from ((op, op.x) for op in ops if isinstance(op, ir.Reduce))
    for op in ops:
        if isinstance(op, ir.Elementwise | ir.Broadcast):
            yield from ((x, op) for x in op.operands if x.shape != op.shape)
