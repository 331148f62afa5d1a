"""A model with a large arena, and a count of the large blocks that are allocated."""

import math
import threading

import numpy as np
import onnx
from numpy.testing import assert_allclose

from fault_cases import build, floats

MB = 1 << 20
SMALL, LARGE = 8, 8 << 10  # rows
A, B = floats(1, 256), floats(256, 1)


def wide_inside() -> onnx.ModelProto:
    """Its arena takes 1 MB for every 1024 rows."""
    return build("(float[n,1] x) => (float[n,1] y) { wide = MatMul(x, a) y = MatMul(wide, b) }", a=A, b=B)


def check_wide(model, rows: int) -> None:
    x = np.linspace(1, 2, rows, dtype=np.float32)[:, None]
    assert_allclose(model.run({"x": x})["y"], x @ (A @ B), 1e-3)


class Ledger:
    """Counts only blocks of 1 MB or more."""

    def __init__(self) -> None:
        self.held = self.peak = self.count = 0
        self.cap, self._lock = math.inf, threading.RLock()

    def add(self, size: int) -> None:
        if size >= MB:
            with self._lock:
                self.held, self.count = self.held + size, self.count + 1
                self.peak = max(self.peak, self.held)

    def remove(self, size: int) -> None:
        if size >= MB:
            with self._lock:
                self.held -= size
