"""The interpreter checks what compiled code takes on trust."""

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl
from kernel_checks import packed_product


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("TILEWORK_INTERPRET", "1")


def test_a_broken_promise_to_stay_inside_names_the_index_and_the_line():
    @tw.jit
    def kernel(x, at):
        x.store([0], x.load([at], [4], inside=True))

    kernel[(1,)](np.zeros(10), 6)
    with pytest.raises(tw.InputError, match=r"(?s)index 10 was promised .* axis of 10.*x\.load\(\[at\]"):
        kernel[(1,)](np.zeros(10), 7)


@pytest.mark.parametrize("access", [tl.load, lambda at: tl.store(at, 0), lambda at: tl.atomic_add(at, 1)])
def test_an_access_out_of_bounds_names_the_array_index_program_and_line(access):
    @tw.jit
    def kernel(data, out, shift):
        result = access(data + shift + tl.program_id(0) * 4 + tl.arange(0, 4))
        if result is not None:
            out.store([0], result)

    kernel[(2,)](np.zeros(10), np.zeros(4), 2)
    for shift, message in [(3, r"index 10 .* at \[3\] of the tile, in program \(1, 0, 0\)"), (-1, "index -1 ")]:
        with pytest.raises(tw.InputError, match=message) as caught:
            kernel[(2,)](np.zeros(10), np.zeros(4), shift)
        assert "out of bounds for 'data', which spans 10 elements" in str(caught.value)
        assert "result = access(data + shift" in str(caught.value)


def test_pairs_that_were_promised_to_fit_are_checked():
    a, b = np.full((1, 4), 255, np.uint8), np.array([[64], [64], [-128], [0]], np.int8)
    assert packed_product(a, b, (1, 1, 1), pairs_fit=True) == 0
    b[1] = 65
    with pytest.raises(tw.InputError, match="promised to fit in int16"):
        packed_product(a, b, (1, 1, 1), pairs_fit=True)


def test_scratch_that_this_program_has_not_written_reads_as_nan():
    @tw.jit
    def kernel(out):
        pad = tl.scratch([1], tl.float32)
        out.store([tl.program_id(0)], pad.load([0]))
        pad.store([0], 1.0)

    kernel[(2,)](out := np.zeros(2, np.float32))
    assert np.isnan(out).all()
