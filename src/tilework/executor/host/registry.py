"""The table of host operators."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"

T = TypeVar("T")
Definition = TypeVar("Definition", bound=Callable[..., Any])
Memo: TypeAlias = dict[str, Any] | None

# `executor/host/operators.py` has these filled. No two domains share a host operator's name.
DEFINITIONS: dict[str, Callable[..., Any]] = {}
DOMAINS: dict[str, str] = {}
FORWARDED: dict[str, Callable[..., Any] | None] = {}


def host_operator(
    name: str, domain: str = "", *, forwards_to: Callable[..., Any] | None = None
) -> Callable[[Definition], Definition]:
    """Register a function as the NumPy definition of an ONNX operator.

    It takes the node's inputs by position and its attributes by name, and with `forwards_to` also those of that
    function. An input is an array, a list for a sequence, a dict for a map, or None for an empty optional. It returns
    one output, or a tuple of them. If it has a parameter `memo`, a plan gives that the same dict in each of the node's
    runs, for `once`.
    """

    def register(define: Definition) -> Definition:
        DEFINITIONS[name], DOMAINS[name], FORWARDED[name] = define, domain, forwards_to
        return define

    return register


def once(memo: Memo, name: str, make: Callable[[], T]) -> T:
    """Make something that depends only on a node's attributes, such as a vocabulary's index, at its first run."""
    if memo is None:
        return make()
    if name not in memo:
        memo[name] = make()
    made: T = memo[name]
    return made
