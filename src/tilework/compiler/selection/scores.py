"""The arguments that the attention kernels of all devices share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilework.compiler.dataflow import Dataflow
from tilework.compiler.expressions import Expr, combine
from tilework.core import dtypes
from tilework.core.symbolic import MAX_DIMENSION, product
from tilework.graph import nodes
from tilework.kernels.scores import Masks, Scoring

_FARTHEST = 4 * MAX_DIMENSION  # a wider window hides nothing, and might overflow a position


def score_arguments(
    flow: Dataflow, node: nodes.Attention, operands: Sequence[Expr], lay_out: Callable[[Expr], Expr]
) -> dict[str, Any]:
    """The masks, sinks and constants of an attention kernel. `lay_out` puts a bias or mask in the kernel's form."""
    given, batch = node.by_field(operands), node.shape[:-2]
    bias, mask = (lay_out(given[name]) if name in given else None for name in ("bias", "mask"))
    starts, stops = _key_spans(flow, node, given) if node.limits_positions else (None, None)
    sinks = given.get("sinks")
    return {
        "masks": Masks(bias, mask, starts, stops),
        "sinks": sinks and flow.readable(flow.broadcast(sinks, (*batch, 1, 1)), (product(batch),)),
        "S": Scoring(node.scale, node.soft_cap, node.group, node.masked_score, node.nan_guard),
    }


def _key_spans(flow: Dataflow, node: nodes.Attention, given: Mapping[str, Expr]) -> list[Expr]:
    """The start and stop, as [head, query], of the keys that causality, a window and key lengths leave each query."""
    shape, (before, after) = (*node.shape[:-1], 1), node.window
    after = 0 if node.causal else after

    def number(value: int) -> Expr:
        return Expr.number(min(max(value, -_FARTHEST), _FARTHEST), dtypes.int64, shape)

    positions = flow.broadcast(Expr.of(None, dtypes.int64, (*[1] * (node.rank - 2), *shape[-2:])), shape)
    if "offset" in given:
        positions = combine("add", positions, flow.broadcast(flow.materialize(given["offset"]), shape))
    starts = number(0) if before is None else combine("sub", positions, number(before))
    stops = number(MAX_DIMENSION) if after is None else combine("add", positions, number(after + 1))
    if "key_lengths" in given:
        stops = combine("minimum", stops, flow.broadcast(flow.materialize(given["key_lengths"]), shape))
    return [flow.readable(x, (product(shape[:-2]), shape[-2])) for x in (starts, stops)]
