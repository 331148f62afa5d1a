"""The specification of a float matmul whose operands are both dequantized bytes, as in a quantized model's attention.

A byte less its zero point fits in int16, and x86 multiplies two pairs of those where it would multiply two floats.
Unlike products of the bytes themselves, these need no corrections for the zero points, and cannot saturate.
"""

from collections.abc import Container, Mapping

import numpy as np

from tilework.compiler.dataflow import Dataflow, uninitialized
from tilework.compiler.expressions import Expr, centred_integers, combine
from tilework.compiler.packing import Weight
from tilework.compiler.selection.cpu.gemm import ALLOWED_TILES
from tilework.compiler.selection.cpu.matmul import MatMul
from tilework.compiler.selection.cpu.widened import paired
from tilework.compiler.selection.movement import zero_padded
from tilework.compiler.selection.operands import matmul_sizes
from tilework.compiler.selection.spec import Candidate, KernelSpec
from tilework.core import dtypes
from tilework.core.options import Configuration
from tilework.core.symbolic import TYPICAL_LENGTH, at_most, ceil_div, typical
from tilework.core.target import CpuTarget
from tilework.graph import nodes
from tilework.graph.passes.patterns import number

_SHARE = 0.7  # of the time that floats take
_PAIRING_ROWS = 8  # pairing the right operand takes as long as multiplying so many rows of floats by it
_LARGEST_TOTAL = 2**31 // 256  # of a row's magnitudes, so that its products with any column fit in int32


class DequantizedMatMul(KernelSpec[nodes.MatMul, CpuTarget]):
    """`dequantize(a) @ dequantize(b)` as `float((a - zero) @ (b - zero)) * scale`, with exact sums."""

    method = "cpu.dequantized_matmul"

    def applies(self) -> bool:
        if not self.target.dot_instruction(dtypes.int16, dtypes.int16, kind="vector"):
            return False
        is_integers = all(map(centred_integers, self.operands)) and 1e-30 < abs(self._scale) < 1e30
        return is_integers and (at_most(255 * self.node.a.shape[-1], _LARGEST_TOTAL) or _has_small_rows(self.node.a))

    def candidates(self) -> list[Candidate]:
        (*outer, depth), (*batch, _, width) = (x.shape for x in self.operands)
        shapes = (*outer, ceil_div(depth, 2)), (*batch, ceil_div(depth, 2), width)
        own = self._plain_method(*(Expr.number(0, dtypes.int32, shape) for shape in shapes)).candidates()
        share = _SHARE + _PAIRING_ROWS / typical(matmul_sizes(*self.operands)[2], TYPICAL_LENGTH)
        cost = share * self._plain_method(*self.operands).candidates()[0].cost
        return [Candidate(self.method, each.config, cost * each.cost / own[0].cost) for each in own]

    def allowed(self) -> Mapping[str, Container[int]]:
        return ALLOWED_TILES

    def call(self, flow: Dataflow, config: Configuration) -> Expr:
        a, b = map(centred_integers, self.operands)
        assert a
        assert b
        sums = self._plain_method(_paired_columns(flow, a), _paired_rows(flow, b)).call(flow, config)
        scale = flow.broadcast(
            Expr.constant(Weight(np.full([1] * self.node.rank, self._scale, np.float32))), sums.shape
        )
        return combine("mul", sums.cast(dtypes.float32), scale)

    def _plain_method(self, a: Expr, b: Expr) -> MatMul:
        """The specification that multiplies these operands, which are the node's own or their words."""
        return MatMul(self.node, [a, b], self.target, self.options)

    @property
    def _scale(self) -> float:
        """The product of the operands' scales, or 0 unless each is bytes with one constant scale."""
        match self.node.a, self.node.b:
            case nodes.Dequantize(a, a_scale), nodes.Dequantize(b, b_scale) if {a.dtype, b.dtype} <= set(nodes.BYTES):
                return (number(a_scale) or 0) * (number(b_scale) or 0)
        return 0


def _has_small_rows(x: nodes.Node) -> bool:
    """Whether `x` is a quantized softmax whose rows stay within `_LARGEST_TOTAL`, however long they are."""
    match x:
        case nodes.Dequantize(nodes.Quantize(floats, scale, zero), _, own_zero) if (
            number(zero) == number(own_zero) == 0 and zero.dtype == dtypes.uint8  # so that a NaN counts as 0
        ):
            while isinstance(floats, nodes.Reshape):
                floats = floats.x
            is_softmax = isinstance(floats, nodes.Softmax) and floats.axis == floats.rank - 1
            # A row adds up to about 1, and rounding at most doubles an element.
            return is_softmax and floats.shape[-1] == x.shape[-1] and (number(scale) or 0) > 4 / _LARGEST_TOTAL
    return False


def _paired_columns(flow: Dataflow, x: Expr) -> Expr:
    """Words that hold each two columns of `x` as int16. The kernel that makes `x` can store them itself.

    An odd last column is paired with whatever the memory held, which only meets zeros.
    """
    shape = (*x.shape[:-1], ceil_div(x.shape[-1], 2))
    words = uninitialized(dtypes.int32, shape)
    halves = Expr.of(words.leaves[0].source, dtypes.int16, (*shape[:-1], 2 * shape[-1]))
    flow.store(x.cast(dtypes.int16), flow.slice(halves, (0,) * len(shape), [1] * len(shape), x.shape))
    return words


def _paired_rows(flow: Dataflow, x: Expr) -> Expr:
    """Words that hold each two rows of `x` as int16. An odd last row is paired with zeros."""
    *batch, depth, width = x.shape
    shape, steps = (*batch, ceil_div(depth, 2), width), [*[1] * len(batch), 2, 1]
    x = zero_padded(flow, flow.materialize(x.cast(dtypes.uint16)), (*batch, 2 * shape[-2], width))
    return paired(*(flow.slice(x, (*[0] * len(batch), row, 0), steps, shape) for row in (0, 1)))
