"""Kernels that walk an axis in order. Programs share the other axes."""

import tilework.language as tl
from tilework.core.scalar import identity
from tilework.kernels.movement import checked
from tilework.language import Array, Tile, constexpr
from tilework.language.arrays import Index
from tilework.language.jit import jit
from tilework.language.math import scalar_op


@jit
def scan(x: Array, out: Array, OP: constexpr, BLOCK: constexpr) -> None:
    """Along the middle axis of [outer, length, columns]."""
    column, outer = tl.program_id(0) * BLOCK, tl.program_id(1)
    total = tl.full([BLOCK], identity(OP, x.dtype), x.dtype)
    for row in range(x.shape[1]):
        total = scalar_op(OP, total, x.load([outer, row, column], [BLOCK], fill=None))
        out.store([outer, row, column], total)


@jit
def scatter(indices: Array, updates: Array, old: Array, out: Array, OP: constexpr, BLOCK: constexpr) -> None:
    """`old` and `out` are the same memory. One program makes all the updates to its columns, so none can race."""
    column, outer = tl.program_id(0) * BLOCK, tl.program_id(1)
    for entry in range(indices.shape[1]):
        at = [outer, checked(indices.load([outer, entry]), out.shape[1]), column]
        update = updates.load([outer, entry, column], [BLOCK], fill=None)
        out.store(at, scalar_op(OP, old.load(at, [BLOCK], fill=None), update) if OP else update)


@jit
def is_worse(keys: Array, a: Index, b: Index) -> Tile:
    first, second = keys.load([a]), keys.load([b])
    return (first < second) | ((first == second) & (a > b))


@jit
def sift(keys: Array, heap: Array, out: Array, item: Index, hole: Index, size: Index, levels: Tile) -> None:
    """Put `item` in the hole, or as far below it as keeps the worst on top."""
    for _ in range(levels):
        child = 2 * hole + 1
        if child < size:
            left, right = heap.load([child]), heap.load([tl.minimum(child + 1, size - 1)])
            goes_right = is_worse(keys, right, left)
            worst = tl.where(goes_right, right, left)
            if is_worse(keys, worst, item):
                out.store([hole], worst)
                hole = child + goes_right.to(tl.int64)
    out.store([hole], item)


@jit
def top(keys: Array, old: Array, out: Array) -> None:
    """Keeps the best positions so far in a heap, and sorts that at the end. `old` and `out` are the same memory."""
    row, count = tl.program_id(0), out.shape[1]
    own, heap, result = keys[row], old[row], out[row]
    levels = tl.sum((count >> tl.arange(1, 33)) > 0)
    for done in range(count):
        item = count - 1 - done
        sift(own, heap, result, item, item, count, levels)
    for item in range(count, keys.shape[1]):
        if is_worse(own, heap.load([0]), item):
            sift(own, heap, result, item, 0, count, levels)
    for done in range(1, count):
        last = heap.load([count - done])
        result.store([count - done], heap.load([0]))
        sift(own, heap, result, last, 0, count - done, levels)
