"""A cache in memory with a limit on its entries, which is the one way that Tilework bounds a cache.

For memoizing a plain function, use `functools.lru_cache`.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from tilework.system.forks import Lock

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class BoundedCache(Generic[Key, Value]):
    """A thread-safe mapping of at most `limit` entries, which evicts the oldest. `on_evict` is called after it does.

    Eviction is first in, first out, so that a lookup changes nothing and needs no lock. Every run makes one.
    """

    def __init__(self, limit: int, on_evict: Callable[[], None] | None = None) -> None:
        self._limit, self._on_evict, self._lock = limit, on_evict, Lock()
        self._entries: OrderedDict[Key, Value] = OrderedDict()

    def get(self, key: Key) -> Value | None:
        return self._entries.get(key)

    def put(self, key: Key, value: Value) -> None:
        with self._lock:
            # Room is made first, so that the limit holds even if a fork or Ctrl-C cuts this short.
            if evicts := len(self._entries) >= self._limit and key not in self._entries:
                self._entries.popitem(last=False)
            self._entries[key] = value
        if evicts and self._on_evict:
            self._on_evict()

    def items(self) -> list[tuple[Key, Value]]:
        """A snapshot of the entries, in the order that their keys were added."""
        with self._lock:
            return list(self._entries.items())

    def clear(self) -> None:
        """Drop every entry, without calling `on_evict`."""
        with self._lock:
            self._entries = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle or copy the cache as an empty one, since its entries may belong to this process."""
        return type(self), (self._limit, self._on_evict)
