import numpy as np
import pytest

import tilework as tw
import tilework.language as tl

pytestmark = pytest.mark.usefixtures("both_ways")
TILES = [(1, 1), (3, 5), (4, 16), (2, 37), (40, 70)]
CORNERS = [(0, 0), (2, 3), (-1, -2), (7, 30), (-39, -69), (9, 41), (10**12, 0), (0, -(10**12)), (2**63 - 2, 2**63 - 2)]


@tw.jit
def read_window(x, out, row, column, SHAPE: tl.constexpr):
    out.store([0, 0], x.load([row, column], SHAPE, fill=7))


@tw.jit
def write_window(x, out, row, column, SHAPE: tl.constexpr):
    out.store([row, column], x.load([0, 0], SHAPE))


def overlap(array_shape, corner, tile_shape):
    """Where a tile and an array meet, as slices of each."""
    spans = [(max(at, 0), min(at + n, size), at) for at, n, size in zip(corner, tile_shape, array_shape, strict=True)]
    if any(start >= stop for start, stop, _ in spans):
        return (slice(0), slice(0)), (slice(0), slice(0))
    return tuple(slice(a, b) for a, b, _ in spans), tuple(slice(a - at, b - at) for a, b, at in spans)


def views(whole):
    return [whole[1:10, 2:43], whole[:18:2, 1::2], whole[8::-1, 40::-1], whole.T[:9], whole[:0], whole[:, :0]]


@pytest.mark.parametrize("shape", TILES, ids=str)
@pytest.mark.parametrize("dtype", [tl.int8, tl.float32], ids=str)
def test_loads_are_clipped_and_filled(shape, dtype):
    whole = np.random.default_rng(0).integers(10, 100, (20, 83)).astype(dtype)
    for x in [*views(whole), np.broadcast_to(whole[0], (9, 83))]:
        for corner in CORNERS:
            out, expected = np.zeros(shape, dtype), np.full(shape, 7, dtype)
            read_window[(1,)](x, out, *corner, shape)
            in_array, in_tile = overlap(x.shape, corner, shape)
            expected[in_tile] = x[in_array]
            np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("shape", TILES, ids=str)
@pytest.mark.parametrize("dtype", [tl.int16, tl.float64], ids=str)
def test_stores_touch_only_what_is_inside(shape, dtype):
    tile = np.random.default_rng(0).integers(10, 100, shape).astype(dtype)
    for view in range(6):
        for corner in CORNERS:
            whole, expected = np.ones((2, 20, 83), dtype)
            write_window[(1,)](tile, views(whole)[view], *corner, shape)
            in_array, in_tile = overlap(views(whole)[view].shape, corner, shape)
            views(expected)[view][in_array] = tile[in_tile]
            np.testing.assert_array_equal(whole, expected)


@pytest.mark.parametrize("count", [5, 16, 600])
@pytest.mark.parametrize("index_type", [tl.int8, tl.uint8, tl.int64], ids=str)
def test_gathers_of_elements_and_rows(count, index_type):
    @tw.jit
    def kernel(x, indices, elements, rows, fill, COUNT: tl.constexpr):
        at = indices.load([0], [COUNT])
        elements.store([0], x.load([at, at], fill=fill))
        rows.store([0, 0], x.load([at[:, None], 0], [COUNT, 16], fill=-1))

    rng = np.random.default_rng(count)
    x, indices = rng.random((20, 20), np.float32), rng.integers(-4, 24, count).astype(index_type)
    elements, rows = np.zeros(count, np.float32), np.zeros((count, 16), np.float32)
    kernel[(1,)](x, indices, elements, rows, 2.5, count)
    inside = (indices >= 0) & (indices < 20)
    np.testing.assert_array_equal(elements, np.where(inside, x[indices % 20, indices % 20], 2.5))
    np.testing.assert_array_equal(rows, np.where(inside[:, None], x[indices % 20, :16], -1))


def test_scatter_leaves_out_indices_that_are_outside():
    @tw.jit
    def kernel(indices, out):
        out.store([indices.load([0], [30])], tl.arange(1, 31))

    indices, out = np.random.default_rng(0).permutation(30) - 5, np.zeros(40, np.int32)
    kernel[(1,)](indices, out[10:30])
    expected, inside = np.zeros_like(out), (indices >= 0) & (indices < 20)
    expected[10 + indices[inside]] = np.arange(1, 31)[inside]
    np.testing.assert_array_equal(out, expected)


def test_indices_that_wrap_around_are_still_checked():
    @tw.jit
    def kernel(x, out, at):
        out.store([0], x.load([at + tl.arange(0, 5) * 2**62], fill=-1))

    kernel[(1,)](np.arange(10, 20), out := np.zeros(5, np.int64), 1)
    assert out.tolist() == [11, -1, -1, -1, 11]


def test_a_padded_row_of_scratch_reads_as_the_fill():
    @tw.jit
    def kernel(x, out, row):
        pad = tl.scratch([4, 16], x.dtype)
        pad.store([0, 0], x.load([0, 0], [4, 16]))
        out.store([0, 0], pad.load([row, 0], [6, 16], fill=-2.5))

    x = np.arange(64, dtype=np.float32).reshape(4, 16)
    kernel[(1,)](x, out := np.zeros((6, 16), np.float32), -1)
    np.testing.assert_array_equal(out, np.pad(x, [(1, 1), (0, 0)], constant_values=-2.5))


@pytest.mark.parametrize("length", [20, 100, 2000])
def test_a_tile_is_read_whole_before_it_is_written_over(length):
    @tw.jit
    def shift(source, destination, N: tl.constexpr):
        destination.store([1], source.load([0], [N]) + 1)

    for source in (slice(None), slice(None, None, -1), slice(3, None)):
        x = np.arange(length + 3, dtype=np.int32) * 5
        expected = x.copy()
        expected[1 : length + 1] = x[source][:length] + 1
        shift[(1,)](x[source], x, length)
        np.testing.assert_array_equal(x, expected)


def test_a_load_keeps_the_value_from_before_a_later_store():
    @tw.jit
    def swap(a, b):
        x, y = a.load([0], [700]), b.load([0], [700])
        a.store([0], y)
        b.store([0], x)

    a, b = np.arange(700), -np.arange(700)
    swap[(1,)](a, b)
    np.testing.assert_array_equal([a, b], [-np.arange(700), np.arange(700)])


def test_parts_of_arrays_and_arrays_of_no_axes():
    @tw.jit
    def kernel(x, scale, out, i):
        x.prefetch([10**9, -5, 0])
        out[i].store([0], x[i][1].load([0], [4], fill=9) * scale.load([]))
        out[0].store([0], x[i + 5].load([0, 0], [4], fill=9))

    x, out = np.arange(24).reshape(2, 3, 4), np.zeros((2, 4), np.int64)
    kernel[(1,)](x, np.array(2), out, 1)
    np.testing.assert_array_equal(out, [[9] * 4, 2 * x[1, 1]])


def test_each_program_has_scratch_of_its_own():
    @tw.jit
    def kernel(out):
        pad, me = tl.scratch([50], tl.int32), tl.program_id(0)
        pad.store([0], tl.arange(0, 50) + me)
        out.store([me, 0], pad.load([49 - tl.arange(0, 50)]))

    kernel[(300,)](out := np.zeros((300, 50), np.int32))
    np.testing.assert_array_equal(out, np.arange(300)[:, None] + np.arange(50)[::-1])
