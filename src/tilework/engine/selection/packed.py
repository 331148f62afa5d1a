"""PackedMatMul."""

import numpy as np

from tilework.core.symbolic import ceil_div
from tilework.core.target import GpuTarget
from tilework.engine.formulas import Formula, Job, combine
from tilework.engine.selection.reductions import select_reduce
from tilework.engine.steps import Steps
from tilework.graph import nodes
from tilework.kernels.packed import HALF_WORD, PackedWeights, packed_matmul

_GPU_TILE = 8, 64


def select_packed_matmul(steps: Steps, node: nodes.PackedMatMul, a: Formula, *_: Formula) -> Formula:
    target, (rows, depth), (width, blocks, _size) = steps.target, a.shape, node.codes.value.shape
    height, columns = _GPU_TILE if isinstance(target, GpuTarget) else (target.registers // 3, 2 * target.lanes)
    height = min(height, rows) if isinstance(rows, int) else height

    def panels(values: np.ndarray) -> Formula:
        whole = np.pad(values, [(0, -width % columns)] + [(0, 0)] * (values.ndim - 1))
        return steps.constant(np.ascontiguousarray(np.moveaxis(whole.reshape(-1, columns, *values.shape[1:]), 1, -1)))

    words, scales = panels(np.ascontiguousarray(node.codes.value).view(np.int32)), panels(node.scales.value)
    if node.zeros.value.size == 1:
        zeros = Formula.number(node.zeros.value.item(), node.dtype, scales.shape)
    else:
        zeros = panels(np.broadcast_to(node.zeros.value, (width, blocks)))

    a, by_block = steps.row_major(a), (rows, blocks, depth // blocks)
    summed = nodes.Reduce("add", nodes.Reshape(node.a, by_block), (2,), origin=node.origin)
    sums = steps.row_major(select_reduce(steps, summed, a.reshape(by_block)))
    place_values = 2.0 ** -(np.arange(node.codes.value[0].size * 8 // node.bits) * node.bits % HALF_WORD)
    divided = combine("mul", a, steps.broadcast(steps.constant(place_values.astype(np.float32)[None]), a.shape))
    arguments = {
        "x": steps.row_major(divided.with_origin(node.origin)),
        "sums": sums.reshape((rows, blocks)),
        "weights": PackedWeights(words, scales, zeros),  # type: ignore[arg-type]
        "ROWS": height,
        "BITS": node.bits,
    }
    grid, cost = (ceil_div(rows, height), words.shape[0]), (rows + 1) * depth * width // (2 * target.lanes)
    return Formula.of(
        Job(packed_matmul, arguments, grid, node.dtype, node.shape, cost, node.origin), node.dtype, node.shape
    )
