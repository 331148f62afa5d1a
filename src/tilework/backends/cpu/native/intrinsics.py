"""The operations that the compiler of native code knows by name.

An argument called `place` is written as a variable, a field or an element, and stands for that storage.
"""

# mypy: disable-error-code="empty-body"

import ctypes
import enum
from typing import Any

from tilework.backends.cpu.native.types import Ptr, T, ctype


class Ordering(enum.Enum):
    """A memory ordering of C11. Its value is LLVM's name for it."""

    RELAXED = "monotonic"
    ACQUIRE = "acquire"
    RELEASE = "release"
    ACQ_REL = "acq_rel"
    SEQ_CST = "seq_cst"


RELAXED, ACQUIRE, RELEASE, ACQ_REL, SEQ_CST = Ordering


def address_of(place: T) -> Ptr[T]:
    """Return a pointer to a place. In Python, it takes a ctypes structure, and does not keep it alive."""
    stored: Any = place
    return Ptr(ctypes.addressof(stored))


def size_of(annotation: Any) -> int:
    """Return the bytes that a type takes in memory. It also works in Python."""
    return ctypes.sizeof(ctype(annotation))


def add_overflows(a: int, b: int) -> bool:
    """Whether `a + b` does not fit in an int64."""


def multiply_overflows(a: int, b: int) -> bool:
    """Whether `a * b` does not fit in an int64."""


def atomic_load(place: T, ordering: Ordering) -> T:
    """Read a place atomically."""


def atomic_store(place: T, value: T, ordering: Ordering) -> None:
    """Write a place atomically."""


def atomic_add(place: int, value: int, ordering: Ordering) -> int:
    """Add to a place atomically, and return what it held before."""


def compare_exchange(place: T, expected: T, value: T, ordering: Ordering) -> bool:
    """Write a place atomically if it holds `expected`, and return whether it did. A failure orders nothing."""


def pause() -> None:
    """Tell the processor that this is a spin loop."""


def architecture_is(name: str) -> bool:
    """Whether the code is being compiled for this architecture, "x86_64" or "aarch64"."""
