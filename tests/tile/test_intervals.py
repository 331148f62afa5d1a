import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tilework.core import scalar
from tilework.tile import ir
from tilework.tile.intervals import interval

ends = st.integers(-9, 9) | st.integers(-(2**63), 2**63 - 1)
ranges = st.lists(ends, min_size=3, max_size=3).map(sorted)


@given(st.sampled_from(["add", "sub", "mul", "div", "rem", "minimum", "maximum"]), ranges, ranges)
def test_an_interval_holds_every_result(op, a, b):
    low, high = interval(ir.Elementwise(op, tuple(ir.Variable(ir.TileType(ir.INDEX), (x[0], x[2])) for x in (a, b))))
    results = scalar.compute(op, np.array(a, np.int64)[:, None], np.array(b, np.int64))
    assert low <= int(results.min()) <= int(results.max()) <= high
