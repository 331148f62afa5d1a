"""Scan, Scatter, Top and Recurrence."""

from tilework.core.symbolic import ceil_div, product
from tilework.core.target import GpuTarget
from tilework.engine.formulas import Formula, Job
from tilework.engine.layouts import typical
from tilework.engine.selection.operands import laid_out, zero_padded
from tilework.engine.steps import Steps
from tilework.graph import serial
from tilework.kernels import recurrent
from tilework.kernels import serial as kernels

_ACCUMULATORS = 8  # vectors
_RECURRENT_ROWS = 4


def select_scan(steps: Steps, node: serial.Scan, x: Formula) -> Formula:
    shape = product(x.shape[: node.axis]), x.shape[node.axis], product(x.shape[node.axis + 1 :])
    block = steps.block(shape[2])
    arguments = {"x": steps.readable(x, shape), "OP": node.op, "BLOCK": block}
    grid, cost = (ceil_div(shape[2], block), shape[0]), 4 * x.size // min(block, steps.target.lanes)
    return Formula.of(Job(kernels.scan, arguments, grid, x.dtype, shape, cost, node.origin), x.dtype, x.shape)


def select_scatter(steps: Steps, node: serial.Scatter, x: Formula, indices: Formula, updates: Formula) -> Formula:
    steps.store(x.with_origin(node.origin), result := steps.temporary(x))
    if updates.size == 0:
        return result
    block = steps.block(x.shape[2])
    arguments = {"indices": steps.readable(indices, indices.shape), "updates": steps.readable(updates, updates.shape)}
    grid, cost = (ceil_div(x.shape[2], block), x.shape[0]), 8 * indices.size + steps.cost(updates)
    options = {"OP": node.op, "BLOCK": block}
    job = Job(kernels.scatter, arguments | options, grid, x.dtype, x.shape, cost, node.origin, index_limit=x.shape[1])
    return steps.in_place(job, result)


def select_top(steps: Steps, node: serial.Top, keys: Formula) -> Formula:
    arguments, cost = {"keys": steps.row_major(keys)}, 3 * keys.size + 200 * product(node.shape)
    job = Job(kernels.top, arguments, node.shape[:1], node.dtype, node.shape, cost, node.origin)
    return steps.in_place(job, steps.temporary(Formula.of(job, node.dtype, node.shape)))


def select_recurrence(
    steps: Steps,
    node: serial.Recurrence,
    x: Formula,
    weights: Formula,
    initial: Formula,
    active: Formula,
    extra: Formula | None = None,
) -> Formula:
    (time, batch, gates, width), lanes = x.shape, steps.target.lanes

    def tile(rows: int) -> tuple[int, int]:
        return rows, min(typical(width), lanes * max(1, _ACCUMULATORS * 4 // (rows * x.dtype.itemsize)))

    rows, block = tile(min(batch, _RECURRENT_ROWS) if isinstance(batch, int) else 1)
    may_grow = not isinstance(batch, int) and isinstance(width, int) and not isinstance(steps.target, GpuTarget)
    panels = ceil_div(width, block)
    whole = zero_padded(steps, weights, (gates, width, panels * block)).reshape((gates, width, panels, block))
    shares = steps.transpose(x, (0, 2, 1, 3))
    arguments = {
        "x": steps.in_memory(shares, shares.shape),
        "weights": laid_out(steps, steps.transpose(whole, (0, 2, 1, 3))),
        "initial": steps.readable(initial, initial.shape),
        "active": steps.readable(active, (time, batch, 1)),
        "extra": extra and steps.readable(extra, extra.shape),
    }
    options = {"CELL": node.cell, "TILE": (rows, block), "TALLER": tile(_RECURRENT_ROWS) if may_grow else None}
    grid, cost = (ceil_div(batch, rows),), x.size * width // lanes
    job = Job(recurrent.recurrence, arguments | options, grid, node.dtype, node.shape, cost, node.origin)
    return Formula.of(job, node.dtype, node.shape)
