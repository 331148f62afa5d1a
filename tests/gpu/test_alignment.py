"""What alignment analysis proves is true: each claim is checked against every element's address and mask."""

import itertools

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl
from tilework.backends.gpu.alignment import Alignment
from tilework.tile import ir
from tilework.tile.interpreter import interpret

RUN, LENGTH = 4, 16
# The offset and the mask of a load, from the position `i`, the loop's index `k`, a sum `c` that it carries, and `n`.
ACCESSES = {
    "plain": (True, lambda i, k, c, n: (k + i, i >= 0)),
    "strided rows": (True, lambda i, k, c, n: (k * n + i, k + i < n)),
    "carried": (True, lambda i, k, c, n: (c + i, i < n - k)),
    "wrapped": (True, lambda i, k, c, n: (i % 8 + i // 8 * n, i < 12)),
    "odd start": (False, lambda i, k, c, n: (i + 2, i >= 0)),
    "half steps": (False, lambda i, k, c, n: (k // 4 + i, i >= 0)),
    "odd limit": (False, lambda i, k, c, n: (i, i < 7)),
    "limit included": (False, lambda i, k, c, n: (i, i <= n)),
    "odd period": (False, lambda i, k, c, n: (i % 6, i >= 0)),
    "every other": (False, lambda i, k, c, n: (2 * i, i >= 0)),
    "backwards": (False, lambda i, k, c, n: (16 - i, i >= 0)),
    "truncated toward zero": (False, lambda i, k, c, n: ((i - 8) // 4 * 8 + 16 + i, i >= 0)),
}


@pytest.mark.parametrize("name", ACCESSES)
def test_a_proof_holds_wherever_its_assumptions_do(name, monkeypatch):
    @tw.jit
    def kernel(x, out, n, PLACE: tl.constexpr):
        i, carried = tl.arange(0, LENGTH), 0
        for k in range(0, 24, 8):
            offset, mask = PLACE(i, k, carried, n)
            tl.store(out + k * 2 + i, tl.load(x + offset, mask, -1))
            carried += n

    monkeypatch.setenv("TILEWORK_DEVICE", "cpu")
    (is_whole, place), x, out = ACCESSES[name], np.arange(400, dtype=np.int32), np.zeros(3 * LENGTH, np.int32)
    for n, start in itertools.product(range(2, 14), (0, 1, 4)):
        launch = kernel._prepare((1,), (x, out, n, place), {})
        function, values = launch.specialisation.function, list(launch.arguments.values)
        values[1] = np.int64(start)  # the offset of `x` in its memory
        alignment = Alignment(function, may_assume=True)
        loads = [op for op in function.body.walk() if isinstance(op, ir.Load)]
        assert all(alignment.prove(load.access, 0, RUN) for load in loads) == is_whole
        given = dict(zip(function.parameters, values, strict=True))
        scalars = {key: factor for key, factor in alignment.assumed.items() if isinstance(key, ir.Variable)}
        if is_whole and all(given[key] % factor == 0 for key, factor in scalars.items()):
            interpret(function, (1, 1, 1), values)
            runs = out.reshape(-1, RUN)
            read = runs[(runs != -1).any(1)]
            assert (read % RUN == np.arange(RUN)).all()
            assert (np.diff(read) == 1).all()
