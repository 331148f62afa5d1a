"""How much of a GPU's memory a model holds, counted at the driver."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilework as tw
from fault_cases import build
from tilework.core.errors import ErrorCode
from tilework.executor.contexts import PERIOD
from working_memory import MB, Ledger

pytestmark = pytest.mark.toolchain


def test_buffers_are_freed_before_they_grow_and_after_small_requests(gpu, monkeypatch):
    ledger, sizes, adapter = Ledger(), {}, gpu._adapter
    allocate, free = adapter.allocate, adapter.free

    def allocating(size):
        if ledger.held + size > ledger.cap:
            raise tw.DeviceError("out of memory", ErrorCode.OUT_OF_DEVICE_MEMORY)
        sizes[handle := allocate(size)] = size
        ledger.add(size)
        return handle

    def check(rows):
        x = np.arange(rows * 1024, dtype=np.float32).reshape(rows, 1024)
        assert_array_equal(model.run({"x": x})["y"], -x[-1])

    monkeypatch.setattr(adapter, "allocate", allocating)
    monkeypatch.setattr(adapter, "free", lambda handle: (ledger.remove(sizes.pop(handle)), free(handle)))
    model = tw.compile(build("(float[n,1024] x) => (y) { row = Gather(x, last) y = Neg(row) }", last=np.int64(-1)))
    check(512)
    check(1024)
    assert ledger.peak == 4 * MB
    ledger.cap = 5 * MB
    for rows in [1025, 1] * 4:
        check(rows)
    assert ledger.count == 3
    for _ in range(2 * PERIOD + 2):
        check(1)
    assert ledger.held == 0
