"""Attention."""

from tilework.core.symbolic import Shape, ceil_div, product
from tilework.engine.formulas import Formula, Job
from tilework.engine.selection.cpu.tiling import register_tiles
from tilework.engine.selection.scores import score_arguments
from tilework.engine.steps import Steps
from tilework.engine.tuning.choices import choose
from tilework.graph import nodes
from tilework.kernels.cpu.attention import AttentionTiling, attention


def select_attention(steps: Steps, node: nodes.Attention, *operands: Formula) -> Formula:
    query, key, value = operands[:3]
    target, heads, key_heads = steps.target, product(node.shape[:-2]), product(key.shape[:-2])
    (queries, depth), (keys, width) = query.shape[-2:], value.shape[-2:]
    assert isinstance(depth, int)
    assert isinstance(width, int)
    tiles = register_tiles(target, keys, queries, depth, node.dtype.itemsize, whole_vectors=True)
    rows, block = choose("register tile", tiles)
    # A block's scores and values fill the first-level cache.
    key_block = max(1, target.l1_bytes // ((block + width) * node.dtype.itemsize * rows)) * rows
    value_rows, _ = register_tiles(target, width, block, keys, node.dtype.itemsize, columns=block)[0]
    arguments = {
        "query": steps.in_memory(query, (heads, queries, depth)),
        "key": steps.in_memory(key, (key_heads, keys, depth)),
        "value": steps.in_memory(value, (key_heads, keys, width)),
        **score_arguments(steps, node, operands, lambda x: _by_key(steps, x, (*node.shape[:-1], keys))),
        "T": AttentionTiling(block, key_block, rows, value_rows, target.lanes),
    }
    cost = heads * queries * keys * (depth + width) // target.lanes
    job = Job(
        attention, arguments, (ceil_div(queries, block), heads), node.dtype, (heads, queries, width), cost, node.origin
    )
    return Formula.of(job, node.dtype, node.shape)


def _by_key(steps: Steps, x: Formula, scores: Shape) -> Formula:
    """A bias or mask as [head, key, query], since the kernel's vectors run along the queries."""
    *batch, queries, keys = scores
    swapped = steps.transpose(x, [*range(len(batch)), len(batch) + 1, len(batch)])
    stored = steps.row_major(swapped)
    return steps.readable(steps.broadcast(stored, (*batch, keys, queries)), (product(batch), keys, queries))
