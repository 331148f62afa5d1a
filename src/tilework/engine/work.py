"""How many operations a step does and how many bytes it moves, for the profiler's rates."""

from collections.abc import Iterator, Sequence
from typing import Any

from tilework.core.symbolic import Size, product
from tilework.engine.formulas import Formula, Storage
from tilework.engine.steps import Step
from tilework.graph import nodes, serial

_ROW_OPERATIONS = 5  # for each element of a softmax or a norm: two reductions, and three steps between and after


def with_flops(result: Formula, node: nodes.Node, operands: Sequence[Formula]) -> Formula:
    """Note a node's operations on the job that finishes it. They are those of its definition, whatever the method."""
    if (job := result.job) and all(job is not each.job for each in operands):
        job.flops = _flops(node)
        job.on_bytes = isinstance(node, nodes.MatMul | nodes.Conv) and node.operands[0].dtype in nodes.BYTES
    return result


def _flops(node: nodes.Node) -> Size:
    results = product(node.shape)
    match node:
        case nodes.MatMul(a) | nodes.PackedMatMul(a):
            return 2 * results * a.shape[-1]
        case nodes.Conv(_, weight):
            return 2 * results * product(weight.shape[1:])
        case nodes.Pool(_, _, window):
            return results * product(window.taps)
        case nodes.Attention(query, key, value):
            return 2 * product(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        case nodes.Softmax() | nodes.Normalize():
            return _ROW_OPERATIONS * results
        case nodes.Reduce() | serial.Scan():
            return product(node.x.shape)
        case serial.Recurrence():
            return 2 * product(node.x.shape) * node.weights.shape[-1]
    return 0


def work(step: Step) -> tuple[Size, Size, Size]:
    """As in `Binding.work`. Each tensor counts once, however often the kernel reads it."""
    formulas = list(_formulas(tuple(step.arguments.values())))
    fused = sum(x.size * sum(op not in ("cast", "bitcast") for op in x.operations) for x in formulas)
    moved = {
        (leaf.source, leaf.layout.offset): _bytes(leaf.layout.modes, leaf.dtype.itemsize)
        for x in formulas
        for leaf in x.leaves
        if isinstance(leaf.source, Storage)
    }
    total = sum(moved.values())
    if step.index_limit is not None:  # it reads what its indices pick, not the whole table
        out = step.arguments["out"].destination
        total = 2 * out.size * out.dtype.itemsize
    return step.flops + fused, step.flops if step.on_bytes else 0, total


def _bytes(modes: Sequence[tuple[Size, Size]], itemsize: int) -> Size:
    return itemsize * product(size for size, stride in modes if stride != 0)


def _formulas(value: Any) -> Iterator[Formula]:
    if isinstance(value, Formula):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _formulas(item)
