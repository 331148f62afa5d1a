"""Converts a graph's floats to the precision that was asked for.

Arithmetic is always in float32, which is what registers hold. A 16-bit precision narrows what takes the memory and the
time: the weights of matmuls and convs and the tables of gathers, and on a device that multiplies halves the other
factors too. A matmul reads its narrow factors as they are, and a gather's result is widened, so the graph states every
rounding. It runs after constant folding, which would turn the narrow tables back into float32.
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
from tilework.graph.graph import Graph, Refusal
from tilework.graph.nodes import (
    Attention,
    Bitcast,
    Cast,
    Const,
    Conv,
    Elementwise,
    Gather,
    Input,
    MatMul,
    MatMulLike,
    Node,
)
from tilework.graph.passes.patterns import is_matrix, with_factors
from tilework.graph.rewrite import pass_on_origin, set_origin
from tilework.system.stored_types import dtype_named

_BFLOAT16_LARGEST = float(np.uint32(0x7F7F0000).view(float32))
_STEPS = ("floor", "ceil", "round", "rem", "eq", "ne", "sin", "cos")  # a last bit can change their results entirely


def convert_precision(graph: Graph) -> Graph:
    """Apply `graph.precision`. If none was asked for, only check that the device has the model's types."""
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
    """Clip the finite elements to `largest` in magnitude, and keep the infinities."""
    return np.where(np.isinf(value), value, value.clip(-largest, largest))


# Every float as float32


def _in_float32(graph: Graph) -> Graph:
    """Make every float computation float32. Inputs and outputs keep their declared types.

    A device without float64 sees a float64 input or output as its bits, in int64.
    """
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
        pass_on_origin(converted[node], node.origin, known)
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
    """Convert a tensor of the `declared` type, or its bits, to the type that it is computed in."""
    if declared == float64:
        return from_double_bits(Tensor(x).bitcast(dtypes.int64)).node
    return _cast(x, float32) if declared == float16 else x


def _retyped(node: Node, converted: dict[Node, Node]) -> Node:
    """Rebuild a node to compute in float32. `converted` has the new form of each of its operands."""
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
    return node.with_operands(converted)


# Sixteen bits


class _Narrowing:
    """Rounds the weights and tables of a float32 graph to 16 bits. `result` is the new graph."""

    def __init__(self, graph: Graph) -> None:
        self._bfloat, self._kept, order = graph.precision.name == "bf16", set(graph.precision.kept), graph.nodes()
        self._activations = graph.precision.device_multiplies_halves and not self._bfloat
        self._sensitive, self._discontinuous = _sensitive_sources(order), _discontinuous_sources(order)
        self._narrow: dict[Node, Node] = {}
        self._bits: dict[Node, Node] = {}  # of each bfloat16 table
        self._notes: list[Refusal] = []
        new: dict[Node, Node] = {}
        for node in order:
            new[node] = self._narrowed(node, node.with_operands(new))
        self.result = replace(graph.with_nodes(new), refusals=(*graph.refusals, *dict.fromkeys(self._notes)))

    def _narrowed(self, old: Node, node: Node) -> Node:
        """Narrow the operands of one node. `old` is the same node in the graph that was analysed."""
        if isinstance(node, Gather) and _fits_int32(node.x):
            return Cast(replace(node, x=self._shared(node.x, node)), node.dtype, origin=node.origin)
        if node.dtype != float32 or not isinstance(node, MatMulLike | Gather):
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
            return self._gather_from(self._shared(node.x, node), node)
        return with_factors(node, [self._shared(x, node) if x in operands else x for x in node.factors])

    def _reason_to_keep(self, node: Node) -> str | None:
        """Say why the node must stay in float32, or return None if it may be narrowed."""
        if self._kept.intersection(node.origin):
            return "it was named"
        if node in self._discontinuous:
            return "a small error in its result could change an integer, a comparison or a phase"
        if isinstance(node, MatMul) and node.a.shape[-1] == 1:
            return "it sums nothing"
        if any(isinstance(x, Const) and not is_matrix(x) for x in _factors(node)):
            return "an operand is a constant vector, which may be a range"
        return next((self._sensitive[x] for x in _factors(node) if x in self._sensitive), None)

    def _shared(self, x: Node, user: Node) -> Node:
        """Return the narrow form of `x`, which is made once and shared by all its users."""
        if x not in self._narrow:
            self._narrow[x] = Const(self._rounded(x.value, user)) if isinstance(x, Const) else Cast(x, float16)
            set_origin(self._narrow[x], x.origin)
        return self._narrow[x]

    def _rounded(self, value: np.ndarray, user: Node) -> np.ndarray:
        """Convert a constant to its narrow type. Floats saturate, which is noted against `user`."""
        if dtypes.is_integer(value.dtype):
            return value.astype(dtypes.int32)
        largest = _BFLOAT16_LARGEST if self._bfloat else float(np.finfo(float16).max)
        if not max(value.max(initial=0), -value.min(initial=0)) <= largest:
            limited = _saturated(value, largest)
            if not np.array_equal(limited, value, equal_nan=True):
                self._notes.append(Refusal("precision", user.origin, f"its weights saturate at {largest:.5g}"))
            value = limited
        return value.astype(dtype_named("bfloat16") if self._bfloat else float16)

    def _gather_from(self, table: Node, node: Gather) -> Node:
        """Gather from a 16-bit table, and widen the result. For bfloat16, which kernels lack, it shifts the bits."""
        if not self._bfloat:
            return Cast(replace(node, x=table), float32, origin=node.origin)
        assert isinstance(table, Const)
        bits = self._bits.setdefault(table, replace(table, value=table.value.view(dtypes.uint16)))
        shift = constant(np.full([1] * node.rank, 16, dtypes.uint32)).node
        shifted = Elementwise("shl", (Cast(replace(node, x=bits), dtypes.uint32), shift))
        return Bitcast(shifted, float32, origin=node.origin)


def _factors(node: Node) -> list[Node]:
    """The operands that may be narrowed: a matmul's, conv's or attention's factors, or a gather's table."""
    return node.factors if isinstance(node, MatMulLike) else node.operands[:1]


def _fits_int32(x: Node) -> bool:
    """Whether the node is an int64 table whose every element fits in int32."""
    if not (isinstance(x, Const) and x.dtype == dtypes.int64 and is_matrix(x)):
        return False
    return bool((x.value.astype(dtypes.int32) == x.value).all())


def _sensitive_sources(order: Iterable[Node]) -> dict[Node, str]:
    """Find the floats that may well lie outside the range of 16 bits, each with the reason."""
    found: dict[Node, str] = {}
    for node in order:
        match node:
            case Elementwise("exp"):
                found[node] = "it sums exponentials"
            case Elementwise("log" | "tanh" | "sigmoid" | "sin" | "cos"):
                pass  # they bring any number back to a modest size
            case Cast(x) if x.dtype == dtypes.int64:
                found[node] = "an operand is made of positions or sizes"
            case _ if isinstance(node, Elementwise | Cast | nodes.Movement):
                varying = [x for x in _data(node) if not isinstance(x, Const)]
                sources = [x for x in varying if set(x.shape) - {1}] or varying  # a scalar only moves or scales them
                if node.dtype != dtypes.bool_ and sources and all(x in found for x in sources):
                    found[node] = found[sources[0]]
    return found


def _discontinuous_sources(order: list[Node]) -> set[Node]:
    """Find the floats that become integers, bools or phases with no sum in between to absorb a rounding."""
    found: set[Node] = set()
    for node in reversed(order):
        is_step = (
            isinstance(node, Elementwise) and node.op in _STEPS and len(set(node.arguments)) == len(node.arguments)
        )
        leaves_floats = isinstance(node, Cast) and not dtypes.is_float(node.dtype)
        if is_step or leaves_floats or (node in found and isinstance(node, Elementwise | Cast | nodes.Movement)):
            found.update(x for x in _data(node) if dtypes.is_float(x.dtype))
    return found


def _data(node: Node) -> list[Node]:
    """The operands whose values reach the result. Indices and conditions are left out."""
    if isinstance(node, Gather):
        return [node.x]
    return node.operands[1:] if isinstance(node, Elementwise) and node.op == "where" else node.operands
