"""Matrix products."""

from tilework.core.dtypes import DType
from tilework.core.symbolic import ceil_div, product
from tilework.engine.formulas import Formula, Job
from tilework.engine.selection.gpu.operands import along_last_axis, as_halves
from tilework.engine.selection.gpu.tiling import gpu, product_tiling
from tilework.engine.selection.operands import stored_weights
from tilework.engine.steps import Steps, is_cheap
from tilework.graph import nodes
from tilework.kernels.gpu import products


def select_matmul(steps: Steps, node: nodes.MatMul, a: Formula, b: Formula) -> Formula:
    return matmul(steps, a, b, node.dtype, node.origin)


def matmul(steps: Steps, a: Formula, b: Formula, dtype: DType, origin: tuple[str, ...]) -> Formula:
    (depth, width), rank = b.shape[-2:], len(b.shape)
    result = (*nodes.broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], width)
    if depth == 0:
        return Formula.number(0, dtype, result)
    a, b = as_halves(steps, a, b)
    packed, swap = a.dtype in nodes.BYTES, [*range(rank - 2), rank - 1, rank - 2]
    # Run-time floats are read the way that they lie. Anything else is given the summed axis last.
    transposed = packed or stored_weights(b) is not None or steps.natural_order(b)[-1] == rank - 2
    if transposed:
        b = along_last_axis(steps, steps.transpose(b, swap))
    elif not is_cheap(b):
        b = steps.row_major(b)
    a = along_last_axis(steps, a)
    # With one matrix of weights, the whole batch is just more rows.
    batched = product(b.shape[:-2]) != 1
    batch, rows = (product(result[:-2]), result[-2]) if batched else (1, product(result[:-1]))
    b = steps.broadcast(b, (*result[:-2], *b.shape[-2:])) if batched else b
    tiling = product_tiling(gpu(steps.target), batch, rows, width, a.dtype, packed, transposed)
    arguments = {
        "x": steps.readable(steps.broadcast(a, (*result[:-1], a.shape[-1])), (batch, rows, a.shape[-1])),
        "weights": steps.readable(b, (batch, *b.shape[-2:])),
        "T": tiling,
    }
    grid = ceil_div(width, tiling.columns), ceil_div(rows, tiling.rows), batch
    return Formula.of(Job(products.matmul, arguments, grid, dtype, (batch, rows, width), 0, origin), dtype, result)
