"""How an operator learns the values that decide its shapes. One that only a run knows ends the plan's segment."""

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
_answers: ContextVar[Callable[[str], Tensor | None]] = ContextVar("answers")


class NeedsValue(Exception):
    """An operator needs the elements of `tensor`, which it calls `what`: as sizes, or even as a `constant`."""

    def __init__(self, tensor: Tensor, what: str, constant: bool) -> None:
        self.tensor, self.what, self.constant = tensor, what, constant


class NeedsDimensions(Exception):
    """An operator needs these dimensions to be fixed."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


class NeedsHost(Exception):
    """An operator has no compiled form for these operands."""


@contextmanager
def answering(answer: Callable[[str], Tensor | None]) -> Iterator[None]:
    """`answer` gives what an earlier segment computed for the current operator, by its `what`."""
    token = _answers.set(answer)
    try:
        yield
    finally:
        _answers.reset(token)


def known_sizes(value: Tensor) -> list[Size] | None:
    """The elements as sizes, if they depend on no data."""
    if value.value is not None and dtypes.is_integer(value.dtype):
        return list(value.value.ravel().tolist())
    return resolve(value.node)


def sizes(value: Integers, what: str, constant: bool = False) -> list[Size]:
    """Integers that may depend on the named dimensions. Those that depend on data become dimensions themselves."""
    if not isinstance(value, Tensor):
        return list(value)
    value = _answers.get()(what) or value
    if (found := known_sizes(value)) is not None:
        return found
    if (array := _evaluated(value.node)) is not None:
        return [int(each) for each in array.flat]
    raise NeedsValue(value, what, constant)


def integers(value: Integers, what: str) -> list[int]:
    """Integers that the plan is specialised on, such as axes."""
    found = sizes(value, what, constant=True)
    static = [size for size in found if isinstance(size, int)]
    if len(static) < len(found):
        raise NeedsDimensions(set().union(*map(symbolic.symbols, found)))
    return static


def array(value: Tensor, what: str) -> np.ndarray:
    """Elements of any type that the plan is specialised on."""
    value = _answers.get()(what) or value
    if (found := _evaluated(value.node)) is None:
        raise NeedsValue(value, what, constant=True)
    return found


def _evaluated(node: Node) -> np.ndarray | None:
    if isinstance(node, Const):
        return node.value
    if any(isinstance(each, Input | Sizes | Custom) for each in operands_first([node])):
        return None
    try:
        return evaluate(Graph((), {"": node}), {})[""]
    except KeyError:  # it depends on a dimension
        return None
