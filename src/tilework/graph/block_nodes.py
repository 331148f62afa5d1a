"""The primitives that read block-quantized weights, in any of the formats of `block_formats.py`."""

from dataclasses import dataclass

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.errors import require
from tilework.core.symbolic import Shape
from tilework.graph.block_formats import UNIT, BlockWeights
from tilework.graph.nodes import Node, SelfEvaluating
from tilework.graph.scans import check_indices

SMALLEST_PEAK = 1e-30  # a group of activations that are all below this counts as zeros, since 127 / peak may overflow


def quantize_rows(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quantize float32 [row, depth] to codes [row, unit, 32] from -127 to 127, and scales [row, unit, 1]."""
    units = x.reshape(len(x), x.shape[1] // UNIT, UNIT)
    peak = np.abs(units).max(2, keepdims=True)
    codes = np.rint(units * np.where(peak > SMALLEST_PEAK, np.float32(127) / peak, np.float32(0)))
    return np.nan_to_num(codes), peak * np.float32(1 / 127)


@dataclass(frozen=True, eq=False, repr=False)
class BlockMatMul(SelfEvaluating):
    """`a @ weights.T`, with the float32 rows of `a` first quantized to int8, as `quantize_rows` does.

    The products of each group are summed exactly, and the groups in float32, in order. A row's result does not depend
    on any other row.
    """

    a: Node
    weights: BlockWeights

    def result_type(self) -> tuple[DType, Shape]:
        outputs, inputs = self.weights.shape
        fits = self.a.dtype == dtypes.float32 and self.a.shape[1:] == (inputs,) and inputs > 0 and inputs % UNIT == 0
        require(fits, f"cannot multiply {self.a} by block-quantized weights of shape {self.weights.shape}")
        return dtypes.float32, (self.a.shape[0], outputs)

    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        codes, scales = quantize_rows(values[0])
        rows = (codes.astype(np.float64) * scales).reshape(values[0].shape)
        return np.asarray(rows @ self.weights.dequantized().T.astype(np.float64))


@dataclass(frozen=True, eq=False, repr=False)
class BlockRows(SelfEvaluating):
    """An embedding lookup: the rows of `weights` that `indices` picks, in float32. It is checked as in `Gather`."""

    indices: Node
    weights: BlockWeights

    def result_type(self) -> tuple[DType, Shape]:
        fits = dtypes.is_signed(self.indices.dtype) and self.indices.rank == 1 and self.weights.shape[1] % UNIT == 0
        require(fits, f"cannot pick rows of block-quantized weights of shape {self.weights.shape} by {self.indices}")
        return dtypes.float32, (*self.indices.shape, self.weights.shape[1])

    def compute(self, shape: list[int], *values: np.ndarray) -> np.ndarray:
        check_indices(values[0], self.weights.shape[0])
        return self.weights.rows(values[0]).dequantized()
