"""The request queue and futures behind `Model.submit`."""

import contextvars
import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from tilework.system.forks import lazy_imports
from tilework.system.shortage import THREAD_BYTES, require_memory

Result = TypeVar("Result")
_serving = threading.local()


class Pending(Future[Result]):
    """A future that a coroutine can also await."""

    def __await__(self) -> Generator[Any, None, Result]:
        with lazy_imports():
            import asyncio

        return asyncio.wrap_future(self).__await__()


def failed(error: Exception) -> Pending[Any]:
    """Make a future that has already failed with this error."""
    (future := Pending[Any]()).set_exception(error)
    return future


class RequestQueue:
    """Runs requests on a pool of `parallel_requests` threads, in the order that they came."""

    def __init__(self, parallel_requests: int) -> None:
        require_memory(THREAD_BYTES, "starting a thread")
        self._threads = ThreadPoolExecutor(parallel_requests, "tilework", setattr, (_serving, "requests", True))
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether the queue was made before this process was forked, in which case its threads are gone."""
        return self._process != os.getpid()

    def submit(self, work: Callable[[], Result]) -> Pending[Result]:
        """Queue some work, and return its future.

        The work runs with the caller's context variables. The future's callbacks do not, or they would inherit its time
        limit.
        """
        self._threads.submit(_fulfil, future := Pending[Result](), partial(contextvars.copy_context().run, work))
        return future

    def close(self) -> None:
        """Stop taking requests, and wait for the queued ones.

        It does not wait when a future's callback calls it, since that may be running on one of the queue's threads.
        """
        if not self.is_inherited:
            self._threads.shutdown(wait=not hasattr(_serving, "requests"))


def _fulfil(future: Future[Result], work: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            result = work()
        except BaseException as error:
            future.set_exception(error)
            del future, work  # the error's traceback holds this frame
        else:
            future.set_result(result)
