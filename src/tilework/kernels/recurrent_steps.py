"""A recurrent layer whose hidden units are shared among threads, one time step after another.

`recurrent.py` shares out only the batch, so each of its programs reads all the weights. This suits large ones.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tilework.language as tl
from tilework.kernels.recurrent import apply_by_name
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit

_NIBBLE_WORDS = 4  # so many pairs of a nibble times a byte add up within int16, and their weights fit in registers


@dataclass(frozen=True)
class StepTiling:
    """The tile sizes of `recurrent_steps`."""

    rows: int  # of the batch, in a program
    units: int  # in a panel, which has a column for each of them in each gate
    columns: int  # of a panel, in a register tile of several rows
    panels: int  # in a program
    is_ordered: bool  # whether a program takes one step of an ordered launch; if not, it takes all steps
    signed: bool = False  # whether a quantized state is int8, and not uint8
    by_nibbles: bool = False  # whether a single row of such a state goes to `multiply_nibbles`


class WeightScales(NamedTuple):
    """What turns the sums of 8-bit products into floats. Each is [gate, width]."""

    scales: Any
    zeros: Any
    sums: Any  # of each column of the 8-bit weights


@jit
def quantize_state(state: Array, row: Tile, words: Array, T: constexpr) -> list[Tile]:
    """Round rows of the state to bytes, each row by its own range, as DynamicQuantizeLinear does.

    Word `k` of a row gets element `k` of each quarter of it, so packing needs no shuffle.
    Returns each row's scale, its zero point, and the sum of its bytes less that zero point.
    """
    tile, depth, shift = [words.shape[0], T.units], words.shape[1], 128 * T.signed
    low, high = tl.zeros(tile, state.dtype), tl.zeros(tile, state.dtype)
    for k in range(0, state.shape[1], T.units):
        values = state.load([row, k], tile)
        low, high = tl.minimum(low, values), tl.maximum(high, values)
    least, most = tl.min(low, 1, keep_dims=True), tl.max(high, 1, keep_dims=True)
    scale = tl.where(most == least, 1.0, (most - least) / 255.0)
    zero, total = tl.round(-least / scale).to(tl.uint8).to(tl.int32), tl.zeros(tile, tl.int32)
    for k in range(0, depth, T.units):
        word = tl.zeros(tile, tl.int32)
        for byte in tl.static_range(4):
            codes = (tl.round(state.load([row, byte * depth + k], tile) / scale) + zero).to(tl.uint8).to(tl.int32)
            word, total = word | (codes ^ shift) << 8 * byte, total + codes - zero
        words.store([0, k], word.to(words.dtype, bitcast=True))
    return [scale, zero - shift, tl.sum(total, 1, keep_dims=True)]


@jit
def multiply_panel(state: Array, rows: Tile, panel: Array, sums: Array, COLUMNS: constexpr) -> None:
    """Multiply these rows of `state` by a panel of weights into `sums`, by register tiles of at most `COLUMNS`."""
    rest: tl.constexpr = panel.shape[1] % COLUMNS
    for column in range(0, panel.shape[1] - rest, COLUMNS):
        multiply_columns(state, rows, panel, sums, column, COLUMNS)
    if rest:
        multiply_columns(state, rows, panel, sums, panel.shape[1] - rest, rest)


@jit
def multiply_columns(state: Array, rows: Tile, panel: Array, sums: Array, column: Index, COLUMNS: constexpr) -> None:
    """The microkernel: one register tile of `multiply_panel`, from `column` on."""
    acc = tl.zeros([sums.shape[0], COLUMNS], sums.dtype)
    for k in range(panel.shape[0]):
        a = state.load([rows, k], [sums.shape[0], 1], inside=True)
        acc = tl.dot(a, panel.load([k, column], [1, COLUMNS], inside=True), acc, packed=sums.dtype == tl.int32)
    sums.store([0, column], acc)


@jit
def multiply_nibbles(nibbles: Array, panel: Array, sums: Array, COLUMNS: constexpr) -> None:
    """`multiply_panel` for one row of bytes, given as a row of their low four bits and a row of their high ones.

    Products of nibbles cannot saturate. Without VNNI, twice as many of them are quicker than widening the weights.
    """
    for column in range(0, panel.shape[1], COLUMNS):
        low, high = tl.zeros([1, COLUMNS], sums.dtype), tl.zeros([1, COLUMNS], sums.dtype)
        for k in range(0, panel.shape[0], _NIBBLE_WORDS):
            b = panel.load([k, column], [_NIBBLE_WORDS, COLUMNS], inside=True)
            low, high = [
                tl.dot(nibbles.load([row, k], [1, b.shape[0]], inside=True), b, acc, packed=True, pairs_fit=b.shape[0])
                for row, acc in enumerate([low, high])
            ]
        sums.store([0, column], low + 16 * high)


@jit
def step_units(
    x: Array, weights: Array, scaling: WeightScales | None, active: Array, extra: Array | None, old: Array, out: Array,
    CELL: constexpr, T: constexpr, ROWS: constexpr,
) -> None:  # fmt: skip
    """Take this program's hidden units of `ROWS` rows through one step. The arrays have no axis of time."""
    row, first, tile = tl.program_id(0) * T.rows, tl.program_id(1) * T.panels, [ROWS, T.units]
    gates, states = tl.static_range(x.shape[0]), tl.static_range(old.shape[0])
    state, rows = old[0], tl.minimum(row + tl.arange(0, ROWS)[:, None], x.shape[1] - 1)
    if scaling is not None:
        state, rows = tl.scratch([ROWS, weights.shape[1]], tl.int32 if T.signed else tl.uint32), rows - row
        scale, zero, total = quantize_state(old[0], row, state, T)
    nibbles = tl.scratch([2, weights.shape[1]], state.dtype) if T.by_nibbles and ROWS == 1 else None
    if nibbles is not None:
        for k in range(0, state.shape[1], T.units):
            for half in tl.static_range(2):
                nibbles.store([half, k], state.load([0, k], [1, T.units]) >> 4 * half & 0x0F0F0F0F)
    sums = tl.scratch([ROWS, weights.shape[2]], weights.dtype)
    is_active = active.load([row, 0], [ROWS, 1])
    for panel in range(first, tl.minimum(first + T.panels, weights.shape[0])):
        unit = panel * T.units
        for gate in gates:
            for each in tl.static_range(ROWS):
                x.prefetch([gate, row + each, unit])
        if nibbles is not None:
            multiply_nibbles(nibbles, weights[panel], sums, T.units)
        else:  # a single row takes all gates at once, so that there are sums enough for the multipliers
            multiply_panel(state, rows, weights[panel], sums, weights.shape[2] if ROWS == 1 else T.columns)
        from_state = [sums.load([0, gate * T.units], tile) for gate in gates]
        if scaling is not None:
            by_gate = [[each.load([gate, unit], [1, T.units]) for each in scaling] for gate in gates]
            from_state = [
                (product - zero * weight_sums - zeros * total).to(x.dtype) * (scale * scales)
                for product, (scales, zeros, weight_sums) in zip(from_state, by_gate, strict=True)
            ]
        from_input = [x.load([gate, row, unit], tile) for gate in gates]
        before = [old.load([each, row, unit], tile) for each in states]
        extra_rows = (
            [] if extra is None else [extra.load([n, unit], [1, T.units]) for n in tl.static_range(extra.shape[0])]
        )
        after = CELL.step(apply_by_name, from_input, from_state, extra_rows, before)
        for each in states:
            out.store([each, row, unit], tl.where(is_active, after[each], before[each]))


@jit
def recurrent_steps(
    x: Array, weights: Array, scaling: WeightScales | None, active: Array, extra: Array | None, old: Array, out: Array,
    CELL: constexpr, T: constexpr,
) -> None:  # fmt: skip
    """Run a recurrent layer. A program takes some hidden units of a few rows, and reads the last step from memory.

    Arguments:
        x: [time, gate, batch, width], the input's contribution to each gate, already multiplied by its weights.
        weights: [panel, depth, gate * `T.units`]. The depth is the width. With `scaling` it counts words of int8, as
            `quantize_state` packs them.
        scaling: for 8-bit weights, or None.
        active: [time, batch, 1]. Where it is false, a step leaves the row's states as they were.
        extra: [any, width], an LSTM's peepholes or the recurrent bias of a GRU's last gate, or None.
        old, out: the same [1 + time, state, batch, width]: the initial states, and those after each step.
        CELL: the arithmetic of one step. `CELL.step` gives the new states.
        T: a `StepTiling`.

    Grid: (tiles of `T.rows` rows, spans of `T.panels` panels, time if `T.is_ordered`).
    """
    for time in range(tl.program_id(2), tl.program_id(2) + 1 if T.is_ordered else x.shape[0]):
        operands = x[time], weights, scaling, active[time], extra, old[time], out[time + 1], CELL, T
        if x.shape[2] == 1:
            step_units(*operands, 1)
        else:
            step_units(*operands, T.rows)
