"""A whole model in the graph IR."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tilework.core.dtypes import DType
from tilework.core.precision import Precision
from tilework.core.symbolic import Size, evaluate
from tilework.graph.nodes import Input, Node


@dataclass(frozen=True)
class Assumption:
    """Something about the named dimensions that the graph needs: `value == 0` if `exact`, else `value >= 0`.

    It is checked when a shape is bound. Where one fails, the model is imported again with those dimensions fixed,
    which gives either a graph for that shape (a size of 1 that broadcasts, say) or the reason why there is none.
    """

    value: Size
    exact: bool
    guessed: bool = False  # it is one outcome of a comparison, and the other would give a graph too

    def holds(self, dimensions: Mapping[str, int]) -> bool:
        number = evaluate(self.value, dimensions)
        return number == 0 if self.exact else number >= 0


@dataclass(frozen=True)
class Refusal:
    """Why a rule left alone something that looked like its pattern."""

    rule: str
    origin: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Input, ...]
    outputs: dict[str, Node]
    assumptions: tuple[Assumption, ...] = ()
    files: tuple[Path, ...] = ()  # the external data files that its constants were read from
    refusals: tuple[Refusal, ...] = ()
    types: Mapping[str, DType] = field(default_factory=dict)  # of the inputs and outputs that kernels see as storage
    uses_plugins: bool = False
    passed_on: frozenset[str] = frozenset()  # the outputs that the rest of a segmented model goes on to use
    precision: Precision = field(default_factory=Precision)  # what the last pass converts it to
    # The float32 nodes that are float16 in the model. A device may round them, and the graph's meaning does not.
    halves: frozenset[Node] = frozenset()

    def nodes(self) -> list[Node]:
        """Every node that an output needs, operands first."""
        return operands_first(self.outputs.values())


def operands_first(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The roots and all that they need, without recursion, since a model may be deeper than Python's stack.

    The walk leaves out the `known` nodes, and does not look behind them.
    """
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))
    return order
