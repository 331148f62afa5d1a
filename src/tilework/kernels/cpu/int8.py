"""Matrix multiplication and convolution of 8-bit integers, with exact int32 sums.

The loops are those of the float kernels. Each element of `x` and of the panels is a word that holds four bytes of the
summed axis, which is what the processor's dot instructions take.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tilework.language as tl
from tilework.kernels.cpu.conv import any_inside, window_corners
from tilework.kernels.cpu.prefetch import prefetch_next_panel, prefetch_results
from tilework.kernels.geometry import Geometry
from tilework.kernels.movement import unravel
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit

_SAMPLED_ROWS = 8
_BYTES_PER_OUTLIER = 50  # with more outliers, the slow steps and their mispredicted branches outweigh the fast ones


class SaturationGuards(NamedTuple):
    """Tell at each step of the inner loop whether the fast instruction of a processor without VNNI is safe.

    That instruction adds pairs of products in 16 bits, which is exact only if the weights or the data are small.
    """

    x: Array  # the data again, with one element for each step
    masks: Array  # [variant, batch or group, panel, step]: the bits of the data that rule out each of `PAIRS_FIT`
    # A matmul may also get the data minus a shift, which passes more masks. A kernel is free to ignore these fields.
    shifted: Array | None = None  # a step in which a byte may have wrapped around reads the data itself instead
    shifted_steps: Any = None  # `shifted`, with one element for each step
    shift: Any = None  # [1, 1, 1], a byte of at most 128
    totals: Any = None  # [panel, column]: the sums of the weights, to make up for the shift


@jit
def matmul_int8(
    x: Array,
    panels: Array,
    guards: SaturationGuards | None,
    out: Array,
    row_blocks: Index,
    ROWS: constexpr,
    COLUMNS: constexpr,
    UNROLL: constexpr,
    PREFETCH: constexpr,
    PAIRS_FIT: constexpr,
) -> None:
    """One register tile of `x @ w`: `ROWS` rows of `x` by one panel of `COLUMNS` columns of `w`.

    `x` is [batch, rows, words], `panels` [batch, panel, words, COLUMNS] and `out` [batch, rows, all columns].
    The grid is (tiles in a block of rows, panels, batch * row_blocks). `UNROLL` divides the words.
    `PAIRS_FIT` lists the variants of `tl.dot`, the fastest first. Without `guards` there is only one.
    """
    batch, block, panel = tl.program_id(2) // row_blocks, tl.program_id(2) % row_blocks, tl.program_id(1)
    row = (block * tl.num_programs(0) + tl.program_id(0)) * ROWS
    if row >= x.shape[1]:
        return
    rows = tl.minimum(row + tl.arange(0, ROWS)[:, None], x.shape[1] - 1)
    acc = tl.zeros([ROWS, COLUMNS], tl.int32)
    if guards is not None and guards.shifted is not None:
        acc += guards.shift.load([0, 0, 0]).to(tl.int32) * guards.totals.load([panel, 0], [1, COLUMNS], inside=True)
    prefetch_results(out, [batch, row, panel * COLUMNS], 1, acc.shape, 64)  # the results are mostly stored as bytes
    for step in range(x.shape[2] // UNROLL):
        prefetch_next_panel(panels[batch], panel, step * UNROLL, UNROLL, PREFETCH)
        acc = dot_step(acc, x, [batch, rows, step], None, panels, [batch, panel, step], guards, UNROLL, PAIRS_FIT)
    out.store([batch, row, panel * COLUMNS], acc)


@jit
def conv_int8(
    x: Array,
    panels: Array,
    guards: SaturationGuards | None,
    out: Array,
    window: Geometry,
    ROWS: constexpr,
    COLUMNS: constexpr,
    UNROLL: constexpr,
    PREFETCH: constexpr,
    PAIRS_FIT: constexpr,
    FILL: constexpr,
    SKIP_PADDING: constexpr,
) -> None:
    """One register tile of a convolution: `ROWS` consecutive output pixels by one panel of `COLUMNS` filters.

    `x` is [image, z, y, x, words], `panels` [group, panel, taps * words of a group, COLUMNS] and `out`
    [pixel, group, filter]. The grid is (tiles in a block of pixels, groups * panels, blocks).
    `UNROLL` divides a group's words. `FILL` is the byte that padding reads as, or None if there is no padding.
    `SKIP_PADDING` leaves out a tap at which all of the tile's pixels read padding.
    `PAIRS_FIT` lists the variants of `tl.dot`, the fastest first. Without `guards` there is only one.
    """
    row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * ROWS
    if row >= out.shape[0]:
        return
    steps = x.shape[4] // out.shape[1] // UNROLL
    group, panel = unravel(tl.program_id(1), panels.shape[:2])
    image, z, y, w = window_corners(x, out, window, row, ROWS)
    acc = tl.zeros([ROWS, COLUMNS], tl.int32)
    prefetch_results(out, [row, group, panel * COLUMNS], 0, acc.shape, 64)  # the results are mostly stored as bytes
    for kz in range(window.taps[0]):
        for ky in range(window.taps[1]):
            for kw in range(window.taps[2]):
                tap = (kz * window.taps[1] + ky) * window.taps[2] + kw
                at = [z + kz * window.dilations[0], y + ky * window.dilations[1], w + kw * window.dilations[2]]
                if not SKIP_PADDING or any_inside(at, x.shape[1:4]):
                    for step in range(steps):
                        in_x, in_panels = [image, *at, group * steps + step], [group, panel, tap * steps + step]
                        prefetch_next_panel(panels[group], panel, in_panels[2] * UNROLL, UNROLL, PREFETCH)
                        acc = dot_step(acc, x, in_x, FILL, panels, in_panels, guards, UNROLL, PAIRS_FIT)
    out.store([row + tl.arange(0, ROWS)[:, None], group, panel * COLUMNS], acc)


@jit
def dot_step(
    acc: Tile,
    x: Array,
    in_x: Sequence[Index],
    FILL: constexpr,
    panels: Array,
    in_panels: Sequence[Index],
    guards: SaturationGuards | None,
    UNROLL: constexpr,
    PAIRS_FIT: constexpr,
) -> Tile:
    """Add one step of `UNROLL` words to `acc`. The last index of `in_x` and `in_panels` counts steps."""
    bits: Any = None
    masks: list[Tile] = []
    if guards is not None:
        steps = guards.x if guards.shifted is None else guards.shifted_steps
        data = steps.load(in_x, [acc.shape[0], 1], fill=repeated(FILL, steps.dtype), inside=FILL is None)
        masks = [guards.masks.load([each, *in_panels], inside=True) for each in tl.static_range(len(PAIRS_FIT) - 1)]
        bits = tl.reduce_or(data, None)
        if guards.shifted is not None:  # a byte that has wrapped around has its top bit set
            top_bits = tl.full([], repeated(0x80, bits.dtype), bits.dtype)
            masks = [mask | tl.where(guards.shift.load([0, 0, 0]) != 0, top_bits, 0) for mask in masks]
    panel = panels[in_panels[0]][in_panels[1]]
    operands = x, [*in_x[:-1], in_x[-1] * UNROLL], FILL, panel, in_panels[2] * UNROLL, guards
    return fastest_safe_dot(acc, operands, bits, masks, UNROLL, PAIRS_FIT)


@jit
def fastest_safe_dot(
    acc: Tile, operands: Sequence[Any], bits: Any, masks: Sequence[Tile], UNROLL: constexpr, PAIRS_FIT: constexpr
) -> Tile:
    """Multiply by the first variant whose mask the data's `bits` pass. Each variant loads its operands in place."""
    if masks and bits & masks[0] != 0:
        return fastest_safe_dot(acc, operands, bits, masks[1:], UNROLL, PAIRS_FIT[1:])
    x, at, fill, panel, k, guards = operands
    b = panel.load([k, 0], [UNROLL, acc.shape[1]], inside=True)
    if guards is not None and guards.shifted is not None:
        if masks:
            x = guards.shifted
        else:  # `totals` has made up for a shift in this step too
            word = guards.shift.load([0, 0, 0]).to(x.dtype) * 0x01010101
            if word != 0:
                acc -= tl.dot(tl.full([1, UNROLL], word, x.dtype), b, packed=True)
    a = x.load(at, [acc.shape[0], UNROLL], fill=repeated(fill, x.dtype), inside=fill is None)
    return tl.dot(a, b, acc, packed=True, pairs_fit=PAIRS_FIT[0])


@jit
def choose_shift(x: Array, out: Array, BLOCK: constexpr) -> None:
    """Choose the shift of `SaturationGuards` from a few rows of the bytes `x`, and store it in `out`.

    It moves their mean to 64. It is 0 if too many of them would still lie outside 0 to 127. The grid is one program.
    """
    rows, depth = x.shape
    samples = tl.minimum(rows, _SAMPLED_ROWS)
    total = tl.zeros([BLOCK], tl.int64)
    for sample in range(samples):
        for column in range(0, depth, BLOCK):
            total += x.load([sample * rows // samples, column], [BLOCK], fill=0).to(tl.int64)
    mean = (tl.sum(total) // tl.maximum(samples * depth, 1)).to(tl.int32)
    shift, outliers = tl.minimum(tl.maximum(mean - 64, 0), 128).to(tl.uint8), tl.zeros([BLOCK], tl.int32)
    for sample in range(samples):
        for column in range(0, depth, BLOCK):
            outliers += (x.load([sample * rows // samples, column], [BLOCK], fill=shift) - shift >> 7).to(tl.int32)
    out.store([0], tl.where(tl.sum(outliers) <= samples * depth // _BYTES_PER_OUTLIER, shift, 0))


def repeated(byte: int | None, dtype: tl.dtype[Any]) -> Any:
    """The integer of this type whose every byte is `byte`. None stays None."""
    if byte is None:
        return None
    return int.from_bytes(bytes([byte % 256] * dtype.itemsize), "little", signed=dtype.kind == "i")
