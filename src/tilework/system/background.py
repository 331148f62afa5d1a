"""Runs work that mostly needs no GIL in a thread, beside Python code that does."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from tilework.system.shortage import THREAD_BYTES, require_memory

T = TypeVar("T")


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
