"""Concat, which has no kernel: each part is stored straight into its slice of the result.

A part that other nodes read too is materialized before the Concat is reached. `ConcatRooms` puts it in that slice
then, so it is never copied, and its other readers see it with the result's strides.
"""

import itertools
from collections.abc import Iterator, Sequence

from tilework.compiler.dataflow import Dataflow, natural_order, uninitialized
from tilework.compiler.expressions import Expr
from tilework.compiler.layouts import Layout, Mode
from tilework.compiler.selection.spec import fixed_spec
from tilework.core.symbolic import Shape, product, typical
from tilework.graph import nodes

_LEAST_RUN = 128  # bytes; a reader of shorter runs would fetch the other parts' elements along with them


class ConcatRooms:
    """Materializes each node that is a part of a Concat inside that Concat's result. Of several, the largest wins."""

    def __init__(self, flow: Dataflow, order: Sequence[nodes.Node]) -> None:
        concats = sorted((x for x in order if isinstance(x, nodes.Concat)), key=lambda x: typical(product(x.shape)))
        self._flow = flow
        self._places = {part: (x, start) for x in concats for part, start in zip(x.parts, _starts(x), strict=True)}

    def materialize(self, node: nodes.Node, value: Expr) -> Expr:
        """Store a node's value, and return a view of it."""
        if node not in self._places:
            return self._flow.materialize(value)
        (whole, start), order = self._places[node], natural_order(value)
        run = product(node.shape[axis] for axis in order[order.index(whole.axis) :])
        if typical(run) * node.dtype.itemsize < _LEAST_RUN:
            return self._flow.materialize(value)
        result = _result(self._flow, whole, order)
        if result.leaves[0].layout != Layout.dense(whole.shape, order):  # an earlier part has chosen another order
            return self._flow.materialize(value)
        self._flow.store(value, room := self._flow.slice(result, start, [1] * node.rank, node.shape))
        return room


@fixed_spec("concat")
def concat(flow: Dataflow, node: nodes.Concat, *parts: Expr) -> Expr:
    """Store the parts that are not yet in their places."""

    def slices(whole: Expr) -> list[Expr]:
        return [flow.slice(whole, at, [1] * node.rank, x.shape) for at, x in zip(_starts(node), parts, strict=True)]

    # They may lie side by side already, as the first parts of a longer Concat do.
    if (whole := _extended(parts[0], node.axis, node.shape)) and slices(whole) == list(parts):
        return whole
    result = _result(flow, node, natural_order(max(parts, key=lambda part: typical(part.size))))
    for part, room in zip(parts, slices(result), strict=True):
        if part != room:
            flow.store(part.with_origin(node.origin), room)
    return result


def _result(flow: Dataflow, node: nodes.Concat, order: Sequence[int]) -> Expr:
    """The memory of a Concat's result. The first to ask for it gives the order of its axes."""
    return flow.once(node, lambda: uninitialized(node.dtype, node.shape, Layout.dense(node.shape, order)))


def _starts(node: nodes.Concat) -> Iterator[Shape]:
    """Where each part starts in the result."""
    for start in itertools.accumulate((x.shape[node.axis] for x in node.parts[:-1]), initial=0):
        yield tuple(start if axis == node.axis else 0 for axis in range(node.rank))


def _extended(x: Expr, axis: int, shape: Shape) -> Expr | None:
    """A view that goes on past the end of `x` along one axis, if `x` is a view with one stride along it."""
    axes = x.view.layout.split(x.shape) if x.view else None
    if not (x.view and axes and len(axes[axis]) == 1):
        return None
    axes[axis] = (Mode(shape[axis], axes[axis][0].stride),)
    layout = Layout.of(axes, x.view.layout.offset)
    return Expr.of(x.view.source, x.dtype, shape, layout) if layout.split(shape) else None
