"""Collects what a graph under construction needs of its named dimensions."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from tilework.core import symbolic
from tilework.core.symbolic import Size
from tilework.graph.graph import Assumption
from tilework.graph.nodes import require

TYPICAL_DIMENSION = 1000  # picks the side of a comparison that is compiled first

_collected: ContextVar[dict[Assumption, None]] = ContextVar("assumptions")
_example: ContextVar[Mapping[str, int]] = ContextVar("example")


@contextmanager
def collect_assumptions(example: Mapping[str, int] | None = None) -> Iterator[dict[Assumption, None]]:
    """An ordered set of what is assumed inside the block. Passes run outside one, since they may assume nothing.

    Guesses are made so that they hold for the dimensions in `example`.
    """
    collected: dict[Assumption, None] = {}
    tokens = _collected.set(collected), _example.set(example or {})
    try:
        yield collected
    finally:
        _collected.reset(tokens[0])
        _example.reset(tokens[1])


def guess_at_most(a: Size, b: Size, usually: bool | None = None) -> bool:
    """Whether a <= b. If that is open, one outcome is assumed: the example's, the usual one, or a typical size's."""
    low, high = symbolic.bounds(b - a)
    if low >= 0 or high < 0:
        return low >= 0
    outcome = _in_example(b - a) >= 0 if usually is None or _example.get() else usually
    _collected.get()[Assumption(b - a if outcome else a - b - 1, exact=False, guessed=True)] = None
    return outcome


def guess_equal(a: Size, b: Size, usually: bool = False) -> bool:
    low, high = symbolic.bounds(gap := b - a)
    if low > 0 or high < 0 or low == high:
        return low == 0
    outcome = _in_example(gap) == 0 if _example.get() else usually
    _collected.get()[Assumption(gap if outcome else gap * gap - 1, exact=outcome, guessed=True)] = None
    return outcome


def _in_example(size: Size) -> int:
    return symbolic.evaluate(
        size, {name: _example.get().get(name, TYPICAL_DIMENSION) for name in symbolic.symbols(size)}
    )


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
