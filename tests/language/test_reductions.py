"""Reductions with positions or a user's function, scans and sorting."""

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl
from kernel_checks import results_of

pytestmark = pytest.mark.usefixtures("both_ways")
shapes = pytest.mark.parametrize("shape", [(1, 8), (5, 3), (40, 19)], ids=str)


def check(function, arrays, wanted):
    for number, (actual, expected) in enumerate(zip(results_of(function, *arrays), wanted, strict=True)):
        np.testing.assert_array_equal(actual, expected, str(number))


def sample(shape, dtype=np.int32):
    """With many ties, and a NaN if the type has one."""
    x = np.random.default_rng(0).integers(-9, 9, shape).astype(dtype)
    x[-1, -2] = np.nan if x.dtype.kind == "f" else 9
    return x


@shapes
def test_positions_of_extremes(shape):
    def positions(x):
        rightmost = tl.argmax(x, 1, tie_break_left=False)
        return [tl.argmax(x, 1), x.argmin(0, keep_dims=True), tl.argmin(x, None), rightmost, *tl.max(x, 0, True)]

    x = sample(shape, np.float32)
    rightmost = shape[1] - 1 - x[:, ::-1].argmax(1)
    check(positions, [x], [x.argmax(1), x.argmin(0, keepdims=True), x.argmin(), rightmost, x.max(0), x.argmax(0)])


@tw.jit
def farther(value, count, other, other_count):
    """Written for scalars, with branches."""
    if abs(value) > abs(other):
        return value, count
    if abs(value) == abs(other):
        other_count += count
    return other, other_count


@shapes
def test_reductions_with_a_function(shape):
    def reduced(x):
        value, count = tl.reduce((x, tl.full(x.shape, 1, tl.int32)), 1, farther)
        return [abs(value), count, tl.xor_sum(x, 0, keep_dims=True), tl.reduce(x, None, tl.add), tl.reduce_or(x, 1)]

    x = sample(shape)
    peak = abs(x).max(1)
    xors = np.bitwise_xor.reduce(x, 0, keepdims=True)
    check(reduced, [x], [peak, (abs(x) == peak[:, None]).sum(1), xors, x.sum(), np.bitwise_or.reduce(x, 1)])


@tw.jit
def compose(a, b, next_a, next_b):
    """x -> a * x + b, then the next: associative, but not commutative."""
    return a * next_a, b * next_a + next_b


@shapes
def test_scans(shape):
    def scanned(x):
        recurrences = [tl.associative_scan((x | 1, x), 1, compose, reverse)[1] for reverse in (False, True)]
        return [tl.cumsum(x, 1), x.cumsum(0, reverse=True), tl.cumprod(x | 1, -1), tl.cumsum(x > 0, 1), *recurrences]

    def recurrence(x):
        states = [np.zeros_like(x[:, 0])]
        for column in x.T:
            states.append(states[-1] * (column | 1) + column)
        return np.transpose(states[1:])

    x = sample(shape)
    sums = [x.cumsum(1), x[::-1].cumsum(0)[::-1], (x | 1).cumprod(1, np.int32), (x > 0).cumsum(1)]
    check(scanned, [x], [*sums, recurrence(x), recurrence(x[:, ::-1])[:, ::-1]])


@shapes
def test_sorting_and_counting(shape):
    def ordered(x):
        counts = tl.histogram(x.to(tl.int8), 7, mask=x != 2)
        return [tl.sort(x), tl.sort(x, 0, descending=True), tl.topk(x, 2), counts]

    x = sample(shape, np.float32)
    counts = [(np.nan_to_num(x) == n).sum() * (n != 2) for n in range(7)]
    check(ordered, [x], [np.sort(x), np.sort(x, 0)[::-1], np.sort(x)[:, :-3:-1], counts])


def test_softmax_runs_along_the_first_axis_unless_told():
    x = np.random.default_rng(0).normal(0, 30, (4, 9)).astype(np.float32)
    for axis, actual in enumerate(results_of(lambda x: [tl.softmax(x), tl.softmax(x, 1)], x)):
        weights = np.exp(x - x.max(axis, keepdims=True), dtype=np.float64)
        np.testing.assert_allclose(actual, weights / weights.sum(axis, keepdims=True), rtol=1e-6, atol=1e-38)


@shapes
def test_products_widen_narrow_types_unless_told_not_to(shape):
    def products(x):
        return [tl.prod(x, 1), x.prod(0, keep_dims=True), tl.prod(x, dtype=tl.int8)]

    x = sample(shape, np.int8) | 1  # odd, so that no product wraps to 0
    wanted = [x.prod(1, np.int32), x.prod(0, np.int32, keepdims=True), x.prod(dtype=np.int8)]
    check(products, [x], wanted)
