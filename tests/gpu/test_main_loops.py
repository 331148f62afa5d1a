"""The machine code that benchmarks/gpu_code.py counts stays within its targets."""

import runpy
from pathlib import Path

import pytest

import toolchains
from machine_code import compile_for

pytestmark = pytest.mark.toolchain
BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "gpu_code.py"


def test_the_main_loops_of_the_benchmark_meet_their_targets():
    toolchains.require("nvdisasm")
    benchmark = runpy.run_path(str(BENCHMARK))
    targets = benchmark["TARGETS"] | {"attention_f16": benchmark["ATTENTION_TARGET"] * 3.93}  # Triton 3.9's figure
    for name, problem in benchmark["problems"]().items():
        counts = benchmark["count"](compile_for("sm_80", benchmark["source_of"](problem).text))
        assert (counts.ratio <= targets[name], counts.spills) == (True, 0), (name, counts)
