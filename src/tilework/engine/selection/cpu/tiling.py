"""Register tiles and cache blocks for the product kernels, from the target's registers and cache sizes."""

import math
from typing import NamedTuple

from tilework.core.symbolic import Shape, Size, ceil_div, maximum
from tilework.core.target import Target
from tilework.engine.layouts import typical
from tilework.engine.tuning.choices import choose
from tilework.kernels.cpu.products import Tiling

_LEAST_SYMBOLIC = 120  # a symbolic size is taken to be long, even after strides have cut it down, as in a sound
_MAX_ROWS = 10  # each row takes a general register for its address
_PRODUCTS_IN_FLIGHT = 10  # two multipliers, each with a latency of four or five cycles
_ONE_ROW_BYTES = 192  # what the second-level cache delivers within the latency of one multiply-add
_OFFERED_TILES = 5
_MIN_BLOCK_TILES = 32  # so many tiles repay reading a panel from beyond the second-level cache


class InnerLoop(NamedTuple):
    """What a product's inner loop needs beside its accumulators."""

    registers_per_vector: int
    other_registers: int
    row_cost: float  # of preparing one element of `x`, in products


ONE_INSTRUCTION = InnerLoop(1, 1, 0.1)
HALVES = InnerLoop(1, 2, 0.1)
_WIDENED = InnerLoop(2, 4, 0.6)
_PAIRS = InnerLoop(4, 1, 0.6)  # it may have to widen too


def register_tiles(
    target: Target,
    rows: Size,
    width: Size,
    depth: Size,
    itemsize: int,
    *,
    loop: InnerLoop = ONE_INSTRUCTION,
    whole_vectors: bool = False,
    columns: int | None = None,
) -> list[tuple[int, int]]:
    """The rows and columns that should take the fewest cycles for [rows, depth] by [depth, width], best first."""
    lanes, wide = target.lanes, max(1, itemsize // 4)

    def tiles(size: Size, tile: int) -> float:
        return -(-size // tile) if isinstance(size, int) else typical(size, _LEAST_SYMBOLIC) / tile + 0.5

    def cycles(height: int, vectors: int) -> float:
        products, loads = height * vectors * wide, height + vectors * wide
        # Loads that keep up still cost a little, and those from the panel more, since they miss the first level.
        turn = (
            max(products, _PRODUCTS_IN_FLIGHT * (loop is ONE_INSTRUCTION), loads)
            + loop.row_cost * height
            + 0.25 * vectors
        )
        crowded = 2 * typical(depth) * vectors * lanes * itemsize > target.l2_bytes
        return tiles(rows, height) * tiles(width, vectors * lanes) * turn * (1.03 if crowded else 1)

    fitting = [
        (height, vectors)
        for vectors in ([columns // lanes] if columns else range(1, 7))
        for height in range(1, _MAX_ROWS + 1)
        if ((height + loop.registers_per_vector) * vectors + loop.other_registers) * wide <= target.registers
    ]
    most = width if isinstance(width, int) and width > 0 and not whole_vectors else math.inf
    ranked = sorted(fitting, key=lambda tile: cycles(*tile))
    return list(dict.fromkeys((height, int(min(vectors * lanes, most))) for height, vectors in ranked))[:_OFFERED_TILES]


def unrolling(target: Target, rows: int, row_bytes: int, run: Size) -> int:
    """For a loop of one instruction a product. LLVM moves the loads of unrolled turns early, which takes registers."""
    spare = target.registers - (rows + 1) * -(-row_bytes // target.vector_bytes)
    roomy = spare > (rows if target.architecture == "aarch64" else 1)  # there it loads two turns of each row at once
    return next((each for each in (4, 3, 2) if roomy and isinstance(run, int) and run % each == 0), 1)


def product_tiling(
    target: Target, rows: Size, weights: Shape, itemsize: int, stored: int, packed: bool, words: int, groups: Size
) -> Tiling:
    """`weights` is [taps, run, width], where one inner loop covers a run. Every row meets `groups` such matrices.

    A weight takes `itemsize` bytes in a register and `stored` in memory. `words` is how many words of bytes may have
    their pairs added up in 16 bits, at best.
    """
    (_, run, width), depth = weights, weights[0] * weights[1]
    one_instruction = not packed or target.byte_dot in ("vnni", "sdot")
    loop = ONE_INSTRUCTION if one_instruction else _PAIRS if words else _WIDENED
    height, columns = choose("register tile", register_tiles(target, rows, width, depth, itemsize, loop=loop))
    unroll = unrolling(target, height, columns * itemsize, run) if one_instruction else max(words, 1)
    streamed = typical(groups * depth * width) * stored > target.l2_bytes // 2
    lines, tiles = -(-unroll * columns * stored // 64), max(1, typical(rows, _LEAST_SYMBOLIC) // height)
    prefetches = min(-(-lines // tiles), max(1, lines // 2)) if streamed else 0
    return Tiling(height, columns, unroll, prefetches, packed, stored)


def one_row_panels(target: Target, tiling: Tiling, count: Size) -> int:
    """How many of `count` panels a single row takes at once. More would only leave fewer programs to share out."""
    enough = -(-_ONE_ROW_BYTES // (tiling.columns * tiling.weight_bytes))
    return max(1, min(enough, _PRODUCTS_IN_FLIGHT * target.lanes // tiling.columns, typical(count)))


def row_blocks(target: Target, tiling: Tiling, rows: Size, row_bytes: Size) -> tuple[Size, Size]:
    """The tiles in a block of rows, and the number of blocks.

    Weights that stay in the second-level cache are swept for every tile, so results are written in order. Larger
    ones are swept once for each block, which is as large as that cache allows.
    """
    tiles = ceil_div(rows, tiling.rows)
    if not tiling.prefetches:
        return 1, tiles
    most = max(_MIN_BLOCK_TILES, target.l2_bytes // (2 * tiling.rows * max(1, typical(row_bytes))))
    blocks = maximum(1, (tiles + most // 2) // most)
    return ceil_div(tiles, blocks), blocks
