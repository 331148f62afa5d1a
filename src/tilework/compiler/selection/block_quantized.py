"""The specification of a matmul whose weights are quantized in blocks, with 2, 4 or 8 bits each."""

import numpy as np

from tilework.compiler.dataflow import Dataflow
from tilework.compiler.expressions import Expr, combine
from tilework.compiler.packing import PanelsByBlock, Weight
from tilework.compiler.selection.reductions import reduced
from tilework.compiler.selection.spec import fixed_spec
from tilework.core.symbolic import ceil_div
from tilework.core.target import GpuTarget
from tilework.graph import nodes
from tilework.kernels.block_quantized import HALF_WORD, BlockQuantizedWeights, packed_matmul

_GPU_TILE = 8, 64


@fixed_spec("block_quantized_matmul")
def matmul(flow: Dataflow, node: nodes.BlockQuantizedMatMul, a: Expr, *_: Expr) -> Expr:
    """Call the block-quantized matmul, with the activations' block sums and scaled copy that the kernel takes."""
    target, (rows, depth), (width, blocks, _size) = flow.target, a.shape, node.codes.value.shape
    height, columns = _GPU_TILE if isinstance(target, GpuTarget) else (target.registers // 3, 2 * target.lanes)
    height = min(height, rows) if isinstance(rows, int) else height

    def panels(values: np.ndarray) -> Expr:
        return Expr.constant(Weight(values, PanelsByBlock(columns)))

    words, scales = panels(np.ascontiguousarray(node.codes.value).view(np.int32)), panels(node.scales.value)
    if node.zeros.value.size == 1:
        zeros = Expr.number(node.zeros.value.item(), node.dtype, scales.shape)
    else:
        zeros = panels(np.broadcast_to(node.zeros.value, (width, blocks)))

    a, by_block = flow.row_major(a), (rows, blocks, depth // blocks)
    sums = flow.row_major(reduced(flow, "add", a.reshape(by_block), (2,)))
    place_values = 2.0 ** -(np.arange(node.codes.value[0].size * 8 // node.bits) * node.bits % HALF_WORD)
    divided = combine("mul", a, flow.broadcast(Expr.constant(Weight(place_values.astype(np.float32)[None])), a.shape))
    arguments = {
        "x": flow.row_major(divided.with_origin(node.origin)),
        "sums": sums.reshape((rows, blocks)),
        "weights": BlockQuantizedWeights(words, scales, zeros),  # type: ignore[arg-type]
        "ROWS": height,
        "BITS": node.bits,
    }
    grid, cycles = (ceil_div(rows, height), words.shape[0]), (rows + 1) * depth * width // (2 * target.parallel_width)
    return flow.call(packed_matmul, arguments, grid, node.dtype, node.shape, cycles)
