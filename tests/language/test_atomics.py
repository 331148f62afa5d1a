import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilework as tw
import tilework.language as tl

pytestmark = pytest.mark.usefixtures("both_ways")
UPDATES = {tl.atomic_add: np.add, tl.atomic_max: np.maximum, tl.atomic_min: np.minimum}
BITWISE = {tl.atomic_and: np.bitwise_and, tl.atomic_or: np.bitwise_or, tl.atomic_xor: np.bitwise_xor}


@pytest.mark.parametrize("dtype", [tl.int8, tl.uint32, tl.int64, tl.float16, tl.float32, tl.float64], ids=str)
def test_colliding_updates_all_count(dtype):
    @tw.jit
    def kernel(out, slots, values, n, FUNCTIONS: tl.constexpr):
        at = tl.program_id(0) * 20 + tl.arange(0, 20)
        for row, function in enumerate(FUNCTIONS):
            function(out + row * 8 + tl.load(slots + at), tl.load(values + at), at < n, sem="relaxed")

    rng, updates = np.random.default_rng(0), UPDATES | (BITWISE if dtype.kind != "f" else {})
    slots, values = rng.integers(0, 7, 600), rng.integers(-9, 9, 600).astype(dtype)
    out, expected = np.full((2, len(updates), 8), 3, dtype)
    kernel[(30,)](out, slots, values, 590, tuple(updates))
    for row, function in zip(expected, updates.values(), strict=True):
        function.at(row, slots[:590], values[:590])
    np.testing.assert_array_equal(out, expected)


def test_each_update_sees_a_different_old_value():
    @tw.jit
    def kernel(counters, tickets):
        me, at = tl.program_id(0), tl.arange(0, 6)
        tl.store(tickets + me * 7 + at, tl.atomic_add(counters + at * 0, 1, mask=at < 5))
        tl.store(tickets + me * 7 + 6, tl.atomic_xchg(counters + 1, me + 1))

    counters, tickets = np.zeros(2, np.int32), np.full((200, 7), -1, np.int32)
    kernel[(200,)](counters, tickets)
    assert sorted(tickets[:, :5].flat) == list(range(1000))
    assert not tickets[:, 5].any()
    assert sorted([*tickets[:, 6], counters[1]]) == list(range(201))


@pytest.mark.parametrize("dtype", [tl.int16, tl.float32, tl.uint64], ids=str)
def test_compare_and_swap_writes_only_over_what_it_expects(dtype):
    @tw.jit
    def kernel(x, old):
        at = tl.arange(0, 5)
        tl.store(old + at, tl.atomic_cas(x + at, at, 10 + at) + tl.load(x + at, volatile=True))

    kernel[(1,)](x := np.array([0, 9, 2, 3, 0, 5], dtype), old := np.zeros(5, dtype))
    assert (x.tolist(), old.tolist()) == ([10, 9, 12, 13, 0, 5], [10, 18, 14, 16, 0])


def test_a_lock_orders_plain_loads_and_stores():
    @tw.jit
    def kernel(lock, totals):
        at = totals + tl.arange(0, 70)
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        before = tl.load(at)
        tl.store(at, before + 1)
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0)

    kernel[(500,)](np.zeros(1, np.int32), totals := np.zeros(70, np.float32))
    assert (totals == 500).all()


@pytest.mark.usefixtures("both_ways")
def test_bfloat16_atomics():
    @tw.jit
    def kernel(x, held):
        at, me = tl.arange(0, 4), tl.program_id(0)
        tl.atomic_add(x + at // 2, 1.0, at < 3)  # two of them meet in one element
        tl.atomic_max(x + 2, me - 50.0)
        tl.atomic_min(x + 3, 0.5 - me)
        tl.store(held + me, tl.atomic_add(x + 4, 2.0))
        tl.atomic_xchg(x + 5, 1.5)
        tl.atomic_cas(x + 6, 3.0, tl.load(x + 7, volatile=True))

    x, held = np.array([0, 7, -99, 9, 0, 0, 3, -2], bfloat16), np.zeros(40)
    kernel[(40,)](x, held)
    assert x.tolist() == [80, 47, -11, -38.5, 80, 1.5, -2, -2]
    assert sorted(held) == list(range(0, 80, 2))
