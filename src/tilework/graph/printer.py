"""Prints a graph as text, for people to read. The same graph always gives the same text.

    input %0 'x': float32[n, 3, 8, 8]
    %1 = Const: float32[4, 3, 3, 3]
    %2 = Const(0.0): float32[]
    %3 = Conv(%0, %1, taps=[3, 3], before=[1, 1], fill=%2): float32[n, 4, 8, 8]  # conv1
    output 'y' = %3

Each node has its number, operation, operands, attributes, type and shape, and after `#` the ONNX nodes that it came
from. An attribute is left out if it has its default value or only repeats the node's type or shape.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import numpy as np

from tilework.core.dtypes import DType
from tilework.core.symbolic import Size, Symbolic
from tilework.graph.block_formats import BlockWeights
from tilework.graph.cells import Activation
from tilework.graph.graph import Graph, Refusal, ShapeGuard
from tilework.graph.nodes import Const, Elementwise, Node

WIDTH = 120  # a longer line continues on the next, indented
_INDENT = " " * 8
_MAX_ELEMENTS = 8  # of an array that is printed by value
# `origin` is the comment, a custom operator's `launch` is opaque, and the type and shape show the others.
_UNPRINTED = {"origin", "launch", "element", "to", "sizes", "outputs"}
# Attributes with no declared default, and the value (along every axis) at which they have no effect.
_NEUTRAL = {"groups": 1, "strides": 1, "dilations": 1, "steps": 1, "starts": 0, "before": 0, "after": 0}


def node_names(graph: Graph) -> dict[Node, str]:
    """The name that `to_text` gives each node, such as "%3". Inputs come first, and operands before their users."""
    return {node: f"%{number}" for number, node in enumerate(dict.fromkeys([*graph.inputs, *graph.nodes()]))}


def to_text(graph: Graph) -> str:
    """List the graph's inputs, shape guards, nodes and outputs, and then the rewrites that were declined."""
    names = node_names(graph)
    lines = [f"input {names[x]} {x.name!r}: {type_text(x.dtype, x.shape)}" for x in graph.inputs]
    lines += map(_guard_text, graph.guards)
    inputs = set[Node](graph.inputs)
    lines += [_node_text(node, names) for node in names if node not in inputs]
    lines += [f"{_output_text(name, graph)} = {names[node]}" for name, node in graph.outputs.items()]
    lines += map(_refusal_text, graph.refusals)
    return "".join(f"{line}\n" for line in lines)


def _output_text(name: str, graph: Graph) -> str:
    return f"state {graph.states[name]!r}" if name in graph.states else f"output {name!r}"


def type_text(dtype: DType, shape: Sequence[Size]) -> str:
    """A tensor's type as text, such as "float32[n, 3]"."""
    return f"{dtype}[{', '.join(map(str, shape))}]"


def _guard_text(guard: ShapeGuard) -> str:
    return f"guard {guard.value} {'==' if guard.exact else '>='} 0{'  # speculative' if guard.speculative else ''}"


def _refusal_text(refusal: Refusal) -> str:
    place = f" at {_origin_text(refusal.origin, 0)}" if refusal.origin else ""
    return _wrapped([f"declined {refusal.rule}{place}:", refusal.reason])


def _node_text(node: Node, names: Mapping[Node, str]) -> str:
    operation = node.op if isinstance(node, Elementwise) else type(node).__name__
    arguments = ",\n".join(_arguments(node, names))  # a line may break between any two
    call = f"{operation}({arguments})" if arguments else operation
    parts = f"{names[node]} = {call}: {type_text(node.dtype, node.shape)}".split("\n")
    if node.origin and not isinstance(node, Const):  # a constant has the origins of all that was folded into it
        room = WIDTH - len(_wrapped(parts).splitlines()[-1]) - len("  # ")
        parts.append(f" # {_origin_text(node.origin, room)}")
    return _wrapped(parts)


def _arguments(node: Node, names: Mapping[Node, str]) -> Iterator[str]:
    """The node's operands and attributes as text. Those up to the first attribute need no name."""
    named = False
    for name, value, is_optional in _attributes(node):
        if name == "op" and isinstance(node, Elementwise):
            continue
        items = value if isinstance(value, tuple) and value else (value,)
        if not (named or is_optional) and all(isinstance(item, Node) for item in items):
            yield from (names[item] for item in items)
        elif name == "op" and not named:
            yield str(value)
        elif name == "value" and isinstance(value, np.ndarray):
            if value.size <= _MAX_ELEMENTS:
                yield _value_text(value, names)
        else:
            named = True
            yield f"{name}={_value_text(value, names)}"


def _attributes(record: Any) -> Iterator[tuple[str, Any, bool]]:
    """Each field worth printing: its name, its value and whether it has a default. A `Window` or `Cell` is inlined."""
    for each in sorted(fields(record), key=lambda each: each.kw_only is True):
        value = getattr(record, each.name)
        if not each.init or each.name in _UNPRINTED or value is None:
            continue
        if is_dataclass(value) and not isinstance(value, Node | Symbolic | BlockWeights):
            yield from _attributes(value)
        elif each.name in _NEUTRAL:
            if set(value if isinstance(value, tuple) else [value]) - {_NEUTRAL[each.name]}:
                yield each.name, value, False
        elif each.default in (MISSING, None) or value != each.default:
            yield each.name, value, each.default is not MISSING


def _value_text(value: Any, names: Mapping[Node, str]) -> str:
    match value:
        case Node():
            return names[value]
        case np.ndarray() if value.size > _MAX_ELEMENTS:
            return type_text(value.dtype, value.shape)
        case np.ndarray():
            return ", ".join(map(str, value.flat))
        case BlockWeights():
            return f"{value.format.name}{list(value.shape)}"
        case Activation(name, alpha, beta):
            return f"{name}({alpha:g}, {beta:g})" if alpha or beta else name
        case tuple():
            return f"[{', '.join(_value_text(item, names) for item in value)}]"
        case float():
            return f"{value:g}"
        case str():
            return repr(value)
    return str(value)


def _origin_text(origin: Sequence[str], room: int) -> str:
    """As many of the names as fit in `room` characters, and at least one, with a count of the rest."""
    for count in range(len(origin), 0, -1):
        text = ", ".join(origin[:count]) + (f" and {len(origin) - count} more" if count < len(origin) else "")
        if len(text) <= room:
            break
    return text


def _wrapped(parts: Sequence[str]) -> str:
    """Join the parts with spaces, and start a new line wherever the next one would pass `WIDTH`."""
    lines = [parts[0]]
    for part in parts[1:]:
        if len(lines[-1]) + 1 + len(part) <= WIDTH:
            lines[-1] += f" {part}"
        else:
            lines.append(_INDENT + part.lstrip())
    return "\n".join(lines)
