"""Decides which tiles are materialized where they are defined, and which are deferred to where they are used.

A deferred tile is computed one piece at a time by its user. That is what fuses operations within a kernel: an epilogue
runs one vector at a time from accumulator to memory, and `dot` reads its operands in place.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from tilework.core import dtypes
from tilework.tile import ir
from tilework.tile.affine import is_straight

_MAX_DEPTH = 100  # deferred values are evaluated by recursion
_LONG_ROW, _CHEAP = 64, 4  # in vectors, and in operations
_CHEAP_OPS = ("add", "sub", "mul", "rounded_mul", "fma", "where")
Consumer = ir.Op | ir.Block  # a block consumes its yields
_NEEDS_IT_WHOLE = ir.Op()  # a consumer that is in no block, so nothing can be deferred to it


@dataclass
class TileSchedule:
    """The tiles of a function that a back end does not materialize at their definition."""

    deferred: set[ir.Value] = field(default_factory=set)
    # Deferred tiles of indices that inner loops use. They are also computed where defined, to hoist them out.
    hoisted: set[ir.Value] = field(default_factory=set)


def schedule(function: ir.Function, lanes: int) -> TileSchedule:
    """Choose the tiles to defer. `lanes` is the length of a CPU's vector, or 0 on a GPU."""
    result = TileSchedule()
    recomputable, too_deep = _classify(function)
    cheap = _cheap_rows(function, recomputable, lanes)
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
                movable = op in recomputable or isinstance(op, ir.Broadcast | ir.Rearrange)
                if movable or (single and _can_defer(op, own, block, order)):
                    result.deferred.add(op)
                    users = own
                if op in recomputable and not own <= order.keys():
                    result.hoisted.add(op)
            used.update(op.operands)
            for operand in op.operands:
                consumers[operand] |= users
            # Addresses are needed before the access, to see whether it is in bounds.
            for index in op.access.indices if isinstance(op, ir.Load | ir.Store | ir.Atomic) else ():
                if not (lanes and is_table_lookup(op)):
                    consumers[index].add(_NEEDS_IT_WHOLE)
            if isinstance(op, ir.Rearrange) and op.axes == (1, 0) and op.shape == (lanes, lanes):
                consumers[op.x].add(_NEEDS_IT_WHOLE)  # a square of registers is transposed by shuffles

    visit(function.body)
    return result


def is_table_lookup(op: ir.Op) -> bool:
    """Whether this is a load with no bounds, whose offsets are widened bytes."""
    match op:
        case ir.Load(ir.Access(column=ir.Cast(narrow), bounds=())):
            return narrow.dtype == dtypes.uint8
    return False


def _classify(function: ir.Function) -> tuple[set[ir.Value], set[ir.Value]]:
    """Find the tiles that can be recomputed anywhere, and those that must be materialized to end a long chain.

    The first are made only of scalars and `Iota`s.
    """
    recomputable: set[ir.Value] = set()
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
            if pure and all(operand in recomputable or not operand.shape for operand in op.operands):
                recomputable.add(op)
    return recomputable, too_deep


def _cheap_rows(function: ir.Function, recomputable: set[ir.Value], lanes: int) -> set[ir.Value]:
    """Find the long rows that cost less to load and compute again at each use than to copy through scratch."""
    costs: dict[ir.Value, int] = {}
    for op in function.body.walk() if lanes else ():
        if not isinstance(op, ir.Value) or max(op.shape[:-1], default=1) > 1 or math.prod(op.shape) < _LONG_ROW * lanes:
            continue
        if isinstance(op, ir.Load) and all(is_straight(index, may_wrap=True) for index in op.access.indices):
            costs[op] = 1
        elif isinstance(op, ir.Cast) or (isinstance(op, ir.Elementwise) and op.op in _CHEAP_OPS):
            costs[op] = 1 + sum(costs.get(x, _CHEAP) for x in set(op.operands) if x.shape and x not in recomputable)
    return {value for value, cost in costs.items() if cost <= _CHEAP}


def _can_defer(value: ir.Value, consumers: set[Consumer], block: ir.Block, order: dict[Consumer, int]) -> bool:
    """Whether a value may move to its consumers: all are in its block, and no write comes between a load and them."""
    if isinstance(value, ir.Dot | ir.Reduce | ir.Atomic) or not consumers or not consumers <= order.keys():
        return False
    if not isinstance(value, ir.Load):
        return True
    between = ir.Block(block.ops[order[value] : max(map(order.__getitem__, consumers)) + 1]).walk()
    return not any(_may_change(op, value.access.memory) for op in between)


def _may_change(op: ir.Op, memory: ir.Memory) -> bool:
    """Whether an operation may change a memory's contents.

    Any atomic may, since it may release a lock, after which another program can write to any argument.
    """
    return isinstance(op, ir.Atomic) or (isinstance(op, ir.Store) and op.access.memory.group == memory.group)


def updates_in_place(loop: ir.For, variable: ir.Variable, result: ir.Value) -> bool:
    """Whether a loop may write a carried tile's next value over the tile itself.

    That is so if a chain of single uses, each element by element, leads from `variable` to `result`.
    """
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
