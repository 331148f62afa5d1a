"""Starting, pausing and ending sessions, with Proton's interface."""

import atexit
import contextlib
import functools
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, overload

from tilework.core.errors import InputError
from tilework.profiler.options import SUFFIXES, Options, parse_options
from tilework.profiler.recorder import Session, recorder
from tilework.profiler.runs import SessionStore
from tilework.profiler.scopes import Function, around_calls
from tilework.profiler.trace import Trace
from tilework.profiler.tree import Tree
from tilework.runtime.lifetimes import keep_for_ever
from tilework.system.files import check_destination
from tilework.system.forks import call_in_child

Name = str | os.PathLike[str] | None
DEFAULT_NAME = "tilework"

_lock = threading.RLock()
_numbers = itertools.count()
_live: dict[int, Session] = {}
_calls: Counter[int] = Counter()  # of decorated functions, by session
_listening: Counter[SessionStore] = Counter()  # the open blocks of `listening`
_pinned: list[int] = []  # the command line's session, which stands for all of a script's own


def start(
    name: Name = None,
    context: str | None = "shadow",
    data: str | None = "tree",
    backend: str | None = None,
    mode: str | None = None,
    hook: str | None = None,
) -> int:
    """Start recording to NAME.hatchet, or for a trace NAME.chrome_trace, and return the session's number.

    `context` is "shadow", for the frames of `scope`, or "python", for Python's stack. `data` is "tree" or "trace".
    `backend` limits it to one kind of device. `mode` is None, or "pcsampling" with options such as ":interval=100".
    `hook="triton"` calls each kernel's `launch_metadata`. A name that is already live resumes its session.
    """
    options = parse_options(context, data, backend, mode, hook)
    path = file_of(name, options.data)
    with _lock:
        number = _pinned[0] if _pinned else next((n for n, each in _live.items() if each.path == path), None)
        if number is None:
            number = _open(path, options)
        elif not _pinned and _live[number].options != options:
            raise InputError(f"a session with other options is already recording to {path}; finalize it first")
        activate(number)
    return number


def file_of(name: Name, data: str) -> Path:
    """The absolute path of the file that a session of this name and kind of data writes."""
    if not isinstance(name, str | os.PathLike | None) or name == "" or "\0" in str(name):
        raise InputError(f"a profile's name is a path, not {name!r}")
    stem = os.fspath(DEFAULT_NAME if name is None else name).removesuffix(SUFFIXES[data])
    return Path(os.path.realpath(os.path.expanduser(stem + SUFFIXES[data])))


def _open(path: Path, options: Options) -> int:
    for other in _live.values():
        if other.options.covers(options.backend) and other.options.sampling != options.sampling:
            theirs, ours = (repr(each.sampling and str(each.sampling)) for each in (other.options, options))
            raise InputError(
                f"the session of {other.path.name} has the mode {theirs}, so no other on its back end can have {ours}\n"
                "hint: finalize that one first"
            )
    check_destination(path)
    recorder.open_samplers(options)
    _live[number := next(_numbers)] = Session(path, options, Tree() if options.data == "tree" else Trace())
    return number


def activate(session: int | None = None) -> None:
    """Resume a session, or with None all of them."""
    with _lock:
        recorder.listen_for(tuple(dict.fromkeys([*recorder.active, *_chosen(session).values()])))


def deactivate(session: int | None = None, flushing: bool = False) -> None:
    """Pause a session, or with None all of them. What it has recorded stays.

    With `flushing`, the samples that are still in the samplers' buffers are added to it before the call returns.
    """
    with _lock:
        paused = _chosen(session).values()
        recorder.listen_for(tuple(each for each in recorder.active if each not in paused))
        if flushing:
            recorder.sync_samplers(list(_live.values()))


def finalize(session: int | None = None, output_format: str | None = None) -> None:
    """End a session, or with None all of them, and write its file. Exit does this too.

    A session whose file cannot be written stays, paused, so that the call can be made again.
    """
    with _lock:
        chosen = {number: each for number, each in _chosen(session).items() if number not in _pinned}
        for each in chosen.values():
            if output_format not in (None, "", wanted := SUFFIXES[each.options.data].removeprefix(".")):
                raise InputError(f"a {each.options.data} is written as {wanted!r}, not as {output_format!r}")
        with contextlib.ExitStack() as endings:  # one that fails does not hold back the others
            for number in chosen:
                deactivate(number)
                endings.callback(_end, number)


def _end(number: int) -> None:
    recorder.sync_samplers(list(_live.values()))
    _live[number].store.save(_live[number].path)
    del _live[number]
    recorder.sync_samplers(list(_live.values()))


def _chosen(session: int | None) -> dict[int, Session]:
    if session is None:
        return dict(_live)
    if not isinstance(session, int) or session not in _live:
        raise InputError(f"there is no session {session!r}; the live ones are: {', '.join(map(str, _live)) or 'none'}")
    return {session: _live[session]}


@overload
def profile(func: Function, **options: Any) -> Function: ...
@overload
def profile(func: None = None, **options: Any) -> Callable[[Function], Function]: ...
def profile(
    func: Any = None,
    *,
    name: Name = None,
    context: str | None = "shadow",
    data: str | None = "tree",
    backend: str | None = None,
    mode: str | None = None,
    hook: str | None = None,
    **unknown: Any,
) -> Any:
    """Record every call of a function in one session, with the options of `start`. `finalize` or exit writes it."""
    if unknown:
        raise InputError(f"profile has no option {min(unknown)!r}; it has: name, context, data, backend, mode, hook")
    parse_options(context, data, backend, mode, hook)
    if func is not None and not callable(func):
        raise InputError(f"profile takes a function, not {func!r}\nhint: write @profile(name={func!r})")

    def recording() -> contextlib.AbstractContextManager[None]:
        return _during_call(functools.partial(start, name, context, data, backend, mode, hook))

    def decorate(function: Function) -> Function:
        return around_calls(function, recording)

    return decorate if func is None else decorate(func)


@contextlib.contextmanager
def _during_call(begin: Callable[[], int]) -> Iterator[None]:
    """Keep a session active during a call. Calls may nest or overlap, so only the last to end pauses it."""
    with _lock:
        before = recorder.active
        number = begin()
        counts = _calls[number] > 0 or _live[number] not in before  # one that `start` set going is left going
        _calls[number] += counts
    try:
        yield
    finally:
        with _lock:
            _calls[number] -= counts
            if counts and _calls[number] <= 0 and number in _live:
                deactivate(number)


@contextlib.contextmanager
def pinned(session: int) -> Iterator[None]:
    """Make one session stand for all others: inside the block `start` returns it, and `finalize` leaves it open.

    The command line uses this while it profiles a script that has sessions of its own.
    """
    _pinned.append(session)
    try:
        yield
    finally:
        _pinned.clear()


@contextlib.contextmanager
def private_tree(mode: str | None = None) -> Iterator[Tree]:
    """Record the block into a tree with no file, for Tilework's own measurements. Other sessions pause meanwhile."""
    with _lock:
        session = Session(Path(), parse_options("shadow", "tree", None, mode, None), tree := Tree())
        others = recorder.active
        recorder.open_samplers(session.options)
        recorder.listen_for((session,))
        try:
            yield tree
        finally:
            recorder.listen_for(others)
            recorder.sync_samplers(list(_live.values()))


@contextlib.contextmanager
def listening(store: SessionStore) -> Iterator[None]:
    """Give the runs of every thread to a store as well, during the block. Blocks for one store may overlap."""
    with _lock:
        if store not in _listening:
            recorder.listen_for(
                (*recorder.active, Session(Path(), parse_options("shadow", "tree", None, None, None), store))
            )
        _listening[store] += 1
    try:
        yield
    finally:
        with _lock:
            _listening[store] -= 1
            if _listening[store] <= 0:
                del _listening[store]
                recorder.listen_for(tuple(each for each in recorder.active if each.store is not store))


def _forget_in_child() -> None:
    """Drop the parent's sessions after a fork. A sampler is leaked, since its memory is not mapped in the child."""
    global _lock
    if recorder.cpu:
        keep_for_ever(recorder.cpu)
    _lock = threading.RLock()
    _live.clear()
    _pinned.clear()
    _listening.clear()
    recorder.reset()
    recorder.listen_for(())


atexit.register(finalize)
call_in_child(_forget_in_child)
