"""TILEWORK_TRACE prints every call that reaches an adapter, and TILEWORK_LEAKS what is still alive at exit."""

import atexit
import functools
import os
import reprlib
import sys
import time
import traceback
import weakref
from pathlib import Path
from typing import Any, cast

from tilework.runtime.adapter import Adapter

_brief = reprlib.Repr()
_brief.maxother = 160
_origins: weakref.WeakKeyDictionary[object, tuple[int, str]] = weakref.WeakKeyDictionary()


def _switched_on(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


class _Traced:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._adapter, name)
        return functools.partial(self._call, name) if callable(member) else member

    def _call(self, name: str, *arguments: object) -> object:
        adapter, outcome, start = self._adapter, "", time.perf_counter()
        try:
            result = getattr(adapter, name)(*arguments)
            outcome = f"-> {_brief.repr(result)}"
            return result
        except BaseException as error:
            outcome = f"raised {_brief.repr(error)}"
            raise
        finally:
            spent = (time.perf_counter() - start) * 1e6
            call = f"{name}({', '.join(map(_brief.repr, arguments))})"
            sys.stderr.write(f"tilework: {adapter.kind}:{adapter.index} {call} {outcome} [{spent:.0f} us]\n")


def traced(adapter: Adapter) -> Adapter:
    """Wrap an adapter so that it prints every call, if TILEWORK_TRACE is set."""
    return cast(Adapter, _Traced(adapter)) if _switched_on("TILEWORK_TRACE") else adapter


def watch(owned: object) -> None:
    """Record the line outside the runtime that makes this object, if TILEWORK_LEAKS is set."""
    if _switched_on("TILEWORK_LEAKS"):
        here = Path(__file__).parent
        frames = (frame for frame in reversed(traceback.extract_stack()) if Path(frame.filename).parent != here)
        _origins[owned] = os.getpid(), next(f"{frame.filename}:{frame.lineno}" for frame in frames)


def forget(owned: object) -> None:
    _origins.pop(owned, None)


@atexit.register
def _report_leaks() -> None:
    for owned, (process, origin) in list(_origins.items()):
        if process == os.getpid():
            sys.stderr.write(f"tilework: never released: {owned!r}, made at {origin}\n")
