"""Reports each compile, with its cause and its time, to Python's `logging`."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("tilework")


@contextmanager
def logged_compile(subject: str, cause: str, verb: str = "compiled") -> Iterator[None]:
    """Log the work inside at level INFO, once it has ended or failed.

    The record also has the attributes `subject`, `cause` and `seconds`, for a handler that keeps figures.
    """
    start, outcome = time.perf_counter(), "gave up on"
    try:
        yield
        outcome = verb
    finally:
        seconds = time.perf_counter() - start
        fields = {"subject": subject, "cause": cause, "seconds": seconds}
        logger.info("%s %s in %.2f s: %s", outcome, subject, seconds, cause, extra=fields)
