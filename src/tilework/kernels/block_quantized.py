"""A float32 matmul with block-quantized weights, whose codes of 2, 4 or 8 bits are converted in registers.

A weight is `(code - zero point) * scale`, with one scale and zero point for each block of the summed axis. Both are
applied once, to the block's sum. To save a shift, a code is masked where it lies in its half of a 32-bit word. That
leaves it multiplied by a power of two, its place value, so the activations come divided by the same.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tilework.language as tl
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit

HALF_WORD = 16  # bits; a word is an int32


class BlockQuantizedWeights(NamedTuple):
    """The weights of a matmul, cut into panels of columns."""

    words: Array  # int32 [panel, block, word, columns]; a word holds consecutive codes of one column, lowest first
    scales: Array  # [panel, block, columns]
    zeros: Array  # [panel, block, columns], the zero points


@jit
def add_blocks(
    total: Tile,
    x: Array,
    sums: Array,
    weights: BlockQuantizedWeights,
    rows: Tile,
    blocks: Sequence[Index],
    BITS: constexpr,
) -> Tile:
    """Add to `total` the products of some blocks of the weights with these `rows` of `x`.

    The blocks are summed side by side, but added to `total` in order, so the result's bits do not depend on how many
    one call takes.
    """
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
def multiply_rows(
    x: Array, sums: Array, weights: BlockQuantizedWeights, out: Array, row: Tile, ROWS: constexpr, BITS: constexpr
) -> None:
    """Compute and store one register tile: `ROWS` rows from `row` on, by this program's panel."""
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
def packed_matmul(
    x: Array, sums: Array, weights: BlockQuantizedWeights, out: Array, ROWS: constexpr, BITS: constexpr
) -> None:
    """Multiply float32 activations by block-quantized weights.

    Arguments:
        x: [row, depth], the activations, each divided by the place value of the code that it meets.
        sums: [row, block], the sum of each block of the activations before that division. It is for the zero points.
        weights: the codes, scales and zero points.
        out: [row, column].
        ROWS: the rows of a register tile. Its columns are those of a panel.
        BITS: the bits of a code.

    Grid: (tiles of rows, panel).
    """
    row = tl.program_id(0) * ROWS
    if ROWS == 1 or x.shape[0] - row == 1:
        multiply_rows(x, sums, weights, out, row, 1, BITS)
    else:
        multiply_rows(x, sums, weights, out, row, ROWS, BITS)
