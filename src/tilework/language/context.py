"""Holds the IR builder of the kernel being traced, so that builtins and operators need no builder argument."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tilework.core.errors import CompileError
from tilework.tile.builder import Builder

T = TypeVar("T")
_current: ContextVar[Builder | None] = ContextVar("builder", default=None)
# Set while a function written for scalars is applied to whole tiles. Its branches then choose element by element.
elementwise: ContextVar[bool] = ContextVar("elementwise", default=False)


def builder() -> Builder:
    """The builder of the kernel being traced. Raises CompileError outside a kernel."""
    current = _current.get()
    if current is None:
        raise CompileError("the tile language works only inside a @jit kernel; launch one as kernel[grid](...)")
    return current


def is_building() -> bool:
    return _current.get() is not None


@contextmanager
def setting(variable: ContextVar[Any], value: T) -> Iterator[T]:
    """Set a context variable for the length of a `with` block."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def building(new: Builder) -> AbstractContextManager[Builder]:
    """Make `new` the current builder for the length of a `with` block."""
    return setting(_current, new)
