import itertools

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl

pytestmark = pytest.mark.usefixtures("both_ways")


def test_loops_count_as_python_does():
    @tw.jit
    def kernel(out, start, stop, step):
        loops = [range(stop), range(start, stop, 3), range(start, stop, -2), range(start, stop, step)]
        for row, steps in enumerate([*loops, tl.range(start, stop, loop_unroll_factor=4)]):
            digest = 0
            for i in steps:
                digest = (digest * 31 + i + 100) % 1000003
            out.store([row], digest)

    for start, stop, step in itertools.product([-5, 0, 7], [-6, 0, 1, 10], [-3, 1, 4]):
        kernel[(1,)](out := np.zeros(5, np.int64), start, stop, step)
        loops = [range(stop), range(start, stop, 3), range(start, stop, -2), range(start, stop, step)]
        for row, steps in enumerate([*loops, range(start, stop)]):
            assert out[row] == sum((i + 100) * 31**power for power, i in enumerate(reversed(steps))) % 1000003


@pytest.mark.parametrize("side", [3, 40])
def test_carried_tiles_can_swap_rotate_and_transpose(side):
    @tw.jit
    def kernel(x, iterations, N: tl.constexpr):
        a, b, c, d = [x[i].load([0, 0], [N, N]) for i in tl.static_range(4)]
        for iteration in range(iterations):
            a, b, c, d = b, c, a + iteration, tl.trans(d)
            if iteration == 1:
                a, b = b, a
        for i, tile in enumerate([a, b, c, d]):
            x[i].store([0, 0], tile)

    for iterations in range(5):
        x = np.random.default_rng(0).integers(0, 99, (4, side, side), np.int32)
        a, b, c, d = x.copy()
        for iteration in range(iterations):
            a, b, c, d = b, c, a + iteration, d.T
            if iteration == 1:
                a, b = b, a
        kernel[(1,)](x, iterations, side)
        np.testing.assert_array_equal(x, [a, b, c, d])


@pytest.mark.parametrize("shape", [(1, 5), (1, 600), (40, 1)], ids=str)
def test_a_carried_tile_can_be_made_from_the_new_value_of_another(shape):
    @tw.jit
    def kernel(x, iterations, SHAPE: tl.constexpr):
        step, speed, place = [x[i].load([0, 0], SHAPE) for i in tl.static_range(3)]
        turned = step.T
        for _ in range(iterations):
            speed += step
            place += speed
            turned += speed.T
        for i, tile in enumerate([turned.T, speed, place]):
            x[i].store([0, 0], tile)

    x = np.random.default_rng(0).integers(0, 99, (3, *shape), np.int32)
    step, speed, place = x.copy()
    kernel[(1,)](x, 3, shape)
    np.testing.assert_array_equal(x, [3 * speed + 7 * step, speed + 3 * step, place + 3 * speed + 6 * step])


def test_a_python_number_takes_the_type_that_a_loop_gives_it():
    @tw.jit
    def kernel(x, out):
        total, seen = 0.1, False
        for row in range(x.shape[0]):
            total += x.load([row, 0], [4])
            seen = seen or row == 2
        out.store([0], total + seen)

    for rows in (0, 3):
        x = np.arange(4.0 * rows).reshape(rows, 4)
        kernel[(1,)](x, out := np.zeros(4))
        np.testing.assert_array_equal(out, sum(x, np.full(4, 0.1)) + (rows > 2))


def test_while_loops_agree_with_python():
    @tw.jit
    def collatz(n):
        steps, doubling = 0, 1
        while n > 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
            while doubling < steps:
                doubling *= 2
        return 1000 * steps + doubling

    @tw.jit
    def kernel(out):
        out.store([tl.program_id(0)], collatz(tl.program_id(0)))

    kernel[(30,)](out := np.zeros(30, np.int32))
    assert out.tolist() == list(map(collatz.__wrapped__, range(30)))


def test_a_loop_can_use_a_name_again_for_something_else():
    @tw.jit
    def kernel(x, out):
        at = x + 1
        first = tl.load(at)
        for row in range(2):
            at = out + row * 3 + tl.arange(0, 3)
            tl.store(at, first + row)

    kernel[(1,)](np.array([4, 5]), out := np.zeros(6))
    assert out.tolist() == [5, 5, 5, 6, 6, 6]


@tw.jit
def classify(n, limit=10):
    if n < 0:
        return -1
    if n % 2 == 0 and not n > limit:
        if n == 4:
            return 44
        n += 100
    elif 3 <= n < 7 or n == 13:
        n = n * 2 if n != 5 else 0
    return max(n, 2)


def test_branches_and_early_returns_agree_with_python():
    @tw.jit
    def kernel(out):
        me = tl.program_id(0)
        if me == 9:
            return
        out.store([me], classify(me - 2) + 1000 * classify(me, limit=3))

    kernel[(20,)](out := np.zeros(20, np.int64))
    python = classify.__wrapped__
    assert out.tolist() == [0 if me == 9 else python(me - 2) + 1000 * python(me, 3) for me in range(20)]


def test_calls_can_recurse_on_constants_and_take_kernels():
    @tw.jit
    def power(x, n):
        return x if n == 1 else x * power(x, n - 1)

    @tw.jit
    def both(x):
        return power(x, 2), power(x, 3)

    @tw.jit
    def kernel(x, FUNCTION: tl.constexpr):
        first, *rest = FUNCTION(x.load([0], [5]))
        x.store([0], first + sum(rest))

    kernel[(1,)](x := np.arange(5), both)
    assert x.tolist() == [n**2 + n**3 for n in range(5)]


@pytest.mark.parametrize("grid", [(5,), (3, 4), (2, 3, 5), (1, 1, 7), (4, 0, 2)], ids=str)
def test_every_point_of_a_grid_runs_once(grid):
    @tw.jit
    def kernel(out):
        at = [tl.program_id(axis) for axis in (0, 1, 2)]
        out.store(at, out.load(at) + tl.num_programs(0) + 10 * tl.num_programs(1) + 100 * tl.num_programs(2))

    kernel[grid](out := np.zeros((8, 8, 8), np.int32))
    (a, b, c), expected = (*grid, 1, 1)[:3], np.zeros_like(out)
    expected[:a, :b, :c] = a + 10 * b + 100 * c
    np.testing.assert_array_equal(out, expected)


def test_a_failed_check_reports_its_detail_and_the_next_launch_is_clean():
    @tw.jit
    def kernel(x):
        value = x.load([tl.program_id(0)])
        tl.check(value < 0, value)

    for detail in (0, 1, 2**40):
        with pytest.raises(tw.InputError, match=f"a check in kernel failed, reporting {detail}$"):
            kernel[(3,)](np.array([-1, detail, -1]))
        kernel[(3,)](np.array([-1, -1, -1]))
