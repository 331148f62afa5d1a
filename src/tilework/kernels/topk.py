"""TopK, by a binary heap for each row."""

import tilework.language as tl
from tilework.language import Array, Index, Tile
from tilework.language.jit import jit


@jit
def is_worse(keys: Array, a: Index, b: Index) -> Tile:
    """Whether position `a` ranks below position `b`: its key is smaller, or is equal and comes later."""
    first, second = keys.load([a]), keys.load([b])
    return (first < second) | ((first == second) & (a > b))


@jit
def sift_down(keys: Array, heap: Array, out: Array, item: Index, hole: Index, size: Index, levels: Tile) -> None:
    """Put `item` at the place `hole` of a heap of `size` entries, and sift it down so that the worst stays on top.

    `heap` and `out` are the same memory. `levels` is at least the heap's depth.
    """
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
    """Find the positions of the largest keys of each row, the largest first, and the earliest first among equals.

    A heap holds the best positions so far, with the worst of them on top. A heapsort orders them at the end.

    Arguments:
        keys: [row, length], integers.
        old, out: int64 [row, count]. They are the same memory, for reading and for writing, and hold the heap.

    Grid: (row).
    """
    row, count = tl.program_id(0), out.shape[1]
    own, heap, result = keys[row], old[row], out[row]
    levels = tl.sum((count >> tl.arange(1, 33)) > 0)
    for done in range(count):
        item = count - 1 - done
        sift_down(own, heap, result, item, item, count, levels)
    for item in range(count, keys.shape[1]):
        if is_worse(own, heap.load([0]), item):
            sift_down(own, heap, result, item, 0, count, levels)
    for done in range(1, count):
        last = heap.load([count - done])
        result.store([count - done], heap.load([0]))
        sift_down(own, heap, result, last, 0, count - done, levels)
