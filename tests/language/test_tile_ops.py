"""Operations that move or combine elements: transposes, broadcasts, reductions and `dot`."""

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl
from kernel_checks import check_dot, check_packed_dot

pytestmark = pytest.mark.usefixtures("both_ways")


@pytest.mark.parametrize("shape", [(1, 7), (4, 4), (8, 8), (16, 16), (5, 19), (50, 33)], ids=str)
def test_transposes_and_broadcasts(shape):
    @tw.jit
    def kernel(x, turned, outer, SHAPE: tl.constexpr):
        tile = x.load([0, 0], SHAPE)
        turned.store([0, 0], tl.trans(tile + 1))
        outer.store([0, 0], x.load([0, 0], [SHAPE[1]])[:, None] * tl.trans(x.load([0, 0], [SHAPE[0], 1])))

    x = np.random.default_rng(0).integers(-99, 99, shape).astype(np.float32)
    turned, outer = np.zeros((2, *shape[::-1]), np.float32)
    kernel[(1,)](x, turned, outer, shape)
    np.testing.assert_array_equal(turned, x.T + 1)
    np.testing.assert_array_equal(outer, np.outer(x[0], x[:, 0]))


@tw.jit
def reduce_every_way(x, out, SHAPE: tl.constexpr):
    tile = x.load([0, 0, 0], SHAPE)
    for row, reduction in enumerate([tl.sum, tl.max, tl.min]):
        for column, axis in enumerate([0, 1, -1, None]):
            out[row][column].store([0, 0, 0], reduction(tile, axis, keep_dims=True), inside=True)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(tl.float32, (2, 3, 19)), (tl.float32, (5, 9, 70)), (tl.int8, (3, 2, 5)), (tl.uint8, (3, 40, 33)),
     (tl.int64, (2, 1, 16)), (tl.int1, (2, 3, 21)), (tl.float16, (2, 2, 11))],
    ids=str,
)  # fmt: skip
def test_reductions_along_each_axis(dtype, shape):
    x = np.random.default_rng(0).integers(*((0, 2) if dtype == tl.int1 else (-128, 128)), shape).astype(dtype)
    with_nan = x.copy()
    with_nan[-1, -1, -2] = np.nan if dtype.kind == "f" else 0
    for values in (x, with_nan, np.minimum(x, x.dtype.type(-1 if dtype.kind in "if" else 1))):
        out = np.zeros((3, 4, *shape))
        reduce_every_way[(1,)](values, out, shape)
        for row, reduction in enumerate([np.sum, np.max, np.min]):
            for column, axis in enumerate([0, 1, -1, None]):
                expected = reduction(values.astype(np.float64), axis, keepdims=True)
                np.testing.assert_array_equal(out[row, column][tuple(map(slice, expected.shape))], expected)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (6, 1, 16), (5, 3, 19), (4, 100, 8), (64, 32, 64), (37, 5, 70)], ids=str)
def test_float_dot_of_any_tile(sizes):
    check_dot(tl.float32, sizes)


@pytest.mark.parametrize("sizes", [(3, 4, 17), (35, 6, 33)], ids=str)
@pytest.mark.parametrize("dtype", [tl.float16, tl.float64, tl.int8, tl.uint8, tl.int32, tl.int64], ids=str)
def test_dot_of_other_types(dtype, sizes):
    check_dot(dtype, sizes)


@pytest.mark.parametrize(("sizes", "pairs_fit"), [((4, 1, 17), False), ((2, 2, 19), True), ((33, 3, 32), False)])
def test_packed_dot_is_exact_for_every_mix_of_signs(sizes, pairs_fit):
    check_packed_dot(sizes, pairs_fit)


def test_an_operand_of_a_dot_that_was_skipped_is_still_right_afterwards():
    @tw.jit
    def kernel(out, wanted):
        ramp = (tl.arange(0, 40)[:, None] + tl.arange(0, 40)).to(tl.float32)
        if wanted:
            out[0].store([0, 0], ramp @ ramp)
        out[1].store([0, 0], ramp)

    ramp = np.add.outer(np.arange(40.0), np.arange(40.0))
    for wanted in (False, True):
        kernel[(1,)](out := np.zeros((2, 40, 40), np.float32), wanted)
        np.testing.assert_array_equal(out, [ramp @ ramp * wanted, ramp])


def test_a_dot_of_int64_can_bound_a_loop():
    @tw.jit
    def kernel(x, out):
        row = x.load([0], [3])
        for i in range(tl.sum(row[None, :] @ row[:, None])):
            out.store([i], 1)

    kernel[(1,)](np.array([1, 2, 1]), out := np.zeros(8, np.int32))
    assert out.tolist() == [1] * 6 + [0] * 2


def test_a_long_chain_of_operations_compiles():
    @tw.jit
    def kernel(x):
        tile = x.load([0], [1000])
        for step in tl.static_range(400):
            tile = tile * 3 ^ step
        x.store([0], tile)

    x = expected = np.arange(1000, dtype=np.int32)
    for step in range(400):
        expected = expected * 3 ^ step
    kernel[(1,)](x)
    np.testing.assert_array_equal(x, expected)
