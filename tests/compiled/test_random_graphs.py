import pytest

from random_graphs import check_random_graph


@pytest.mark.parametrize("seed", range(200))
def test_random_graph(seed):
    check_random_graph(seed)
