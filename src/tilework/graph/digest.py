"""A digest of all that decides a graph's compiled code, by which equal graphs share one block."""

import hashlib
from typing import Any

import numpy as np

from tilework.graph.block_formats import BlockWeights
from tilework.graph.graph import Graph
from tilework.graph.nodes import Custom, Node


def graph_digest(graph: Graph) -> str:
    """Hash a graph's nodes with their constants and origins, its outputs and its shape guards."""
    digest, numbers = hashlib.sha256(), dict[Node, int]()
    launches: dict[Any, int] = {}

    def plain(value: Any) -> Any:
        match value:
            case Node():
                return f"%{numbers[value]}"
            case BlockWeights(form, data):
                return form, plain(data)
            case tuple():
                return [plain(item) for item in value]
            case np.ndarray() if value.dtype == object:
                return value.shape, value.tolist()
            case np.ndarray():
                return value.dtype.name, value.shape, hashlib.sha256(value.ravel().view(np.uint8).data).hexdigest()
        return value

    for node in dict.fromkeys([*graph.inputs, *graph.nodes()]):
        parameters = {name: plain(value) for name, value in node.parameters().items()}
        if isinstance(node, Custom):
            parameters["launch"] = launches.setdefault(node.launch, len(launches)), node.launch.fingerprint
        origin = [(name, graph.sources.get(name)) for name in node.origin]
        digest.update(repr((type(node).__name__, parameters, origin, node in graph.halves)).encode())
        numbers[node] = len(numbers)
    outputs = [(name, numbers[node], name in graph.passed_on) for name, node in graph.outputs.items()]
    types = [(name, dtype.name) for name, dtype in graph.types.items()]
    digest.update(repr((outputs, graph.guards, types, dict(graph.states))).encode())
    return digest.hexdigest()
