"""A float product with weights of 2, 4 or 8 bits, which stay packed in memory and are widened in registers.

Each word holds neighbouring codes of one column. A code is masked where it lies, not shifted down, and the activations
come divided by its place value. A block's scale and zero point are applied to its sum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tilework.language as tl
from tilework.language import Array, Tile, constexpr
from tilework.language.arrays import Index
from tilework.language.jit import jit

HALF_WORD = 16


class PackedWeights(NamedTuple):
    words: Array  # [panel, block, word, columns]
    scales: Array  # [panel, block, columns]
    zeros: Array  # likewise


@jit
def add_blocks(
    total: Tile, x: Array, sums: Array, weights: PackedWeights, rows: Tile, blocks: Sequence[Index], BITS: constexpr
) -> Tile:
    """The blocks are summed side by side, and added to `total` in order, so its bits are the same however many."""
    panel, (height, columns), length = tl.program_id(1), total.shape, weights.words.shape[2]
    row, column, per_half = [1, columns], [height, 1], HALF_WORD // BITS
    zeros = [weights.zeros.load([panel, block, 0], row, inside=True) for block in blocks]
    starts = [sums.load([rows, block], column, inside=True) for block in blocks]
    parts = [tl.zeros(total.shape, tl.float32) - start * zero for start, zero in zip(starts, zeros, strict=True)]
    for word in tl.range(length, loop_unroll_factor=min(length, 4) if height == 1 else 1):
        words = [weights.words.load([panel, block, word, 0], row, inside=True) for block in blocks]
        for place in tl.static_range(2 * per_half):
            halves = [each >> HALF_WORD if place >= per_half else each for each in words]
            codes = [(half & (2**BITS - 1 << place % per_half * BITS)).to(tl.float32) for half in halves]
            depths = [(block * length + word) * 2 * per_half + place for block in blocks]
            terms = zip(parts, depths, codes, strict=True)
            parts = [part + x.load([rows, depth], column, inside=True) * code for part, depth, code in terms]
    for each in tl.static_range(len(blocks)):
        total += parts[each] * weights.scales.load([panel, blocks[each], 0], row, inside=True)
    return total


@jit
def some_rows(
    x: Array, sums: Array, weights: PackedWeights, out: Array, row: Tile, ROWS: constexpr, BITS: constexpr
) -> None:
    _, blocks, _, columns = weights.words.shape
    rows = tl.minimum(row + tl.arange(0, ROWS)[:, None], x.shape[0] - 1)
    total = tl.zeros([ROWS, columns], tl.float32)
    together = 2 if ROWS == 1 else 1  # a single row needs more sums to keep the multipliers busy
    for block in range(0, blocks - blocks % together, together):
        total = add_blocks(total, x, sums, weights, rows, [block + each for each in tl.static_range(together)], BITS)
    if blocks % together:
        total = add_blocks(total, x, sums, weights, rows, [blocks - 1], BITS)
    out.store([row, tl.program_id(1) * columns], total)


@jit
def packed_matmul(x: Array, sums: Array, weights: PackedWeights, out: Array, ROWS: constexpr, BITS: constexpr) -> None:
    """`sums` [rows, block] adds up each block of the activations, as they were before the division."""
    row = tl.program_id(0) * ROWS
    if ROWS == 1 or x.shape[0] - row == 1:
        some_rows(x, sums, weights, out, row, 1, BITS)
    else:
        some_rows(x, sums, weights, out, row, ROWS, BITS)
