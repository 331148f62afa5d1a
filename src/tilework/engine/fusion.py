"""Walks a graph, growing each node's formula from its operands', and storing one only where it must be."""

from collections import defaultdict

import numpy as np

from tilework.core import dtypes
from tilework.core.symbolic import product
from tilework.core.target import Target
from tilework.engine import formulas
from tilework.engine.formulas import Formula, Job, Leaf, Storage
from tilework.engine.selection import select_kernel
from tilework.engine.steps import Step, Steps, code_size
from tilework.engine.work import with_flops
from tilework.graph import nodes
from tilework.graph.graph import Graph, Refusal
from tilework.graph.nodes import Node

_MAX_TERMS = 96  # bounds the code of one kernel, and keeps compile time linear in a long chain
_POINTWISE = (nodes.Elementwise, nodes.Cast, nodes.Bitcast, nodes.Quantize, nodes.Dequantize, nodes.Lookup)


def fuse(graph: Graph, target: Target) -> tuple[list[Step], list[Storage], list[Storage], list[Refusal]]:
    """The steps that compute a graph, the storage of its inputs and of its outputs, and what was not fused."""
    fusion = _Fusion(graph, target)
    return fusion.steps.all, fusion.inputs, fusion.outputs, fusion.steps.refusals


class _Fusion:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.steps = Steps(target)
        self.values: dict[Node, Formula] = {}
        self.inputs = [Storage("input", product(x.shape) * x.dtype.itemsize) for x in graph.inputs]
        self._named = {x.name: storage for x, storage in zip(graph.inputs, self.inputs, strict=True)}
        order, results = graph.nodes(), list(graph.outputs.values())
        users: dict[Node, list[Node | None]] = defaultdict(list)
        for user, operands in [*((node, node.operands) for node in order), (None, results)]:
            for operand in operands:
                users[operand].append(user)
        meetings = _meeting_points(order, users)
        waiting: dict[Node, list[Job]] = defaultdict(list)
        for node in order:
            formula = self.values[node] = self._formula(node)
            self.steps.shared.difference_update(waiting.pop(node, ()))
            if code_size(formula) > _MAX_TERMS:
                self._settle(node, "the fused expression would grow too long")
            elif len(users[node]) > 1 and meetings[node] is node:
                self._settle(node, "several nodes or outputs read its result")
            elif len(users[node]) > 1 and formula.job and formula.job not in self.steps.shared:
                self.steps.shared.add(formula.job)
                waiting[meetings[node]].append(formula.job)
        self.outputs = [self._output(self.values[node]) for node in results]

    def _formula(self, node: Node) -> Formula:
        if 0 in node.shape:
            return Formula.number(0, node.dtype, node.shape)
        steps, operands = self.steps, [self.values[operand] for operand in node.operands]
        match node:
            case nodes.Input(name):
                return Formula.of(self._named[name], node.dtype, node.shape)
            case nodes.Const(value):
                return (
                    Formula.number(value.flat[0], node.dtype, node.shape) if _is_plain(value) else steps.constant(value)
                )
            case nodes.Sizes(value):
                return Formula.of(Storage("sizes", 8 * value.size, value), node.dtype, node.shape)
            case nodes.Iota():
                return Formula.of(None, node.dtype, node.shape)
            case nodes.Reshape():
                return steps.reshape(operands[0], node.shape)
            case nodes.Transpose(_, order):
                return steps.transpose(operands[0], order)
            case nodes.Slice(_, starts, strides):
                return steps.slice(operands[0], starts, strides, node.shape)
            case nodes.Broadcast():
                return steps.broadcast(operands[0], node.shape)
            case _ if isinstance(node, _POINTWISE):
                return self._pointwise(node).with_origin(node.origin)
        return with_flops(select_kernel(steps, node, *operands), node, operands)

    def _pointwise(self, node: Node) -> Formula:
        # A formula can finish only one job, so it keeps the last. That one's operands are the likeliest to be in cache.
        jobs = [self.values[x].job for x in node.operands if x.shape == node.shape and self.values[x].job]
        for operand in node.operands:
            if self.values[operand].job not in (None, *jobs[-1:]):
                self._settle(operand, "its result meets that of another kernel, which takes the epilogue")
        operands = [self.steps.broadcast(self.values[operand], node.shape) for operand in node.operands]
        match node:
            case nodes.Elementwise(op):
                return formulas.combine(op, *operands)
            case nodes.Bitcast():
                return operands[0].bitcast(node.dtype)
            case nodes.Quantize():
                return formulas.quantize(*operands)
            case nodes.Dequantize():
                return formulas.dequantize(*operands)
            case nodes.Lookup(_, table):
                return operands[0].looked_up(Storage("constant", table.nbytes, table), node.dtype)
        return operands[0].cast(node.dtype)

    def _settle(self, node: Node, reason: str) -> None:
        """Put a node in memory. One that widens its operand stores that instead, and is repeated at each use."""
        formula = self.values[node]
        if isinstance(node, nodes.Cast | nodes.Dequantize) and node.x.dtype.itemsize < node.dtype.itemsize:
            for operand in node.operands:
                self._settle(operand, reason)
            self.values[node] = self._formula(node)
        elif formula.job or formula.operations:
            self.values[node] = self.steps.stored(formula)
            self.steps.refusals.append(Refusal("fusion", node.origin, f"its result is stored: {reason}"))

    def _output(self, formula: Formula) -> Storage:
        size = formula.size * formula.dtype.itemsize
        match formula.view:
            case Leaf(Storage("temporary") as source, _, layout) if (
                layout.is_row_major(formula.shape) and layout.offset == 0 and source.size == size
            ):
                source.kind = "output"
                return source
        storage = Storage("output", size)
        self.steps.store(formula, Formula.of(storage, formula.dtype, formula.shape))
        return storage


def _meeting_points(order: list[Node], users: dict[Node, list[Node | None]]) -> dict[Node, Node]:
    """For each node, the last of the element-wise nodes through which all its uses flow together, or itself.

    A node with several users need not be stored if they meet again, as in `x * sigmoid(x)`.
    """
    meetings: dict[Node, Node] = {}
    for node in reversed(order):
        ends = {
            meetings[user] if isinstance(user, _POINTWISE) and user.shape == node.shape else node
            for user in users[node]
        }
        meetings[node] = ends.pop() if len(ends) == 1 else node
    return meetings


def _is_plain(value: np.ndarray) -> bool:
    """Whether a constant goes into the code. Other scalars stay in memory, so that more layers share a kernel."""
    if value.size != 1:
        return False
    number = float(value.flat[0])
    return number in (0, 1) or (
        value.dtype not in (dtypes.int8, dtypes.uint8) and (number * 2 % 1 == 0 or np.isinf(number))
    )
