"""Pad, Concat and Gather."""

from tilework.core.symbolic import Shape, Size, ceil_div, product
from tilework.engine.formulas import Formula, Job
from tilework.engine.layouts import Layout, typical
from tilework.engine.steps import Steps, inverse
from tilework.graph import nodes
from tilework.kernels import movement


def select_pad(steps: Steps, node: nodes.Pad, x: Formula, fill: Formula) -> Formula:
    return padded(steps, x, node.before, node.shape, fill, node.origin)


def padded(steps: Steps, x: Formula, before: Shape, shape: Shape, fill: Formula, origin: tuple[str, ...]) -> Formula:
    """`x` placed at `before` in a tensor of `shape`. What does not fit is cut off."""
    if shape == x.shape and all(amount == 0 for amount in before):
        return x
    order = steps.natural_order(x)
    x, sizes = steps.transpose(x, order), tuple(shape[axis] for axis in order)
    arguments = {
        "x": steps.readable(x, x.shape),
        "fill": steps.readable(fill, ()),
        "before": tuple(before[axis] for axis in order),
        "COLUMNS": min(steps.block(sizes[-1]), 2 * steps.target.lanes),
    }
    job = Job(movement.pad, arguments, (product(sizes[:-1]),), x.dtype, sizes, steps.cost(x), origin)
    return steps.transpose(Formula.of(job, x.dtype, sizes), inverse(order))


def select_concat(steps: Steps, node: nodes.Concat, *parts: Formula) -> Formula:
    """No kernel of its own: each part is stored straight into its slice of the result."""
    largest = max(parts, key=lambda part: typical(part.size))
    result = steps.temporary(largest.reshape(node.shape), Layout.dense(node.shape, steps.natural_order(largest)))
    starts: list[Size] = [0] * node.rank
    for part in parts:
        steps.store(part.with_origin(node.origin), steps.slice(result, tuple(starts), [1] * node.rank, part.shape))
        starts[node.axis] += part.shape[node.axis]
    return result


def select_gather(steps: Steps, node: nodes.Gather, x: Formula, indices: Formula) -> Formula:
    """The axes of `x` keep their order in memory, so that an image whose channels are last is gathered by pixels."""
    order = steps.natural_order(x) if 0 not in x.shape else list(range(len(x.shape)))
    x, at, count = steps.transpose(x, order), order.index(node.axis), indices.size
    outer, length, inner = product(x.shape[:at]), x.shape[at], product(x.shape[at + 1 :])
    kernel, shape = (
        (movement.gather_elements, (outer, count)) if inner == 1 else (movement.gather, (outer, count, inner))
    )
    block = min(steps.block(count), steps.target.lanes) if inner == 1 else steps.block(inner)
    arguments = {
        "x": steps.readable(x, (outer, length, *shape[2:])),
        "indices": steps.readable(indices, (count,)),
        "COLUMNS": block,
    }
    grid = ceil_div(count, block) if inner == 1 else count, outer
    cost = outer * count * (inner // steps.target.lanes + 4)
    job = Job(
        kernel, arguments, grid, x.dtype, shape, cost, node.origin, index_limit=length, index_name=node.index_name
    )
    gathered = Formula.of(job, x.dtype, (*x.shape[:at], count, *x.shape[at + 1 :]))
    return steps.transpose(gathered, inverse(order)).reshape(node.shape)
