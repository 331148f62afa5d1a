"""Dropout with no stored mask.

`tl.rand(seed, offset)` is a function of its arguments alone. So the backward pass needs only the seed to drop the same
elements, whatever the block size or device.
"""

import numpy as np

import tilework as tw
import tilework.language as tl


@tw.jit
def drop(x, out, length, rate, seed, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < length
    kept = tl.rand(seed, offsets) >= rate
    tl.store(out + offsets, tl.where(kept, tl.load(x + offsets, inside) / (1 - rate), 0.0), inside)


def dropout(x, rate, seed, block=1024):
    x, out = np.ascontiguousarray(x), np.empty(x.shape, x.dtype)
    drop[(tw.cdiv(x.size, block),)](x, out, x.size, rate, seed, BLOCK=block)
    return out


def main():
    x, gradient = np.random.default_rng(0).uniform(1, 2, (2, 50_000)).astype(np.float32)
    y = dropout(x, 0.25, seed=42)
    kept = y != 0
    np.testing.assert_allclose(y[kept], x[kept] / 0.75, rtol=1e-6)
    np.testing.assert_allclose(kept.mean(), 0.75, atol=0.01)
    np.testing.assert_array_equal(dropout(gradient, 0.25, seed=42, block=300) != 0, kept)
    assert (dropout(x, 0.25, seed=43) != y).any()
    print(f"Dropout kept {kept.mean():.1%} of the elements, and the same ones of the gradient.")


if __name__ == "__main__":
    main()
