"""Rewrites Scan and SequenceMap as ONNX graphs around a Loop, with a few operators of Tilework's own."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper

from tilework.core.errors import require
from tilework.graph.builder import Tensor, from_sizes
from tilework.graph.guards import guard_at_most, guard_equal
from tilework.importer.data_dependent_sizes import sizes
from tilework.importer.registry import Operator

INTERNAL = "tilework.internal"  # the domain of those operators


def common_length(*lengths: Tensor, what: str) -> Tensor:
    found = [size for at, x in enumerate(lengths) for size in sizes(x, f"length {at}")] if len(lengths) > 1 else []
    for other in found[1:]:
        guard_equal(found[0], other, f"its {what} have different lengths, {found}")
    return from_sizes(found[0]) if found else lengths[0]


def place_stack(x: Tensor, *, axis: int, reverse: int) -> Tensor:
    return (x.flip(0) if reverse else x).move_axis(0, axis)


def first_rows(x: Tensor, count: Tensor) -> Tensor:
    (rows,) = sizes(count, "length")
    for low, high in ((0, rows), (rows, x.shape[0])):
        guard_at_most(low, high, f"the sequence length {rows} is not between 0 and {x.shape[0]}")
    return x.slice(0, 0, rows)


def pad_rows(x: Tensor, count: Tensor) -> Tensor:
    return x.window(0, 0, sizes(count, "length")[0], 0)


def zero_row(x: Tensor, *, axis: int) -> Tensor:
    """A row of zeros for an `axis` that has no rows."""
    return x.window(along := x.axis(axis), 0, 1, 0).squeeze([along])


def no_rows(row: Tensor) -> Tensor:
    return row.reshape((1, *row.shape)).slice(0, 0, 0)


INTERNAL_OPERATORS = {
    (INTERNAL, "CommonLength"): Operator(common_length),
    (INTERNAL, "PlaceStack"): Operator(place_stack),
    (INTERNAL, "FirstRows"): Operator(first_rows),
    (INTERNAL, "PadRows"): Operator(pad_rows),
    (INTERNAL, "ZeroRow"): Operator(zero_row),
    (INTERNAL, "NoRows"): Operator(no_rows),
}


class _Writer:
    """Collects ONNX nodes, which all take the name of the node that they stand for, and its kind as their doc."""

    def __init__(self, name: str, kind: str, numbers: "itertools.count[int] | None" = None) -> None:
        self.nodes: list[NodeProto] = []
        self._name, self._kind, self._numbers = name, kind, numbers or itertools.count()

    def inner(self) -> "_Writer":
        return _Writer(self._name, self._kind, self._numbers)

    def new_name(self) -> str:
        return f"{self._name}:{next(self._numbers)}"

    def add(self, kind: str, *inputs: str, to: str = "", domain: str = "", **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        result = to or self.new_name()
        self.nodes.append(helper.make_node(kind, inputs, [result], self._name, self._kind, domain, **attributes))
        return result

    def add_many(self, kind: str, inputs: Sequence[str], outputs: int, **attributes: Any) -> list[str]:
        """Add a node with any number of outputs, and return their names."""
        results = [self.new_name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, results, self._name, self._kind, **attributes))
        return results

    def number(self, value: int) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    def length(self, x: str, axis: int) -> str:
        return self.add("Gather", self.add("Shape", x), self.number(axis))

    def loop(self, count: str, states: Sequence[str], body: GraphProto, outputs: int) -> list[str]:
        return self.add_many("Loop", [count, "", *states], outputs, body=body)

    def graph(
        self, inputs: Sequence[str], results: Sequence[ValueInfoProto], around: GraphProto | None = None
    ) -> GraphProto:
        """Make a subgraph of the nodes, and of those in the graph `around`."""
        graph = GraphProto()
        if around:
            graph.CopyFrom(around)
        del graph.input[:], graph.output[:]
        graph.node.extend(self.nodes)
        graph.input.extend(_untyped(inputs))
        graph.output.extend(results)
        return graph

    def body(
        self, counter: str, states: Sequence[str], results: Sequence[ValueInfoProto], around: GraphProto | None = None
    ) -> GraphProto:
        """Make a subgraph that is the body of a loop with only a count."""
        going = self.new_name()
        return self.graph([counter, going, *states], [*_untyped([going]), *results], around)


def as_loop(
    node: NodeProto, name: str, attributes: Mapping[str, Any], opset: int, is_tensor: Sequence[bool]
) -> GraphProto:
    """Make a graph that reads a Scan's or SequenceMap's inputs, and writes its outputs under their own names."""
    writer, body = _Writer(name, node.op_type), attributes["body"]
    # The inputs get new names, which none in the body can hide.
    inputs = [writer.add("Identity", each) if each else "" for each in node.input]
    if node.op_type == "SequenceMap":
        results = _sequence_map(writer, body, inputs, is_tensor)
    else:
        given, scanned = list(filter(None, inputs[opset < 9 :])), attributes["num_scan_inputs"]
        require(0 < scanned <= len(given), f"it cannot scan {scanned} of {len(given)} inputs")
        states, sources = given[:-scanned], given[-scanned:]
        if opset < 9:
            results = _scan_batches(writer, body, inputs[0], states, sources, attributes.get("directions", ()))
        else:
            results = _scan(writer, body, states, sources, attributes)
    outputs = [writer.add("Identity", x, to=to) for x, to in zip(results, node.output, strict=False) if to]
    return helper.make_graph(writer.nodes, name, [], _untyped(outputs))


def _scan(
    writer: _Writer, body: GraphProto, states: Sequence[str], sources: Sequence[str], attributes: Mapping[str, Any]
) -> list[str]:
    def setting(name: str, at: int) -> int:
        values = attributes.get(name)
        require(not values or at < len(values), f"its attribute {name!r} is too short")
        return values[at] if values else 0

    parameters, inner, counter = _parameters(body, len(states) + len(sources)), writer.inner(), writer.new_name()
    require(len(body.output) >= len(states), "its subgraph has too few outputs")
    axes = [setting("scan_input_axes", at) for at in range(len(sources))]
    count = writer.add("CommonLength", *map(writer.length, sources, axes), domain=INTERNAL, what="scanned inputs")
    for at, (x, row) in enumerate(zip(sources, parameters[len(states) :], strict=True)):
        index = inner.add("Sub", inner.number(-1), counter) if setting("scan_input_directions", at) else counter
        inner.add("Gather", x, index, to=row, axis=axes[at])
    looping, graph = writer.inner(), inner.body(counter, parameters[: len(states)], body.output, body)
    results = writer.add_many(
        "If",
        [writer.add("Greater", count, writer.number(0))],
        len(body.output),
        then_branch=looping.graph([], _untyped(looping.loop(count, states, graph, len(body.output)))),
        else_branch=_scan_of_nothing(writer.inner(), body, states, sources, axes),
    )
    for at, x in enumerate(results[len(states) :]):
        axis, reverse = setting("scan_output_axes", at), setting("scan_output_directions", at)
        results[len(states) + at] = writer.add("PlaceStack", x, domain=INTERNAL, axis=axis, reverse=reverse)
    return results


def _scan_of_nothing(
    writer: _Writer, body: GraphProto, states: Sequence[str], sources: Sequence[str], axes: Sequence[int]
) -> GraphProto:
    """Make a graph with the results of no iterations. The body, on rows of zeros, gives the stacks their other axes.

    A loop's own empty stacks would not do, since they have the sizes of whichever cases its body was compiled for.
    """
    parameters = _parameters(body, len(states) + len(sources))
    for x, parameter in zip(states, parameters, strict=False):
        writer.add("Identity", x, to=parameter)
    for x, axis, parameter in zip(sources, axes, parameters[len(states) :], strict=True):
        writer.add("ZeroRow", x, to=parameter, domain=INTERNAL, axis=axis)
    stacks = [writer.add("NoRows", row.name, domain=INTERNAL) for row in body.output[len(states) :]]
    return writer.graph([], _untyped([*states, *stacks]), body)


def _scan_batches(
    writer: _Writer,
    body: GraphProto,
    lengths: str,
    states: Sequence[str],
    sources: Sequence[str],
    directions: Sequence[int],
) -> list[str]:
    """Opset 8's Scan, where every tensor has a batch axis. Outputs are zero beyond each sequence's length."""
    inner, counter = writer.inner(), writer.new_name()
    own_states, rows = ([inner.add("Gather", x, counter) for x in side] for side in (states, sources))
    if lengths:
        length = inner.add("Gather", lengths, counter)
        rows = [inner.add("FirstRows", x, length, domain=INTERNAL) for x in rows]
    results = _scan(inner, body, own_states, rows, {"scan_input_directions": directions})
    longest = writer.length(sources[0], 1)
    results[len(states) :] = [inner.add("PadRows", x, longest, domain=INTERNAL) for x in results[len(states) :]]
    return writer.loop(writer.length(sources[0], 0), [], inner.body(counter, [], _untyped(results)), len(results))


def _sequence_map(writer: _Writer, body: GraphProto, inputs: Sequence[str], is_tensor: Sequence[bool]) -> list[str]:
    require(not is_tensor[0], "its first input must be a sequence")
    inner, counter = writer.inner(), writer.new_name()
    lengths = []
    for x, parameter, is_whole in zip(inputs, _parameters(body, len(inputs)), is_tensor, strict=False):
        if is_whole:
            inner.add("Identity", x, to=parameter)
        else:
            inner.add("SequenceAt", x, counter, to=parameter)
            lengths.append(writer.add("SequenceLength", x))
    states = [writer.new_name() for _ in body.output]
    longer = [inner.add("SequenceInsert", state, x.name) for state, x in zip(states, body.output, strict=True)]
    count = writer.add("CommonLength", *lengths, domain=INTERNAL, what="sequences")
    empty = [writer.add("SequenceEmpty") for _ in states]
    return writer.loop(count, empty, inner.body(counter, states, _untyped(longer), body), len(states))


def _parameters(body: GraphProto, count: int) -> list[str]:
    """The names of a subgraph's inputs, of which there must be `count`."""
    constants = {each.name for each in body.initializer}
    names = [each.name for each in body.input if each.name not in constants]
    require(len(names) == count, f"its subgraph takes {len(names)} inputs, not {count}")
    return names


def _untyped(names: Sequence[str]) -> list[ValueInfoProto]:
    return [ValueInfoProto(name=name) for name in names]
