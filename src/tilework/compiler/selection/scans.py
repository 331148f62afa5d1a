"""Specifications of the nodes that walk an axis in order: Scan, Scatter, TopK and Recurrence."""

from tilework.compiler.dataflow import Dataflow, cycles_of, row_block, temporary
from tilework.compiler.expressions import Expr, IndexCheck
from tilework.compiler.selection.movement import zero_padded
from tilework.compiler.selection.operands import laid_out
from tilework.compiler.selection.spec import fixed_spec
from tilework.core.symbolic import ceil_div, product, typical
from tilework.core.target import GpuTarget
from tilework.graph import scans
from tilework.kernels.recurrent import recurrence as recurrence_kernel
from tilework.kernels.scan import scan as scan_kernel
from tilework.kernels.scatter import scatter as scatter_kernel
from tilework.kernels.topk import top as top_kernel

_ACCUMULATORS = 8  # vectors
_RECURRENT_ROWS = 4


@fixed_spec("scan")
def scan(flow: Dataflow, node: scans.Scan, x: Expr) -> Expr:
    shape = product(x.shape[: node.axis]), x.shape[node.axis], product(x.shape[node.axis + 1 :])
    block = row_block(shape[2], flow.target)
    arguments = {"x": flow.readable(x, shape), "OP": node.op, "BLOCK": block}
    grid, cycles = (ceil_div(shape[2], block), shape[0]), 4 * x.size // min(block, flow.target.parallel_width)
    return flow.call(scan_kernel, arguments, grid, x.dtype, shape, cycles).reshape(x.shape)


@fixed_spec("scatter")
def scatter(flow: Dataflow, node: scans.Scatter, x: Expr, indices: Expr, updates: Expr) -> Expr:
    result = x if node.in_place else temporary(x)
    if not node.in_place:
        flow.store(x.with_origin(node.origin), result)
    if updates.size == 0:
        return result
    block = row_block(x.shape[2], flow.target)
    arguments = {
        "indices": flow.readable(indices, indices.shape),
        "updates": flow.readable(updates, updates.shape),
        "old": result,
        "OP": node.op,
        "BLOCK": block,
    }
    grid, cycles = (ceil_div(x.shape[2], block), x.shape[0]), 8 * indices.size + cycles_of(updates, flow.target)
    call = flow.call(scatter_kernel, arguments, grid, x.dtype, x.shape, cycles, IndexCheck(x.shape[1]))
    flow.run(call, [result], out=result)
    return result


@fixed_spec("top_k")
def top_k(flow: Dataflow, node: scans.TopK, keys: Expr) -> Expr:
    result = temporary(Expr.number(0, node.dtype, node.shape))
    arguments, cycles = {"keys": flow.row_major(keys), "old": result}, 3 * keys.size + 200 * result.size
    flow.run(flow.call(top_kernel, arguments, node.shape[:1], node.dtype, node.shape, cycles), [result], out=result)
    return result


@fixed_spec("recurrence")
def recurrence(
    flow: Dataflow,
    node: scans.Recurrence,
    x: Expr,
    weights: Expr,
    initial: Expr,
    active: Expr,
    extra: Expr | None = None,
) -> Expr:
    (time, batch, gates, width), vector = x.shape, flow.target.parallel_width

    def tile(rows: int) -> tuple[int, int]:
        return rows, min(typical(width), vector * max(1, _ACCUMULATORS * 4 // (rows * x.dtype.itemsize)))

    rows, block = tile(min(batch, _RECURRENT_ROWS) if isinstance(batch, int) else 1)
    may_grow = not isinstance(batch, int) and isinstance(width, int) and not isinstance(flow.target, GpuTarget)
    panels = ceil_div(width, block)
    whole = zero_padded(flow, weights, (gates, width, panels * block)).reshape((gates, width, panels, block))
    shares = flow.transpose(x, (0, 2, 1, 3))
    arguments = {
        "x": flow.in_memory(shares, shares.shape),
        "weights": laid_out(flow, flow.transpose(whole, (0, 2, 1, 3))),
        "initial": flow.readable(initial, initial.shape),
        "active": flow.readable(active, (time, batch, 1)),
        "extra": extra and flow.readable(extra, extra.shape),
        "CELL": node.cell,
        "TILE": (rows, block),
        "TALLER": tile(_RECURRENT_ROWS) if may_grow else None,
    }
    grid, cycles = (ceil_div(batch, rows),), x.size * width // vector
    return flow.call(recurrence_kernel, arguments, grid, node.dtype, node.shape, cycles)
