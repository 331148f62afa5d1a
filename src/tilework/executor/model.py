"""`Model`, the public handle to a compiled model."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tilework.core.errors import InputError, TileworkError
from tilework.core.options import States
from tilework.executor.dispatch import Dispatcher
from tilework.runtime import interrupts
from tilework.system.forks import Lock, lazy_imports
from tilework.system.shortage import memory_errors, raise_if_out_of_memory

if TYPE_CHECKING:
    from tilework.executor.requests import Pending, RequestQueue
    from tilework.runtime.backend import Backend

Recipe = tuple[Callable[..., "Model"], tuple[Any, ...]]  # what makes the same model in another process


class Model:
    """A compiled model, from `tilework.compile`.

    `inputs` and `outputs` give each tensor's `name`, `dtype` and `shape`. Any number of threads may use it at once. It
    can be pickled, and it works in a child of `fork` if it is on the CPU.
    """

    def __init__(self, dispatcher: Dispatcher, parallel_requests: int, recipe: Callable[[], Recipe]) -> None:
        self.inputs, self.outputs = dispatcher.inputs, dispatcher.outputs
        self._held: tuple[Dispatcher, Callable[[], Recipe]] | None = dispatcher, recipe
        self._parallel_requests, self._lock = parallel_requests, Lock()
        self._queue: RequestQueue | None = None

    def run(self, feeds: Mapping[str, Any], timeout: float | None = None) -> dict[str, Any]:
        """Run on arrays given by input name. The results are new arrays, by name, in the model's order.

        A sequence is a list of arrays, and an empty optional is None. A run that takes more than `timeout` seconds is
        stopped with a `TimeoutError`.
        """
        try:
            first = (self._held or self._open())[0]
            if timeout is None and (results := first.run_feeds(feeds)) is not None:
                return results
            dispatcher, arrays = first.accept(feeds)
            if timeout is None:
                return dispatcher.run(arrays)
        except Exception as error:  # a run may compile, and `memory_errors` would cost every call a microsecond
            raise_if_out_of_memory(error)
            raise
        with interrupts.checking(interrupts.time_limit(timeout)):
            return _checked_run(dispatcher, arrays)

    @memory_errors()
    def submit(self, feeds: Mapping[str, Any], timeout: float | None = None) -> "Pending[dict[str, Any]]":
        """Queue a run, and return its `concurrent.futures.Future`, which a coroutine can also await.

        Arrays in host memory are copied, so the caller may reuse them at once. `timeout` includes the wait in the
        queue.
        """
        limit, (first, _) = interrupts.time_limit(timeout), self._open()
        try:
            dispatcher, arrays = first.accept(feeds)
        except TileworkError as error:
            with lazy_imports():
                from tilework.executor.requests import failed

            return failed(error)
        arrays = _copied(arrays)
        with self._lock, interrupts.checking(limit):
            self._open()
            if self._queue is None or self._queue.is_inherited:
                with lazy_imports():  # `concurrent.futures` is slow to import, and most programs never submit
                    from tilework.executor.requests import RequestQueue

                self._queue = RequestQueue(self._parallel_requests)
            return self._queue.submit(lambda: _checked_run(dispatcher, arrays))

    def close(self) -> None:
        """Wait for the submitted requests, then free the code, weights and working memory. Later runs are refused."""
        with self._lock:
            queue = self._queue
            self._held = self._queue = None
        if queue:
            queue.close()

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Recipe:
        return self._open()[1]()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(info.name for info in side) for side in (self.inputs, self.outputs))
        return f"<tilework.Model ({inputs}) -> ({outputs}){'' if self._held else ', closed'}>"

    @property
    def _backend(self) -> "Backend":
        return self._open()[0].backend

    @memory_errors()
    def _run_into(self, feeds: Mapping[str, Any], into: Mapping[str, Any], states: States) -> dict[str, Any]:
        """`Dispatcher.run_into`, for the interfaces that bind buffers."""
        return self._open()[0].run_into(feeds, into, states)

    def _fix_seed(self, seed: int) -> None:
        """Make the series of the random operators that have no seed of their own depend on this one alone."""
        self._open()[0].general.loaded.seeds.entropy = seed

    def _open(self) -> tuple[Dispatcher, Callable[[], Recipe]]:
        if (held := self._held) is None:
            raise InputError("the model is closed")
        return held


@memory_errors()
def _checked_run(dispatcher: Dispatcher, arrays: list[Any]) -> dict[str, Any]:
    """Run a request, with a check for a timeout or cancellation before and after."""
    interrupts.check()
    results = dispatcher.run(arrays)
    interrupts.check()
    return results


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value
