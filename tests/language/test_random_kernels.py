import pytest

from random_kernels import check_random_kernel


@pytest.mark.parametrize("seed", range(20))
def test_compiled_code_agrees_with_the_interpreter(seed, tmp_path):
    check_random_kernel(seed, tmp_path)
