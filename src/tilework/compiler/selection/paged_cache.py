"""The specification of the write to a paged key-value cache, and the arguments that attention over one shares."""

from typing import Any

from tilework.compiler.dataflow import Dataflow, cycles_of, temporary
from tilework.compiler.expressions import Expr
from tilework.compiler.selection.spec import fixed_spec
from tilework.graph.paged import KEYS, VALUES, PagedAccess, PagedAttention, PagedWrite
from tilework.kernels.paged_cache import PagedScoring, paged_write

_MISS_CYCLES = 20  # for each cache line, with several on their way at once


def _layer(flow: Dataflow, node: PagedAccess, cache: Expr) -> Expr:
    """The node's layer of the cache: [page, key head, 2, slots * depth]. It is an offset, so layers share code."""
    pages, _, *inner = cache.shape
    return flow.slice(flow.row_major(cache), (0, node.layer, 0, 0, 0), [1] * 5, (pages, 1, *inner)).reshape(
        (pages, *inner)
    )


def attention_arguments(
    flow: Dataflow, node: PagedAttention, cache: Expr, tables: Expr, positions: Expr, query: Expr
) -> dict[str, Any]:
    """The arguments that the paged attention of every device takes."""
    layer, (pages, _, heads, _, size) = _layer(flow, node, cache), cache.shape
    keys, values = (flow.slice(layer, (0, 0, part, 0), [1] * 4, (pages, heads, 1, size)) for part in (KEYS, VALUES))
    return {
        "query": flow.readable(query, query.shape),
        "keys": keys.reshape((pages, heads, node.depth, node.slots)),
        "values": values.reshape((pages, heads, node.slots, node.depth)),
        "tables": flow.row_major(tables),
        "positions": flow.row_major(positions),
        "S": PagedScoring(node.scale, node.soft_cap, node.group, node.window),
    }


@fixed_spec("paged_write")
def write(
    flow: Dataflow, node: PagedWrite, cache: Expr, tables: Expr, positions: Expr, keys: Expr, values: Expr
) -> Expr:
    result = cache if node.in_place else temporary(cache)
    if not node.in_place:
        flow.store(cache.with_origin(node.origin), result)
    if keys.size == 0:
        return result
    arguments = {
        "new_keys": flow.readable(keys, keys.shape),
        "new_values": flow.readable(values, values.shape),
        "tables": flow.row_major(tables),
        "positions": flow.row_major(positions),
    }
    (sequences, tokens, heads, _), layer = keys.shape, _layer(flow, node, result)
    # A key is stored an element at a time, and each element of a sequence's first key misses the cache.
    cycles = 2 * keys.size + _MISS_CYCLES * sequences * heads * node.depth + cycles_of(keys, flow.target)
    call = flow.call(paged_write, arguments, (tokens, heads, sequences), node.dtype, layer.shape, cycles)
    flow.run(call, [layer], out=layer)
    return result
