"""A kernel's Python source, and the names outside it that it reads."""

import ast
import builtins
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from tilework.core.errors import CompileError
from tilework.core.location import Location

_MISSING = object()


class Reads:
    """The outside names that a compiled kernel has built in, so that a change to one never runs stale code."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, str], tuple[Callable[[str], Any], str, Any]] = {}

    def note(self, owner: object, getter: Callable[[str], Any], name: str, value: Any) -> None:
        self._seen[id(owner), name] = getter, name, value

    def unchanged(self) -> bool:
        return all(getter(name) is value for getter, name, value in self._seen.values())


_reads: ContextVar[Reads | None] = ContextVar("reads", default=None)


@contextmanager
def recording_reads() -> Iterator[Reads]:
    token = _reads.set(reads := Reads())
    try:
        yield reads
    finally:
        _reads.reset(token)


class Source:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self.start = Location(function.__code__.co_filename, function.__code__.co_firstlineno, 0, function.__name__)

    @functools.cached_property
    def tree(self) -> ast.FunctionDef:
        try:
            lines, first_line = inspect.getsourcelines(self._function)
        except OSError:
            raise CompileError(f"the source of {self.start.function} cannot be found; define it in a file") from None
        # Wrapping an indented function, rather than dedenting it, keeps its columns.
        indented = lines[0][:1].isspace()
        module = ast.parse("if True:\n" * indented + "".join(lines))
        ast.increment_lineno(module, first_line - 1 - indented)
        for node in ast.walk(module):
            if isinstance(node, ast.FunctionDef):
                return node
        raise CompileError("a kernel must be written with def", self.start)

    def locate(self, node: ast.stmt | ast.expr, caller: Location | None) -> Location:
        return Location(self.start.file, node.lineno, node.col_offset, self.start.function, caller)

    def look_up(self, name: str) -> Any:
        value = self._outside(name)
        if value is _MISSING:
            raise CompileError(f"name '{name}' is not defined")
        if reads := _reads.get():
            reads.note(self, self._outside, name, value)
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name)
        if isinstance(owner, ModuleType) and (reads := _reads.get()):
            reads.note(owner, lambda key: getattr(owner, key, _MISSING), name, value)
        return value

    def _outside(self, name: str) -> Any:
        if name in self._cells:
            return self._cells[name].cell_contents
        names: Mapping[str, Any] = self._function.__globals__
        return names[name] if name in names else getattr(builtins, name, _MISSING)
