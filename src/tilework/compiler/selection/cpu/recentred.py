"""The specification of an 8-bit matmul that first shifts its data downwards, for x86 without VNNI.

Data around a zero point of 128 fails the int8 kernel's guards unless the weights are small. Most of it lies close to
its mean, though, and passes them once that is moved to 64. The few steps with an outlier read the original data.
"""

import numpy as np

from tilework.compiler.dataflow import Dataflow, row_block
from tilework.compiler.expressions import Expr, combine
from tilework.compiler.packing import Weight
from tilework.compiler.selection.cpu.matmul import MatMul, launch_matmul
from tilework.compiler.selection.cpu.saturation import has_large_zero_point, may_saturate, step_cost
from tilework.compiler.selection.operands import as_words, constant_value, matmul_sizes
from tilework.compiler.selection.spec import Candidate
from tilework.core import dtypes
from tilework.core.options import Configuration
from tilework.core.symbolic import product, typical
from tilework.kernels.cpu.int8 import choose_shift

_OWN_COST = 1.1  # of a step, for the outliers
_SHIFTING_COST = 8  # of an element of the data, where a multiplication costs 1
_LEAST_ROWS = 32  # fewer are held up by reading the weights, and do not repay two more launches
_LEAST_DEPTH = 64  # with less, a few rows say little about the others


class RecentredMatMul(MatMul):
    """`x @ w` as `(x - shift) @ w + shift * sum(w)`. Each run chooses its shift, and any gives the exact result."""

    method = "cpu.recentred_matmul"

    def applies(self) -> bool:
        x, weights = self.operands
        saturates = x.dtype == dtypes.uint8 and may_saturate(self.target, x.dtype, weights.dtype)
        is_one_matrix = product(weights.shape[:-2]) == 1 and constant_value(weights) is not None
        return saturates and is_one_matrix and typical(x.shape[-1]) >= _LEAST_DEPTH

    def candidates(self) -> list[Candidate]:
        weights, (_, _, rows) = self._weights, matmul_sizes(*self.operands)
        own = _OWN_COST * step_cost(weights, 127) + _SHIFTING_COST / weights.shape[1]
        gains = has_large_zero_point(self.node.a) and typical(rows, _LEAST_ROWS) >= _LEAST_ROWS
        plain = step_cost(weights, 255) if gains else 1
        return [each._replace(cost=each.cost * own / plain) for each in super().candidates()]

    def call(self, flow: Dataflow, config: Configuration) -> Expr:
        a, b = self.operands
        (result, _, rows), (depth, width) = matmul_sizes(a, b), b.shape[-2:]
        x = flow.row_major(a).reshape((1, rows, depth))
        shift = flow.once(("shift", x), lambda: _shift_of(flow, x))
        moved = combine("sub", x, flow.broadcast(shift, x.shape)).with_origin(self.node.origin)
        microkernel = self.gemm.microkernel(flow, b.reshape((1, 1, depth, width)), config, needs_fallback=True)
        # The plain arguments keep their meaning, since a plugin's kernel may take only those.
        arguments, shifted = (microkernel.arguments(as_words(flow, each)) for each in (x, moved))
        totals = np.pad(self._weights.sum(0, np.int32), (0, -typical(width) % microkernel.columns))
        arguments["guards"] = arguments["guards"]._replace(
            shifted=shifted["x"],
            shifted_steps=shifted["guards"].x,
            shift=shift,
            totals=Expr.constant(Weight(totals.reshape(-1, microkernel.columns))),
        )
        return launch_matmul(flow, microkernel, arguments, width, self.node.dtype).reshape(result)

    @property
    def _weights(self) -> np.ndarray:
        values = constant_value(self.operands[1])
        assert values is not None
        return values.reshape(values.shape[-2:])


def _shift_of(flow: Dataflow, x: Expr) -> Expr:
    arguments = {"x": x.reshape(x.shape[1:]), "BLOCK": row_block(x.shape[-1], flow.target)}
    return flow.materialize(flow.call(choose_shift, arguments, (1,), dtypes.uint8, (1,))).reshape((1, 1, 1))
