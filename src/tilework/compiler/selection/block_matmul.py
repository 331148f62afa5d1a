"""The specifications of the kernels that read block-quantized weights, with the formats that those are packed in."""

from dataclasses import dataclass

import numpy as np

from tilework.compiler.dataflow import Dataflow, cycles_of, uninitialized
from tilework.compiler.expressions import Expr, IndexCheck
from tilework.compiler.packing import ArrayType, PanelsByBlock, Weight, WeightFormat
from tilework.compiler.selection.operands import as_words
from tilework.compiler.selection.spec import fixed_spec
from tilework.core import dtypes
from tilework.core.symbolic import ceil_div
from tilework.core.target import GpuTarget, Target
from tilework.graph import block_nodes
from tilework.graph.block_formats import UNIT, BlockFormat, BlockWeights, Factors
from tilework.kernels import block_matmul as kernels

_GPU_COLUMNS, _GPU_ROWS = 64, 16
_PREFETCHED_BYTES = 4096  # enough to cover the latency of memory
_FEWEST_ROWS, _MOST_ROWS = 16, 128  # of one program; the sums of the most fill a third of a first-level cache
_QUANTIZED_UNITS = 64  # by one program
_PACKED_AT_ONCE = 1 << 19  # codes, so that NumPy's temporaries stay in cache


@dataclass(frozen=True)
class CodePlanes(WeightFormat):
    """A block format's codes as the bit planes that `kernels/block_matmul.py` describes.

    The blocks [output, block, byte] become words [panel, unit, word of all the planes, column].
    """

    source: BlockFormat
    columns: int
    is_signed: bool  # codes of 8 bits are then less by 128

    @property
    def planes(self) -> tuple[int, ...]:
        return (4, self.source.bits - 4) if self.source.bits in (5, 6) else (self.source.bits,)

    def packed_type(self, values: np.ndarray) -> ArrayType:
        shape = -(-len(values) // self.columns), values.shape[1] * self.source.block // UNIT, self.source.bits
        return dtypes.int32 if self.is_signed else dtypes.uint32, (*shape, self.columns)

    def pack(self, values: np.ndarray) -> np.ndarray:
        dtype, (panels, units, *rest) = self.packed_type(values)
        packed, step = (
            np.empty((panels, units, *rest), np.uint32),
            max(1, _PACKED_AT_ONCE // (units * UNIT * self.columns)),
        )
        for start in range(0, panels, step):
            codes = self.source.codes(values[start * self.columns : (start + step) * self.columns])
            words = np.ascontiguousarray(codes).reshape(len(codes), units, UNIT).view(np.uint32)
            packed[start : start + step] = self._in_planes(
                np.ascontiguousarray(PanelsByBlock(self.columns).pack(words))
            )
        return packed.view(dtype)

    def _in_planes(self, words: np.ndarray) -> np.ndarray:
        """Turn [panel, unit, 8 words of four codes, column] into the words of the planes."""
        if self.planes == (8,):
            return words ^ np.uint32(0x80808080) if self.is_signed else words
        found = []
        for below, bits in zip((0, self.planes[0]), self.planes, strict=False):
            fields = words >> np.uint32(below) & np.uint32((2**bits - 1) * 0x01010101)
            for at in range(bits):
                parts = fields[:, :, at::4] if bits == 4 else fields[:, :, at * 4 : at * 4 + 8 // bits]
                shifts = np.arange(0, 8, bits, dtype=np.uint32)[:, None]
                found.append(np.bitwise_or.reduce(parts << shifts, axis=2))
        return np.stack(found, 2)


def _packed(weights: BlockWeights, flow: Dataflow) -> tuple[kernels.BlockPanels, kernels.Coding]:
    """The weights as the kernels take them. A lookup and a matmul of the same matrix share them."""
    return flow.once(weights, lambda: _pack(weights, flow.target))


def _pack(weights: BlockWeights, target: Target) -> tuple[kernels.BlockPanels, kernels.Coding]:
    # A unit of a panel, unpacked, takes half of the registers.
    columns = _GPU_COLUMNS if isinstance(target, GpuTarget) else target.registers // 16 * target.lanes
    form = weights.format
    # The weights take the unsigned side of an instruction that has one, so that the activations can be signed.
    planes = CodePlanes(form, columns, is_signed=target.activation_type == dtypes.int8)
    pairs_fit = 0 if planes.is_signed else next((n for n in (4, 2, 1) if n * 2 * 127 * (2**form.bits - 1) < 2**15), 0)
    zero = form.zero - 128 * (planes.is_signed and form.bits == 8)

    def panels_of(x: np.ndarray) -> Expr:
        is_readable = x.dtype != dtypes.float16 or target.reads_float16
        return Expr.constant(Weight(x if is_readable else x.astype(np.float32), PanelsByBlock(columns)))

    def factors(found: Factors) -> kernels.Factors:
        values, outer = (None if x is None else panels_of(x) for x in found)
        return kernels.Factors(values, outer)  # type: ignore[arg-type]

    words, offsets = Expr.constant(Weight(weights.data[0], planes)), weights.offsets()
    panels = kernels.BlockPanels(words, factors(weights.scales()), factors(offsets) if offsets else None)  # type: ignore[arg-type]
    return panels, kernels.Coding(planes.planes, zero, form.group, offsets is not None, pairs_fit)


def _quantized(flow: Dataflow, a: Expr, coding: kernels.Coding) -> kernels.QuantizedRows:
    """Quantize activations, with the terms that these weights need."""
    rows, units, groups = a.shape[0], a.shape[1] // UNIT, max(1, UNIT // coding.group)
    codes = uninitialized(dtypes.int8, (units, rows, UNIT))
    terms = uninitialized(dtypes.int32, (units, rows, 1 + groups * (1 + coding.has_offsets)))
    arguments = {
        "x": flow.readable(a, a.shape),
        "terms": terms,
        "CODING": coding,
        "SMALLEST_PEAK": block_nodes.SMALLEST_PEAK,
        "SPAN": _QUANTIZED_UNITS,
    }
    grid, cycles = (rows, ceil_div(units, _QUANTIZED_UNITS)), a.size + cycles_of(a, flow.target)
    flow.run(
        flow.call(kernels.quantize_rows, arguments, grid, codes.dtype, codes.shape, cycles), [codes, terms], out=codes
    )
    return kernels.QuantizedRows(as_words(flow, codes), terms)  # type: ignore[arg-type]


@fixed_spec("block_matmul")
def matmul(flow: Dataflow, node: block_nodes.BlockMatMul, a: Expr) -> Expr:
    target, (outputs, inputs), rows = flow.target, node.weights.shape, a.shape[0]
    weights, coding = _packed(node.weights, flow)
    x = flow.once((a, coding.zero, min(coding.group, UNIT), coding.has_offsets), lambda: _quantized(flow, a, coding))
    panels, _, words, columns = weights.words.shape
    if isinstance(target, GpuTarget):
        most, ahead = _GPU_ROWS, 0
    else:  # the rows of one program stay in the second-level cache while the panels pass
        most = min(max(target.l2_bytes // 2 // inputs // _FEWEST_ROWS, 1) * _FEWEST_ROWS, _MOST_ROWS)
        ahead = _PREFETCHED_BYTES // (4 * words * columns)
    most = min(most, rows) if isinstance(rows, int) else most
    arguments = {"x": x, "weights": weights, "CODING": coding, "ROWS": most, "HEIGHT": min(4, most), "AHEAD": ahead}
    cycles = (rows + 4) * inputs * outputs // (4 * target.parallel_width)  # reading the weights costs some four rows
    return flow.call(kernels.block_matmul, arguments, (panels, ceil_div(rows, most)), node.dtype, node.shape, cycles)


@fixed_spec("block_rows")
def rows(flow: Dataflow, node: block_nodes.BlockRows, indices: Expr) -> Expr:
    (weights, coding), outputs = _packed(node.weights, flow), node.weights.shape[0]
    arguments = {
        "indices": flow.readable(indices, indices.shape),
        "weights": weights,
        "CODING": coding,
        "OUTPUTS": outputs,
    }
    cycles = 4 * node.shape[0] * node.shape[1]
    return flow.call(kernels.block_rows, arguments, indices.shape, node.dtype, node.shape, cycles, IndexCheck(outputs))
