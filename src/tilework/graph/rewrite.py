"""The driver of the rewrite rules: it applies them to a graph, operands first, until none applies."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from tilework.graph.builder import Tensor
from tilework.graph.graph import Graph, Refusal, operands_first
from tilework.graph.nodes import Const, Input, Node


@dataclass(frozen=True)
class Declined:
    """What a rule returns when its pattern matches but a condition fails. It is recorded as a `Refusal`."""

    reason: str


Outcome: TypeAlias = Node | Tensor | Declined | None
Uses: TypeAlias = Counter[Node]  # how many operands and graph outputs refer to each node
N = TypeVar("N", bound=Node)


@dataclass(frozen=True)
class Rule:
    """A rewrite of single nodes. `apply` returns a replacement, `Declined`, or None if its pattern does not match."""

    kinds: tuple[type[Node], ...]
    apply: Callable[[Any, Uses], Outcome]


def rule(*kinds: type[Node]) -> Callable[[Callable[[N, Uses], Outcome]], Rule]:
    """Make a function into a rule for nodes of these classes. A replacement must have the node's type and shape."""
    return lambda function: Rule(kinds, function)


def merged_origin(nodes: Iterable[Node]) -> tuple[str, ...]:
    """The ONNX nodes that any of these nodes came from, in order and without repeats."""
    return tuple(dict.fromkeys(name for node in nodes for name in node.origin))


def set_origin(node: Node, origin: tuple[str, ...]) -> None:
    """Set a node's origin in place. This is only safe for a new node, which no graph holds yet."""
    object.__setattr__(node, "origin", origin)


def pass_on_origin(root: Node, origin: tuple[str, ...], known: set[Node]) -> None:
    """Give `origin` to the new nodes behind `root` that have none, and add all the new ones to `known`."""
    for made in operands_first([root], known):
        set_origin(made, made.origin or origin)
        known.add(made)


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """Apply the rules until none matches. At each node, the first rule that gives a replacement wins.

    The nodes that a rule makes are rewritten too, so every rule must make progress.
    """
    rewriter = _Rewriter(graph, rules)
    outputs = {name: rewriter.final_form(node) for name, node in graph.outputs.items()}
    refusals = tuple(dict.fromkeys([*graph.refusals, *rewriter.refusals]))
    halves = frozenset(rewriter.final[node] for node in graph.halves if node in rewriter.final)
    return replace(graph, outputs=outputs, refusals=refusals, halves=halves)


class _Rewriter:
    """The state of one call of `rewrite`. It keeps the use counts up to date as nodes are replaced."""

    def __init__(self, graph: Graph, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self.refusals: list[Refusal] = []
        self.final: dict[Node, Node] = {}  # the final form of each node that has been visited
        self.successors: dict[Node, Node] = {}  # replacements that are yet to be rewritten themselves
        self.uses: Uses = Counter(graph.outputs.values())
        self.uses.update(operand for node in graph.nodes() for operand in node.operands)

    def final_form(self, root: Node) -> Node:
        """Rewrite `root` and all that it depends on, without recursion, and return its final form."""
        stack = [root]
        while stack:
            node = stack[-1]
            needed = [self.successors[node]] if node in self.successors else node.operands
            if node in self.final:
                stack.pop()
            elif waiting := [each for each in needed if each not in self.final]:
                stack.extend(reversed(waiting))
            elif node in self.successors:
                self.final[node] = self.final[self.successors.pop(node)]
            elif any(self.final[operand] is not operand for operand in needed):
                self.successors[node] = node.map_operands(self.final.__getitem__)
                self.uses[self.successors[node]] = self.uses.pop(node, 0)
            elif (replacement := self._first_match(node)) is not None:
                self._substitute(node, replacement)
            else:
                self.final[node] = node
        return self.final[root]

    def _first_match(self, node: Node) -> Node | None:
        for each in self.rules:
            outcome = each.apply(node, self.uses) if isinstance(node, each.kinds) else None
            if isinstance(outcome, Declined):
                self.refusals.append(Refusal(each.apply.__name__, node.origin, outcome.reason))
            elif outcome is not None:
                result = outcome.node if isinstance(outcome, Tensor) else outcome
                assert (result.dtype, result.shape) == (node.dtype, node.shape), f"{each.apply.__name__} retyped {node}"
                if result is not node:
                    return result
        return None

    def _substitute(self, old: Node, new: Node) -> None:
        """Move the uses of `old` to `new`, and the origins of the nodes that die to the nodes that are made."""
        made = operands_first([new], self.final)
        self.uses.update(operand for node in made for operand in node.operands)
        self.uses[new] += self.uses.pop(old, 0)
        self.successors[old] = new
        dead = [old]
        for node in dead:
            for operand in node.operands:
                self.uses[operand] -= 1
                if self.uses[operand] == 0 and not isinstance(operand, Const | Input):
                    dead.append(operand)
        origin, claimed = merged_origin(reversed(dead)), set(merged_origin(made))
        for node in made:
            if not node.origin:
                set_origin(node, origin)
            elif node is new:
                set_origin(node, node.origin + tuple(name for name in origin if name not in claimed))
