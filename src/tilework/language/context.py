"""The function being built. It is ambient so that builtins and operators need no builder argument."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tilework.core.errors import CompileError
from tilework.tile.builder import Builder

_current: ContextVar[Builder | None] = ContextVar("builder", default=None)


def builder() -> Builder:
    current = _current.get()
    if current is None:
        raise CompileError("the tile language works only inside a @jit kernel; launch one as kernel[grid](...)")
    return current


def is_building() -> bool:
    return _current.get() is not None


@contextmanager
def building(new: Builder) -> Iterator[Builder]:
    token = _current.set(new)
    try:
        yield new
    finally:
        _current.reset(token)
