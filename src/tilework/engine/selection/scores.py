"""The arguments that the attention kernels of all devices share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilework.core import dtypes
from tilework.core.symbolic import MAX_DIMENSION, product
from tilework.engine.formulas import Formula, combine
from tilework.engine.steps import Steps
from tilework.graph import nodes
from tilework.kernels.scores import Masks, Scoring

_FARTHEST = 4 * MAX_DIMENSION  # a wider window hides nothing, and might overflow a position


def score_arguments(
    steps: Steps, node: nodes.Attention, operands: Sequence[Formula], lay_out: Callable[[Formula], Formula]
) -> dict[str, Any]:
    """`lay_out` puts a bias or mask in the form that the kernel reads."""
    given, batch = node.by_field(operands), node.shape[:-2]
    bias, mask = (lay_out(given[name]) if name in given else None for name in ("bias", "mask"))
    starts, stops = _key_spans(steps, node, given) if node.limits_positions else (None, None)
    sinks = given.get("sinks")
    return {
        "masks": Masks(bias, mask, starts, stops),
        "sinks": sinks and steps.readable(steps.broadcast(sinks, (*batch, 1, 1)), (product(batch),)),
        "S": Scoring(node.scale, node.soft_cap, node.group, node.masked_score, node.nan_guard),
    }


def _key_spans(steps: Steps, node: nodes.Attention, given: Mapping[str, Formula]) -> list[Formula]:
    """Causality, a window and key lengths leave each query one run of keys: its start and stop, as [head, query]."""
    shape, (before, after) = (*node.shape[:-1], 1), node.window
    after = 0 if node.causal else after

    def number(value: int) -> Formula:
        return Formula.number(min(max(value, -_FARTHEST), _FARTHEST), dtypes.int64, shape)

    positions = steps.broadcast(Formula.of(None, dtypes.int64, (*[1] * (node.rank - 2), *shape[-2:])), shape)
    if "offset" in given:
        positions = combine("add", positions, steps.broadcast(steps.stored(given["offset"]), shape))
    starts = number(0) if before is None else combine("sub", positions, number(before))
    stops = number(MAX_DIMENSION) if after is None else combine("add", positions, number(after + 1))
    if "key_lengths" in given:
        stops = combine("minimum", stops, steps.broadcast(steps.stored(given["key_lengths"]), shape))
    return [steps.readable(x, (product(shape[:-2]), shape[-2])) for x in (starts, stops)]
