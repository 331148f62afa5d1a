"""How a selector offers alternatives that only measuring can rank, and how the measured winners reach it.

A choice is known by its layer, which says all that the selector was given, and by its subject.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from tilework.runtime import cache

if TYPE_CHECKING:
    from tilework.graph.nodes import Node

T = TypeVar("T")
Winners = dict[str, dict[str, str]]  # by layer and subject, the `repr` of a candidate


@dataclass
class Offers:
    winners: Mapping[str, Mapping[str, str]]
    made: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # by layer and subject, the chosen one first
    layer: str = ""


_current: ContextVar[Offers | None] = ContextVar("choices", default=None)


def choose(subject: str, candidates: Sequence[T]) -> T:
    """The first candidate, which is the selector's best guess, unless tuning has found another to be faster."""
    offers = _current.get()
    if offers is None:
        return candidates[0]
    named = {repr(each): each for each in candidates}
    winner = offers.winners.get(offers.layer, {}).get(subject)
    chosen = winner if winner in named else repr(candidates[0])
    offers.made.setdefault(offers.layer, {})[subject] = [chosen, *(name for name in named if name != chosen)]
    return named[chosen]


@contextmanager
def following(winners: Mapping[str, Mapping[str, str]]) -> Iterator[Offers]:
    token = _current.set(offers := Offers(winners))
    try:
        yield offers
    finally:
        _current.reset(token)


def enter_layer(node: "Node") -> None:
    if offers := _current.get():
        offers.layer = layer_of(node)


def layer_of(node: "Node") -> str:
    """The same for all nodes that differ only in their operands' values."""
    operands = [(x.dtype.name, x.shape, type(x).__name__ == "Const") for x in node.operands]
    facts = type(node).__name__, operands, getattr(node, "window", None), getattr(node, "groups", None)
    return hashlib.sha256(repr((facts, bool(getattr(node, "direct_because", None)))).encode()).hexdigest()[:16]


def load_winners(key: str) -> Winners:
    winners: Winners = json.loads(cache.load(key) or "{}")
    return winners


def store_winners(key: str, winners: Winners) -> None:
    cache.store(key, [json.dumps(winners, sort_keys=True).encode()])
