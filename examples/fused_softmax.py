"""Softmax over rows, in one pass over memory.

NumPy makes five passes, each through a temporary array. Here a program loads its row once, and the maximum, the
exponentials and their sum never leave the cache.
"""

import numpy as np

import tilework as tw
import tilework.language as tl


@tw.jit
def softmax_rows(x, out, x_stride, out_stride, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    # What lies past the row's end reads as minus infinity, which changes neither the maximum nor the sum.
    values = tl.load(x + row * x_stride + columns, inside, other=-float("inf"))
    weights = tl.exp(values - tl.max(values, axis=0))
    tl.store(out + row * out_stride + columns, weights * (1.0 / tl.sum(weights, axis=0)), inside)


def softmax(x, out=None):
    """`x` is a matrix whose rows are contiguous."""
    out = np.empty(x.shape, x.dtype) if out is None else out
    rows, width = x.shape
    # Rounding the block up lets many widths share one compiled kernel.
    strides = [each.strides[0] // each.itemsize for each in (x, out)]
    softmax_rows[(rows,)](x, out, *strides, width, BLOCK=tw.next_power_of_2(width))
    return out


def main():
    x = np.random.default_rng(0).normal(0, 5, (150, 800)).astype(np.float32)[:, :781]
    weights = np.exp(x - x.max(axis=1, keepdims=True), dtype=np.float64)
    np.testing.assert_allclose(softmax(x), weights / weights.sum(axis=1, keepdims=True), rtol=1e-5)
    print(f"Softmax of {x.shape} is right, and takes {tw.testing.do_bench(lambda: softmax(x), 5, 20):.3f} ms.")


if __name__ == "__main__":
    main()
