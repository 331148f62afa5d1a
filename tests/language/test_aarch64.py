"""Code for aarch64, run under QEMU."""

import numpy as np
import pytest

import tilework.language as tl
from emulated_aarch64 import EmulatedBackend
from integer_cases import WEIGHTS, check_conv, check_matmul
from kernel_checks import check_casts, check_dot, check_exact_ops, check_packed_dot
from random_kernels import check_random_kernel
from small_models import assert_matches, compiled, sample, softmax
from tilework.backends.cpu import backend

pytestmark = pytest.mark.toolchain
both_levels = pytest.mark.parametrize("emulated", ["neon", "neon-dot"], indirect=True)


@pytest.fixture(autouse=True)
def emulated(request, monkeypatch, tmp_path):
    emulated = EmulatedBackend(level := getattr(request, "param", "neon"), tmp_path)
    monkeypatch.setenv("TILEWORK_DEVICE", "cpu")
    monkeypatch.setenv("TILEWORK_CPU", level)
    monkeypatch.setattr(backend, "open_backend", lambda: emulated)
    yield
    assert emulated.memory[:64].any(), "nothing ran on the emulator"


@pytest.mark.parametrize("dtype", [tl.int8, tl.uint32, tl.int64, tl.float16, tl.float32], ids=str)
def test_operations_and_casts(dtype):
    check_exact_ops(dtype, (6,), without="rem" * (dtype.kind == "f"))  # which is the C library's
    check_casts(dtype, (6,))


def test_float_dot():
    check_dot(tl.float32, (37, 5, 30))


@both_levels
def test_packed_dot():
    check_packed_dot((4, 2, 9), pairs_fit=False)


@both_levels
def test_int8_models():
    weights = WEIGHTS["trained"]
    check_matmul(weights([67, 19]))
    check_conv(weights([8, 6, 3, 3]), groups=2)


def test_attention_model():
    inputs = {"q": (np.float32, [1, 2, "m", 12]), "k": (np.float32, [1, 2, "n", 12]), "v": (np.float32, [1, 2, "n", 7])}
    q, k, v = sample([1, 2, 35, 12]), sample([1, 2, 50, 12], seed=1), sample([1, 2, 50, 7])
    result = compiled("y = Attention<scale = 0.5>(q, k, v)", inputs).run({"q": q, "k": k, "v": v})["y"]
    assert_matches(result, softmax(0.5 * q.astype(np.float64) @ k.swapaxes(-1, -2)) @ v)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_random_kernels(seed, tmp_path):
    check_random_kernel(seed, tmp_path)
