"""Symbolic sizes against Python's integers."""

import operator

from hypothesis import given
from hypothesis import strategies as st

from tilework.core import symbolic

BINARY = [(op, op) for op in (operator.add, operator.sub, operator.mul)]
BINARY += [(symbolic.minimum, min), (symbolic.maximum, max)]


@given(st.integers(0, 50), st.integers(0, 50), st.data())
def test_any_expression_evaluates_as_integers_do_and_within_its_bounds(m, n, data):
    known = [(symbolic.symbol("m"), m), (symbolic.symbol("n"), n), (1, 1), (-3, -3)]
    for _ in range(5):
        (a, a_value), (b, b_value) = (known[data.draw(st.integers(0, len(known) - 1))] for _ in range(2))
        on_sizes, on_integers = data.draw(st.sampled_from(BINARY))
        size, value = on_sizes(a, b), on_integers(a_value, b_value)
        divisor = data.draw(st.integers(1, 6))
        known.append((size // divisor, value // divisor))
    for size, value in known:
        low, high = symbolic.bounds(size)
        assert low <= symbolic.evaluate(size, {"m": m, "n": n}) == value <= high
