"""MatMulNBits and GatherBlockQuantized, whose weights are quantized in blocks with several codes to a byte."""

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import require, supported
from tilework.core.symbolic import Size, ceil_div, product
from tilework.graph.block_formats import UNIT, BlockWeights, nbits_format
from tilework.graph.block_nodes import BlockMatMul
from tilework.graph.builder import Tensor, constant, iota, where
from tilework.graph.nodes import BlockQuantizedMatMul, Const
from tilework.importer.data_dependent_sizes import array, integers
from tilework.importer.element_types import as_result, type_of
from tilework.importer.operators.quantization import dequantize
from tilework.importer.registry import MICROSOFT, operator

_INT8_ACCURACY = 4  # the levels below it permit 16-bit floats, which would be no faster


def _split_codes(code_bytes: Tensor, bits: int, count: Size) -> Tensor:
    """Split bytes into codes of `bits` bits, lowest first, and keep the first `count` along the last axis."""
    codes = code_bytes.unsqueeze(-1) >> constant(range(0, 8, bits), dtypes.uint8) & (1 << bits) - 1
    return codes.reshape([*code_bytes.shape[:-1], code_bytes.shape[-1] * 8 // bits]).part(-1, 0, count)


def _block_weights(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, bits: int) -> BlockWeights:
    """MatMulNBits' constants in the table's form, where a zero point other than the usual one is an offset."""
    shifts = 2 ** (bits - 1) - zeros
    form = nbits_format(bits, codes.shape[2] * 8 // bits, has_offsets=bool(shifts.any()))
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    factors = halves if np.array_equal(halves, scales) else scales
    return BlockWeights(form, (codes, factors, *([shifts * scales] if form.offsets else [])))


@operator("MatMulNBits", domain=MICROSOFT, widens=True)
def matmul_nbits(
    a: Tensor,
    code_bytes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    accuracy_level: int = 0,
    bits: int = 4,
    block_size: int,
    weight_prepacked: int = 0,
) -> Tensor:
    """Multiply by block-quantized weights: in float32, or at `accuracy_level` 4 with activations in int8."""
    supported("bits", bits, 2, 4, 8)
    supported("weight_prepacked", weight_prepacked, 0)
    require(block_size > 0 and block_size % 16 == 0, f"block_size={block_size} is not a multiple of 16")
    blocks, rows = -(-K // block_size), product(a.shape[:-1])
    x = a.expect(-1, K, f"cannot multiply {a.shape} by weights of depth {K}").reshape([rows, K])
    code_bytes, scales = code_bytes.reshape([N, blocks, block_size * bits // 8]), scales.reshape([N, blocks])
    if zeros and zeros.dtype == dtypes.uint8:
        table = zeros.reshape([N, ceil_div(blocks * bits, 8)])
        zeros = _split_codes(table, bits, blocks)
        if table.value is not None:  # folding declines what grows this much
            zeros = constant(array(zeros, "zero points"))
    points = zeros.reshape([N, blocks]).cast(a.dtype) if zeros else constant([[2 ** (bits - 1)]], a.dtype)
    match code_bytes.node, scales.node, points.node:
        case Const() as codes, Const() as factors, Const() as centres if not groups and K:
            whole = x.pad([0, 0], [0, blocks * block_size - K])
            has_whole_units = blocks * block_size % UNIT == 0 and (block_size == UNIT // 2 or block_size % UNIT == 0)
            if accuracy_level == _INT8_ACCURACY and has_whole_units and N:
                result = Tensor(
                    BlockMatMul(whole.node, _block_weights(codes.value, factors.value, centres.value, bits))
                )
            else:
                result = Tensor(BlockQuantizedMatMul(whole.node, codes, factors, centres, bits))
        case _:
            owners = groups.part(0, 0, K) if groups else iota(K) / block_size
            numbers = _split_codes(code_bytes.reshape([N, code_bytes.size // N]), bits, K).cast(a.dtype)
            weights = (numbers - (points.take(owners, 1) if zeros else points)) * scales.take(owners, 1)
            result = x @ weights.swap_last_axes()
    return (result + bias if bias else result).reshape([*a.shape[:-1], N])


@operator("GatherBlockQuantized", domain=MICROSOFT, widens=True)
def gather_blocks(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Gather from block-quantized data, dequantizing only what is picked. An index out of range gives zeros."""
    along, across, is_sub_byte = data.axis(gather_axis), data.axis(quantize_axis), type_of(data) == dtypes.uint8
    size, result_type = data.shape[along], type_of(scales)
    valid = (indices >= -size) & (indices < size)
    picks = where(valid, indices, 0).cast(dtypes.int64)
    block = block_size or data.shape[across]
    require(not is_sub_byte or along < across == data.rank - 1, "packed data has its blocks along its last axis only")
    owners = where(picks < 0, picks + size, picks) / block if along == across else picks
    codes, points = data.take(picks, along), zeros and zeros.take(owners, along)
    factors = scales.take(owners if scales.shape[along] != 1 else owners * 0, along)
    if along == across:
        result = (codes.cast(scales.dtype) - (points.cast(scales.dtype) if points else 0)) * factors
    else:
        axis = across if across < along else across - data.rank
        if is_sub_byte:
            supported("bits", bits, 2, 4, 8)
            codes = _split_codes(codes, bits, codes.shape[-1] * 8 // bits)
            points = (
                _split_codes(points, bits, factors.shape[-1]) if points else constant(2 ** (bits - 1), dtypes.uint8)
            )
        (length,) = integers([block], "block size")
        result = dequantize(codes, factors, points, axis=axis, block_size=length)
    return as_result(where(valid.reshape([*valid.shape, *[1] * (data.rank - along - 1)]), result, 0), result_type)
