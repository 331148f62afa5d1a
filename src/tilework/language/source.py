"""A kernel's Python source, and the names outside it that it reads."""

import ast
import builtins
import inspect
import linecache
from collections.abc import Callable, Mapping
from typing import Any

from tilework.core.errors import CompileError
from tilework.core.location import Location
from tilework.language.reads import current_reads, is_ours, may_be_rebound
from tilework.language.rules import Rules
from tilework.language.types import triton_attribute
from tilework.system.forks import cached_property

_MISSING = object()


class PythonSource:
    """The Python function behind a kernel: its name, signature and syntax tree, and the outside names that it sees."""

    def __init__(self, function: Callable[..., Any], rules: Rules = Rules.TILEWORK) -> None:
        self._function = function
        self.rules = Rules.LIBRARY if is_ours(function.__module__) else rules
        self.name, self.signature = function.__name__, inspect.signature(function)
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self.start = Location(function.__code__.co_filename, function.__code__.co_firstlineno, 0, function.__name__)
        # Taken now, because the file may have been edited by the time of the first launch.
        linecache.checkcache(self.start.file)
        self._file_lines = linecache.getlines(self.start.file, function.__globals__)

    @cached_property
    def tree(self) -> ast.FunctionDef:
        """The function's syntax tree, with the line and column numbers that it has in its file."""
        if self._function.__code__.co_name == "<lambda>" or inspect.iscoroutinefunction(self._function):
            raise CompileError("a kernel must be written with def", self.start)
        missing = CompileError(f"the source of {self.start.function} cannot be found; define it in a file")
        lines = inspect.getblock(self._file_lines[self.start.line - 1 :])
        if not lines:
            raise missing
        # Wrapping an indented function, rather than dedenting it, keeps its columns.
        indented = lines[0][:1].isspace()
        module = ast.parse("if True:\n" * indented + "\n" * (self.start.line - 1 - indented) + "".join(lines))
        for node in ast.walk(module):
            if isinstance(node, ast.FunctionDef) and node.name == self._function.__code__.co_name:
                return node
        raise missing

    def locate(self, node: ast.stmt | ast.expr, caller: Location | None) -> Location:
        return Location(self.start.file, node.lineno, node.col_offset, self.start.function, caller)

    def look_up(self, name: str) -> Any:
        """The value of a closure variable, global or builtin. The read is recorded in `current_reads`."""
        value = self._outside(name)
        if value is _MISSING:
            raise CompileError(f"name '{name}' is not defined")
        if not is_ours(self._function.__module__) and (reads := current_reads.get()):
            reads.note_name(self, self._outside, name, value)
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        """The value of `owner.name`. The read is recorded in `current_reads` if it may change."""
        value = triton_attribute(owner, name)
        if (reads := current_reads.get()) and may_be_rebound(owner, name):
            reads.note_name(owner, lambda key: getattr(owner, key, _MISSING), name, value)
        return value

    def _outside(self, name: str) -> Any:
        if name in self._cells:
            try:
                return self._cells[name].cell_contents
            except ValueError:  # the enclosing function has not set it yet
                return _MISSING
        names: Mapping[str, Any] = self._function.__globals__
        return names[name] if name in names else getattr(builtins, name, _MISSING)
