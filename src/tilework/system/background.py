"""Runs work that mostly needs no GIL in threads."""

import contextlib
import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from tilework.system.shortage import THREAD_BYTES, require_memory

T = TypeVar("T")
PIECE = 2 << 20  # bytes. It is a huge page, so that no two threads wait for one to be zeroed
_PIECES_PER_THREAD, _MOST_THREADS = 16, 8


def by_pieces(work: Callable[[int], T], size: int) -> list[T]:
    """Call `work` with the offset of each `PIECE` of so many bytes, in several threads if they are many."""
    starts = range(0, size, PIECE)
    waiting, results, helpers = deque(starts), dict[int, T](), list[threading.Thread]()

    def help_out() -> None:
        with contextlib.suppress(Exception):  # none is left, or the caller repeats this one and meets the error
            while True:
                start = waiting.popleft()
                results[start] = work(start)

    try:
        with contextlib.suppress(RuntimeError):  # no more threads can start
            for _ in range(min(len(starts) // _PIECES_PER_THREAD, os.cpu_count() or 1, _MOST_THREADS) - 1):
                (helper := threading.Thread(target=help_out)).start()
                helpers.append(helper)
        help_out()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    return [results[start] if start in results else work(start) for start in starts]


@contextlib.contextmanager
def in_background(work: Callable[[threading.Event], T], is_long: bool) -> Iterator[Callable[[], T]]:
    """Start `work`, and give the function that waits for its result. Call that once, inside the block.

    Leaving the block sets the event that `work` is given, and waits for it to end. Unless it `is_long` and a thread can
    start, that function does the work itself. A `ThreadPoolExecutor` cannot even be imported once the main thread ends.
    """
    unwanted, results, errors = threading.Event(), list[T](), list[BaseException]()

    def run() -> None:
        try:
            results.append(work(unwanted))
        except BaseException as error:
            errors.append(error)

    def result() -> T:
        if thread.ident is None:
            return work(unwanted)
        thread.join()
        if errors:
            raise errors.pop()
        return results.pop()

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,))
    try:
        if is_long:
            with contextlib.suppress(MemoryError, RuntimeError):
                require_memory(THREAD_BYTES, "starting a thread")
                thread.start()
        yield result
    finally:
        unwanted.set()
        if thread.is_alive():
            thread.join()
        errors.clear()  # its traceback holds this list, and that cycle would keep the work's memory
