"""At every level of CPU and size of cache, the product's loop widens 16-bit weights, and spills nothing."""

import re
from dataclasses import replace

import pytest

from small_models import model_of
from tilework.core import dtypes
from tilework.core.options import Precision
from tilework.graph.passes import optimize
from tilework.importer import import_model

from ..kernels.test_hot_loops import FLOAT, MODELS, hot_blocks, listings, spills

WIDENING = {"f16": r"vcvtph2ps|fcvtl", "bf16": r"vpslld|vpunpck|shll"}


@pytest.mark.parametrize("level", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize(
    ("name", "precision"),
    [("matmul", "f16"), ("matmul", "bf16"), ("conv", "f16"), ("conv", "bf16"), ("winograd", "f16")],
)
def test_weights_are_widened_in_registers(level, name, precision):
    body, dtype, shape, w = MODELS[name]
    graph = replace(import_model(model_of(body, {"x": (dtype, shape)}, w=w)), precision=Precision(precision))
    for assembly in listings(optimize(graph, activations=dtypes.uint8), level):
        blocks = hot_blocks(assembly, FLOAT)
        assert any(re.search(WIDENING[precision], block) for block in blocks)
        assert spills(blocks) == []
