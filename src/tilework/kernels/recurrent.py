"""RNN, GRU and LSTM. One program takes a few rows of the batch through every step, with their states in scratch."""

import tilework.language as tl
from tilework.language import Array, Tile, constexpr
from tilework.language.arrays import Index
from tilework.language.jit import jit
from tilework.language.math import scalar_op

_ROWS_AHEAD = 24


@jit
def product(state: Array, weights: Array, column: Index, BLOCK: constexpr) -> Tile:
    total = tl.zeros([state.shape[0], BLOCK], weights.dtype)
    panel, place = column // weights.shape[2], 0 if weights.shape[2] == BLOCK else column % weights.shape[2]
    for k in range(state.shape[1]):
        if state.shape[0] > 1:
            weights.prefetch([panel, k + _ROWS_AHEAD, place])
        total += state.load([0, k], [state.shape[0], 1]) * weights.load([panel, k, place], [1, BLOCK])
    return total


@jit
def some_rows(
    x: Array, weights: Array, initial: Array, active: Array, extra: Array | None, out: Array,
    row: Tile, CELL: constexpr, ROWS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    tile = [ROWS, BLOCK]
    gates, width, count = x.shape[1], x.shape[3], initial.shape[0]
    states = tl.scratch([2, count, ROWS, width], x.dtype)  # of even and of odd steps
    reset = tl.scratch([ROWS, width], x.dtype) if CELL.resets_first else None
    for each in tl.static_range(count):
        for column in range(0, width, BLOCK):
            states.store([0, each, 0, column], initial.load([each, row, column], tile))
    for time in range(x.shape[0]):
        old, new, changes = states[time % 2], states[1 - time % 2], active.load([time, row, 0], [ROWS, 1])
        if reset is not None:
            for column in range(0, width, BLOCK):
                share, recalled = x.load([time, 1, row, column], tile), product(old[0], weights[1], column, BLOCK)
                reset.store([0, column], CELL.reset(scalar_op, share, recalled) * old.load([0, 0, column], tile))
        sources = [old[0], old[0], old[0] if reset is None else reset, old[0]]
        for column in range(0, width, BLOCK):
            products = [product(sources[gate], weights[gate], column, BLOCK) for gate in tl.static_range(gates)]
            shares = [x.load([time, gate, row, column], tile) for gate in tl.static_range(gates)]
            before = [old.load([each, 0, column], tile) for each in tl.static_range(count)]
            rest = (
                [] if extra is None else [extra.load([n, column], [1, BLOCK]) for n in tl.static_range(extra.shape[0])]
            )
            after = CELL.step(scalar_op, shares, products, rest, before)
            for each in tl.static_range(count):
                state = tl.where(changes, after[each], before[each])
                new.store([each, 0, column], state)
                out.store([time, each, row, column], state)


@jit
def recurrence(
    x: Array, weights: Array, initial: Array, active: Array, extra: Array | None, out: Array,
    CELL: constexpr, TILE: constexpr, TALLER: constexpr,
) -> None:  # fmt: skip
    """x is [time, gate, batch, width], and the weights are panels: [gate, panel, width, the columns of `TILE`].

    A batch that turns out to be large goes by the `TALLER` tile, if there is one, whose rows share their weights.
    """
    row = tl.program_id(0) * TILE[0]
    if TALLER is None or x.shape[2] < 2 * TALLER[0]:
        some_rows(x, weights, initial, active, extra, out, row, CELL, *TILE)
    elif row % TALLER[0] == 0:
        some_rows(x, weights, initial, active, extra, out, row, CELL, *TALLER)
