"""Attention."""

from tilework.core.symbolic import ceil_div, product
from tilework.engine.formulas import Formula, Job
from tilework.engine.layouts import typical
from tilework.engine.selection.gpu.operands import as_halves
from tilework.engine.selection.gpu.tiling import MATRIX_SIDE, attention_tile, gpu
from tilework.engine.selection.scores import score_arguments
from tilework.engine.steps import Steps, is_cheap
from tilework.graph import nodes
from tilework.kernels.gpu.attention import attention


def select_attention(steps: Steps, node: nodes.Attention, *operands: Formula) -> Formula:
    query, key, value = operands[:3]
    heads, (queries, depth), (keys, width) = product(node.shape[:-2]), query.shape[-2:], value.shape[-2:]

    if gpu(steps.target).matrix and typical(depth) % MATRIX_SIDE == typical(width) % MATRIX_SIDE == 0:
        query, key, value = as_halves(steps, query, key, value)

    def by_head(x: Formula) -> Formula:
        return steps.readable(x if is_cheap(x) else steps.row_major(x), (product(x.shape[:-2]), *x.shape[-2:]))

    height, block = attention_tile(gpu(steps.target), queries, typical(depth), typical(width), node.dtype)
    arguments = {
        "query": by_head(query),
        "key": by_head(key),
        "value": by_head(value),
        **score_arguments(steps, node, operands, lambda x: by_head(steps.broadcast(x, (*node.shape[:-1], keys)))),
        "QUERIES": height,
        "KEYS": block,
    }
    grid = ceil_div(queries, height), heads
    job = Job(attention, arguments, grid, node.dtype, (heads, queries, width), 0, node.origin)
    return Formula.of(job, node.dtype, node.shape)
