"""A compile collects garbage rarely, and leaves the collector as the program has set it."""

import gc
import os

import pytest

import tilework as tw
from tilework.api.garbage import rare_collections


@pytest.fixture(autouse=True)
def own_thresholds():
    before = gc.get_threshold()
    gc.set_threshold(900, 9, 8)
    yield
    gc.set_threshold(*before)


def test_the_last_of_overlapping_compiles_restores_the_threshold():
    first, second = rare_collections(), rare_collections()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert gc.get_threshold()[0] > 900
    second.__exit__(None, None, None)
    assert gc.get_threshold() == (900, 9, 8)


def test_a_failed_compile_restores_it():
    with pytest.raises(tw.ModelError):
        tw.compile(b"not a model")
    assert gc.get_threshold() == (900, 9, 8)


def test_the_programs_own_choice_stands():
    with rare_collections():
        gc.set_threshold(0)
    with rare_collections():
        assert gc.get_threshold()[0] == 0
    assert gc.get_threshold()[0] == 0


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_child_that_is_forked_during_a_compile_collects_as_usual():
    with rare_collections():
        if not (child := os.fork()):
            os._exit(gc.get_threshold() != (900, 9, 8))
    assert os.waitpid(child, 0)[1] == 0
