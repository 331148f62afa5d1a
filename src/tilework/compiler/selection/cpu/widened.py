"""Specifications of 8-bit matmul and convolution by pairs of int16, for x86 without VNNI.

There the instruction for bytes saturates unless the data or the weights are small. When neither is, the int8 kernels
widen both in their inner loop. Widening them beforehand is half again as fast, and doubles the size of the weights.
"""

from abc import abstractmethod
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from tilework.compiler.dataflow import Dataflow
from tilework.compiler.expressions import Expr, combine
from tilework.compiler.packing import Weight
from tilework.compiler.selection.cpu.conv import DirectConv, PointwiseConv, known_number
from tilework.compiler.selection.cpu.gemm import ALLOWED_TILES, holds_pairs
from tilework.compiler.selection.cpu.matmul import MatMul
from tilework.compiler.selection.cpu.saturation import has_large_zero_point, may_saturate, step_cost
from tilework.compiler.selection.operands import constant_value, matmul_sizes
from tilework.compiler.selection.spec import Candidate, KernelSpec
from tilework.core import dtypes
from tilework.core.options import Configuration
from tilework.core.symbolic import Shape, product, typical
from tilework.core.target import CpuTarget
from tilework.graph import nodes

_OWN_COST = 1.3  # of a multiplication, where one in a safe step of the int8 kernels costs 1
_WIDENING_COST = 4  # of an element of the data
_LEAST_DEPTH = 8  # with less, as in a stem, the loops around the summed axis cost more than is saved
_LEAST_ROWS = 16  # with fewer, reading weights of twice the size costs more than is saved

Spec = KernelSpec[Any, CpuTarget]


class _Widened(Spec):
    """Packs both operands as words of two int16, and has the method for plain elements multiply those.

    A word pairs an element of the summed axis's first half with one of its last half, so packing needs no shuffle.
    """

    weight_axis: int  # the summed one
    least_share = 0.0  # of the plain method's cost

    @abstractmethod
    def plain_method(self, x: Expr, weights: Expr) -> Spec:
        """The specification that multiplies these operands, which are the node's own or their words."""

    @property
    @abstractmethod
    def data_axes(self) -> tuple[Shape, int]:
        """The data's shape as [outer, summed, inner], and which of its own axes holds the summed one."""

    @property
    @abstractmethod
    def has_many_rows(self) -> bool: ...

    def applies(self) -> bool:
        x, weights = self.operands[:2]
        saturates = x.dtype in nodes.BYTES and may_saturate(self.target, x.dtype, weights.dtype)
        return saturates and constant_value(weights) is not None

    def candidates(self) -> list[Candidate]:
        x, weights = self.operands[:2]
        uses = typical(product(self.node.shape)) * self._filter_size / typical(x.size)  # of each element of the data
        share = max(self.least_share, (_OWN_COST + _WIDENING_COST / uses) / self._plain_cost())
        halved = list(weights.shape)
        halved[self.weight_axis] = -(-typical(halved[self.weight_axis]) // 2)
        words = (Expr.number(0, dtypes.int32, each) for each in (self._word_shape, tuple(halved)))
        cost = self.plain_method(x, weights).candidates()[0].cost * share
        own = self.plain_method(*words).candidates()
        return [Candidate(self.method, each.config, cost * each.cost / own[0].cost) for each in own]

    def allowed(self) -> Mapping[str, Container[int]]:
        return ALLOWED_TILES

    def call(self, flow: Dataflow, config: Configuration) -> Expr:
        x, ((outer, summed, inner), _) = self.operands[0], self.data_axes
        whole, half = flow.reshape(flow.materialize(x) if x.pending else x, (outer, summed, inner)), (summed + 1) // 2
        low, high = (flow.slice(whole, (0, at, 0), [1] * 3, (outer, half, inner)) for at in (0, summed - half))
        words = paired(low, high).reshape(self._word_shape).with_origin(self.node.origin)
        return self.plain_method(words, Expr.constant(Weight(self._weight_words()))).call(flow, config)

    @property
    def _word_shape(self) -> Shape:
        shape, ((_, summed, _), axis) = list(self.operands[0].shape), self.data_axes
        shape[axis] = shape[axis] // summed * ((summed + 1) // 2)
        return tuple(shape)

    @property
    def _weights(self) -> np.ndarray:
        """The weights, with the summed axis first."""
        values = constant_value(self.operands[1])
        assert values is not None
        return np.moveaxis(values, self.weight_axis, 0)

    @property
    def _filter_size(self) -> int:
        """How many weights one result sums over."""
        return int(self._weights.size // self._weights.shape[1] if self.weight_axis == 1 else len(self._weights))

    def _weight_words(self) -> np.ndarray:
        """Pair the weights as the data is paired. A middle one is in both halves, and counts once."""
        weights = self._weights
        pairs = np.zeros((-(-len(weights) // 2), *weights.shape[1:], 2), np.int16)
        pairs[..., 0], pairs[len(weights) % 2 :, ..., 1] = weights[: len(pairs)], weights[len(pairs) :]
        return np.moveaxis(pairs.view(np.int32)[..., 0], 0, self.weight_axis)

    def _plain_cost(self) -> float:
        """Estimate what the int8 kernels' fallbacks would make a multiplication cost."""
        weights = self._weights
        if len(weights) < _LEAST_DEPTH or not self.has_many_rows or not has_large_zero_point(self.node.operands[0]):
            return 1
        return step_cost(weights.reshape(len(weights), -1), 255)


class WidenedMatMul(_Widened):
    method, weight_axis = "cpu.widened_matmul", -2

    def plain_method(self, x: Expr, weights: Expr) -> Spec:
        return MatMul(self.node, [x, weights], self.target, self.options)

    @property
    def data_axes(self) -> tuple[Shape, int]:
        *outer, summed = self.operands[0].shape
        return (product(outer), summed, 1), -1

    @property
    def has_many_rows(self) -> bool:
        _, _, rows = matmul_sizes(*self.operands)
        return isinstance(rows, int) and rows >= _LEAST_ROWS  # an unknown number may be a decoder's single token


class WidenedConv(_Widened):
    method, weight_axis = "cpu.widened_conv", 1
    least_share = 0.99  # the plain cost is for safe steps; far below that, this would displace Winograd's method

    def applies(self) -> bool:
        return not self.node.is_depthwise and super().applies()

    def plain_method(self, x: Expr, weights: Expr) -> Spec:
        fill = self.operands[2]
        if holds_pairs(self.node, x):
            byte = known_number(fill)
            fill = paired(fill, fill) if byte is None else Expr.number(byte * 0x10001, dtypes.int32, fill.shape)
        given = self.node, [x, weights, fill], self.target, self.options
        return direct if (direct := DirectConv(*given)).applies() else PointwiseConv(*given)

    @property
    def data_axes(self) -> tuple[Shape, int]:
        images, channels, *space = self.operands[0].shape
        return (images * self.node.groups, channels // self.node.groups, product(space)), 1

    @property
    def has_many_rows(self) -> bool:
        return typical(product(self.node.shape[2:])) >= _LEAST_ROWS


def paired(low: Expr, high: Expr) -> Expr:
    """Words that hold two unsigned integers of at most 16 bits, as int16."""
    shifted = combine("shl", high.cast(dtypes.int32), Expr.number(16, dtypes.int32, high.shape))
    return combine("or", low.cast(dtypes.int32), shifted)
