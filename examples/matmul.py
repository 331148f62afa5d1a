"""Matrix multiplication: Triton's way with autotuning, then the way that a CPU is fastest."""

import numpy as np

import tilework as tw
import tilework.language as tl

SIZES = [(64, 64, 32), (128, 128, 64), (128, 256, 128)]  # a GPU skips those that its shared memory cannot hold


# The first launch for each `key` times every configuration. The times are kept in the disk cache.
@tw.autotune([tw.Config({"ROWS": m, "COLUMNS": n, "DEPTH": k}) for m, n, k in SIZES], key=["m", "n", "k"])
@tw.jit
def matmul_by_pointer(
    a, b, c, m, n, k, a_row, a_column, b_row, b_column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    """Each program makes one block of `c`. The last four scalars are strides; one that is 1 gives vector loads."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    steps = tl.arange(0, DEPTH)
    a_block = a + rows * a_row + steps[None, :] * a_column
    b_block = b + steps[:, None] * b_row + columns * b_column
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, k, DEPTH):
        left = steps < k - start
        total = tl.dot(
            tl.load(a_block, (rows < m) & left[None, :]), tl.load(b_block, left[:, None] & (columns < n)), total
        )
        a_block += DEPTH * a_column
        b_block += DEPTH * b_row
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c, strides = np.empty((m, n), a.dtype), [stride // x.itemsize for x in (a, b) for stride in x.strides]
    matmul_by_pointer[lambda meta: (tw.cdiv(m, meta["ROWS"]), tw.cdiv(n, meta["COLUMNS"]))](a, b, c, m, n, k, *strides)
    return c


@tw.jit
def pack(b, panels, COLUMNS: tl.constexpr):
    """Copy eight rows of `b` into narrow panels, each of which can then be read as one stream."""
    row = tl.program_id(0) * 8
    for panel in range(panels.shape[0]):
        panels[panel].store([row, 0], b.load([row, panel * COLUMNS], [8, COLUMNS]))


@tw.jit
def matmul_by_array(a, panels, c, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """One program makes a tile so small that it stays in registers for the whole sum: 6 by 16 fills 12 of AVX2's 16.

    Axis 0 of the grid varies fastest. So a panel stays in cache while it meets a group of rows, and that group stays
    while it meets every panel.
    """
    row, panel = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * ROWS, tl.program_id(1)
    if row >= a.shape[0]:
        return
    # Rows past the end repeat the last one. Then every index is inside, and the loop needs no check.
    rows = tl.minimum(row + tl.arange(0, ROWS)[:, None], a.shape[0] - 1)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for k in tl.range(a.shape[1], loop_unroll_factor=4):
        weights = panels.load([k + panel * a.shape[1], 0], [1, COLUMNS], inside=True)
        total = tl.dot(a.load([rows, k], [ROWS, 1], inside=True), weights, total)
    c.store([row, panel * COLUMNS], total)


def packed_matmul(a, b, rows=6, columns=16, group=8):
    (m, k), n = a.shape, b.shape[1]
    panels, c = np.empty((tw.cdiv(n, columns), k, columns), b.dtype), np.empty((m, n), a.dtype)
    pack[(tw.cdiv(k, 8),)](b, panels, columns)
    matmul_by_array[group, len(panels), tw.cdiv(m, rows * group)](a, panels.reshape(-1, columns), c, rows, columns)
    return c


def main():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((70, 131), np.float32), rng.standard_normal((131, 90), np.float32)
    for function in (matmul, packed_matmul):
        np.testing.assert_allclose(function(a, b), a.astype(np.float64) @ b, atol=1e-4)
    print("Both products are right. The tuner chose", matmul_by_pointer.best_config.kwargs)


if __name__ == "__main__":
    main()
