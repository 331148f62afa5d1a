"""Runs work that mostly needs no GIL in a thread, beside Python code that does."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tilework.system.shortage import THREAD_BYTES, require_memory

T = TypeVar("T")


@contextlib.contextmanager
def in_background(work: Callable[[threading.Event], T], is_long: bool) -> Iterator[Callable[[], T]]:
    """Start `work`, and give the function that waits for its result. Call that once, inside the block.

    Leaving the block sets the event that `work` is given, and waits for it to end. Unless it `is_long` and a thread can
    start, that function does the work itself.
    """
    unwanted = threading.Event()

    def result() -> T:
        return future.result() if future else work(unwanted)

    with ThreadPoolExecutor(1) as thread:
        future = None
        try:
            if is_long:
                with contextlib.suppress(MemoryError, RuntimeError):
                    require_memory(THREAD_BYTES, "starting a thread")
                    future = thread.submit(contextvars.copy_context().run, work, unwanted)
            yield result
        finally:
            unwanted.set()
            future = None  # its exception's traceback holds this frame, and that cycle would keep the work's memory
