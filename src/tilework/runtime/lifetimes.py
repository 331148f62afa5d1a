"""Destroys each driver handle once nothing needs it, but never at exit or in a child of `fork`."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from tilework.core.errors import DeviceError

if TYPE_CHECKING:  # a model on a CPU needs no adapter
    from tilework.runtime.adapter import Handle


def keep_for_ever(thing: object) -> None:
    """Leak a reference to an object, so that it outlives even the interpreter's shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


_numbers = itertools.count()
_held: dict[int, tuple[Handle, object]] = {}
keep_for_ever(_held)  # a handle may have a destructor of its own, and its driver may be gone by then


class Resource:
    """A reference-counted driver handle, shared by its owner and the commands that use it.

    What it `needs` outlives it, even when the garbage collector frees a cycle.
    """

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
