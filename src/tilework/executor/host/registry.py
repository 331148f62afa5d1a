"""The table of host operators."""

from collections.abc import Callable
from typing import Any, TypeVar

Definition = TypeVar("Definition", bound=Callable[..., Any])
DEFINITIONS: dict[str, Callable[..., Any]] = {}  # `executor/host/operators.py` has it filled


def host_operator(name: str) -> Callable[[Definition], Definition]:
    """Register a function as the NumPy definition of an ONNX operator.

    It takes the node's inputs by position and its attributes by name. An input is an array, a list for a sequence, or
    None for an empty optional. It returns one output, or a tuple of them.
    """

    def register(define: Definition) -> Definition:
        DEFINITIONS[name] = define
        return define

    return register
