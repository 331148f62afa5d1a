"""A float product with weights of 2, 4 or 8 bits, which stay packed in memory and are widened in registers.

Each word holds neighbouring codes of one column. A code is masked where it lies, not shifted down, and the activations
come divided by its place value. A block's scale and zero point are applied to its sum.
"""

from typing import NamedTuple

import tilework.language as tl
from tilework.language import Array, Tile, constexpr
from tilework.language.jit import jit

HALF_WORD = 16


class PackedWeights(NamedTuple):
    words: Array  # [panel, block, word, columns]
    scales: Array  # [panel, block, columns]
    zeros: Array  # likewise


@jit
def some_rows(
    x: Array, sums: Array, weights: PackedWeights, out: Array, row: Tile, ROWS: constexpr, BITS: constexpr
) -> None:
    panel, (_, blocks, length, columns) = tl.program_id(1), weights.words.shape
    rows, per_half = tl.minimum(row + tl.arange(0, ROWS)[:, None], x.shape[0] - 1), HALF_WORD // BITS
    total = tl.zeros([ROWS, columns], tl.float32)
    for block in range(blocks):
        zero = weights.zeros.load([panel, block, 0], [1, columns], inside=True)
        first = tl.zeros([ROWS, columns], tl.float32) - sums.load([rows, block], [ROWS, 1], inside=True) * zero
        second = tl.zeros([ROWS, columns], tl.float32)  # a single row needs more sums to keep the multipliers busy
        for word in tl.range(length, loop_unroll_factor=min(length, 4) if ROWS == 1 else 1):
            packed = weights.words.load([panel, block, word, 0], [1, columns], inside=True)
            for place in tl.static_range(2 * per_half):
                half = packed >> HALF_WORD if place >= per_half else packed
                codes = (half & (2**BITS - 1 << place % per_half * BITS)).to(tl.float32)
                term = x.load([rows, (block * length + word) * 2 * per_half + place], [ROWS, 1], inside=True) * codes
                if ROWS == 1 and place % 2:
                    second += term
                else:
                    first += term
        scale = weights.scales.load([panel, block, 0], [1, columns], inside=True)
        total += (first + second if ROWS == 1 else first) * scale
    out.store([row, panel * columns], total)


@jit
def packed_matmul(x: Array, sums: Array, weights: PackedWeights, out: Array, ROWS: constexpr, BITS: constexpr) -> None:
    """`sums` [rows, block] adds up each block of the activations, as they were before the division."""
    row = tl.program_id(0) * ROWS
    if ROWS == 1 or x.shape[0] - row == 1:
        some_rows(x, sums, weights, out, row, 1, BITS)
    else:
        some_rows(x, sums, weights, out, row, ROWS, BITS)
