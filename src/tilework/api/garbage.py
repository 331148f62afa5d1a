"""Makes Python's garbage collector run less often during a compile."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from tilework.system.forks import Lock, call_in_child

_NEW_OBJECTS = 200_000  # between collections, where Python's default is some hundreds
_lock = Lock()
_usual: list[tuple[int, int, int]] = []  # the program's own thresholds, once for each compile in progress


@contextmanager
def rare_collections() -> Iterator[None]:
    """Collect garbage rarely inside this block.

    Nearly every object that a compile and its imports make either lives on or is freed by its reference count, so
    frequent collections only walk the same objects again.
    """
    with _lock:
        _usual.append(usual := _usual[0] if _usual else gc.get_threshold())
        if 0 < usual[0] < _NEW_OBJECTS:
            gc.set_threshold(_NEW_OBJECTS)
    try:
        yield
    finally:
        _end(compiles=1)


def _end(compiles: int) -> None:
    """End so many of the compiles in progress. The last restores the threshold, unless the program has set another."""
    with _lock:
        if 0 < len(_usual) <= compiles and gc.get_threshold()[0] == _NEW_OBJECTS:
            gc.set_threshold(_usual[0][0])
        del _usual[:compiles]


call_in_child(lambda: _end(len(_usual)))  # the compiles of other threads never end there
