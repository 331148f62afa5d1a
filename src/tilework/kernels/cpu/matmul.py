"""Matrix multiplication of floats: a GEMM microkernel over weights that are packed in panels."""

import tilework.language as tl
from tilework.kernels.cpu.prefetch import prefetch_next_panel, prefetch_results
from tilework.kernels.scores import any_nonfinite
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit


@jit
def matmul(
    x: Array,
    panels: Array,
    wanted: Array | None,
    out: Array,
    row_blocks: Index,
    ROWS: constexpr,
    COLUMNS: constexpr,
    UNROLL: constexpr,
    PREFETCH: constexpr,
    ONE_ROW_PANELS: constexpr,
    PACKED: constexpr,
) -> None:
    """One register tile of `x @ w`: `ROWS` rows of `x` by one panel of `COLUMNS` columns of `w`.

    `x` is [batch, rows, depth], `panels` [batch, panel, depth, COLUMNS] and `out` [batch, rows, all columns].
    The grid is (tiles in a block of rows, panels, batch * row_blocks). Rows vary fastest, so a panel stays in cache.
    `UNROLL` divides the depth. `PACKED` is as for `tl.dot`. `ONE_ROW_PANELS` is 0 unless `x` may have few rows. Then a
    last tile may be shorter, and if `x` turns out to have one row, a program takes so many panels.
    `wanted` is None or [rows]. A tile may give zeros if its rows are all finite, and none of them is wanted.
    """
    batch, block, panel = tl.program_id(2) // row_blocks, tl.program_id(2) % row_blocks, tl.program_id(1)
    row = (block * tl.num_programs(0) + tl.program_id(0)) * ROWS
    if row >= x.shape[1]:
        return
    if ONE_ROW_PANELS and x.shape[1] == 1:
        if panel % ONE_ROW_PANELS == 0:
            one_row(x[batch], panels[batch], out[batch], panel, ONE_ROW_PANELS, COLUMNS)
        return
    depth: Index = x.shape[2]
    if wanted is not None and not tl.max(wanted.load([row], [ROWS])):
        depth = tl.where(any_nonfinite(x[batch], row, ROWS, 4 * COLUMNS), depth, 0)
    operands = x[batch], panels[batch], row, panel, depth, COLUMNS, UNROLL, PREFETCH, PACKED
    prefetch_results(out, [batch, row, panel * COLUMNS], 1, [ROWS, COLUMNS], 16)
    short: tl.constexpr = ROWS * 2 // 3
    if ONE_ROW_PANELS and short and x.shape[1] - row <= short:
        # Few rows are left. Their sums go through scratch, so that there is one copy of the epilogue.
        sums = tl.scratch([short, COLUMNS], x.dtype)
        sums.store([0, 0], register_tile(*operands, short))
        acc = sums.load([0, 0], [ROWS, COLUMNS])
    else:
        acc = register_tile(*operands, ROWS)
    out.store([batch, row, panel * COLUMNS], acc)


@jit
def register_tile(
    x: Array, panels: Array, row: Tile, panel: Tile, depth: Index,
    COLUMNS: constexpr, UNROLL: constexpr, PREFETCH: constexpr, PACKED: constexpr, ROWS: constexpr,
) -> Tile:  # fmt: skip
    """The microkernel: `ROWS` rows of `x`, from `row` on, times one panel."""
    # Rows past the end repeat the last one, so that the loop needs no mask. The store leaves them out.
    rows = tl.minimum(row + tl.arange(0, ROWS)[:, None], x.shape[0] - 1)
    acc = tl.zeros([ROWS, COLUMNS], x.dtype)
    for step in range(depth // UNROLL):
        k = step * UNROLL
        prefetch_next_panel(panels, panel, k, UNROLL, PREFETCH)
        a = x.load([rows, k], [ROWS, UNROLL], inside=True)
        b = panels[panel].load([k, 0], [UNROLL, COLUMNS], inside=True)
        acc = tl.dot(a, b, acc, packed=PACKED)
    return acc


@jit
def one_row(x: Array, panels: Array, out: Array, first: Tile, PANELS: constexpr, COLUMNS: constexpr) -> None:
    """Multiply a single row by several panels at once (a GEMV), so that there are sums enough for the multipliers.

    Each sum takes its terms in order, as in a register tile, and so has the same bits.
    """
    places = tl.arange(0, PANELS * COLUMNS)[None, :]
    panel, column = tl.minimum(first + places // COLUMNS, panels.shape[0] - 1), places % COLUMNS
    acc = tl.zeros(places.shape, x.dtype)
    for k in range(x.shape[1]):
        acc = tl.dot(x.load([0, k], [1, 1], inside=True), panels.load([panel, k, column], inside=True), acc)
    sums = tl.scratch(places.shape, x.dtype)  # so that a loop can store them, with one copy of the epilogue
    sums.store([0, 0], acc)
    for start in range(0, PANELS * COLUMNS, COLUMNS):
        out.store([0, first * COLUMNS + start], sums.load([0, start], [1, COLUMNS], inside=True))
