"""Large results take the memory of those that their caller dropped, and of no others."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name
from numpy.testing import assert_array_equal

import tilework as tw
from fault_cases import build

LARGE = 1 << 16  # elements


@pytest.fixture
def model():
    return tw.compile(build("(float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Abs(x) }"), device="cpu")


def negated(model, value, size=LARGE):
    return model.run({"x": np.full(size, value, np.float32)})["y"]


def test_a_result_that_grows_takes_the_memory_of_the_last(model):
    negated(model, 1, LARGE - 200)
    address = negated(model, 1).ctypes.data
    other = np.ones(LARGE * 9 // 8 + 18, np.float32)  # it would get that memory from the C library
    for size in range(LARGE, LARGE + 1000, 200):
        y = negated(model, size, size)
        assert (y.ctypes.data, get_handler_name(y), y.flags.owndata) == (address, "tilework", True)
        assert_array_equal(y, -size)
        del y
    assert get_handler_name() == get_handler_name(other) == get_handler_name(negated(model, 1, 10)) != "tilework"


def test_memory_that_anything_still_sees_is_not_reused(model):
    kept = [negated(model, 1), negated(model, 2)[5:], memoryview(negated(model, 3)), np.from_dlpack(negated(model, 4))]
    for size in (LARGE, 3 * LARGE, 40 * LARGE, LARGE):
        assert_array_equal(negated(model, 9, size), -9)
    for value, each in enumerate(kept, 1):
        assert_array_equal(each, -value)


def test_a_result_outlives_its_model_and_can_be_resized():
    model = tw.compile(build("(float[n] x) => (float[n] y) { y = Neg(x) }"), device="cpu")
    y = negated(model, 1)
    del model
    gc.collect()
    y.resize(3 * LARGE, refcheck=False)
    assert_array_equal(y, np.repeat([-1, 0, 0], LARGE))
    y.resize(5, refcheck=False)
    assert y.tolist() == [-1] * 5


def test_threads_may_drop_each_others_results(model):
    with ThreadPoolExecutor(4) as threads:
        for value, y in enumerate(threads.map(lambda value: negated(model, value), range(200))):
            assert_array_equal(y, -value)
