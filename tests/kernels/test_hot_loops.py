"""At every level of CPU and size of cache, the inner loops hold the intended instruction and spill no sum."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pytest

from graph_checks import optimized
from planned_steps import scheduled
from small_models import model_of, sample, trained_weights
from tilework.backends.cpu import llvm
from tilework.backends.cpu.backend import CpuBackend
from tilework.backends.cpu.lower import _Lowering, lower
from tilework.backends.cpu.targets import LEVELS, level_target
from tilework.compiler.codegen import Signature, generate_code
from tilework.graph.graph import Graph
from tilework.system.progress import silent

pytestmark = pytest.mark.skipif(os.environ.get("TILEWORK_DEVICE", "cpu") != "cpu", reason="these are the CPU's own")
FLOAT = r"vfmadd\d+ps|fmla"
POWER_OF_TWO = r"vpslld\s+\$23,|\bshl\s.*#23"
SPILL = r"%[xyz]mm\d+, -?\d*\(%r[sb]p\)$|\bst[rp]\s+q\d+,.*\[sp"
CACHES = [(32, 256), (32, 512), (48, 1280), (48, 2048)]  # the first two levels, in KB
IMAGE, PADS = [1, 64, 28, 28], "pads = [1, 1, 1, 1]"
MODELS = {
    "matmul": ("y = MatMul(x, w)", np.float32, ["n", 512], sample([512, 768])),
    "conv": (f"y = Conv<{PADS}, strides = [2, 2]>(x, w)", np.float32, IMAGE, sample([128, 64, 3, 3])),
    "winograd": (f"t = Sigmoid(x)  y = Conv<{PADS}>(t, w)", np.float32, IMAGE, sample([128, 64, 3, 3])),
    "attention": ("y = Attention(x, x, x)", np.float32, [1, 4, "n", 64], 0),
    "int8 matmul": ("y = MatMulInteger(x, w)", np.uint8, ["n", 512], trained_weights([512, 768], 30)),
    "int8 conv": (
        f"y = ConvInteger<{PADS}, strides = [2, 2]>(x, w)",
        np.uint8,
        IMAGE,
        trained_weights([64, 64, 3, 3], 30),
    ),
}


class Listing(CpuBackend):
    text = ""

    def compile_all(self, kernels, *_):
        self.text = "".join(llvm.assembly(lower(each.trace(), self.target).text, self.target) for each in kernels)
        return [b""] * len(kernels)


def listings(graph: Graph, level: str) -> Iterator[str]:
    """The assembly of an optimized graph, for each of `CACHES` that gives it other kernels."""
    targets = {}
    for first, second in CACHES:
        target = replace(level_target(level), l1_bytes=first << 10, l2_bytes=second << 10)
        launches = scheduled(graph, target).launches
        targets[tuple(Signature(each).key for each in launches)] = target, launches
    for target, launches in targets.values():
        generate_code(launches, listing := Listing(target), None, silent)
        yield listing.text


def spills(blocks: list[str]) -> list[str]:
    return [line for block in blocks for line in block.splitlines() if re.search(SPILL, line)]


def hot_blocks(assembly: str, instruction: str) -> list[str]:
    """The runs of straight code that are mostly products."""
    code = re.sub(r"^(\s+[.#/].*|\.Ltmp.*)\n", "", assembly, flags=re.MULTILINE)
    blocks = re.split(r"^\.LBB.*|^\s+(?:j\w+|b|b\.\w+|cbn?z)\s.*", code, flags=re.MULTILINE)
    # An exponential's polynomial is no product. It spills, but its many chains hide more latency than that costs.
    blocks = [x for x in blocks if not re.search(POWER_OF_TWO, x)]
    # The way that widens bytes is rare, and may spill.
    return [x for x in blocks if (count := len(re.findall(instruction, x))) >= 6 and 4 * count > x.count("\n")]


# Without a fused multiply-add or a dot instruction, speed is not a goal.
CASES = [
    (level, name) for level in LEVELS for name in MODELS if level != "sse4" and (level, name[:4]) != ("neon", "int8")
]


@pytest.mark.parametrize(("level", "name"), CASES)
def test_inner_loops_do_not_spill(level, name):
    (body, dtype, shape, w), target = MODELS[name], level_target(level)
    instruction = FLOAT if dtype == np.float32 else target.dot_instruction(target.activation_type, "int8").name
    for assembly in listings(optimized(model_of(body, {"x": (dtype, shape)}, w=w), target.activation_type), level):
        blocks = hot_blocks(assembly, instruction)
        assert blocks
        assert spills(blocks) == []


@pytest.mark.parametrize("level", ["avx2", "avx512-vnni"])
@pytest.mark.parametrize("name", ["matmul", "conv", "winograd"])
def test_few_passes_give_a_float_gemm_the_inner_loops_that_all_of_them_do(level, name, monkeypatch):
    def inner_loops() -> list[int]:
        return sorted(block.count("\n") for block in hot_blocks(llvm.assembly(module().text, target), FLOAT))

    def module():
        return lower(function, target)

    (body, dtype, shape, w), target = MODELS[name], level_target(level)
    graph = optimized(model_of(body, {"x": (dtype, shape)}, w=w), target.activation_type)
    function = Signature([x for x in scheduled(graph, target).launches if x.finishes_node][-1]).trace()
    assert module().text.startswith(llvm.FEW_PASSES)
    few = inner_loops()
    monkeypatch.setattr(_Lowering, "_is_gemm", lambda _: False)
    assert not module().text.startswith(llvm.FEW_PASSES)
    assert few
    assert all(a <= b for a, b in zip(few, inner_loops(), strict=True))


@pytest.mark.parametrize("name", ["attention", "int8 matmul", "short sums"])
def test_other_kernels_get_all_the_passes(name):
    short = "y = MatMul(x, w)", np.float32, [64, 4], sample([4, 64])
    (body, dtype, shape, w), target = MODELS.get(name, short), level_target("avx512-vnni")
    graph = optimized(model_of(body, {"x": (dtype, shape)}, w=w), target.activation_type)
    for launch in scheduled(graph, target).launches:
        assert not lower(Signature(launch).trace(), target).text.startswith(llvm.FEW_PASSES)
