"""Names a model's nodes, and walks its subgraphs."""

import difflib
import re
from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, NodeProto

from tilework.core.errors import InputError


def domain_of(name: str) -> str:
    """Normalize an operator domain. ONNX's own is always ""."""
    return "" if name == "ai.onnx" else name


def node_name(node: NodeProto) -> str:
    """A node's name. An unnamed node is known by its operator and first output, as in "Conv:y"."""
    return str(node.name or f"{node.op_type}:{next(filter(None, node.output), '')}")


def module_name(node: NodeProto) -> str:
    """The qualified name of the torch module that a node was exported from, or "" if the model does not say."""
    scopes = next((each.value for each in node.metadata_props if each.key == "pkg.torch.onnx.name_scopes"), "")
    # It is the text of a Python list: the modules from the outermost in, and then the node's own name.
    names = [single or double for single, double in re.findall(r"""'([^']*)'|"([^"]*)\"""", scopes)]
    # Under torch.compile a name is an expression, such as L['self'].layers[0].
    path = re.sub(r"""^[LG]\[['"]\w+['"]\]|\._modules|['"\]]""", "", names[-2] if len(names) > 1 else "")
    return path.replace("[", ".").strip(".")


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute if each.type == AttributeProto.GRAPH]


def every_graph(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield a graph and all of its subgraphs, at any depth."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from every_graph(inner)


def check_node_names(graph: GraphProto, names: Iterable[str]) -> None:
    """Raise `InputError`, with a suggestion, for a name that no node has."""
    known = {node_name(node) for each in every_graph(graph) for node in each.node}
    for name in names:
        if name not in known:
            hint = "".join(f"\nhint: did you mean {near!r}?" for near in difflib.get_close_matches(name, known, 1))
            raise InputError(f"the model has no node named {name!r}{hint}")
