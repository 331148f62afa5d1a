"""Attention."""

from tilework.core.symbolic import ceil_div, product
from tilework.engine.formulas import Formula, Job
from tilework.engine.layouts import typical
from tilework.engine.selection.gpu.operands import as_halves
from tilework.engine.selection.gpu.tiling import MATRIX_SIDE, attention_tile, gpu
from tilework.engine.steps import Steps, is_cheap
from tilework.graph import nodes
from tilework.kernels.gpu.attention import attention


def select_attention(
    steps: Steps, node: nodes.Attention, query: Formula, key: Formula, value: Formula, bias: Formula | None = None
) -> Formula:
    heads, (queries, depth), (keys, width) = product(node.shape[:-2]), query.shape[-2:], value.shape[-2:]

    if gpu(steps.target).matrix and typical(depth) % MATRIX_SIDE == typical(width) % MATRIX_SIDE == 0:
        query, key, value = as_halves(steps, query, key, value)

    def by_head(x: Formula) -> Formula:
        return steps.readable(x if is_cheap(x) else steps.row_major(x), (heads, *x.shape[-2:]))

    height, block = attention_tile(gpu(steps.target), queries, typical(depth), typical(width), node.dtype)
    arguments = {
        "query": by_head(query),
        "key": by_head(key),
        "value": by_head(value),
        "bias": bias and by_head(steps.broadcast(bias, (*node.shape[:-1], keys))),
        "SCALE": node.scale,
        "ZERO_EMPTY_ROWS": node.empty_rows_are_zero,
        "QUERIES": height,
        "KEYS": block,
    }
    grid = ceil_div(queries, height), heads
    job = Job(attention, arguments, grid, node.dtype, (heads, queries, width), 0, node.origin)
    return Formula.of(job, node.dtype, node.shape)
