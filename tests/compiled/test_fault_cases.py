import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fault_cases
import model_cases
import tilework as tw

CASES = fault_cases.CASES | model_cases.CASES


@pytest.mark.parametrize("name", CASES)
def test_fault_case(name):
    model, feeds, expected = CASES[name]()
    for found, wanted in zip(tw.compile(model).run(feeds).values(), expected, strict=True):
        if found.dtype == "float16" and name in model_cases.CASES:
            assert_allclose(found, wanted, 1e-2, 1e-2, strict=True)
        elif found.dtype.kind == "f":
            assert_allclose(found, wanted, 1e-4, 1e-5, strict=True)
        else:
            assert_array_equal(found, wanted, strict=True)
