"""The text form of a graph."""

import re

import numpy as np
import pytest

from fault_cases import build, f32, floats, i64
from graph_checks import optimized
from tilework.core import dtypes
from tilework.core.symbolic import symbol
from tilework.graph import nodes
from tilework.graph.graph import Graph, Refusal, ShapeGuard
from tilework.graph.printer import WIDTH, node_names, to_text
from tilework.importer import import_model


def test_a_listing_has_every_part_of_the_graph():
    n = symbol("n")
    x, unused = nodes.Input("x", dtypes.float32, (n, 3, 8, 8)), nodes.Input("unused", dtypes.int64, ())
    window = nodes.Window((3, 3), (2, 2), (1, 1), (1, 1), (4, 4))
    conv = nodes.Conv(x, nodes.Const(floats(2, 3, 3, 3)), window, 1, nodes.Const(np.array(f32(0))), origin=("first",))
    biased = nodes.Elementwise("add", (conv, nodes.Const(f32([0.1, -2]).reshape(1, 2, 1, 1))), origin=("first", "norm"))
    graph = Graph(
        (x, unused),
        {"y": nodes.Reduce("maximum", biased, (2, 3)), "same": x},
        guards=(ShapeGuard(n, exact=False, speculative=True), ShapeGuard(n, exact=True)),
        refusals=(Refusal("fold_scale", ("norm",), "the result is used elsewhere"),),
    )
    assert to_text(graph).splitlines() == [
        "input %0 'x': float32[n, 3, 8, 8]",
        "input %1 'unused': int64[]",
        "guard n >= 0  # speculative",
        "guard n == 0",
        "%2 = Const: float32[2, 3, 3, 3]",
        "%3 = Const(0.0): float32[]",
        "%4 = Conv(%0, %2, taps=[3, 3], strides=[2, 2], before=[1, 1], fill=%3): float32[n, 2, 4, 4]  # first",
        "%5 = Const(0.1, -2.0): float32[1, 2, 1, 1]",
        "%6 = add(%4, %5): float32[n, 2, 4, 4]  # first, norm",
        "%7 = Reduce(maximum, %6, axes=[2, 3]): float32[n, 2, 1, 1]",
        "output 'y' = %7",
        "output 'same' = %0",
        "declined fold_scale at norm: the result is used elsewhere",
    ]
    assert [node_names(graph)[node] for node in (x, unused, conv, biased)] == ["%0", "%1", "%4", "%6"]


def test_attention_shows_only_the_fields_that_are_set():
    q, mask = nodes.Input("q", dtypes.float32, (2, 5, 4)), nodes.Input("mask", dtypes.bool_, (1, 5, 5))
    node = nodes.Attention(q, q, q, 0.5, mask=mask, causal=True, window=(3, None))
    line = "%2 = Attention(%0, %0, %0, scale=0.5, mask=%1, causal=True, window=[3, None]): float32[2, 5, 4]"
    assert line in to_text(Graph((q, mask), {"y": node})).splitlines()


def test_long_lines_are_wrapped_and_long_origins_counted():
    x = nodes.Input("x", dtypes.float32, (symbol("batch"), 3, 224, 224))
    window = nodes.Window((7, 7), (2, 2), (2, 2), (3, 3), (109, 109))
    origin = tuple(f"/encoder/layer.0/block/{number}" for number in range(9))
    reason = "it reads an input, which may hold any values"
    conv = nodes.Conv(
        x, nodes.Const(floats(4, 3, 7, 7)), window, 1, nodes.Const(np.array(f32(0))), reason, origin=origin
    )
    text = to_text(Graph((x,), {"y": conv}))
    assert max(map(len, text.splitlines())) <= WIDTH
    assert reason in text
    assert text.count("/encoder/") + int(re.search(r"and (\d+) more", text)[1]) == len(origin)


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        ("y = CumSum(x, axis)", "Scan(add, %0, axis=1)"),
        ("y, i = TopK(x, ones)", "count=1"),
        ("y = ScatterND(x, place, x)", "Scatter("),
        ("y = RNN<hidden_size = 4>(x, w, w)", "kind='RNN', activations=[tanh]"),
        ("y = Shape(x)", "Sizes(n, 4, 4): int64[3]"),
        ("y = Slice(x, ones, ends, ones)", "Slice(%0, starts=[0, 1, 0]): float32[n, 2, 4]"),
        ("y = Concat<axis = 0>(x, x)", "Concat(%0, %0, axis=0)"),
        ("y = MaxPool<kernel_shape = [2]>(x)", "Pool(maximum, %0, taps=[2])"),
    ],
)
def test_imported_graphs_print_alike_each_time_and_define_names_before_use(body, shown):
    constants = {"axis": i64(1), "ones": i64([1]), "ends": i64([3]), "place": i64([[0]]), "w": floats(1, 4, 4)}
    model = build(f"(float[n, 4, 4] x) => (float[] y) {{ {body} }}", opset=17, **constants)
    assert shown in to_text(import_model(model))
    text = to_text(optimized(model))
    assert text == to_text(optimized(model))
    first_mentions = list(dict.fromkeys(re.findall(r"%\d+", text)))
    assert first_mentions == re.findall(r"^(?:input )?(%\d+)", text, re.MULTILINE)
