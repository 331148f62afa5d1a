"""The parts of a step's name: its nodes, its kernel, its operator and its layer."""

from __future__ import annotations

import re
from typing import NamedTuple

from tilework.profiler.frames import KERNEL, MODULE, NODE, OPERATOR, Metrics

LayerPath = tuple[str, ...]
NO_OPERATOR, UNKNOWN_OPERATOR = "(no operator)", "(not recorded)"
_LONGEST_LIST = 32  # characters; a longer list of nodes is cut to its first
_DEEPEST = 16  # layers
_PATTERNS = {"attention": "Attention", "normalize": "Normalize"}  # by kernel; their first node would mislead
_WITH_KERNEL = re.compile(r"(.+) \[(\w+)\]( on \w+:\d+)?", re.DOTALL)
_AFTER_OPERATOR = re.compile(r"(?:.*/)?([A-Z][A-Za-z]*)(?:[_.][^/]*)?|([A-Z]\w*):.*")  # "/a/Conv_1" or "Conv:y"


class StepName(NamedTuple):
    """What a step is known by. It counts for the operator and the layer of its first node."""

    short: str  # its nodes, or the first and the number of others
    kernel: str
    operator: str
    layer: LayerPath

    @staticmethod
    def of(name: str, metrics: Metrics) -> StepName:
        """Describe a step's frame. What its metrics do not say, as in an older file, is read from its name."""
        given = {key: x for key in (KERNEL, NODE, OPERATOR, MODULE) if isinstance(x := metrics.get(key), str)}
        found = _WITH_KERNEL.fullmatch(name)
        if not found or (KERNEL in given and NODE not in given):  # a hook may put anything in a launch's name
            return StepName(name, given.get(KERNEL, name), given.get(OPERATOR, NO_OPERATOR), ())
        nodes, kernel, device = found.groups("")
        first = given.get(NODE) or nodes.partition(", ")[0]
        others = nodes.removeprefix(first).count(", ")
        short = f"{first} +{others}" if others and len(nodes) > _LONGEST_LIST else nodes
        operator = given.get(OPERATOR) or (others and _PATTERNS.get(kernel)) or _operator_in(first)
        layer = _split_at_dots(given[MODULE]) if MODULE in given else _layer_in(first)
        return StepName(short + device, kernel, operator, layer[:_DEEPEST])


def _operator_in(node: str) -> str:
    named = _AFTER_OPERATOR.fullmatch(node)
    return (named[1] or named[2]) if named else UNKNOWN_OPERATOR


def _layer_in(node: str) -> LayerPath:
    """The path in a node's name, such as "/encoder/layer.0/MatMul" or "layers.0.qkv", without the last part."""
    node = re.sub(r"^[A-Z]\w*:", "", node)  # an unnamed node is known by its output
    return tuple(filter(None, node.split("/")[:-1])) if "/" in node else _split_at_dots(node)[:-1]


def _split_at_dots(name: str) -> LayerPath:
    """Split a module's name. An index stays with its list, as in the names that exporters give to nodes."""
    return tuple(filter(None, re.split(r"\.(?!\d)", name)))
