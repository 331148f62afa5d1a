"""A recurrent layer whose hidden units are shared among threads, one time step after another.

`recurrent.py` shares out only the batch, so each of its programs reads all the weights. This suits large ones.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tilework.language as tl
from tilework.kernels.recurrent import apply_by_name
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit

_EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class StepTiling:
    """The tile sizes of `recurrent_steps`."""

    rows: int  # of the batch, in a program
    units: int  # in a panel, which has a column for each of them in each gate
    columns: int  # of a panel, in a register tile of several rows
    panels: int  # in a program
    is_ordered: bool  # whether a program takes one step of an ordered launch; if not, it takes all steps
    signed: bool = False  # whether a quantized state is int8, and not uint8
    splits_signs: bool = False  # whether such a state, of int8, goes to `multiply_magnitudes`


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
def split_signs(words: Array, signs: Array) -> Tile:
    """Replace signed bytes with their magnitudes, and set each byte of `signs` to all ones where one was negative.

    Returns each row's sum of the magnitudes of its negative bytes.
    """
    codes = words.load([0, 0], words.shape)
    is_negative = codes >> 7 & _EACH_BYTE
    negative = is_negative * 255
    magnitudes = (codes ^ negative) + is_negative
    words.store([0, 0], magnitudes)
    signs.store([0, 0], negative.to(signs.dtype, bitcast=True))
    total = tl.zeros(words.shape, words.dtype)
    for byte in tl.static_range(4):
        total += (magnitudes & negative) >> 8 * byte & 255
    return tl.sum(total.to(tl.int32), 1, keep_dims=True)


@jit
def multiply_magnitudes(magnitudes: Array, signs: Array, panel: Array, sums: Array, COLUMNS: constexpr) -> None:
    """`multiply_panel` for signed bytes that `split_signs` has split. A sum lacks the row's total that it returned.

    Without VNNI the quick instruction saturates, but not with magnitudes, which are at most 128. A sign moves to its
    weight by flipping the weight's bits. That gives -w - 1, which unlike -w always fits in a byte.
    """
    rows = tl.static_range(sums.shape[0])
    for column in range(0, panel.shape[1], COLUMNS):
        accs = [tl.zeros([1, COLUMNS], sums.dtype) for _ in rows]
        for k in range(panel.shape[0]):
            b = panel.load([k, column], [1, COLUMNS], inside=True)
            operands = [(magnitudes.load([row, k], [1, 1]), b ^ signs.load([row, k], [1, 1])) for row in rows]
            accs = [tl.dot(*operands[row], accs[row], packed=True, pairs_fit=1) for row in rows]
        for row in rows:
            sums.store([row, column], accs[row])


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
        word: tl.constexpr = tl.int32 if T.signed and not T.splits_signs else tl.uint32
        state, rows = tl.scratch([ROWS, weights.shape[1]], word), rows - row
        scale, zero, total = quantize_state(old[0], row, state, T)
    signs = tl.scratch(state.shape, tl.int32) if T.splits_signs else None
    lacking = 0 if signs is None else split_signs(state, signs)
    # A single row takes all gates at once, so that there are sums enough for the multipliers.
    columns: tl.constexpr = weights.shape[2] if ROWS == 1 else T.columns
    sums = tl.scratch([ROWS, weights.shape[2]], weights.dtype)
    is_active = active.load([row, 0], [ROWS, 1])
    for panel in range(first, tl.minimum(first + T.panels, weights.shape[0])):
        unit = panel * T.units
        for gate in gates:
            for each in tl.static_range(ROWS):
                x.prefetch([gate, row + each, unit])
        if signs is not None:
            multiply_magnitudes(state, signs, weights[panel], sums, columns)
        else:
            multiply_panel(state, rows, weights[panel], sums, columns)
        from_state = [sums.load([0, gate * T.units], tile) for gate in gates]
        if scaling is not None:
            by_gate = [[each.load([gate, unit], [1, T.units]) for each in scaling] for gate in gates]
            from_state = [
                (product + lacking - zero * weight_sums - zeros * total).to(x.dtype) * (scale * scales)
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
