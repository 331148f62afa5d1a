"""Reduce, Softmax and Normalize."""

from collections.abc import Sequence
from typing import Any

from tilework.core import scalar
from tilework.core.symbolic import ceil_div, product
from tilework.engine.formulas import Formula, Job
from tilework.engine.layouts import typical
from tilework.engine.steps import Steps, inverse, is_cheap
from tilework.graph import nodes
from tilework.kernels import reductions
from tilework.language.jit import Kernel

_SHAREABLE = 1 << 14  # elements: a reduction to one value that is larger goes in two stages, so that workers share it


def select_reduce(steps: Steps, node: nodes.Reduce, x: Formula) -> Formula:
    if x.size == 0:
        return Formula.number(scalar.identity(node.op, x.dtype), x.dtype, node.shape)
    axes = [axis for axis in node.axes if x.shape[axis] != 1]
    if len(axes) > 1 and product(node.shape) == 1 and typical(x.size) > _SHAREABLE:
        x = _reduce(steps, node, x, steps.natural_order(x)[-1:])
    return _reduce(steps, node, x, axes) if axes else x


def _reduce(steps: Steps, node: nodes.Reduce, x: Formula, axes: Sequence[int]) -> Formula:
    """Vectors run along whichever axis is innermost in memory, whether that is reduced or kept."""
    natural = steps.natural_order(x)
    last_reduced = max(natural.index(axis) for axis in axes)
    outer = [axis for axis in natural[:last_reduced] if axis not in axes]
    groups = outer, [axis for axis in natural if axis in axes], natural[last_reduced + 1 :]
    order = [axis for group in groups for axis in group]
    rows, length, columns = (product(x.shape[axis] for axis in group) for group in groups)
    kept = tuple(1 if axis in axes else x.shape[axis] for axis in order)
    x, cost = steps.transpose(x, order), 2 * steps.cost(x)
    if columns == 1:
        arguments = {"x": steps.readable(x, (rows, length)), "OP": node.op, "BLOCK": steps.block(length)}
        job = Job(reductions.reduce_rows, arguments, (rows,), x.dtype, (rows,), cost, node.origin)
    else:
        block = steps.block(columns)
        arguments = {"x": steps.readable(x, (rows, length, columns)), "OP": node.op, "BLOCK": block}
        grid = ceil_div(columns, block), rows
        job = Job(reductions.reduce_columns, arguments, grid, x.dtype, (rows, columns), cost, node.origin)
    return steps.transpose(Formula.of(job, x.dtype, kept), inverse(order))


def select_softmax(steps: Steps, node: nodes.Softmax, x: Formula) -> Formula:
    return _by_rows(steps, node, x, [node.axis], reductions.softmax, {})


def select_normalize(steps: Steps, node: nodes.Normalize, x: Formula) -> Formula:
    return _by_rows(steps, node, x, node.axes, reductions.normalize, {"EPSILON": node.epsilon})


def _by_rows(
    steps: Steps, node: nodes.Node, x: Formula, axes: Sequence[int], kernel: Kernel[..., None], options: dict[str, Any]
) -> Formula:
    order = sorted(steps.natural_order(x), key=lambda axis: axis in axes)
    shape = tuple(
        product(size for axis, size in enumerate(x.shape) if (axis in axes) == side) for side in (False, True)
    )
    x = steps.transpose(x, order)
    # These kernels read each row three times.
    rows = steps.readable(x if is_cheap(x) else steps.row_major(x), shape)
    arguments = {"x": rows, "BLOCK": steps.block(shape[1]), **options}
    job = Job(kernel, arguments, (shape[0],), x.dtype, shape, 6 * steps.cost(rows), node.origin)
    return steps.transpose(Formula.of(job, x.dtype, x.shape), inverse(order))
