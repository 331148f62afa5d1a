"""Layers share kernels: matmuls that differ only in their sizes, and the ends of residual blocks."""

import os

import numpy as np
import pytest

import tilework as tw
from graph_checks import optimized
from peer_checks import make
from planned_steps import scheduled
from small_models import assert_matches, sample
from tilework.backends.cpu.targets import level_target
from tilework.compiler import pipeline

pytestmark = pytest.mark.skipif(os.environ.get("TILEWORK_DEVICE", "cpu") != "cpu", reason="this is the CPU's own")
SIZES = [(37, 256, 48), (50, 320, 35), (24, 264, 96), (13, 288, 48)]  # rows, depth, width


@pytest.fixture
def binaries(monkeypatch, tmp_path) -> list:
    """The number of the binary that each matmul calls."""
    found, generate_code = [], pipeline.generate_code

    def watched(launches, *arguments):
        code = generate_code(launches, *arguments)
        found.extend(call.binary for call, x in zip(code.entries, launches, strict=True) if "panels" in x.arguments)
        return code

    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    monkeypatch.setattr(pipeline, "generate_code", watched)
    return found


@pytest.mark.parametrize(
    ("operator", "data", "weights", "shares"),
    [("MatMul", np.float32, np.float32, True), ("MatMulInteger", np.uint8, np.int8, False)],
)
def test_layers_of_other_sizes_share_a_kernel_unless_they_are_int8(binaries, tmp_path, operator, data, weights, shares):
    feeds = {f"x{at}": sample([rows, depth], data, at) for at, (rows, depth, _) in enumerate(SIZES)}
    constants = {f"w{at}": sample([depth, width], weights, at) for at, (_, depth, width) in enumerate(SIZES)}
    model = make("  ".join(f"y{at} = {operator}(x{at}, w{at})" for at in range(len(SIZES))), feeds, constants, 21)
    for at, node in enumerate(model.graph.node):
        node.name = f"layer{at}"
    pins = tmp_path / "pins.py"  # one register tile for all, on any processor
    pins.write_text(
        "import tilework as tw\n"
        "BINDINGS = [tw.Binding(f'layer{at}', 'cpu.matmul', config={'ROWS': 3, 'COLUMNS': 16}) for at in range(4)]\n"
    )
    for x, w, y in zip(
        feeds.values(), constants.values(), tw.compile(model, plugins=[pins]).run(feeds).values(), strict=True
    ):
        assert_matches(y, x.astype(np.float64) @ w, y.dtype)
    assert len(binaries) == len(SIZES)
    assert (len(set(binaries)) < len(SIZES)) == shares


@pytest.mark.parametrize("operands", ["branch, shortcut", "shortcut, branch"])
def test_the_deeper_branch_of_a_residual_block_takes_the_sum_as_its_epilogue(operands):
    body = f"""[first] a = MatMul(x, u)  b = Relu(a)  [last] branch = MatMul(b, v)
        [projection] shortcut = MatMul(x, w)  [sum] y = Add({operands})"""
    feeds, weights = {"x": sample([9, 24])}, {name: sample([24, 24], seed=at + 1) for at, name in enumerate("uvw")}
    model = make(body, feeds, weights, 21)
    launches = scheduled(optimized(model), level_target("avx2")).launches
    assert [launch.origin for launch in launches if "sum" in launch.origin] == [("last", "sum")]
    x, u, v, w = (each.astype(np.float64) for each in (feeds["x"], *weights.values()))
    assert_matches(tw.compile(model).run(feeds)["y"], np.maximum(x @ u, 0) @ v + x @ w, np.float32)


def test_a_shortcut_takes_the_sum_after_a_norm_that_could_not():
    body = """a = Conv(x, u)  b = Conv(a, v)  branch = InstanceNormalization(b, gain, gain)
        [projection] shortcut = Conv(x, w)  [sum] t = Add(branch, shortcut)  y = Conv(t, u)"""
    weights = {name: sample([16, 16, 1, 1], seed=at + 1) for at, name in enumerate("uvw")} | {"gain": sample([16])}
    launches = scheduled(
        optimized(make(body, {"x": sample([1, 16, 12, 12])}, weights, 21)), level_target("avx2")
    ).launches
    assert ["projection" in launch.origin for launch in launches if "sum" in launch.origin] == [True]
