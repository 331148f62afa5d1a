import numpy as np
import pytest

from tilework.graph.distance import distance


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("result", "truth", "expected"),
    [
        ([3, 9], [3, 4], 1),
        ([1, -2], [0, 0], 2),
        ([1e308], [-1e308], 2),
        ([1e300], [1e-300], np.inf),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], 0),
        ([np.nan], [1], np.inf),
        ([1, 1], [1], np.inf),
        ([], [], 0),
    ],
)
def test_the_distance_at_the_extremes(result, truth, expected):
    assert distance(np.array(result), np.array(truth)) == pytest.approx(expected)
