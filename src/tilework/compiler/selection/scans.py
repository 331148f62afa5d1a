"""Specifications of the nodes that walk an axis in order: Scan, Scatter and TopK."""

from tilework.compiler.dataflow import Dataflow, cycles_of, row_block, temporary, uninitialized
from tilework.compiler.expressions import Expr, IndexCheck
from tilework.compiler.selection.spec import fixed_spec
from tilework.core.symbolic import ceil_div, product
from tilework.graph import scans
from tilework.kernels.scan import scan as scan_kernel
from tilework.kernels.scatter import scatter as scatter_kernel
from tilework.kernels.topk import top as top_kernel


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
    result = uninitialized(node.dtype, node.shape)
    arguments, cycles = {"keys": flow.row_major(keys), "old": result}, 3 * keys.size + 200 * result.size
    flow.run(flow.call(top_kernel, arguments, node.shape[:1], node.dtype, node.shape, cycles), [result], out=result)
    return result
