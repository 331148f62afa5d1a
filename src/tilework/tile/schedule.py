"""Decides which tiles are computed where they are defined, and which chunk by chunk where they are used.

Deferring is what fuses: an epilogue runs one vector at a time from accumulator to memory, and `dot` reads its operands
in place.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from tilework.tile import ir
from tilework.tile.affine import is_straight

_MAX_DEPTH = 100  # deferred values are evaluated by recursion
_LONG_ROW, _CHEAP = 64, 4  # in vectors, and in operations
_CHEAP_OPS = ("add", "sub", "mul", "rounded_mul", "where")
Consumer = ir.Op | ir.Block  # a block consumes its yields
_NEEDS_IT_WHOLE = ir.Op()  # a consumer that is in no block, so nothing can be deferred to it


@dataclass
class Schedule:
    deferred: set[ir.Value] = field(default_factory=set)
    # Tiles of indices that inner loops use. They are deferred, but computed once where defined too, to stay outside.
    hoisted: set[ir.Value] = field(default_factory=set)


def schedule(function: ir.Function, lanes: int) -> Schedule:
    result = Schedule()
    free, too_deep = _classify(function)
    cheap = _cheap_rows(function, free, lanes)
    consumers: dict[ir.Value, set[Consumer]] = defaultdict(set)
    used: set[ir.Value] = set()

    def visit(block: ir.Block) -> None:
        sequence: list[Consumer] = [*block.ops, block]
        order = {consumer: position for position, consumer in enumerate(sequence)}
        for value in block.yields:
            consumers[value].add(block)
        for op in reversed(block.ops):
            for inner in op.blocks:
                visit(inner)
            users: set[Consumer] = {op}
            if isinstance(op, ir.Value) and op.shape and op not in too_deep:
                own = consumers[op]
                # Each yield is evaluated by itself, and may overwrite what it was made from: see `updates_in_place`.
                single = (len(own) == 1 or op in cheap) and not (op in block.yields and op in used)
                movable = op in free or isinstance(op, ir.Broadcast | ir.Rearrange)
                if movable or (single and _can_defer(op, own, block, order)):
                    result.deferred.add(op)
                    users = own
                if op in free and not own <= order.keys():
                    result.hoisted.add(op)
            used.update(op.operands)
            for operand in op.operands:
                consumers[operand] |= users
            # Addresses are needed before the access, to see whether it is in bounds.
            for index in op.access.indices if isinstance(op, ir.Load | ir.Store | ir.Atomic) else ():
                consumers[index].add(_NEEDS_IT_WHOLE)
            if isinstance(op, ir.Rearrange) and op.axes == (1, 0) and op.shape == (lanes, lanes):
                consumers[op.x].add(_NEEDS_IT_WHOLE)  # a square of registers is transposed by shuffles

    visit(function.body)
    return result


def _classify(function: ir.Function) -> tuple[set[ir.Value], set[ir.Value]]:
    """The tiles made of scalars and counting alone, which can be made again anywhere; and those that end a chain."""
    free: set[ir.Value] = set()
    too_deep: set[ir.Value] = set()
    depths: dict[ir.Value, int] = {}
    for op in function.body.walk():
        if isinstance(op, ir.Value) and op.shape:
            depth = 1 + max((depths.get(operand, 0) for operand in op.operands), default=0)
            if depth > _MAX_DEPTH:
                too_deep.add(op)
                continue
            depths[op] = depth
            pure = not isinstance(op, ir.Load | ir.Dot | ir.Reduce | ir.Atomic)
            if pure and all(operand in free or not operand.shape for operand in op.operands):
                free.add(op)
    return free, too_deep


def _cheap_rows(function: ir.Function, free: set[ir.Value], lanes: int) -> set[ir.Value]:
    """Long rows that cost less to load and compute again at each use than to copy through scratch."""
    costs: dict[ir.Value, int] = {}
    for op in function.body.walk() if lanes else ():
        if not isinstance(op, ir.Value) or max(op.shape[:-1], default=1) > 1 or math.prod(op.shape) < _LONG_ROW * lanes:
            continue
        if isinstance(op, ir.Load) and all(is_straight(index, may_wrap=True) for index in op.access.indices):
            costs[op] = 1
        elif isinstance(op, ir.Cast) or (isinstance(op, ir.Elementwise) and op.op in _CHEAP_OPS):
            costs[op] = 1 + sum(costs.get(x, _CHEAP) for x in set(op.operands) if x.shape and x not in free)
    return {value for value, cost in costs.items() if cost <= _CHEAP}


def _can_defer(value: ir.Value, consumers: set[Consumer], block: ir.Block, order: dict[Consumer, int]) -> bool:
    if isinstance(value, ir.Dot | ir.Reduce | ir.Atomic) or not consumers or not consumers <= order.keys():
        return False
    if not isinstance(value, ir.Load):
        return True
    between = ir.Block(block.ops[order[value] : max(map(order.__getitem__, consumers)) + 1]).walk()
    return not any(_may_change(op, value.access.memory) for op in between)


def _may_change(op: ir.Op, memory: ir.Memory) -> bool:
    """An atomic may release a lock, after which another program can write to any argument."""
    return isinstance(op, ir.Atomic) or (isinstance(op, ir.Store) and op.access.memory.group == memory.group)


def updates_in_place(loop: ir.For, variable: ir.Variable, result: ir.Value) -> bool:
    """Whether a carried tile's next value can be written over it: its one use leads there, element by element."""
    ops = list(loop.body.walk())
    yielded = [value for block in (loop.body, *(block for op in ops for block in op.blocks)) for value in block.yields]
    value: ir.Value = variable
    while value is not result:
        users = [op for op in ops for operand in op.operands if operand is value]
        match users:
            case [ir.Elementwise() | ir.Cast() as user] if user.shape == value.shape and value not in yielded:
                value = user
            case [ir.Dot() as user] if user.acc is value and value not in yielded:
                value = user
            case _:
                return False
    return value is not variable and yielded.count(result) == 1
