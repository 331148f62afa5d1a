import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from fault_cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_fault_case(name):
    model, feeds, expected = CASES[name]()
    for found, wanted in zip(tw.compile(model).run(feeds).values(), expected, strict=True):
        if found.dtype.kind == "f":
            assert_allclose(found, wanted, 1e-4, 1e-5, strict=True)
        else:
            assert_array_equal(found, wanted, strict=True)
