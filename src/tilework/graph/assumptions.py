"""Collects what a graph under construction needs of its named dimensions."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tilework.core import symbolic
from tilework.core.symbolic import Size
from tilework.graph.graph import Assumption
from tilework.graph.nodes import require

_collected: ContextVar[dict[Assumption, None]] = ContextVar("assumptions")


@contextmanager
def collect_assumptions() -> Iterator[dict[Assumption, None]]:
    """An ordered set of what is assumed inside the block. Passes run outside one, since they may assume nothing."""
    collected: dict[Assumption, None] = {}
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


def assume_at_most(a: Size, b: Size, problem: str) -> None:
    """Record that a <= b, or raise `problem` if that can never be."""
    low, high = symbolic.bounds(b - a)
    require(high >= 0, problem)
    if low < 0:
        _collected.get()[Assumption(b - a, exact=False)] = None


def assume_equal(a: Size, b: Size, problem: str) -> Size:
    """Record that a == b, or raise `problem` if that can never be. Returns the simpler of the two."""
    a, b = sorted((a, b), key=_complexity)
    low, high = symbolic.bounds(b - a)
    require(low <= 0 <= high, problem)
    if low != high:
        _collected.get()[Assumption(b - a, exact=True)] = None
    return a


def assume_different(a: Size, b: Size, problem: str) -> None:
    low, high = symbolic.bounds(b - a)
    if low <= 0 <= high:
        assume_at_most(1, (b - a) * (b - a), problem)


def _complexity(size: Size) -> tuple[int, str]:
    atoms = [atom for monomial in symbolic.terms_of(size) for atom in monomial]
    return sum(3 if atom.arguments else 1 for atom in atoms) + len(symbolic.terms_of(size)), str(size)
