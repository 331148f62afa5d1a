"""Block-quantized weights by int8 activations, for any number of rows, and the kernels that go with that.

The weights are stationary. A program unpacks one *unit* of its panel, 32 deep, into registers, and passes all of its
rows by it. So unpacking is paid once however many rows there are, and every row is summed in the same order.

Codes are held in *planes* of 1, 2, 4 or 8 bits: 5 bits are 4 and 1, and 6 bits are 4 and 2. A unit unpacks to eight
words of four bytes, which go to `tl.dot` in two halves. A plane of 8 bits holds those words as they are. In one of 4
bits, the low nibbles are the first half. In one of 2 bits each half has a word, and in one of 1 bit both share a word,
with the bits of the first of its words lowest in every byte.
"""

from dataclasses import dataclass
from typing import NamedTuple

import tilework.language as tl
from tilework.kernels.movement import checked_indices
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit

UNIT, HALF = 32, 16  # weights along the summed axis
UNITS_PER_SUPER_BLOCK = 8
_EVERY_BYTE = 0x01010101
_LINE = 64  # bytes


@dataclass(frozen=True)
class Coding:
    """What a kernel must know of the weights' format. A weight is `(code - zero) * scale + offset`."""

    planes: tuple[int, ...]  # the bits of each, lowest first
    zero: int
    group: int  # the weights that share a scale: 16, or a multiple of 32
    has_offsets: bool
    pairs_fit: int  # as in `tl.dot`


class Factors(NamedTuple):
    """The scales or offsets of the weights: `values`, times `outer` if there is one."""

    values: Array  # [panel, group, column]
    outer: Array | None  # [panel, super-block, column]


class BlockPanels(NamedTuple):
    """Block-quantized weights, cut into panels of columns."""

    words: Array  # [panel, unit, word of all the planes, column]; signed if the codes are
    scales: Factors
    offsets: Factors | None


class QuantizedRows(NamedTuple):
    """Activations in int8. The rows of each unit lie together."""

    words: Array  # int32 [unit, row, 8]
    # int32 [unit, row, term]: the bits of the scale; then for each group of weights that the unit meets, `-zero` times
    # the sum of its codes; then for each, if the weights have offsets, the bits of that sum times the scale
    terms: Array


@jit
def quantize_rows(
    x: Array, terms: Array, out: Array, CODING: constexpr, SMALLEST_PEAK: constexpr, SPAN: constexpr
) -> None:
    """Quantize activations to int8, with a scale for every 32.

    Arguments:
        x: float32 [row, depth].
        terms: as in `QuantizedRows`.
        out: int8 [unit, row, 32].
        CODING: of the weights that they will meet.
        SMALLEST_PEAK: a unit whose magnitudes are all below it gets codes of 0.
        SPAN: the units of one program.

    Grid: (row, runs of units).
    """
    row, first = tl.program_id(0), tl.program_id(1) * SPAN
    length = min(CODING.group, UNIT)
    for unit in range(first, tl.minimum(first + SPAN, out.shape[0])):
        values = x.load([row, unit * UNIT], [UNIT], inside=True)
        # As integers, magnitudes compare in one instruction, and NaN is the largest.
        peak = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)
        codes = tl.round(values * tl.where(peak > SMALLEST_PEAK, 127.0 / peak, 0.0)).to(tl.int32)
        out.store([unit, row, 0], codes.to(tl.int8), inside=True)
        scale = peak * (1 / 127)
        sums = [tl.sum(codes[at : at + length]) for at in tl.static_range(0, UNIT, length)]
        found = [scale.to(tl.int32, bitcast=True), *[-CODING.zero * each for each in sums]]
        if CODING.has_offsets:
            found = [*found, *[(each.to(tl.float32) * scale).to(tl.int32, bitcast=True) for each in sums]]
        for at in tl.static_range(len(found)):
            terms.store([unit, row, at], found[at], inside=True)


@jit
def plane_half(
    words: Array, start: constexpr, column: Index, half: constexpr, BITS: constexpr, WIDTH: constexpr
) -> Tile:
    """Unpack one half of the plane that begins at word `start`, to [4, WIDTH] words with a code's bits in each byte."""
    if BITS == 8:
        return words.load([start + 4 * half, column], [4, WIDTH], inside=True)
    if BITS == 4:
        shifted = words.load([start, column], [4, WIDTH], inside=True) >> 4 * half
    else:
        shifts = (tl.arange(0, 4)[:, None] * BITS + 4 * half * (BITS == 1)).to(words.dtype)
        shifted = words.load([start + half * (BITS == 2), column], [1, WIDTH], inside=True) >> shifts
    codes: Tile = shifted & (2**BITS - 1) * _EVERY_BYTE
    return codes


@jit
def unpack_half(words: Array, column: Index, half: constexpr, CODING: constexpr, WIDTH: constexpr) -> Tile:
    """Unpack half a unit, [word, column], to [4, WIDTH] words of four codes each."""
    low = CODING.planes[0]
    codes: Tile = plane_half(words, 0, column, half, low, WIDTH)
    if len(CODING.planes) > 1:
        codes |= plane_half(words, low, column, half, CODING.planes[1], WIDTH) << low
    return codes


@jit
def load_factors(
    factors: Factors, panel: Tile, unit: Index, column: Index, CODING: constexpr, WIDTH: constexpr
) -> list[Tile]:
    """The float32 scales or offsets [1, WIDTH] of each group that a unit meets."""
    groups = [2 * unit, 2 * unit + 1] if CODING.group == HALF else [unit // (CODING.group // UNIT)]
    found = [factors.values.load([panel, each, column], [1, WIDTH], inside=True).to(tl.float32) for each in groups]
    if factors.outer is None:
        return found
    outer = factors.outer.load([panel, unit // UNITS_PER_SUPER_BLOCK, column], [1, WIDTH], inside=True).to(tl.float32)
    return [tl.mul_rn(each, outer) for each in found]


class Unit(NamedTuple):
    """One unit of a panel, unpacked."""

    halves: list[Tile]  # of the codes
    scales: list[Tile]  # for each group
    offsets: list[Tile]


@jit
def load_unit(
    weights: BlockPanels, panel: Tile, unit: Index, column: Index, CODING: constexpr, WIDTH: constexpr
) -> Unit:
    return Unit(
        [unpack_half(weights.words[panel][unit], column, half, CODING, WIDTH) for half in (0, 1)],
        load_factors(weights.scales, panel, unit, column, CODING, WIDTH),
        [] if weights.offsets is None else load_factors(weights.offsets, panel, unit, column, CODING, WIDTH),
    )


@jit
def prefetch_unit(weights: BlockPanels, panel: Tile, unit: Index, CODING: constexpr) -> None:
    """Ask for the weights of a unit. One beyond the panel's last is in the next panel, which follows it in memory."""
    _, _, words, columns = weights.words.shape
    for at in tl.static_range(0, words * columns, _LINE // 4):
        weights.words.prefetch([panel, unit, 0, at])
    for factors in (weights.scales, weights.offsets):
        if factors is not None:
            factors.values.prefetch([panel, unit * UNIT // CODING.group, 0])


@jit
def add_unit(total: Tile, x: QuantizedRows, unit: Index, row: Index, weights: Unit, CODING: constexpr) -> Tile:
    """Add one unit's products to the sums of a few rows, from `row` on."""
    height, groups = total.shape[0], len(weights.scales)
    terms = [x.terms.load([unit, row, at], [height, 1], inside=True) for at in tl.static_range(x.terms.shape[2])]
    for group in tl.static_range(groups):
        sums = tl.broadcast_to(terms[1 + group], total.shape) if CODING.zero else tl.zeros(total.shape, tl.int32)
        for half in (group,) if groups == 2 else (0, 1):
            words = x.words.load([unit, row, 4 * half], [height, 4], inside=True)
            sums = tl.dot(words, weights.halves[half], sums, packed=True, pairs_fit=CODING.pairs_fit)
        scaled = tl.mul_rn(sums.to(tl.float32), terms[0].to(tl.float32, bitcast=True))
        total = tl.fma(scaled, weights.scales[group], total)
        if CODING.has_offsets:
            total = tl.fma(terms[1 + groups + group].to(tl.float32, bitcast=True), weights.offsets[group], total)
    return total


@jit
def add_to_rows(
    totals: Array,
    x: QuantizedRows,
    unit: Index,
    first: Tile,
    row: Index,
    weights: Unit,
    CODING: constexpr,
    HEIGHT: constexpr,
) -> None:
    """Like `add_unit`, for sums that are in memory. The first of those belongs to row `first`."""
    total = totals.load([row, 0], [HEIGHT, totals.shape[1]], inside=True)
    totals.store([row, 0], add_unit(total, x, unit, first + row, weights, CODING), inside=True)


@jit
def block_matmul(
    x: QuantizedRows,
    weights: BlockPanels,
    out: Array,
    CODING: constexpr,
    ROWS: constexpr,
    HEIGHT: constexpr,
    AHEAD: constexpr,
) -> None:
    """Multiply up to `ROWS` rows of int8 activations by one panel of block-quantized weights.

    Arguments:
        x: the activations, from `quantize_rows`.
        weights: the codes, scales and offsets.
        out: float32 [row, column].
        CODING: the weights' format.
        ROWS: the rows of one program.
        HEIGHT: the rows that are multiplied side by side, to keep the multipliers busy.
        AHEAD: how many units ahead the weights are prefetched, or 0 for not at all.

    Grid: (panel, runs of rows).
    """
    panel, first = tl.program_id(0), tl.program_id(1) * ROWS
    count, (_, units, _, columns) = tl.minimum(out.shape[0] - first, ROWS), weights.words.shape
    if ROWS == 1 or count == 1:  # its sums stay in registers
        total = tl.zeros([1, columns], tl.float32)
        for unit in range(units):
            if AHEAD:
                prefetch_unit(weights, panel, unit + AHEAD, CODING)
            total = add_unit(total, x, unit, first, load_unit(weights, panel, unit, 0, CODING, columns), CODING)
        out.store([first, panel * columns], total)
    else:
        totals, whole = tl.scratch([ROWS, columns], tl.float32), count - count % HEIGHT
        for row in range(count):
            totals.store([row, 0], tl.zeros([1, columns], tl.float32), inside=True)
        for unit in range(units):
            if AHEAD:
                prefetch_unit(weights, panel, unit + AHEAD, CODING)
            unpacked = load_unit(weights, panel, unit, 0, CODING, columns)
            for row in range(0, whole, HEIGHT):
                add_to_rows(totals, x, unit, first, row, unpacked, CODING, HEIGHT)
            for row in range(whole, count):
                add_to_rows(totals, x, unit, first, row, unpacked, CODING, 1)
        for row in range(count):
            out.store([first + row, panel * columns], totals.load([row, 0], [1, columns], inside=True))


@jit
def block_rows(indices: Array, weights: BlockPanels, out: Array, CODING: constexpr, OUTPUTS: constexpr) -> None:
    """Dequantize the weights of one output, which are a column of a panel, as an embedding lookup does.

    Arguments:
        indices: [entry]. A negative one counts from the end, and one out of range fails the run.
        weights: as `block_matmul` takes them.
        out: float32 [entry, depth].
        CODING: the weights' format.
        OUTPUTS: how many columns the weights have, their padding aside.

    Grid: (entry,).
    """
    entry, (_, units, _, columns) = tl.program_id(0), weights.words.shape
    index = tl.clamp(checked_indices(indices.load([entry]), OUTPUTS), 0, OUTPUTS - 1)
    byte = tl.int8 if weights.words.dtype == tl.int32 else tl.uint8
    for unit in range(units):
        unpacked = load_unit(weights, index // columns, unit, index % columns, CODING, 1)
        for half in tl.static_range(2):
            codes = (unpacked.halves[half] >> (tl.arange(0, 4)[None, :] * 8).to(weights.words.dtype)).to(byte)
            group = min(half, len(unpacked.scales) - 1)
            values = tl.mul_rn(codes.to(tl.float32) - CODING.zero, unpacked.scales[group])
            if CODING.has_offsets:
                values += unpacked.offsets[group]
            out.store([entry, unit * UNIT + half * HALF], tl.reshape(values, [1, HALF]), inside=True)
