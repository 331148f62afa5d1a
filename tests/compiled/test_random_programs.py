import pytest

from random_programs import check_random_program


@pytest.mark.parametrize("seed", range(1, 10))  # ONNX Runtime cannot run the model of seed 0
def test_random_program(seed):
    assert check_random_program(seed) > 0


@pytest.mark.parametrize("seed", [0, *range(10, 30)])
def test_random_program_in_the_evaluator(seed):
    check_random_program(seed, compiles=False)


def test_a_prediction_whose_slices_cannot_all_be_as_long_as_speculated_still_compiles():
    assert check_random_program(1094) > 0
