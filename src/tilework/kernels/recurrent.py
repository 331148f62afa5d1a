"""The recurrent layers: RNN, GRU and LSTM."""

from collections.abc import Callable

import tilework.language as tl
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit

_ROWS_AHEAD = 24  # how far ahead the weights are prefetched


def apply_by_name(name: str, *operands: Tile | float) -> Tile:
    """Apply an element-wise function that a cell asks for. The cell names it, so that it can run on NumPy too."""
    functions: dict[str, Callable[..., Tile]] = {
        "exp": tl.exp,
        "log": tl.log,
        "maximum": tl.maximum,
        "minimum": tl.minimum,
        "sigmoid": tl.sigmoid,
        "tanh": tl.tanh,
        "where": tl.where,
    }
    return functions[name](*operands)


@jit
def multiply_state(state: Array, weights: Array, column: Index, BLOCK: constexpr) -> Tile:
    """`BLOCK` columns of `state @ weights`, from `column` on. The weights are [panel, width, columns]."""
    total = tl.zeros([state.shape[0], BLOCK], weights.dtype)
    panel, place = column // weights.shape[2], 0 if weights.shape[2] == BLOCK else column % weights.shape[2]
    for k in range(state.shape[1]):
        if state.shape[0] > 1:
            weights.prefetch([panel, k + _ROWS_AHEAD, place])
        total += state.load([0, k], [state.shape[0], 1]) * weights.load([panel, k, place], [1, BLOCK])
    return total


@jit
def run_rows(
    x: Array, weights: Array, initial: Array, active: Array, extra: Array | None, out: Array,
    row: Tile, CELL: constexpr, ROWS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Take `ROWS` rows of the batch, from `row` on, through every time step."""
    tile = [ROWS, BLOCK]
    gates, width, count = x.shape[1], x.shape[3], initial.shape[0]
    states = tl.scratch([2, count, ROWS, width], x.dtype)  # each step reads one half and writes the other
    reset = tl.scratch([ROWS, width], x.dtype) if CELL.resets_first else None
    for each in tl.static_range(count):
        for column in range(0, width, BLOCK):
            states.store([0, each, 0, column], initial.load([each, row, column], tile))
    for time in range(x.shape[0]):
        old, new, is_active = states[time % 2], states[1 - time % 2], active.load([time, row, 0], [ROWS, 1])
        if reset is not None:
            for column in range(0, width, BLOCK):
                operands = x.load([time, 1, row, column], tile), multiply_state(old[0], weights[1], column, BLOCK)
                reset.store([0, column], CELL.reset(apply_by_name, *operands) * old.load([0, 0, column], tile))
        sources = [old[0], old[0], old[0] if reset is None else reset, old[0]]
        for column in range(0, width, BLOCK):
            from_state = [
                multiply_state(sources[gate], weights[gate], column, BLOCK) for gate in tl.static_range(gates)
            ]
            from_input = [x.load([time, gate, row, column], tile) for gate in tl.static_range(gates)]
            before = [old.load([each, 0, column], tile) for each in tl.static_range(count)]
            extra_rows = (
                [] if extra is None else [extra.load([n, column], [1, BLOCK]) for n in tl.static_range(extra.shape[0])]
            )
            after = CELL.step(apply_by_name, from_input, from_state, extra_rows, before)
            for each in tl.static_range(count):
                state = tl.where(is_active, after[each], before[each])
                new.store([each, 0, column], state)
                out.store([time, each, row, column], state)


@jit
def recurrence(
    x: Array, weights: Array, initial: Array, active: Array, extra: Array | None, out: Array,
    CELL: constexpr, TILE: constexpr, TALLER: constexpr,
) -> None:  # fmt: skip
    """Run a recurrent layer. One program takes a few rows of the batch through all steps, with their states in scratch.

    Arguments:
        x: [time, gate, batch, width], the input's contribution to each gate, already multiplied by its weights.
        weights: [gate, panel, width, columns], the recurrent weights in panels of `TILE[1]` columns.
        initial: [state, batch, width]. An LSTM has two states, the hidden one first, and the other cells have one.
        active: [time, batch, 1]. Where it is false, a step leaves the row's states as they were.
        extra: [any, width], an LSTM's peepholes or the recurrent bias of a GRU's last gate, or None.
        out: [time, state, batch, width], the states after each step.
        CELL: the arithmetic of one step. `CELL.step` gives the new states. If `CELL.resets_first`, the state is
            multiplied by `CELL.reset` before it meets the weights of a GRU's last gate.
        TILE: the rows and columns of a register tile.
        TALLER: a tile with more rows, which share each load of the weights, or None. It is used if the batch turns out
            to fill two of them, and the programs that it leaves without rows do nothing.

    Grid: (tiles of `TILE[0]` rows of the batch).
    """
    row = tl.program_id(0) * TILE[0]
    if TALLER is None or x.shape[2] < 2 * TALLER[0]:
        run_rows(x, weights, initial, active, extra, out, row, CELL, *TILE)
    elif row % TALLER[0] == 0:
        run_rows(x, weights, initial, active, extra, out, row, CELL, *TALLER)
