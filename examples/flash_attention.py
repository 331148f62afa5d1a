"""Attention that never stores the matrix of scores, after FlashAttention (Dao and others, 2022).

A program takes a block of queries and walks over the keys. It keeps each query's greatest score so far, and the sums
that are relative to it. When a later block holds a greater score, those sums are scaled down to match.
"""

import numpy as np

import tilework as tw
import tilework.language as tl


@tw.jit
def attend(q, k, v, out, length, scale, DEPTH: tl.constexpr, BLOCK: tl.constexpr, CAUSAL: tl.constexpr):
    first, head = tl.program_id(0) * BLOCK, tl.program_id(1)
    # A descriptor lays axes over a pointer, and clips each block at their ends.
    q, k, v, out = [
        tl.make_tensor_descriptor(x + head * length * DEPTH, [length, DEPTH], [DEPTH, 1], [BLOCK, DEPTH])
        for x in (q, k, v, out)
    ]
    queries = q.load([first, 0]) * scale
    rows = first + tl.arange(0, BLOCK)[:, None]
    peak, total = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    result = tl.zeros([BLOCK, DEPTH], tl.float32)
    for start in range(0, min(first + BLOCK, length) if CAUSAL else length, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        visible = columns <= tl.minimum(rows, length - 1) if CAUSAL else columns < length
        scores = tl.where(visible, tl.dot(queries, k.load([start, 0]).T), -float("inf"))
        highest = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp(scores - highest[:, None]), tl.exp(peak - highest)
        total = total * decay + tl.sum(weights, axis=1)
        result = tl.dot(weights, v.load([start, 0]), result * decay[:, None])
        peak = highest
    out.store([first, 0], result / total[:, None])


def attention(q, k, v, causal=False, block=32):
    """All are contiguous, of shape (heads, length, depth)."""
    (heads, length, depth), out = q.shape, np.empty_like(q)
    attend[tw.cdiv(length, block), heads](q, k, v, out, length, depth**-0.5, depth, block, causal)
    return out


def main():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 75, 40), np.float32)
    for causal in (False, True):
        weights = np.exp(q.astype(np.float64) @ k.swapaxes(1, 2) / 40**0.5)
        weights = np.tril(weights) if causal else weights
        expected = weights / weights.sum(axis=2, keepdims=True) @ v
        np.testing.assert_allclose(attention(q, k, v, causal), expected, atol=1e-5)
    print("Attention is right, causal or not.")


if __name__ == "__main__":
    main()
