"""Ways of writing a Triton kernel that could fall off the fast path: a wide program id, and many unrolled loads.

Times are processor time on one core. Those of the matmul are the least of rounds in which the rivals take turns.
"""

import functools
import os
import tempfile
import time

import numpy as np
import torch

import tilework as tw
import tilework.language as tl

SIZE, ROUNDS = 1024, 15
TILE = {"ROWS": 128, "COLUMNS": 256, "DEPTH": 128, "GROUP": 4}


@tw.jit
def grouped_matmul(
    a,
    b,
    c,
    m,
    n,
    k,
    ID: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
):
    """Programs run down groups of block rows. Rows and columns past the edge wrap around, and need no mask."""
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    number = tl.program_id(0).to(ID)
    row, column = tl.swizzle2d(number // across, number % across, down, across, GROUP)
    rows, columns, steps = (
        row * ROWS + tl.arange(0, ROWS),
        column * COLUMNS + tl.arange(0, COLUMNS),
        tl.arange(0, DEPTH),
    )
    left = a + (rows % m)[:, None] * k + steps[None, :]
    right = b + steps[:, None] * n + (columns % n)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, k, DEPTH):
        inside = steps < k - start
        total = tl.dot(tl.load(left, inside[None, :]), tl.load(right, inside[:, None]), total)
        left += DEPTH
        right += DEPTH * n
    tl.store(c + rows[:, None] * n + columns[None, :], total, (rows[:, None] < m) & (columns[None, :] < n))


@tw.jit
def max_pool(image, out, where, height, width, SIDE: tl.constexpr):
    """A 3 x 3 pool with stride 2, which also finds where each maximum is."""
    rows, columns = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    best, place = tl.full((SIDE, SIDE), -1.0, tl.float32), tl.zeros((SIDE, SIDE), tl.int64)
    for tap in tl.static_range(9):
        y, x = 2 * rows + tap // 3 - 1, 2 * columns + tap % 3 - 1
        seen = tl.load(image + y * width + x, (y >= 0) & (y < height) & (x >= 0) & (x < width), -1.0)
        place = tl.where(seen > best, y * width + x, place)
        best = tl.where(seen > best, seen, best)
    tl.store(out + rows * SIDE + columns, best)
    tl.store(where + rows * SIDE + columns, place)


def time_matmul() -> None:
    a, b, c = torch.randn(SIZE, SIZE), torch.randn(SIZE, SIZE), torch.empty(SIZE, SIZE)
    launch = grouped_matmul[(tw.cdiv(SIZE, TILE["ROWS"]) * tw.cdiv(SIZE, TILE["COLUMNS"]),)]
    variants = {
        f"{kind} program ids": functools.partial(launch, a, b, c, SIZE, SIZE, SIZE, kind, **TILE)
        for kind in (tl.int32, tl.int64)
    }
    variants["PyTorch"] = functools.partial(torch.mm, a, b, out=c)
    least, expected = dict.fromkeys(variants, np.inf), a[::97].double() @ b.double()
    for _ in range(ROUNDS):
        for name, run in variants.items():
            c.zero_()
            start = time.process_time()
            run()
            least[name] = min(least[name], time.process_time() - start)
            np.testing.assert_allclose(c[::97], expected, atol=1e-3)
    for name, seconds in least.items():
        print(f"grouped matmul, {SIZE} cubed, {name}: {seconds * 1e3:.1f} ms")


def time_compile() -> None:
    for side in (8, 16, 32):
        image, out = torch.rand(2 * side, 2 * side), torch.empty(side, side)
        start = time.process_time()
        max_pool[(1,)](image, out, np.empty((side, side), np.int64), 2 * side, 2 * side, side)
        spent = time.process_time() - start
        assert torch.equal(out, torch.nn.functional.max_pool2d(image[None], 3, 2, 1)[0])
        print(f"compiling nine unrolled loads of {side} x {side}: {spent:.1f} s")


if __name__ == "__main__":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWORK_CACHE"] = cache
        time_matmul()
        time_compile()
