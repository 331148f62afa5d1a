"""Records shape guards while a graph is being built.

A `guard_*` function states a condition that the model requires. A `speculate_*` function answers a comparison of
symbolic sizes that could go either way, and guards the answer that it gave. Neither records anything if the sizes'
bounds already decide the matter.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from tilework.core import symbolic
from tilework.core.errors import require
from tilework.core.symbolic import Size
from tilework.graph.graph import ShapeGuard

_collected: ContextVar[dict[ShapeGuard, None]] = ContextVar("guards")
_example: ContextVar[Mapping[str, int]] = ContextVar("example")


@contextmanager
def collect_guards(example: Mapping[str, int] | None = None) -> Iterator[dict[ShapeGuard, None]]:
    """Collect the guards that are recorded inside the block, as an ordered set.

    Speculation picks the outcomes that hold for the dimensions in `example`. Passes run outside any such block, since
    they may add no guard.
    """
    collected: dict[ShapeGuard, None] = {}
    tokens = _collected.set(collected), _example.set(example or {})
    try:
        yield collected
    finally:
        _collected.reset(tokens[0])
        _example.reset(tokens[1])


def speculate_at_most(a: Size, b: Size, usually: bool | None = None) -> bool:
    """Return whether a <= b, and record a speculative guard if that depends on the dimensions.

    The outcome is the example's if there is one, else `usually` if it is given, else that of a typical size.
    """
    low, high = symbolic.bounds(b - a)
    if low >= 0 or high < 0:
        return low >= 0
    outcome = _in_example(b - a) >= 0 if usually is None or _example.get() else usually
    _collected.get()[ShapeGuard(b - a if outcome else a - b - 1, exact=False, speculative=True)] = None
    return outcome


def speculate_equal(a: Size, b: Size, usually: bool = False) -> bool:
    """Return whether a == b, and record a speculative guard if that depends on the dimensions.

    The outcome is the example's if there is one, else `usually`.
    """
    low, high = symbolic.bounds(gap := b - a)
    if low > 0 or high < 0 or low == high:
        return low == 0
    outcome = _in_example(gap) == 0 if _example.get() else usually
    _collected.get()[ShapeGuard(gap if outcome else gap * gap - 1, exact=outcome, speculative=True)] = None
    return outcome


def _in_example(size: Size) -> int:
    """Evaluate a size for the example's dimensions, with a typical value for any that it lacks."""
    return symbolic.evaluate(
        size, {name: _example.get().get(name, symbolic.SPECULATED_DIMENSION) for name in symbolic.symbols(size)}
    )


def guard_at_most(a: Size, b: Size, problem: str) -> None:
    """Guard that a <= b. Raises `ModelError(problem)` if no dimensions can satisfy it."""
    low, high = symbolic.bounds(b - a)
    require(high >= 0, problem)
    if low < 0:
        _collected.get()[ShapeGuard(b - a, exact=False)] = None


def guard_equal(a: Size, b: Size, problem: str) -> Size:
    """Guard that a == b, and return the simpler of the two. Raises `ModelError(problem)` if they never are."""
    a, b = sorted((a, b), key=_complexity)
    low, high = symbolic.bounds(b - a)
    require(low <= 0 <= high, problem)
    if low != high:
        _collected.get()[ShapeGuard(b - a, exact=True)] = None
    return a


def guard_different(a: Size, b: Size, problem: str) -> None:
    """Guard that a != b. Raises `ModelError(problem)` if they are always equal."""
    low, high = symbolic.bounds(b - a)
    if low <= 0 <= high:
        guard_at_most(1, (b - a) * (b - a), problem)


def _complexity(size: Size) -> tuple[int, str]:
    """A sort key that puts simpler sizes first, and breaks ties the same way each time."""
    atoms = [atom for monomial in symbolic.terms_of(size) for atom in monomial]
    return sum(3 if atom.arguments else 1 for atom in atoms) + len(symbolic.terms_of(size)), str(size)
