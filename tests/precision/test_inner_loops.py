"""At every level of CPU, 16-bit weights are widened inside the product's loop, and nothing spills there."""

import re
from dataclasses import replace

import pytest

from small_models import model_of
from tilework.backends.cpu.targets import level_target
from tilework.core.precision import Precision
from tilework.engine.assembly import compile_graph
from tilework.importer import import_model

from ..kernels.test_hot_loops import FLOAT, MODELS, SPILL, Listing, hot_blocks

WIDENING = {"f16": r"vcvtph2ps|fcvtl", "bf16": r"vpslld|vpunpck|shll"}


@pytest.mark.parametrize("level", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize(("name", "precision"), [("matmul", "f16"), ("conv", "bf16"), ("winograd", "f16")])
def test_weights_are_widened_in_registers(level, name, precision):
    (body, dtype, shape, w), listing = MODELS[name], Listing(level_target(level))
    graph = import_model(model_of(body, {"x": (dtype, shape)}, w=w))
    compile_graph(replace(graph, precision=Precision(precision)), listing)
    blocks = hot_blocks(listing.text, FLOAT)
    assert any(re.search(WIDENING[precision], block) for block in blocks)
    assert [line for block in blocks for line in block.splitlines() if re.search(SPILL, line)] == []
