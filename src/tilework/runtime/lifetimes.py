"""When a driver's handle is destroyed: once nothing needs it, and never at exit or in a child of fork."""

import contextlib
import ctypes
import itertools
import os
import threading
import weakref
from collections.abc import Callable

from tilework.core.errors import DeviceError
from tilework.runtime.adapter import Handle

_numbers = itertools.count()
_held: dict[int, tuple[Handle, object]] = {}
# A handle may have a destructor of its own, and a driver may be gone before the interpreter clears this module.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_held))


class Resource:
    """A handle, shared by its owner and the commands that use it. What it `needs` outlives it, even in a cycle."""

    __slots__ = ("__weakref__", "handle")

    def __init__(
        self, handle: Handle, destroy: Callable[[Handle], None], usable: Callable[[], bool], needs: object = None
    ) -> None:
        self.handle = handle
        number = next(_numbers)
        _held[number] = handle, needs
        weakref.finalize(self, _destroy, number, destroy, usable).atexit = False


def _destroy(number: int, destroy: Callable[[Handle], None], usable: Callable[[], bool]) -> None:
    if usable():
        # A lost device fails every call. The user hears of it from one that can raise.
        with contextlib.suppress(DeviceError):
            destroy(_held[number][0])
        del _held[number]


class Lock:
    """A reentrant lock that is free in a child of fork, where the thread that held it is gone."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _renew_locks() -> None:
    for lock in _locks:
        lock._lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
