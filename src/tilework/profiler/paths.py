"""Call paths: where in the user's program something happens, as the names of frames from the outermost in."""

import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

from tilework.profiler.frames import Line, Metrics

FramePath = tuple[str, ...]
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_KEPT_AT_EACH_END = 60  # readers of JSON recurse, so a tree's depth must have a limit


class ScopeStack(NamedTuple):
    """The scopes and the state that a thread or asynchronous task is in. Each has its own."""

    scopes: FramePath = ()
    state: FramePath = ()
    since: int = 0  # when the innermost scope was entered
    outer: "ScopeStack | None" = None
    metrics: Metrics | None = None  # of the innermost scope
    number: int | None = None  # if `enter_scope` entered it, and not a `with`


scope_stack: ContextVar[ScopeStack] = ContextVar("scope_stack", default=ScopeStack())  # noqa: B039


def current_path(context: str, scope: str | None = None) -> FramePath:
    """The call path of what runs now or, given `scope`, of the scope of that name that has just been left."""
    here = scope_stack.get()
    path = (here.scopes if context == "shadow" else _python_stack()) + (here.state if scope is None else (scope,))
    if len(path) > 2 * _KEPT_AT_EACH_END:
        return *path[:_KEPT_AT_EACH_END], "...", *path[-_KEPT_AT_EACH_END:]
    return path


def _python_stack() -> FramePath:
    names = []
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not call_as_outermost.__code__:
        file = frame.f_code.co_filename
        if not file.startswith((_PACKAGE, "<frozen ")):
            names.append(str(Line(file, frame.f_lineno, frame.f_code.co_name)))
        frame = frame.f_back
    return tuple(reversed(names))


def call_as_outermost(function: Callable[[], object]) -> None:
    """Call a function so that, in a profile, Python's stack starts inside it."""
    function()
