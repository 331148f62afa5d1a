"""The annotations that a user puts around code."""

import functools
import inspect
import itertools
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar, cast

from tilework.core.errors import InputError
from tilework.profiler.frames import Frame, Metrics
from tilework.profiler.metrics import checked_metrics, split_off_tensors
from tilework.profiler.paths import ScopeStack, scope_stack
from tilework.profiler.recorder import recorder

Function = TypeVar("Function", bound=Callable[..., Any])
_scope_numbers = itertools.count()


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
        scope_stack.set(self._inside(scope_stack.get()))
        return self

    def __exit__(self, *exception: object) -> None:
        scope_stack.set(_innermost_block().outer or ScopeStack())

    def __call__(self, function: Function) -> Function:
        return around_calls(function, lambda: self)

    def _inside(self, outer: ScopeStack) -> ScopeStack:
        raise NotImplementedError


class scope(_Annotation):
    """Adds a named frame to the profile, around whatever runs inside it. Its `metrics` are summed over its uses."""

    def __init__(self, name: str, metrics: Mapping[str, Any] | None = None) -> None:
        super().__init__(name)
        self._metrics, self._tensors = split_off_tensors(metrics)

    def __exit__(self, *exception: object) -> None:
        own = _innermost_block()
        super().__exit__()
        if recorder.active:
            now = time.perf_counter_ns()
            recorder.add_scope(self._name, (own.metrics or {}) | self._measured(now - own.since), own.since, now)

    def _inside(self, outer: ScopeStack) -> ScopeStack:
        # Reading a tensor may wait for a GPU, so that is done only for a session.
        metrics = self._metrics | checked_metrics(self._tensors) if self._tensors and recorder.active else self._metrics
        return ScopeStack((*outer.scopes, self._name), outer.state, time.perf_counter_ns(), outer, metrics)

    def _measured(self, nanoseconds: int) -> Metrics:
        return {}


class cpu_timed_scope(scope):
    """A scope that also records the time that passes on the host, as `cpu_time (ns)`."""

    def _measured(self, nanoseconds: int) -> Metrics:
        return {"cpu_time (ns)(exc)": nanoseconds}


class state(_Annotation):
    """Adds a named frame directly above each kernel that runs inside it. An inner state replaces an outer one."""

    def _inside(self, outer: ScopeStack) -> ScopeStack:
        return ScopeStack(outer.scopes, (self._name,), outer.since, outer)


def enter_scope(name: str, *, metrics: Mapping[str, Any] | None = None) -> int | None:
    """Enter a scope that lasts until `exit_scope`. Returns a new number, or None if no session is active."""
    entered = scope(name, metrics)._inside(scope_stack.get())
    scope_stack.set(entered._replace(number=next(_scope_numbers)))
    return scope_stack.get().number if recorder.active else None


def exit_scope(name: str | None = None, *, metrics: Mapping[str, Any] | None = None) -> int | None:
    """Leave the scope of the last `enter_scope`, and add these metrics to it. A `name` must be that scope's.

    Returns the scope's number, or None if no session is active.
    """
    own = scope_stack.get()
    if own.number is None or own.outer is None:
        raise InputError("exit_scope has no enter_scope to match, in this thread or task and this `with` block")
    if name and name != own.scopes[-1]:
        raise InputError(f"exit_scope was given {name!r}, but the innermost scope is {own.scopes[-1]!r}")
    more, tensors = split_off_tensors(metrics)
    if not recorder.active:
        scope_stack.set(own.outer)
        return None
    more |= checked_metrics(tensors)
    sums = Frame("", {key: x for key, x in (own.metrics or {}).items() if not (key in more and key.endswith("(pty)"))})
    sums.add(more)
    scope_stack.set(own.outer)
    recorder.add_scope(own.scopes[-1], sums.metrics, own.since, time.perf_counter_ns())
    return own.number


def _innermost_block() -> ScopeStack:
    """The scope stack as of the innermost `with`. An exception may have left scopes of `enter_scope` open inside it."""
    here = scope_stack.get()
    while here.number is not None and here.outer:
        here = here.outer
    return here
