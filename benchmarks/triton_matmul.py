"""A plain Triton matrix product, tuned over a few tiles: the peer that a Triton user would write."""

import torch
import triton
import triton.language as tl

# Rows, columns, bytes of depth, warps and stages.
TILES = ((128, 256, 128, 8, 3), (128, 128, 128, 8, 4), (128, 128, 64, 4, 4), (64, 64, 128, 4, 4), (32, 32, 128, 2, 4))
CONFIGS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH_BYTES": depth}, num_warps=warps, num_stages=stages)
    for rows, columns, depth, warps, stages in TILES
]


@triton.autotune(CONFIGS, key=["m", "n", "k", "ITEM_BYTES"])
@triton.jit
def _product(
    x, w, out, m, n, k, ITEM_BYTES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH_BYTES: tl.constexpr
):
    DEPTH: tl.constexpr = DEPTH_BYTES // ITEM_BYTES
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    SUM: tl.constexpr = tl.int32 if ITEM_BYTES == 1 else tl.float32
    acc = tl.zeros((ROWS, COLUMNS), SUM)
    for start in range(0, k, DEPTH):
        at = start + tl.arange(0, DEPTH)
        a = tl.load(x + rows * k + at[None, :], mask=(rows < m) & (at[None, :] < k), other=0)
        b = tl.load(w + columns * k + at[:, None], mask=(columns < n) & (at[:, None] < k), other=0)
        acc = tl.dot(a, b, acc, input_precision="ieee", out_dtype=SUM)
    tl.store(out + rows * n + columns, acc.to(out.dtype.element_ty), mask=(rows < m) & (columns < n))


def matmul(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The summed axis is contiguous in both."""
    (m, k), n = x.shape, weights.shape[1]
    out = torch.empty((m, n), dtype=torch.int32 if x.dtype == torch.int8 else x.dtype, device=x.device)

    def grid(tile: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(m, tile["ROWS"]), triton.cdiv(n, tile["COLUMNS"])

    _product[grid](x, weights, out, m, n, k, ITEM_BYTES=x.element_size())
    return out
