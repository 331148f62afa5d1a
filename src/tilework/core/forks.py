"""A child of `fork` has only the thread that called it. These keep it from waiting for one of the others."""

import functools
import gc
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_PATIENCE = 30  # seconds that a fork waits for an import, which may itself be waiting for the forking thread


class Lock:
    """A reentrant lock that is free in a child.

    `with` gets the inner lock's own methods. So Ctrl-C cannot land between acquiring it and entering the block, and a
    block that forks releases the lock that it took.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    @property
    def __enter__(self) -> Callable[[], bool]:
        return self._lock.__enter__

    @property
    def __exit__(self) -> Callable[..., None]:
        return self._lock.__exit__


class cached_property(functools.cached_property[T]):
    """As from Python 3.12 on. In 3.11 the standard one computes under a lock that all instances share."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        super().__init__(compute)
        self.lock = nullcontext()


held_off = threading.RLock()  # no fork happens while a thread holds this
_awaited: list[AbstractContextManager[object]] = [held_off]
_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
_taken = ExitStack()


def wait_for(lock: AbstractContextManager[object]) -> None:
    """Have every fork take another library's lock first, since what that guards cannot be left half done."""
    _awaited.append(lock)


def _is_importing(innermost: FrameType) -> bool:
    """Whether a thread is in an import that this package began. A child would wait for ever for the same module."""
    in_import = False
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            in_import = True
        elif in_import and str(frame.f_globals.get("__name__")).partition(".")[0] == "tilework":
            return True
    return False


def _other_threads() -> list[FrameType]:
    collecting = gc.isenabled()
    gc.disable()  # in Python 3.11, a collection during this call can deadlock
    try:
        return [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    finally:
        if collecting:
            gc.enable()


def _before() -> None:
    deadline = time.monotonic() + _PATIENCE
    while True:
        with ExitStack() as locks:
            for lock in _awaited:
                locks.enter_context(lock)
            if not any(map(_is_importing, _other_threads())) or time.monotonic() > deadline:
                _taken.push(locks.pop_all())
                return
        time.sleep(0.005)


def _after() -> None:
    _taken.pop_all().close()


def _after_in_child() -> None:
    for lock in _locks:
        lock._lock = threading.RLock()
    _after()


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after_in_child)
