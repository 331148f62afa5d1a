"""Matrix products."""

from dataclasses import replace

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.symbolic import product
from tilework.engine.formulas import Formula, Job
from tilework.engine.selection.cpu.packing import pack_weights
from tilework.engine.selection.cpu.tiling import one_row_panels, row_blocks
from tilework.engine.selection.operands import as_words
from tilework.engine.steps import Steps
from tilework.graph import nodes
from tilework.kernels.cpu import products


def select_matmul(steps: Steps, node: nodes.MatMul, a: Formula, b: Formula) -> Formula:
    return matmul(steps, a, b, node.dtype, node.origin)


def matmul(steps: Steps, a: Formula, b: Formula, dtype: DType, origin: tuple[str, ...]) -> Formula:
    depth, width = b.shape[-2:]
    result = (*nodes.broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], width)
    if depth == 0:
        return Formula.number(0, dtype, result)
    # With one matrix of weights, the whole batch is just more rows.
    batched = product(b.shape[:-2]) != 1
    batch, rows = (product(result[:-2]), result[-2]) if batched else (1, product(result[:-1]))
    weights = pack_weights(steps, b.reshape((product(b.shape[:-2]), 1, depth, width)), rows, a.dtype, batched)
    tiling, panel_shape = weights.tiling, weights.panels.shape[1:]
    x = as_words(steps, a) if tiling.packed else steps.in_memory(a, a.shape)
    x = steps.in_memory(steps.broadcast(x, (*result[:-1], x.shape[-1])), (batch, rows, x.shape[-1]))
    if batched:
        panels = steps.broadcast(weights.panels.reshape((*b.shape[:-2], *panel_shape)), (*result[:-2], *panel_shape))
        weights = replace(weights, panels=panels.reshape((batch, *panel_shape)))
    tiles, blocks = row_blocks(steps.target, tiling, rows, x.shape[-1] * x.dtype.itemsize)
    # An unknown number of rows is often 1: a batch, or a decoder's new token.
    may_be_one_row = not isinstance(rows, int) and dtype == dtypes.float32
    together = one_row_panels(steps.target, tiling, panel_shape[0]) if may_be_one_row else 0
    arguments = weights.arguments(steps, x) | {"blocks": blocks, "ONE_ROW_PANELS": together}
    grid = tiles, panel_shape[0], blocks * batch
    cost = batch * (rows + 8) * x.shape[-1] * width // (2 * steps.target.lanes)
    return Formula.of(Job(products.matmul, arguments, grid, dtype, (batch, rows, width), cost, origin), dtype, result)
