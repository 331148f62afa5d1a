"""A graph: its inputs, outputs and shape guards, and the walk over its nodes."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tilework.core.dtypes import DType
from tilework.core.options import Precision
from tilework.core.symbolic import Size, evaluate
from tilework.graph.nodes import Input, Node


@dataclass(frozen=True)
class ShapeGuard:
    """A condition on the named dimensions that the graph relies on: `value == 0` if `exact`, else `value >= 0`.

    Guards are checked when a shape is bound. If one fails, the model is imported again for those dimensions, which
    gives either a graph for that shape (a size of 1 that broadcasts, say) or the reason why there is none.
    """

    value: Size
    exact: bool
    speculative: bool = False  # it records one outcome of a comparison, whose other outcome is valid too

    def holds(self, dimensions: Mapping[str, int]) -> bool:
        number = evaluate(self.value, dimensions)
        return number == 0 if self.exact else number >= 0


@dataclass(frozen=True)
class Refusal:
    """A record of why an optimization did not apply where it seemed to, which `tilework inspect` shows."""

    rule: str
    origin: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class SourceNode:
    """What the profiler needs to know of an ONNX node, beside its name."""

    operator: str
    module: str  # the qualified name of the torch module that it was exported from, or ""


@dataclass(frozen=True)
class Graph:
    """Immutable dataflow: a whole model, or a part that has no control flow.

    Its nodes are those that its outputs depend on, and a pass returns a new graph.
    """

    inputs: tuple[Input, ...]
    outputs: dict[str, Node]
    guards: tuple[ShapeGuard, ...] = ()
    files: tuple[Path, ...] = ()  # the external data files that its constants were read from
    refusals: tuple[Refusal, ...] = ()
    # The declared types of the inputs and outputs whose nodes hold only their bits, as for bfloat16 and strings.
    types: Mapping[str, DType] = field(default_factory=dict)
    uses_custom_operators: bool = False
    passed_on: frozenset[str] = frozenset()  # the outputs that later steps of the model read
    # For each output that is a *state*, the input that it overwrites. The two have one type and shape, and the buffer
    # lasts from one run to the next.
    states: Mapping[str, str] = field(default_factory=dict)
    precision: Precision = field(default_factory=Precision)  # the float types that the user and the device ask for
    # The float32 nodes that are float16 in the model. A pass may round them for a device; the evaluator does not.
    halves: frozenset[Node] = frozenset()
    sources: Mapping[str, SourceNode] = field(default_factory=dict)  # by the names in its nodes' origins

    def nodes(self) -> list[Node]:
        """Every node that an output depends on, in topological order."""
        return operands_first(self.outputs.values())

    def users(self, order: Iterable[Node]) -> dict[Node, list[Node | None]]:
        """Each node's users, once for each use. None stands for an output of the graph. `order` is its `nodes()`."""
        users: dict[Node, list[Node | None]] = defaultdict(list)
        for user, operands in [*((node, node.operands) for node in order), (None, self.outputs.values())]:
            for operand in operands:
                users[operand].append(user)
        return users

    def with_nodes(self, new: Mapping[Node, Node]) -> "Graph":
        """Copy the graph, with each output `x` replaced by `new[x]`."""
        return replace(self, outputs={name: new[node] for name, node in self.outputs.items()})


def operands_first(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The roots and all that they depend on, in topological order.

    The walk leaves out the `known` nodes, and does not look behind them. It does not recurse, since a model may be
    deeper than Python's stack.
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
