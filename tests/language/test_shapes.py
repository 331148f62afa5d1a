"""Slices and the other operations that move a tile's elements."""

import numpy as np
import pytest

import tilework.language as tl
from kernel_checks import results_of

pytestmark = pytest.mark.usefixtures("both_ways")


def numbered(*shape):
    return np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape).astype(np.float32)


@pytest.mark.parametrize("shape", [(3, 4, 6), (5, 6, 40)], ids=str)
def test_slices_are_numpys(shape):
    def slices(x):
        return [x[1], x[-1, 2, 3], x[:, 1:3], x[..., ::-2], x[None, :2, ..., None, 5], x[::2, -3:, 1:99], x[1:][1:, 0]]

    for actual, expected in zip(results_of(slices, x := numbered(*shape)), slices(x), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("n", [3, 50])
def test_shape_operations(n):
    def moved(x, y):
        shapes = [x.reshape(n, 4), tl.view(x, [2, 1, 2 * n]), tl.ravel(x), tl.expand_dims(x, (0, -1)), tl.flip(x, 0)]
        joined = [tl.join(x, y), *tl.split(tl.join(x, y)), tl.interleave(x, y), tl.cat(x, y), x[tl.program_id(0) + 1]]
        gathered = tl.gather(x, y.to(tl.int32)[:, :2] % n, 1)
        return [*shapes, *joined, tl.join(x, y).permute(2, 0, 1), gathered, *tl.broadcast(x[0], x[:, :1])]

    x, y = numbered(2, 4, n)
    shapes = [x.reshape(n, 4), x.reshape(2, 1, -1), x.ravel(), x[None, ..., None], x[::-1]]
    joined = [np.stack([x, y], -1), x, y, np.stack([x, y], -1).reshape(4, -1), np.concatenate([x, y]), x[1]]
    gathered = np.take_along_axis(x, y.astype(int)[:, :2] % n, 1)
    wanted = [*shapes, *joined, np.stack([x, y]), gathered, *np.broadcast_arrays(x[0], x[:, :1])]
    for actual, expected in zip(results_of(moved, x, y), wanted, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_dot_takes_a_batch_and_half_accumulators():
    def products(a, b):
        halves = a[0].to(tl.float16), b[0].to(tl.float16)
        return [tl.dot(a, b, allow_tf32=True), tl.dot(*halves, tl.dot(*halves, out_dtype=tl.float16))]

    a, b = numbered(3, 4, 5) % 7, numbered(3, 5, 6) % 7
    batched, doubled = results_of(products, a, b)
    np.testing.assert_array_equal(batched, a @ b, strict=True)
    np.testing.assert_array_equal(doubled, np.float16(2 * a[0] @ b[0]), strict=True)
