"""Liger Kernel and flash-linear-attention, imported unchanged after `install`, against PyTorch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SUPPORT = Path(__file__).parents[1] / "support"
LIGER = [
    "rms_norm",
    "layer_norm",
    "swiglu",
    "geglu",
    "softmax",
    "cross_entropy",
    "kl_div",
    "tvd",
    "fused_add_rms_norm",
    "rope",
]


@pytest.fixture(scope="module")
def outcomes():
    """The checks run in a process of their own, since PyTorch remembers whether it has found a `triton`."""
    done = subprocess.run([sys.executable, "-m", "triton_libraries"], capture_output=True, text=True, cwd=SUPPORT)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [*LIGER, "gated_linear_attention"])
def test_forward_and_backward_match_pytorch(outcomes, name, dtype):
    errors = outcomes[f"{name} {dtype}"]
    assert len(errors) >= 2  # the result, and a gradient
    assert all(error < {"float32": 1e-5, "bfloat16": 2e-2}[dtype] for error in errors), errors
