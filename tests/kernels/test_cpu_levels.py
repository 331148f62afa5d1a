"""The kernels whose tiles and instructions depend on the CPU, at each level that this machine can run."""

import numpy as np
import pytest

from integer_cases import WEIGHTS, check_conv, check_matmul
from random_graphs import check_random_graph
from small_models import assert_matches, compiled, sample, softmax
from tilework import DeviceError
from tilework.backends.cpu.targets import LEVELS, host_target
from tilework.engine import assembly


def runnable(level: str) -> bool:
    try:
        host_target(level)
    except DeviceError:
        return False
    return True


@pytest.fixture(params=list(filter(runnable, LEVELS)))
def target(request, monkeypatch):
    monkeypatch.setenv("TILEWORK_DEVICE", "cpu")
    monkeypatch.setenv("TILEWORK_CPU", request.param)
    return host_target(request.param)


@pytest.fixture
def byte_paths(monkeypatch, tmp_path) -> list[tuple[bool, bool]]:
    """For each 8-bit product that is planned: whether it adds pairs in 16 bits, and whether it has a residual."""
    paths, fuse = [], assembly.fuse

    def watched(graph, target):
        steps, *storage = fuse(graph, target)
        products = [step.arguments for step in steps if "residual" in step.arguments]
        paths.extend((each["T"].pairs_fit, each["residual"] is not None) for each in products)
        return steps, *storage

    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))  # a cached plan would not be planned
    monkeypatch.setattr(assembly, "fuse", watched)
    return paths


@pytest.mark.parametrize("kind", WEIGHTS)
def test_int8_products_are_exact_on_the_path_that_their_weights_allow(target, byte_paths, kind):
    check_matmul(WEIGHTS[kind]([131, 16]))
    check_conv(WEIGHTS[kind]([32, 22, 3, 3]), groups=2)
    paths = {"small": (True, False), "trained": (True, True)} if target.byte_dot == "pairs" else {}
    assert byte_paths == [paths.get(kind, (False, False))] * 2


def test_pairs_on_either_side_of_saturation(target):
    """255 * 128 fits in 16 bits, and 255 * 129 does not."""
    w = np.zeros((64, 40), np.int8)
    w[:2, :8] = np.transpose([(64, 64), (64, 65), (127, 1), (127, 2), (-128, 0), (-128, -1), (-128, -128), (127, -128)])
    w[62:, 39] = 127
    check_matmul(w)


def test_attention(target):
    inputs = {"q": (np.float32, [1, 2, "m", 12]), "k": (np.float32, [1, 2, "n", 12]), "v": (np.float32, [1, 2, "n", 7])}
    model = compiled("y = Attention<scale = 0.5>(q, k, v)", inputs)
    for m, n in [(1, 1), (35, 900)]:
        q, k, v = sample([1, 2, m, 12]), sample([1, 2, n, 12], seed=1), sample([1, 2, n, 7])
        expected = softmax(0.5 * q.astype(np.float64) @ k.swapaxes(-1, -2)) @ v
        assert_matches(model.run({"q": q, "k": k, "v": v})["y"], expected)


def test_random_graphs(target):
    for seed in range(3):
        check_random_graph(1000 * target.vector_bytes + 10 * len(target.features) + seed)
