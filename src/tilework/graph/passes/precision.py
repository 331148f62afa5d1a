"""Converts a graph's floats to the precision that was asked for.

Arithmetic is always in float32, which is what registers hold. A 16-bit precision narrows what takes the memory and the
time: the weights of products and the tables of gathers, and on a device that multiplies halves a product's other
operand too. Each is widened again right at its use, so the graph states every rounding and kernels fuse the widening.
It is the last pass, since the others would fold the widened weights back into float32.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType, float16, float32, float64
from tilework.core.errors import ModelError
from tilework.graph import nodes
from tilework.graph.builder import Tensor, constant
from tilework.graph.float_bits import from_double_bits, to_double_bits
from tilework.graph.graph import Graph, Refusal, operands_first
from tilework.graph.nodes import Attention, Bitcast, Cast, Const, Conv, Elementwise, Gather, Input, MatMul, Node
from tilework.graph.passes.patterns import is_matrix
from tilework.graph.rewrite import set_origin

_BFLOAT16_LARGEST = float(np.uint32(0x7F7F0000).view(float32))
_MOVES = (nodes.Reshape, nodes.Transpose, nodes.Slice, nodes.Broadcast, nodes.Pad, nodes.Concat, Gather)
_STEPS = ("floor", "ceil", "round", "rem", "eq", "ne", "sin", "cos")  # a last bit can change their results entirely


def convert_precision(graph: Graph) -> Graph:
    precision = graph.precision
    if precision.name is None:
        if not precision.device_has_float64:
            _refuse_float64(graph)
        return graph
    graph = _in_float32(graph)
    return graph if precision.name == "f32" else _Narrowing(graph).result


def _refuse_float64(graph: Graph) -> None:
    for node in graph.nodes():
        if node.dtype == float64:
            named = f"the input {node.name!r}" if isinstance(node, Input) else ", ".join(node.origin) or "a constant"
            raise ModelError(f"this device has no float64, which {named} needs\nhint: ask for precision='f32'")


def _saturated(value: np.ndarray, largest: float) -> np.ndarray:
    """Finite numbers stay finite."""
    return np.where(np.isinf(value), value, value.clip(-largest, largest))


# Every float as float32


def _in_float32(graph: Graph) -> Graph:
    """Inputs and outputs keep their types. A device without float64 sees only the bits of those that have it."""
    by_bits = not graph.precision.device_has_float64
    inputs = {x: replace(x, element=dtypes.int64) if by_bits and x.dtype == float64 else x for x in graph.inputs}
    types = {x.name: x.dtype for x, stored in inputs.items() if stored is not x}
    converted: dict[Node, Node] = {}
    known: set[Node] = set(graph.nodes())
    for node in graph.nodes():
        if isinstance(node, Input):
            converted[node] = _entering(inputs[node], node.dtype)
        else:
            converted[node] = _retyped(node, converted)
        for made in operands_first([converted[node]], known):
            set_origin(made, made.origin or node.origin)
            known.add(made)
    outputs = {}
    for name, node in graph.outputs.items():
        if by_bits and node.dtype == float64:
            outputs[name], types[name] = to_double_bits(Tensor(converted[node])).node, float64
        else:
            outputs[name] = _cast(converted[node], node.dtype)
    return replace(graph, inputs=tuple(inputs.values()), outputs=outputs, types={**graph.types, **types})


def _cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else Cast(x, dtype)


def _entering(x: Node, declared: DType) -> Node:
    """A tensor of the declared type, or its bits, in the type that it is computed in."""
    if declared == float64:
        return from_double_bits(Tensor(x).bitcast(dtypes.int64)).node
    return _cast(x, float32) if declared == float16 else x


def _retyped(node: Node, converted: dict[Node, Node]) -> Node:
    is_float = dtypes.is_float(node.dtype)
    match node:
        case Const():
            return Tensor(_entering(node, node.dtype)).node
        case Cast(x):
            return _cast(converted[x], float32 if is_float else node.dtype)
        case Bitcast(x) if x.dtype == float64:
            return to_double_bits(Tensor(converted[x])).bitcast(node.dtype).node
        case Bitcast(x) if node.dtype == float64:
            return _entering(converted[x], float64)
        case Bitcast(x) if float16 in (x.dtype, node.dtype):
            return _entering(Bitcast(_cast(converted[x], x.dtype), node.dtype), node.dtype)
        case nodes.Custom():  # a user's kernel has been traced for the model's own types
            return _entering(node.map_operands(lambda x: _cast(converted[x], x.dtype)), node.dtype)
    return node if all(converted[x] is x for x in node.operands) else node.map_operands(converted.__getitem__)


# Sixteen bits


class _Narrowing:
    def __init__(self, graph: Graph) -> None:
        self._bfloat, self._kept, order = graph.precision.name == "bf16", set(graph.precision.kept), graph.nodes()
        self._activations = graph.precision.device_multiplies_halves and not self._bfloat
        self._sensitive, self._counted = _sensitive_sources(order), _counted_with(order)
        self._narrow: dict[Node, Node] = {}
        self._notes: list[Refusal] = []
        new: dict[Node, Node] = {}
        for node in order:
            changed = any(new[x] is not x for x in node.operands)
            new[node] = self._narrowed(node, node.map_operands(new.__getitem__) if changed else node)
        outputs = {name: new[node] for name, node in graph.outputs.items()}
        self.result = replace(graph, outputs=outputs, refusals=(*graph.refusals, *dict.fromkeys(self._notes)))

    def _narrowed(self, old: Node, node: Node) -> Node:
        """`old` is the node that the analyses know."""
        if isinstance(node, Gather) and _fits_int32(node.x):
            return Cast(replace(node, x=self._shared(node.x, node)), node.dtype, origin=node.origin)
        if node.dtype != float32 or not isinstance(node, Conv | MatMul | Attention | Gather):
            return node
        depthwise = isinstance(node, Conv) and node.weight.shape[1] == 1 and node.groups > 1
        both = self._activations and not depthwise and not isinstance(node, Gather)
        operands = [x for x in _factors(node) if both or (is_matrix(x) and not isinstance(node, Attention))]
        if not operands:
            return node
        if reason := self._reason_to_keep(old):
            self._notes.append(Refusal("precision", node.origin, f"it stays in float32: {reason}"))
            return node
        if isinstance(node, Gather):
            return self._widened(replace(node, x=self._shared(node.x, node)))
        return node.map_operands(lambda x: self._widened(self._shared(x, node)) if x in operands else x)

    def _reason_to_keep(self, node: Node) -> str | None:
        if self._kept.intersection(node.origin):
            return "it was named"
        if node in self._counted:
            return "its result is counted with, or tested for zero"
        if isinstance(node, MatMul) and node.a.shape[-1] == 1:
            return "it sums nothing"
        if any(isinstance(x, Const) and not is_matrix(x) for x in _factors(node)):
            return "an operand is a constant vector, which may be a range"
        return next((self._sensitive[x] for x in _factors(node) if x in self._sensitive), None)

    def _shared(self, x: Node, user: Node) -> Node:
        """The narrow form of `x`, of which all its users share one."""
        if x not in self._narrow:
            self._narrow[x] = Const(self._rounded(x.value, user)) if isinstance(x, Const) else Cast(x, float16)
            set_origin(self._narrow[x], x.origin)
        return self._narrow[x]

    def _rounded(self, value: np.ndarray, user: Node) -> np.ndarray:
        if dtypes.is_integer(value.dtype):
            return value.astype(dtypes.int32)
        largest = _BFLOAT16_LARGEST if self._bfloat else float(np.finfo(float16).max)
        if not max(value.max(initial=0), -value.min(initial=0)) <= largest:
            limited = _saturated(value, largest)
            if not np.array_equal(limited, value, equal_nan=True):
                self._notes.append(Refusal("precision", user.origin, f"its weights saturate at {largest:.5g}"))
            value = limited
        return value.astype(dtypes.named("bfloat16")).view(dtypes.uint16) if self._bfloat else value.astype(float16)

    def _widened(self, x: Node) -> Node:
        """Each use has its own, so that no result of it is ever stored."""
        if not self._bfloat:
            return Cast(x, float32, origin=x.origin)
        shift = constant(np.full([1] * x.rank, 16, dtypes.uint32)).node
        return Bitcast(Elementwise("shl", (Cast(x, dtypes.uint32), shift)), float32, origin=x.origin)


def _factors(node: Node) -> list[Node]:
    """What a product multiplies, or a gather's table."""
    return node.operands[: 3 if isinstance(node, Attention) else 1 if isinstance(node, Gather) else 2]


def _fits_int32(x: Node) -> bool:
    if not (isinstance(x, Const) and x.dtype == dtypes.int64 and is_matrix(x)):
        return False
    return bool((x.value.astype(dtypes.int32) == x.value).all())


def _sensitive_sources(order: Iterable[Node]) -> dict[Node, str]:
    """The floats that may well lie outside what 16 bits hold, each with the reason."""
    found: dict[Node, str] = {}
    for node in order:
        match node:
            case Elementwise("exp"):
                found[node] = "it sums exponentials"
            case Elementwise("log" | "tanh" | "sigmoid" | "sin" | "cos"):
                pass  # they bring any number back to a modest size
            case Cast(x) if x.dtype == dtypes.int64:
                found[node] = "an operand is made of positions or sizes"
            case _ if isinstance(node, (Elementwise, Cast, *_MOVES)):
                varying = [x for x in _data(node) if not isinstance(x, Const)]
                sources = [x for x in varying if set(x.shape) - {1}] or varying  # a scalar only moves or scales them
                if node.dtype != dtypes.bool_ and sources and all(x in found for x in sources):
                    found[node] = found[sources[0]]
    return found


def _counted_with(order: list[Node]) -> set[Node]:
    """The floats that become integers, bools or phases with no sum in between."""
    found: set[Node] = set()
    for node in reversed(order):
        is_step = (
            isinstance(node, Elementwise) and node.op in _STEPS and len(set(node.arguments)) == len(node.arguments)
        )
        leaves_floats = isinstance(node, Cast) and not dtypes.is_float(node.dtype)
        if is_step or leaves_floats or (node in found and isinstance(node, (Elementwise, Cast, *_MOVES))):
            found.update(x for x in _data(node) if dtypes.is_float(x.dtype))
    return found


def _data(node: Node) -> list[Node]:
    """The operands whose values reach the result, which indices and conditions do not."""
    if isinstance(node, Gather):
        return [node.x]
    return node.operands[1:] if isinstance(node, Elementwise) and node.op == "where" else node.operands
