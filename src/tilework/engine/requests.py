"""The threads behind `Model.submit`."""

import contextvars
import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from tilework.core.shortage import THREAD_BYTES, require_memory

Result = TypeVar("Result")
_serving = threading.local()


class Pending(Future[Result]):
    """A future that a coroutine can also await."""

    def __await__(self) -> Generator[Any, None, Result]:
        import asyncio

        return asyncio.wrap_future(self).__await__()


def failed(error: Exception) -> Pending[Any]:
    (future := Pending[Any]()).set_exception(error)
    return future


class RequestQueue:
    """Runs requests in the order that they came, `lanes` of them at a time."""

    def __init__(self, lanes: int) -> None:
        require_memory(THREAD_BYTES, "starting a thread")
        self._threads = ThreadPoolExecutor(lanes, "tilework", setattr, (_serving, "requests", True))
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """A child of fork has none of the threads."""
        return self._process != os.getpid()

    def submit(self, work: Callable[[], Result]) -> Pending[Result]:
        """Only the work runs in the caller's context, or the future's callbacks would inherit its time limit."""
        self._threads.submit(_fulfil, future := Pending[Result](), partial(contextvars.copy_context().run, work))
        return future

    def close(self) -> None:
        """Let the requests finish. A future's callback cannot wait for that, since its thread may be one of these."""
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
