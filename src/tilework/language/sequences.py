"""Rebuilds the tuples, named tuples and lists in which a kernel's values are nested."""

from typing import Any


def sequence_like(like: Any, items: list[Any]) -> Any:
    """A sequence of the same class as `like`, with these items."""
    return like._make(items) if hasattr(like, "_make") else type(like)(items)
