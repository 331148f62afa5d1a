"""Reads the operands that an operator must know at compile time, such as shapes, axes and scales.

Most are constants, or follow from the named dimensions. One that depends on data raises `NeedsValue`, which ends the
graph: this one computes the value, and the operator is converted again in the next, where the value is known.
The argument `what` names the value, and must be unique within its operator.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.core.symbolic import Size
from tilework.graph.builder import Tensor
from tilework.graph.evaluate import evaluate
from tilework.graph.graph import Graph, operands_first
from tilework.graph.nodes import Const, Custom, Input, Node, Sizes
from tilework.graph.shape_values import resolve

Integers: TypeAlias = Tensor | Sequence[Size]  # an input, or the attribute that it replaced
_lookup_computed: ContextVar[Callable[[str], Tensor | None]] = ContextVar("lookup_computed")


class NeedsValue(Exception):
    """An operator needs the elements of `tensor` at compile time: as symbolic sizes or, if `constant`, as numbers."""

    def __init__(self, tensor: Tensor, what: str, constant: bool) -> None:
        self.tensor, self.what, self.constant = tensor, what, constant


class NeedsDimensions(Exception):
    """An operator needs the sizes of these named dimensions to be compiled in."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


class NeedsHost(Exception):
    """An operator has no compiled form for these operands, and must run on the host."""


@contextmanager
def using_computed_values(lookup: Callable[[str], Tensor | None]) -> Iterator[None]:
    """Let the current operator find the values that an earlier graph computed for it. `lookup` takes their `what`."""
    token = _lookup_computed.set(lookup)
    try:
        yield
    finally:
        _lookup_computed.reset(token)


def known_sizes(value: Tensor) -> list[Size] | None:
    """A tensor's elements as symbolic sizes, or None if they depend on data."""
    if value.value is not None and dtypes.is_integer(value.dtype):
        return list(value.value.ravel().tolist())
    return resolve(value.node)


def sizes(value: Integers, what: str, constant: bool = False) -> list[Size]:
    """Read integers that may be symbolic, such as a shape. Those that depend on data become dimensions themselves."""
    if not isinstance(value, Tensor):
        return list(value)
    value = _lookup_computed.get()(what) or value
    if (found := known_sizes(value)) is not None:
        return found
    if (array := _evaluated(value.node)) is not None:
        return [int(each) for each in array.flat]
    raise NeedsValue(value, what, constant)


def integers(value: Integers, what: str) -> list[int]:
    """Read integers that must be compiled in, such as axes."""
    found = sizes(value, what, constant=True)
    static = [size for size in found if isinstance(size, int)]
    if len(static) < len(found):
        raise NeedsDimensions(set().union(*map(symbolic.symbols, found)))
    return static


def array(value: Tensor, what: str) -> np.ndarray:
    """Read elements of any type that must be compiled in, such as scales."""
    value = _lookup_computed.get()(what) or value
    if (found := _evaluated(value.node)) is None:
        raise NeedsValue(value, what, constant=True)
    return found


def _evaluated(node: Node) -> np.ndarray | None:
    """Evaluate a node now. Returns None if it depends on an input, a named dimension or a custom kernel."""
    if isinstance(node, Const):
        return node.value
    if any(isinstance(each, Input | Sizes | Custom) for each in operands_first([node])):
        return None
    try:
        return evaluate(Graph((), {"": node}), {})[""]
    except KeyError:  # it depends on a dimension
        return None
