"""The annotations that a user puts around code."""

import functools
import inspect
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar, cast

from tilework.core.errors import InputError
from tilework.profiler.frames import Metrics
from tilework.profiler.paths import ScopeStack, place
from tilework.profiler.recorder import checked_metrics, recorder

Function = TypeVar("Function", bound=Callable[..., Any])


def around_calls(function: Function, manager: Callable[[], AbstractContextManager[object]]) -> Function:
    """Wrap a function or coroutine function so that each call runs inside a new `manager()`."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        with manager():
            return function(*arguments, **keywords)

    async def await_call(*arguments: Any, **keywords: Any) -> Any:
        with manager():
            return await function(*arguments, **keywords)

    wrapper: Callable[..., Any] = await_call if inspect.iscoroutinefunction(function) else call
    return cast(Function, functools.wraps(function)(wrapper))


class _Annotation:
    """A context manager that is also a decorator. It holds no state, so threads and recursive calls can share it."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise InputError(f"{type(self).__name__} takes a name, not {name!r}")
        self._name = name

    def __enter__(self) -> Self:
        place.set(self._inside(place.get()))
        return self

    def __exit__(self, *exception: object) -> None:
        place.set(place.get().outer or ScopeStack())

    def __call__(self, function: Function) -> Function:
        return around_calls(function, lambda: self)

    def _inside(self, outer: ScopeStack) -> ScopeStack:
        raise NotImplementedError


class scope(_Annotation):
    """Adds a named frame to the profile, around whatever runs inside it. Its `metrics` are summed over its uses."""

    def __init__(self, name: str, metrics: Mapping[str, float | str] | None = None) -> None:
        super().__init__(name)
        self._metrics = {} if metrics is None else checked_metrics(metrics)

    def __exit__(self, *exception: object) -> None:
        since = place.get().since
        super().__exit__()
        if recorder.active:
            now = time.monotonic_ns()
            recorder.add_scope(self._name, self._measured(now - since), since, now)

    def _inside(self, outer: ScopeStack) -> ScopeStack:
        return ScopeStack((*outer.scopes, self._name), outer.state, time.monotonic_ns(), outer)

    def _measured(self, nanoseconds: int) -> Metrics:
        return self._metrics


class cpu_timed_scope(scope):
    """A scope that also records the time that passes on the host, as `cpu_time (ns)`."""

    def _measured(self, nanoseconds: int) -> Metrics:
        return self._metrics | {"cpu_time (ns)(exc)": nanoseconds}


class state(_Annotation):
    """Adds a named frame directly above each kernel that runs inside it. An inner state replaces an outer one."""

    def _inside(self, outer: ScopeStack) -> ScopeStack:
        return ScopeStack(outer.scopes, (self._name,), outer.since, outer)
