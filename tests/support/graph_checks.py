"""What the tests of the importer and of the passes share."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tilework.core import dtypes
from tilework.graph.evaluate import evaluate
from tilework.graph.graph import Graph
from tilework.graph.nodes import Const, Elementwise, Input
from tilework.graph.passes import optimize
from tilework.importer import import_model


def optimized(model: onnx.ModelProto, activations: np.dtype = dtypes.uint8) -> Graph:
    return optimize(import_model(model), activations=activations)


def operations(graph: Graph) -> list[str]:
    """What the graph computes, operands first."""
    computed = [node for node in graph.nodes() if not isinstance(node, Const | Input)]
    return [node.op if isinstance(node, Elementwise) else type(node).__name__ for node in computed]


def assert_outputs(graph: Graph, feeds: dict, expected: list, rtol: float = 1e-4, atol: float = 1e-5) -> None:
    for found, wanted in zip(evaluate(graph, feeds).values(), expected, strict=True):
        if dtypes.is_float(found.dtype):
            np.testing.assert_allclose(found, wanted, rtol, atol, strict=True)
        else:
            np.testing.assert_array_equal(found, wanted, strict=True)


def checked(model: onnx.ModelProto, activations: np.dtype = dtypes.uint8, **feeds: np.ndarray) -> Graph:
    """The optimized graph, once it has given what ONNX's reference implementation gives."""
    graph = optimized(model, activations)
    with np.errstate(all="ignore"):
        assert_outputs(graph, feeds, ReferenceEvaluator(model).run(None, feeds))
    return graph
